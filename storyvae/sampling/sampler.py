"""The sampler: a plan, then a scan over sentences that carries the cache or the history.

It is one compiled program with no host round trip.
Each random key is derived from (seed, example, sample, sentence, position), so a story does not
depend on the batch that it is written in.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

from storyvae.models.batch import StoryBatch, lengths_of, with_eos, without_eos
from storyvae.models.interface import Network
from storyvae.models.parts.latent import LatentInput
from storyvae.runtime import devices
from storyvae.sampling.sentence import Decoder, SamplingState, SentenceConstraints, write_sentence
from storyvae.sampling.token_sampler import TokenSampler
from storyvae.spec.checks import MAX_LINE_TOKENS
from storyvae.types import BOS, EOS, PAD, Params, PyTree

_LATENT, _KEYWORD = 0, MAX_LINE_TOKENS + 2  # A sentence's words take the numbers between.


class Prompts(NamedTuple):
    titles: Int[Array, "B T"]  # T is over `max_tokens`. An absent title gets no story.
    rng_indices: Int[Array, "B 3"]  # Seed, example, sample.
    lines: Int[Array, "B S T"]  # Sentences that are given. The padding is to be written.
    plan: Int[Array, "B S K"]  # Likewise for keywords.
    latents: Float[Array, "B S Z"] | None = None  # And for z, whose gaps are NaN.
    shifts: Float[Array, "B S Z"] | None = None  # Added to each z that is drawn.


class Samples(NamedTuple):
    lines: Int[Array, "B S T"]  # After the end of a story: EOS alone, or padding.
    plan: Int[Array, "B S K"]


class _Carry(NamedTuple):
    """Carried from sentence to sentence."""

    state: PyTree  # The model's: its cache, history or decoder state.
    words: Int[Array, "B W"]
    ended: Bool[Array, " B"]
    plan: Int[Array, "B S K"]


def sentence_keys(
    rng_indices: Int[Array, "B 3"], sentence: Int[Array, ""] | int
) -> Key[Array, " B"]:
    def key(rng_index: Array) -> PRNGKeyArray:
        return functools.reduce(
            jax.random.fold_in, (rng_index[1], rng_index[2], sentence), jax.random.key(rng_index[0])
        )

    return jax.vmap(key)(rng_indices)


def latent_input(
    prompts: Prompts, index: Array | int, size: int, temperature: float
) -> LatentInput:
    keys = sentence_keys(prompts.rng_indices, index)
    own = jax.vmap(jax.random.fold_in, (0, None))(keys, _LATENT)
    noise = temperature * jax.vmap(lambda key: jax.random.normal(key, (size,)))(own)
    given = jax.tree.map(lambda x: x[:, index], (prompts.latents, prompts.shifts))
    return LatentInput(noise, own, *given)


def _last_given(prompts: Prompts) -> Int[Array, " B"]:
    """The index of the last keyword that is given, before which a plan may not end."""
    return jnp.where(prompts.plan[..., 0] != PAD, jnp.arange(prompts.plan.shape[1]), 0).max(1)


def write_plans(model: Network, params: Params, sampler: TokenSampler, prompts: Prompts) -> Array:
    """Fills the gaps in each plan, without repeats. EOS ends the plan of an open-ended story."""
    given, count = prompts.plan[..., 0], prompts.plan.shape[1]

    def next_keyword(index: Int[Array, ""], carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        state, plan = carry
        before = jnp.where(index > 0, plan[:, index - 1], BOS)
        state, logits = model.bind({"params": params}).plan_step(state, before)
        keys = sentence_keys(prompts.rng_indices, index)
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, _KEYWORD)
        may_end = sampler.ends_by_itself & (index > _last_given(prompts))
        word = sampler.keyword(logits, keys, plan, may_end)
        word = jnp.where((before == EOS) | (before == PAD), PAD, word)
        return state, plan.at[:, index].set(jnp.where(plan[:, index] == PAD, word, plan[:, index]))

    start = model.bind({"params": params}).begin_plan(prompts.titles), given
    return lax.fori_loop(0, count, next_keyword, start)[1][..., None]


def write_stories(
    model: Network, params: Params, sampler: TokenSampler, prompts: Prompts
) -> Samples:
    """Writes the lines that `prompts` leaves open."""
    traits, (rows, count, width) = model.spec.traits, prompts.lines.shape
    max_length = min(count * width, traits.max_length)
    plans_ahead = traits.has_plan and not traits.plan_inline
    plan = write_plans(model, params, sampler, prompts) if plans_ahead else prompts.plan

    def bound() -> Network:  # Anew in each loop's body, as Flax ties a bound module to one trace.
        return model.bind({"params": params})

    def decoder(step: Callable[..., tuple[PyTree, Array]]) -> Decoder:
        reads_all = traits.one_pass or traits.has_kv_cache or sampler.coupled
        # Each size compiles the step again, and a pretrained decoder's is large.
        factors = () if sampler.coupled else (4,) if traits.has_kv_cache else (2, 4, 8)
        return Decoder(lambda *x: step(bound(), *x), reads_all, factors)

    def write_keyword(story: _Carry, index: Array, sentence: SentenceConstraints) -> _Carry:
        """It is written as a short sentence is. An empty one ends an open-ended story."""
        given, earlier = with_eos(story.plan[:, index]), story.plan.reshape(rows, -1)
        constraints = sentence._replace(
            keys=jax.vmap(jax.random.fold_in, (0, None))(sentence.keys, _KEYWORD),
            may_be_empty=sentence.may_be_empty & (index > _last_given(prompts)),
            given=given,
            limit=jnp.where(given[:, 0] != PAD, lengths_of(given) - 1, given.shape[1] - 1),
        )
        used = -jnp.sort(-jnp.concatenate([earlier, story.words], 1))  # With the padding last.
        start = SamplingState(
            story.state, jnp.where(story.ended, PAD, EOS), jnp.zeros_like(given), used
        )
        end = write_sentence(
            decoder(type(model).keyword_step), sampler.for_keywords(), constraints, start
        )
        keyword = jnp.where(end.line[:, :1] == EOS, end.line, without_eos(end.line))[:, :-1]
        return story._replace(state=end.state, plan=story.plan.at[:, index].set(keyword))

    def write_next(story: _Carry, index: Int[Array, ""]) -> tuple[_Carry, Int[Array, "B T"]]:
        latent = latent_input(prompts, index, traits.latent_size, sampler.latent_temperature)
        latent = latent._replace(guidance=sampler.guidance)
        state, context = bound().begin_sentence(story.state, index, latent)

        given, left = prompts.lines[:, index], max_length - lengths_of(story.words) - index - 1
        limit = jnp.minimum(sampler.max_tokens, left)
        limit = jnp.where(given[:, 0] != PAD, lengths_of(given) - 1, limit)
        may_end = jnp.full(rows, sampler.ends_by_itself & (index > 0))
        keys = sentence_keys(prompts.rng_indices, index)
        constraints = SentenceConstraints(context, keys, given, limit, may_end)
        now = story._replace(state=state, ended=story.ended | (limit < 1))
        if traits.plan_inline and sampler.plan:
            now = write_keyword(now, index, constraints)
            constraints = constraints._replace(keyword=without_eos(prompts.plan[:, index]))
        elif traits.plan_inline:  # The EOS that a keyword would have followed.
            now = now._replace(state=bound().step(state, jnp.full(rows, EOS), context)[0])
        ended = now.ended
        if traits.has_plan and sampler.plan:  # Then the plan decides.
            ended |= now.plan[:, index, 0] == EOS
            constraints = constraints._replace(may_be_empty=jnp.zeros(rows, bool))

        start = SamplingState(
            now.state, jnp.where(ended, PAD, BOS), jnp.zeros_like(given), story.words
        )
        end = write_sentence(decoder(type(model).step), sampler, constraints, start)
        state = bound().end_sentence(story.state, index, end.line, end.state)
        return _Carry(state, end.story_words, ended | (end.line[:, 0] == EOS), now.plan), end.line

    # The first of a coupled pair must not see its own ending, as the second cannot.
    known = prompts.lines[1::2].repeat(2, 0) if sampler.coupled else prompts.lines
    state = bound().begin_story(StoryBatch(prompts.titles, known, plan), max_length)
    start = _Carry(
        state, jnp.zeros((rows, max_length), jnp.int32), prompts.titles[:, 0] == PAD, plan
    )
    end, lines = lax.scan(write_next, start, jnp.arange(count))
    return Samples(lines.swapaxes(0, 1), end.plan)


@functools.cache
def make_sampler(model: Network) -> Callable[[tuple[Params, TokenSampler], Prompts], Samples]:
    """Compiles ((params, sampler), prompts) -> stories, with the prompts sharded."""

    def sample(shared: tuple[Params, TokenSampler], prompts: Prompts) -> Samples:
        return write_stories(model, *shared, prompts)

    return devices.data_parallel(sample, same_result=False)
