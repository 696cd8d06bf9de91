"""Writing one sentence for each row, word by word: by choice or by beam search."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from storyvae.sampling.choice import Chooser
from storyvae.types import EOS, PAD, PyTree

_SMALLEST_STAGE, _MOST_STAGES = 8, 4


class Decoder(NamedTuple):
    """All that this file knows of a model."""

    step: Callable[[PyTree, Int[Array, " B"], PyTree], tuple[PyTree, Float[Array, "B V"]]]
    one_pass: bool  # Its state goes on to the next sentence, so it must read every word.


class Brief(NamedTuple):
    """What stays fixed while a sentence is written."""

    context: PyTree
    keys: PRNGKeyArray
    given: Int[Array, "B T"]  # A line to copy, or padding.
    limit: Int[Array, " B"]  # The most words.
    may_be_empty: Bool[Array, " B"]  # An empty sentence ends the story.


class Draft(NamedTuple):
    """What is carried from word to word."""

    state: PyTree
    word: Int[Array, " B"]  # The next input. PAD once the row is done.
    line: Int[Array, "B T"]
    story_words: Int[Array, "B W"]  # The whole story so far, without EOS.


def write_sentence(decoder: Decoder, choose: Chooser, brief: Brief, start: Draft) -> Draft:
    """Finishes each row's line. A row whose first word is PAD gets none."""
    write = _search if choose.beam_size > 1 else _write_in_stages
    end = write(decoder, choose, brief, start)
    ends = jnp.arange(len(end.line)), ((end.line != PAD) & (end.line != EOS)).sum(1)
    return end._replace(line=end.line.at[ends].set(jnp.where(start.word == PAD, PAD, EOS)))


def _forced(brief: Brief, draft: Draft, t: Int[Array, ""]) -> Int[Array, " B"]:
    """The word that a row must write, or -1 if it may choose."""
    word = jnp.where(brief.given[:, 0] != PAD, brief.given[:, t], -1)
    return jnp.where(draft.word == PAD, PAD, jnp.where(t >= brief.limit, EOS, word))


def _extend(decoder: Decoder, brief: Brief, draft: Draft, t: Array, word: Array) -> Draft:
    is_word = (word != PAD) & (word != EOS)
    ends = jnp.arange(len(word)), (draft.story_words != PAD).sum(1)
    story_words = draft.story_words.at[ends].set(jnp.where(is_word, word, PAD))
    goes_on = is_word & (decoder.one_pass | (t + 1 < brief.limit))
    return Draft(
        draft.state, jnp.where(goes_on, word, PAD), draft.line.at[:, t].set(word), story_words
    )


def _write_in_stages(decoder: Decoder, choose: Chooser, brief: Brief, whole: Draft) -> Draft:
    """When half the rows are done, the rest go on in a batch half the size."""

    def write_word(brief: Brief, carry: tuple[Array, Draft]) -> tuple[Array, Draft]:
        t, draft = carry
        state, logits = decoder.step(draft.state, draft.word, brief.context)
        keys = jax.vmap(jax.random.fold_in, (0, None))(brief.keys, t + 1)
        may_end = jnp.where(t == 0, brief.may_be_empty, t >= choose.min_tokens)
        word, forced = choose(logits, keys, draft.story_words, may_end), _forced(brief, draft, t)
        word = jnp.where(forced < 0, word, forced)
        return t + 1, _extend(decoder, brief, draft._replace(state=state), t, word)

    def goes_on(next_size: int, carry: tuple[Array, Draft]) -> Bool[Array, ""]:
        return (carry[1].word != PAD).sum() > next_size

    t, count = jnp.asarray(0), len(whole.word)
    sizes = [count >> i for i in range(_MOST_STAGES) if i == 0 or count >> i >= _SMALLEST_STAGE]
    for size, next_size in zip(sizes, [*sizes[1:], 0], strict=True):
        rows = slice(None) if size == count else jnp.argsort(whole.word == PAD, stable=True)[:size]
        part, its_brief = _take((whole, brief), rows)
        step = functools.partial(write_word, its_brief)
        t, part = lax.while_loop(functools.partial(goes_on, next_size), step, (t, part))
        whole = jax.tree.map(lambda x, new, rows=rows: x.at[rows].set(new), whole, part)
    return whole


def _search(decoder: Decoder, choose: Chooser, brief: Brief, start: Draft) -> Draft:
    """Beam search for the likeliest sentence. Scores only fall, so a finished leader has won."""
    count, beams = len(start.word), choose.beam_size
    brief, start = _take((brief, start), jnp.arange(count * beams) // beams)

    def grow(carry: tuple[Array, Array, Draft]) -> tuple[Array, Array, Draft]:
        t, scores, draft = carry
        state, logits = decoder.step(draft.state, draft.word, brief.context)
        ids, forced = jnp.arange(logits.shape[1]), _forced(brief, draft, t)
        # No sentence could beat an empty one, so the story ends only as a greedy one would.
        ends_story = brief.may_be_empty & (logits[:, EOS] >= logits[:, EOS:].max(1))
        may_end = jnp.where(t == 0, ends_story, t >= choose.min_tokens)
        gains = choose.restrict(jax.nn.log_softmax(logits), draft.story_words, may_end)
        forced = jnp.where((forced < 0) & jnp.isinf(gains.max(1)), EOS, forced)[:, None]
        gains = jnp.where(forced < 0, gains, jnp.where(ids == forced, 0, -jnp.inf))

        scores, best = lax.top_k((scores.reshape(-1, 1) + gains).reshape(count, -1), beams)
        parents = best // len(ids) + beams * jnp.arange(count)[:, None]
        draft = _take(draft._replace(state=state), parents.ravel())
        return t + 1, scores, _extend(decoder, brief, draft, t, (best % len(ids)).ravel())

    scores = jnp.full((count, beams), -jnp.inf).at[:, 0].set(0)
    carry = jnp.asarray(0), scores, start
    *_, end = lax.while_loop(lambda carry: (carry[2].word[::beams] != PAD).any(), grow, carry)
    return _take(end, slice(None, None, beams))


def _take(tree: PyTree, rows: Array | slice) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)
