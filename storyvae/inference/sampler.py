"""The sampler: a plan, then a scan over sentences that carries the cache or the history.

It is one compiled program, and calls no Python. Each random key is derived from the seed, the
title, its place, the sample, the sentence and the token's position, so a story does not depend on
the batch that it is written in.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray

from storyvae.inference.bans import Bans
from storyvae.inference.sentence import Decoder, SamplingState, SentenceConstraints, write_sentence
from storyvae.inference.token_sampler import TokenSampler, fold_in
from storyvae.models.batch import StoryBatch, with_eos, without_eos
from storyvae.models.interface import Network
from storyvae.models.parts.latent import LatentInput
from storyvae.spec.checks import MAX_LINE_TOKENS
from storyvae.types import BOS, EOS, PAD, Params, PyTree

_LATENT, _KEYWORD = 0, MAX_LINE_TOKENS + 2  # A sentence's words take the numbers between.


class Prompts(NamedTuple):
    """The drafts of a story are neighbours."""

    titles: Int[Array, "B T"]  # T is over `max_tokens`. An absent title gets no story.
    rng_indices: Int[Array, "B 3"]  # Seed, the title's place, sample.
    lines: Int[Array, "B S T"]  # Sentences that are given. The padding is to be written.
    plan: Int[Array, "B S K"]  # Likewise for keywords.
    latents: Float[Array, "B S Z"] | None = None  # And for z, whose gaps are NaN.
    shifts: Float[Array, "B S Z"] | None = None  # Added to each z.
    bans: Bans | None = None

    def keys(self, sentence: Int[Array, ""] | int) -> Key[Array, " B"]:
        return sentence_keys(self.titles, self.rng_indices, sentence)


class Samples(NamedTuple):
    lines: Int[Array, "B S T"]  # After the end of a story: EOS alone, or padding.
    plan: Int[Array, "B S K"]
    word_scores: Float[Array, "B S"]  # The model's own log-probability of each line, given or not.
    plan_scores: Float[Array, "B S"]  # And of each keyword.
    is_cut: Bool[Array, " B"]  # A sentence was stopped at `max_tokens`.
    overran: Bool[Array, " B"]  # The positions ran out. That sentence and later ones are absent.
    summary: Float[Array, "B C"] | None = None  # For a reranker.


class _Carry(NamedTuple):
    """Carried from sentence to sentence."""

    state: PyTree  # The model's: its cache, history or decoder state.
    words: Int[Array, "B W"]
    ended: Bool[Array, " B"]
    written: Samples


def sentence_keys(
    titles: ArrayLike, rng_indices: ArrayLike, sentence: ArrayLike
) -> Key[Array, " B"]:
    def key(title: Array, rng_index: Array, sentence: Array) -> PRNGKeyArray:
        hashed = (title * 1_000_003 ** jnp.arange(len(title))).sum()  # It wraps around.
        numbers = hashed, rng_index[1], rng_index[2], sentence
        return functools.reduce(jax.random.fold_in, numbers, jax.random.key(rng_index[0]))

    titles, rng_indices = jnp.asarray(titles), jnp.asarray(rng_indices)
    return jax.vmap(key)(titles, rng_indices, jnp.broadcast_to(sentence, len(titles)))


def drawn_latent(keys: Key[Array, " B"], size: int, temperature: float) -> LatentInput:
    keys = fold_in(keys, _LATENT)
    return LatentInput(temperature * jax.vmap(lambda x: jax.random.normal(x, (size,)))(keys), keys)


def latent_input(
    prompts: Prompts, index: Array | int, size: int, temperature: float
) -> LatentInput:
    given, shift = jax.tree.map(lambda x: x[:, index], (prompts.latents, prompts.shifts))
    return drawn_latent(prompts.keys(index), size, temperature)._replace(given=given, shift=shift)


def write_stories(
    model: Network, params: Params, sampler: TokenSampler, prompts: Prompts
) -> Samples:
    """Writes the keywords and lines that `prompts` leaves open."""
    traits, (rows, count, width) = model.spec.traits, prompts.lines.shape
    max_length, ends = min(count * width, traits.max_length), prompts.lines[..., 0] == EOS
    # An open-ended plan may not end before its last given keyword.
    fewest = jnp.where(prompts.plan[..., 0] != PAD, jnp.arange(count) + 1, 1).max(1)
    per_check = model.execution.tokens_per_check

    def bound() -> Network:  # Anew in each loop's body, as Flax ties a bound module to one trace.
        return model.bind({"params": params})

    def decoder(step: Callable[..., tuple[PyTree, Array]]) -> Decoder:
        sizes = [rows] if sampler.coupled or per_check > 1 else model.step_sizes(rows)
        return Decoder(lambda *x: step(bound(), *x), sizes, per_check)

    def write_keywords(
        decoder: Decoder, constraints: SentenceConstraints, start: SamplingState
    ) -> SamplingState:
        """They are written as a short sentence is, and repeat no word that `start` holds."""
        used = jnp.pad(start.story_words, ((0, 0), (0, constraints.given.shape[1])))
        constraints = constraints._replace(
            keys=fold_in(constraints.keys, _KEYWORD), bans=prompts.bans
        )
        start = start._replace(story_words=-jnp.sort(-used))  # With the padding last.
        return write_sentence(decoder, sampler.for_keywords(), constraints, start)

    def plan_ahead(written: Samples) -> Samples:
        given, limit = jnp.pad(prompts.plan[..., 0], ((0, 0), (0, 1))), (~ends).sum(1)
        shortest = jnp.where(sampler.ends_by_itself, fewest, limit)
        constraints = SentenceConstraints((), prompts.keys(0), given, limit, shortest)
        start = SamplingState.start(bound().begin_plan(prompts.titles), BOS, given, given)
        planner = Decoder(
            lambda state, token, _: bound().plan_step(state, token), [rows], per_check
        )
        end = write_keywords(planner, constraints, start)
        return written._replace(plan=end.line[:, :-1, None], plan_scores=end.scores[:, :-1])

    def plan_inline(story: _Carry, index: Array, sentence: SentenceConstraints) -> _Carry:
        """The keyword of one sentence. An empty one ends an open-ended story."""
        plan, scores = story.written.plan, story.written.plan_scores
        given, used = with_eos(plan[:, index]), jnp.hstack([plan.reshape(rows, -1), story.words])
        may_end = sampler.ends_by_itself & (index >= fewest)
        lengths = jnp.full(rows, given.shape[1] - 1), jnp.ones(rows, int)
        constraints = SentenceConstraints(sentence.context, sentence.keys, given, *lengths, may_end)
        start = SamplingState.start(story.state, jnp.where(story.ended, PAD, EOS), given, used)
        end = write_keywords(decoder(type(model).keyword_step), constraints, start)
        keyword = jnp.where(end.line[:, :1] == EOS, end.line, without_eos(end.line))[:, :-1]
        written = story.written._replace(
            plan=plan.at[:, index].set(keyword),
            plan_scores=scores.at[:, index].set(end.scores.sum(1)),
        )
        return story._replace(state=end.state, written=written)

    def write_next(story: _Carry, index: Int[Array, ""]) -> tuple[_Carry, None]:
        latent = latent_input(prompts, index, traits.latent_size, sampler.latent_temperature)
        state, context = bound().begin_sentence(story.state, index, latent)
        now = story._replace(state=state, ended=story.ended | ends[:, index])

        given = prompts.lines[:, index]
        lengths = jnp.full(rows, sampler.max_tokens), jnp.full(rows, sampler.min_tokens)
        may_end = jnp.full(rows, sampler.ends_by_itself & (index > 0))
        constraints = SentenceConstraints(context, prompts.keys(index), given, *lengths, may_end)
        constraints = constraints._replace(bans=prompts.bans)
        if traits.plan_inline and sampler.plan:
            now = plan_inline(now, index, constraints)
            constraints = constraints._replace(keyword=without_eos(prompts.plan[:, index]))
        elif traits.plan_inline:  # The EOS that a keyword would have followed.
            now = now._replace(state=bound().step(state, jnp.full(rows, EOS), context)[0])
        written, ended = now.written, now.ended
        if traits.has_plan and sampler.plan:  # Then the plan decides.
            ended |= written.plan[:, index, 0] == EOS
            constraints = constraints._replace(may_be_empty=None)

        start = SamplingState.start(now.state, jnp.where(ended, PAD, BOS), given, story.words)
        end = write_sentence(decoder(type(model).step), sampler, constraints, start)
        overran = ~ended & bound().is_past_its_positions(end.state)
        written = written._replace(
            lines=written.lines.at[:, index].set(jnp.where(overran[:, None], PAD, end.line)),
            word_scores=written.word_scores.at[:, index].set(end.scores.sum(1)),
            is_cut=written.is_cut | (end.is_cut & ~overran),
            overran=written.overran | overran,
        )
        state = bound().end_sentence(story.state, index, end.line, end.state)
        ended |= overran | (end.line[:, 0] == EOS)
        return _Carry(state, end.story_words, ended, written), None

    scores, flags = jnp.zeros((rows, count)), jnp.zeros(rows, bool)
    written = Samples(0 * prompts.lines, prompts.plan, scores, scores, flags, flags)
    # A story's drafts share one prefill, unless each has a plan of its own. It is the last one's,
    # as the first of a coupled pair must not see an ending that the second cannot.
    share = sampler.drafts
    if traits.has_plan and not traits.plan_inline:
        written, share = plan_ahead(written), 1
    whole = StoryBatch(prompts.titles, prompts.lines, written.plan)
    given = jax.tree.map(lambda x: x[share - 1 :: share], whole)
    state = jax.tree.map(lambda x: x.repeat(share, 0), bound().begin_story(given, max_length))
    words = jnp.zeros((rows, max_length), jnp.int32)
    start = _Carry(state, words, prompts.titles[:, 0] == PAD, written)
    end, _ = lax.scan(write_next, start, jnp.arange(count))
    return end.written._replace(summary=bound().summary(end.state))
