"""Writing one sentence for each row, word by word: by choice or by beam search."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from storyvae.inference.bans import Bans
from storyvae.inference.logit_bias import toward_keyword
from storyvae.inference.token_sampler import TokenSampler, fold_in
from storyvae.models.batch import without_eos
from storyvae.nn.rows import put_rows, take_rows
from storyvae.types import EOS, PAD, PyTree


class Decoder(NamedTuple):
    """All that this file knows of a model."""

    step: Callable[[PyTree, Int[Array, " B"], PyTree], tuple[PyTree, Float[Array, "B V"]]]
    sizes: list[int]  # How many rows to step at once, as fewer and fewer are left.
    tokens_per_check: int = 1


class SentenceConstraints(NamedTuple):
    """What stays fixed while a sentence is written."""

    context: PyTree
    keys: Key[Array, " B"]
    given: Int[Array, "B T"]  # Tokens to copy, or padding.
    longest: Int[Array, " B"]  # The most words that it may choose.
    shortest: Int[Array, " B"]
    may_be_empty: Bool[Array, " B"] | None = None  # An empty sentence ends the story.
    keyword: Int[Array, "B K"] | None = None  # One that was asked for, or padding.
    bans: Bans | None = None
    not_first: Int[Array, "B N"] | None = None  # Tokens that may not start it.


class SamplingState(NamedTuple):
    """What is carried from word to word."""

    state: PyTree
    word: Int[Array, " B"]  # The next input. PAD once the row is done.
    line: Int[Array, "B T"]
    scores: Float[Array, "B T"]  # The log-probability of each of its tokens.
    story_words: Int[Array, "B W"]  # The whole story so far, without EOS.
    is_cut: Bool[Array, " B"]

    @classmethod
    def start(
        cls, state: PyTree, word: Array | int, given: Int[Array, "B T"], story: Int[Array, "B W"]
    ) -> "SamplingState":
        """A row whose first word is PAD gets no line."""
        word, flags = jnp.full(len(given), word, jnp.int32), jnp.zeros(len(given), bool)
        return cls(state, word, 0 * given, jnp.zeros(given.shape), story, flags)

    @property
    def length(self) -> Int[Array, " B"]:
        return (self.line != PAD).sum(1)


def write_sentence(
    decoder: Decoder, sampler: TokenSampler, constraints: SentenceConstraints, start: SamplingState
) -> SamplingState:
    """Finishes each row's line."""
    if sampler.beam_size > 1:
        return _search(decoder, sampler, constraints, start)
    for size, next_size in zip(decoder.sizes, [*decoder.sizes[1:], 0], strict=True):
        start = _write_until(decoder, sampler, constraints, start, size, next_size)
    return start


def _write_until(
    decoder: Decoder,
    sampler: TokenSampler,
    constraints: SentenceConstraints,
    start: SamplingState,
    size: int,
    next_size: int,
) -> SamplingState:
    """Steps `size` unfinished rows at a time, the shortest first, until `next_size` are left."""
    step = functools.partial(_write_word, decoder, sampler)

    def goes_on(now: SamplingState) -> Bool[Array, ""]:
        return (now.word != PAD).sum() > next_size

    def take_turn(whole: SamplingState) -> SamplingState:
        rows = jnp.argsort(jnp.where(whole.word == PAD, whole.line.shape[1], whole.length))[:size]
        own, part = take_rows((constraints, whole), rows)
        others_wait = (whole.word != PAD).sum() > size
        _, part = lax.while_loop(
            lambda x: x[0] | (~others_wait & goes_on(x[1])),
            lambda x: (False, step(own, x[1])),
            (True, part),
        )
        return put_rows(whole, rows, part)

    if size < len(start.word):
        return lax.while_loop(goes_on, take_turn, start)
    return _repeat(decoder, constraints, goes_on, functools.partial(step, constraints), start)


def _repeat(
    decoder: Decoder,
    constraints: SentenceConstraints,
    goes_on: Callable[[PyTree], Bool[Array, ""]],
    step: Callable[[PyTree], PyTree],
    start: PyTree,
) -> PyTree:
    """A while loop that asks seldom, as a GPU waits for its host at each question.

    Further steps leave a finished row as it is.
    """
    steps = decoder.tokens_per_check
    if steps == 1:
        return lax.while_loop(goes_on, step, start)

    def several(now: PyTree, count: int) -> PyTree:
        return lax.fori_loop(0, count, lambda _, x: step(x), now)

    if (width := constraints.given.shape[1]) <= steps:
        return several(start, width)
    return lax.while_loop(goes_on, lambda now: several(now, steps), several(start, steps))


def _write_word(
    decoder: Decoder, sampler: TokenSampler, constraints: SentenceConstraints, now: SamplingState
) -> SamplingState:
    now, logits, scores = _step(decoder, sampler, constraints, now)
    keys, forced = fold_in(constraints.keys, now.length + 1), _forced(constraints, now)
    may_end = _may_end(constraints, now)
    if sampler.coupled:
        chosen = sampler.counterfactual(logits, keys, forced, may_end)
    else:
        chosen = sampler(logits, keys, now.story_words, may_end)
    return _extend(constraints, now, scores, jnp.where(forced < 0, chosen, forced), chosen)


def _step(
    decoder: Decoder, sampler: TokenSampler, constraints: SentenceConstraints, now: SamplingState
) -> tuple[SamplingState, Float[Array, "B V"], Float[Array, "B V"]]:
    """With the logits to choose from, and the model's own log-probabilities."""
    state, logits = decoder.step(now.state, now.word, constraints.context)
    scores = jax.nn.log_softmax(logits)
    if constraints.keyword is not None:
        logits = toward_keyword(logits, constraints.keyword, now.line)
    if constraints.not_first is not None:
        barred = jnp.where(now.length[:, None] == 0, constraints.not_first, PAD)
        logits = logits.at[jnp.arange(len(logits))[:, None], barred].set(-jnp.inf)
    if constraints.bans:
        logits = sampler.without(constraints.bans, logits, now.story_words, now.length == 0)
    return now._replace(state=state), logits, scores


def _may_end(constraints: SentenceConstraints, now: SamplingState) -> Bool[Array, " B"]:
    may_end = now.length >= constraints.shortest
    if constraints.may_be_empty is None:
        return may_end
    return may_end | (constraints.may_be_empty & (now.length == 0))


def _given(constraints: SentenceConstraints, now: SamplingState) -> Int[Array, " B"]:
    return constraints.given[jnp.arange(len(now.word)), now.length]


def _forced(constraints: SentenceConstraints, now: SamplingState) -> Int[Array, " B"]:
    """The word that a row must write, or -1 if it may choose."""
    given, free = _given(constraints, now), jnp.where(now.length < constraints.longest, -1, EOS)
    return jnp.where(now.word == PAD, PAD, jnp.where(given != PAD, given, free))


def _extend(
    constraints: SentenceConstraints,
    now: SamplingState,
    scores: Float[Array, "B V"],
    word: Int[Array, " B"],
    preferred: Int[Array, " B"],
) -> SamplingState:
    rows, kept = jnp.arange(len(word)), without_eos(word)
    at = rows, jnp.where(word == PAD, now.line.shape[1], now.length)  # Past the end is dropped.
    is_cut = (word == EOS) & (preferred != EOS) & (_given(constraints, now) == PAD)
    return now._replace(
        word=kept,
        line=now.line.at[at].set(word),
        scores=now.scores.at[at].set(scores[rows, word]),
        story_words=now.story_words.at[rows, (now.story_words != PAD).sum(1)].set(kept),
        is_cut=now.is_cut | is_cut,
    )


def _search(
    decoder: Decoder, sampler: TokenSampler, constraints: SentenceConstraints, start: SamplingState
) -> SamplingState:
    """Beam search for the likeliest sentence. Totals only fall, so a finished leader has won."""
    count, beams = len(start.word), sampler.beam_size
    constraints, start = _copy((constraints, start), jnp.arange(count * beams) // beams)

    def grow(carry: tuple[Array, SamplingState]) -> tuple[Array, SamplingState]:
        totals, now = carry
        now, logits, scores = _step(decoder, sampler, constraints, now)
        ids, forced = jnp.arange(logits.shape[1]), _forced(constraints, now)
        # No sentence could beat an empty one, so the story ends only as a greedy one would.
        preferred = logits[:, EOS:].argmax(1) + EOS
        may_end = _may_end(constraints, now) & ((now.length > 0) | (preferred == EOS))
        gains = sampler.restrict(jax.nn.log_softmax(logits), now.story_words, may_end)
        forced = jnp.where((forced < 0) & jnp.isinf(gains.max(1)), EOS, forced)[:, None]
        gains = jnp.where(forced < 0, gains, jnp.where(ids == forced, 0, -jnp.inf))

        totals, best = lax.top_k((totals.reshape(-1, 1) + gains).reshape(count, -1), beams)
        parents = (best // len(ids) + beams * jnp.arange(count)[:, None]).ravel()
        preferred = jnp.where(now.length < constraints.longest, EOS, preferred)
        now, scores, preferred = _copy((now, scores, preferred), parents)
        return totals, _extend(constraints, now, scores, (best % len(ids)).ravel(), preferred)

    totals = jnp.full((count, beams), -jnp.inf).at[:, 0].set(0)
    _, end = _repeat(
        decoder, constraints, lambda x: (x[1].word[::beams] != PAD).any(), grow, (totals, start)
    )
    return _copy(end, slice(None, None, beams))


def _copy(tree: PyTree, rows: Array | slice) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)
