"""The sampler: a plan, then a scan over sentences that carries the cache or the history.

It is one compiled program with no host round trip. Randomness is addressed by (seed, example,
sample, sentence, position), so a story does not depend on the batch that it is written in.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from storyvae.models.build import Model
from storyvae.runtime import devices
from storyvae.sampling.choice import Chooser
from storyvae.sampling.sentence import Brief, Decoder, Draft, write_sentence
from storyvae.spec import MAX_LINE_TOKENS, ConvSpec
from storyvae.types import BOS, EOS, PAD, Params, PyTree

_LATENT, _KEYWORD = 0, MAX_LINE_TOKENS + 2  # A sentence's words take the numbers between.


class Prompts(NamedTuple):
    titles: Int[Array, "B T"]  # T is over `max_tokens`. An absent title gets no story.
    addresses: Int[Array, "B 3"]  # Seed, example, sample.
    lines: Int[Array, "B S T"]  # Sentences that are given. The padding is to be written.
    plan: Int[Array, "B S"]  # Likewise for keywords.
    latents: Float[Array, "B S Z"] | None = None  # And for z, whose gaps are NaN.


class Written(NamedTuple):
    lines: Int[Array, "B S T"]  # After the end of a story: EOS alone, or padding.
    plan: Int[Array, "B S"]


class _Story(NamedTuple):
    """Carried from sentence to sentence."""

    progress: PyTree  # The model's: its cache, history or decoder state.
    words: Int[Array, "B W"]
    ended: Bool[Array, " B"]


def sentence_keys(addresses: Int[Array, "B 3"], sentence: Int[Array, ""] | int) -> PRNGKeyArray:
    def key(address: Array) -> PRNGKeyArray:
        return functools.reduce(
            jax.random.fold_in, (address[1], address[2], sentence), jax.random.key(address[0])
        )

    return jax.vmap(key)(addresses)


def latent_noise(keys: PRNGKeyArray, size: int) -> Float[Array, "B Z"]:
    return jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, _LATENT), (size,)))(keys)


def write_plans(model: Model, params: Params, choose: Chooser, prompts: Prompts) -> Array:
    """Fills the gaps in each plan, without repeats. EOS ends the plan of an open-ended story."""
    count = prompts.plan.shape[1]
    last_given = jnp.where(prompts.plan != PAD, jnp.arange(count), 0).max(1)

    def next_keyword(index: Int[Array, ""], carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        state, plan = carry
        before = jnp.where(index > 0, plan[:, index - 1], BOS)
        state, logits = model.bind({"params": params}).plan_step(state, before)
        keys = sentence_keys(prompts.addresses, index)
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, _KEYWORD)
        may_end = choose.ends_by_itself & (index > last_given)
        word = choose.keyword(logits, keys, plan, may_end)
        word = jnp.where((before == EOS) | (before == PAD), PAD, word)
        return state, plan.at[:, index].set(jnp.where(plan[:, index] == PAD, word, plan[:, index]))

    start = model.bind({"params": params}).begin_plan(prompts.titles), prompts.plan
    return lax.fori_loop(0, count, next_keyword, start)[1]


def write_stories(model: Model, params: Params, choose: Chooser, prompts: Prompts) -> Written:
    """Writes the lines that `prompts` leaves open."""
    spec, (rows, count, width) = model.spec, prompts.lines.shape
    room = min(count * width, spec.positions) if isinstance(spec, ConvSpec) else count * width
    plan = write_plans(model, params, choose, prompts) if spec.planner else prompts.plan

    def step(state: PyTree, word: Array, context: PyTree) -> tuple[PyTree, Float[Array, "B V"]]:
        bound: Any = model.bind({"params": params})  # Each model reads its own kind of features.
        state, features = bound.step(state, word, context)
        return state, bound.logits(features)

    def write_next(story: _Story, index: Int[Array, ""]) -> tuple[_Story, Int[Array, "B T"]]:
        bound, keys = model.bind({"params": params}), sentence_keys(prompts.addresses, index)
        noise = choose.latent_temperature * latent_noise(keys, spec.latent_size)
        z = None if prompts.latents is None else prompts.latents[:, index]
        state, context = bound.begin_sentence(story.progress, index, noise, z)

        given, left = prompts.lines[:, index], room - (story.words != PAD).sum(1) - index - 1
        limit = jnp.minimum(choose.max_tokens, left)
        limit = jnp.where(given[:, 0] != PAD, (given != PAD).sum(1) - 1, limit)
        ended = story.ended | (limit < 1)
        may_end = choose.ends_by_itself & (index > 0)
        if spec.planner:  # Then the plan decides.
            ended, may_end = ended | (plan[:, index] == EOS), jnp.asarray(False)

        brief = Brief(context, keys, given, limit, jnp.full(rows, may_end))
        start = Draft(state, jnp.where(ended, PAD, BOS), jnp.zeros_like(given), story.words)
        end = write_sentence(Decoder(step, spec.one_pass), choose, brief, start)
        progress = bound.end_sentence(story.progress, index, end.line, end.state)
        return _Story(progress, end.story_words, ended | (end.line[:, 0] == EOS)), end.line

    progress = model.bind({"params": params}).begin_story(prompts.titles, plan, room)
    start = _Story(progress, jnp.zeros((rows, room), jnp.int32), prompts.titles[:, 0] == PAD)
    return Written(lax.scan(write_next, start, jnp.arange(count))[1].swapaxes(0, 1), plan)


@functools.cache
def make_sampler(model: Model) -> Callable[[tuple[Params, Chooser], Prompts], Written]:
    """Compiles ((params, chooser), prompts) -> stories, with the prompts sharded over devices."""

    def sample(shared: tuple[Params, Chooser], prompts: Prompts) -> Written:
        return write_stories(model, *shared, prompts)

    return devices.data_parallel(sample, same_result=False)
