"""Writing one sentence for each row, word by word: by choice or by beam search."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from storyvae.sampling.logit_bias import toward_keyword
from storyvae.sampling.token_sampler import TokenSampler
from storyvae.types import EOS, PAD, PyTree

_SMALLEST_STAGE = 8


class Decoder(NamedTuple):
    """All that this file knows of a model."""

    step: Callable[[PyTree, Int[Array, " B"], PyTree], tuple[PyTree, Float[Array, "B V"]]]
    reads_all: bool  # Its state goes on to the next sentence, so it must read every word.
    shrinks_by: tuple[int, ...]  # The factors by which a batch may shrink as its rows end.


class SentenceConstraints(NamedTuple):
    """What stays fixed while a sentence is written."""

    context: PyTree
    keys: Key[Array, " B"]
    given: Int[Array, "B T"]  # A line to copy, or padding.
    limit: Int[Array, " B"]  # The most words.
    may_be_empty: Bool[Array, " B"]  # An empty sentence ends the story.
    keyword: Int[Array, "B K"] | None = None  # One that was asked for, or padding.


class SamplingState(NamedTuple):
    """What is carried from word to word."""

    state: PyTree
    word: Int[Array, " B"]  # The next input. PAD once the row is done.
    line: Int[Array, "B T"]
    story_words: Int[Array, "B W"]  # The whole story so far, without EOS.


def write_sentence(
    decoder: Decoder, sampler: TokenSampler, constraints: SentenceConstraints, start: SamplingState
) -> SamplingState:
    """Finishes each row's line. A row whose first word is PAD gets none."""
    write = _search if sampler.beam_size > 1 else _write_in_stages
    end = write(decoder, sampler, constraints, start)
    ends = jnp.arange(len(end.line)), ((end.line != PAD) & (end.line != EOS)).sum(1)
    return end._replace(line=end.line.at[ends].set(jnp.where(start.word == PAD, PAD, EOS)))


def _step(
    decoder: Decoder, constraints: SentenceConstraints, now: SamplingState, t: Int[Array, ""]
) -> tuple[PyTree, Float[Array, "B V"]]:
    state, logits = decoder.step(now.state, now.word, constraints.context)
    if constraints.keyword is None:
        return state, logits
    return state, toward_keyword(logits, constraints.keyword, now.line, t)


def _forced(
    constraints: SentenceConstraints, now: SamplingState, t: Int[Array, ""]
) -> Int[Array, " B"]:
    """The word that a row must write, or -1 if it may choose."""
    word = jnp.where(constraints.given[:, 0] != PAD, constraints.given[:, t], -1)
    return jnp.where(now.word == PAD, PAD, jnp.where(t >= constraints.limit, EOS, word))


def _extend(
    decoder: Decoder, constraints: SentenceConstraints, now: SamplingState, t: Array, word: Array
) -> SamplingState:
    is_word = (word != PAD) & (word != EOS)
    ends = jnp.arange(len(word)), (now.story_words != PAD).sum(1)
    story_words = now.story_words.at[ends].set(jnp.where(is_word, word, PAD))
    goes_on = is_word & (decoder.reads_all | (t + 1 < constraints.limit))
    return SamplingState(
        now.state, jnp.where(goes_on, word, PAD), now.line.at[:, t].set(word), story_words
    )


def _write_in_stages(
    decoder: Decoder, sampler: TokenSampler, constraints: SentenceConstraints, whole: SamplingState
) -> SamplingState:
    """When enough rows are done, the rest go on in a smaller batch."""

    def write_word(
        constraints: SentenceConstraints, carry: tuple[Array, SamplingState]
    ) -> tuple[Array, SamplingState]:
        t, now = carry
        state, logits = _step(decoder, constraints, now, t)
        keys = jax.vmap(jax.random.fold_in, (0, None))(constraints.keys, t + 1)
        may_end = jnp.where(t == 0, constraints.may_be_empty, t >= sampler.min_tokens)
        forced = _forced(constraints, now, t)
        if sampler.coupled:
            word = sampler.counterfactual(logits, keys, forced, may_end)
        else:
            word = sampler(logits, keys, now.story_words, may_end)
        word = jnp.where(forced < 0, word, forced)
        return t + 1, _extend(decoder, constraints, now._replace(state=state), t, word)

    def goes_on(next_size: int, carry: tuple[Array, SamplingState]) -> Bool[Array, ""]:
        return (carry[1].word != PAD).sum() > next_size

    t, count = jnp.asarray(0), len(whole.word)
    sizes = [count, *(count // x for x in decoder.shrinks_by if count // x >= _SMALLEST_STAGE)]
    for size, next_size in zip(sizes, [*sizes[1:], 0], strict=True):
        rows = slice(None) if size == count else jnp.argsort(whole.word == PAD, stable=True)[:size]
        part, own_constraints = _take((whole, constraints), rows)
        step = functools.partial(write_word, own_constraints)
        t, part = lax.while_loop(functools.partial(goes_on, next_size), step, (t, part))
        whole = jax.tree.map(lambda x, new, rows=rows: x.at[rows].set(new), whole, part)
    return whole


def _search(
    decoder: Decoder, sampler: TokenSampler, constraints: SentenceConstraints, start: SamplingState
) -> SamplingState:
    """Beam search for the likeliest sentence. Scores only fall, so a finished leader has won."""
    count, beams = len(start.word), sampler.beam_size
    constraints, start = _take((constraints, start), jnp.arange(count * beams) // beams)

    def grow(carry: tuple[Array, Array, SamplingState]) -> tuple[Array, Array, SamplingState]:
        t, scores, now = carry
        state, logits = _step(decoder, constraints, now, t)
        ids, forced = jnp.arange(logits.shape[1]), _forced(constraints, now, t)
        # No sentence could beat an empty one, so the story ends only as a greedy one would.
        ends_story = constraints.may_be_empty & (logits[:, EOS] >= logits[:, EOS:].max(1))
        may_end = jnp.where(t == 0, ends_story, t >= sampler.min_tokens)
        gains = sampler.restrict(jax.nn.log_softmax(logits), now.story_words, may_end)
        forced = jnp.where((forced < 0) & jnp.isinf(gains.max(1)), EOS, forced)[:, None]
        gains = jnp.where(forced < 0, gains, jnp.where(ids == forced, 0, -jnp.inf))

        scores, best = lax.top_k((scores.reshape(-1, 1) + gains).reshape(count, -1), beams)
        parents = best // len(ids) + beams * jnp.arange(count)[:, None]
        now = _take(now._replace(state=state), parents.ravel())
        return t + 1, scores, _extend(decoder, constraints, now, t, (best % len(ids)).ravel())

    scores = jnp.full((count, beams), -jnp.inf).at[:, 0].set(0)
    carry = jnp.asarray(0), scores, start
    *_, end = lax.while_loop(lambda carry: (carry[2].word[::beams] != PAD).any(), grow, carry)
    return _take(end, slice(None, None, beams))


def _take(tree: PyTree, rows: Array | slice) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)
