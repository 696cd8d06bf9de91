"""The sampler: a scan over sentences that carries the cache, around a loop over words.

It is one compiled program with no host round trip. Randomness is addressed by (seed, example,
sample, sentence, position), so a story does not depend on the batch that it is written in.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from storyvae.models.cache import Cache, advance
from storyvae.models.writer import Context, Writer
from storyvae.runtime import devices
from storyvae.sampling.choice import Chooser
from storyvae.types import BOS, EOS, PAD, Params

_SMALLEST_STAGE, _MOST_STAGES = 8, 4


class Prompts(NamedTuple):
    titles: Int[Array, "B T"]  # T is over `max_tokens`. An absent title gets no story.
    addresses: Int[Array, "B 3"]  # Seed, example, sample.


class _Story(NamedTuple):
    """Carried from sentence to sentence."""

    previous: Int[Array, "B T"]
    cache: Cache
    words: Int[Array, "B W"]  # The whole story so far, for n-gram blocking.


class _Sentence(NamedTuple):
    """Carried from word to word."""

    state: Float[Array, "B H"]
    word: Int[Array, " B"]
    done: Bool[Array, " B"]
    line: Int[Array, "B T"]
    story_words: Int[Array, "B W"]


def sentence_keys(addresses: Int[Array, "B 3"], sentence: Int[Array, ""] | int) -> PRNGKeyArray:
    def key(address: Array) -> PRNGKeyArray:
        return functools.reduce(
            jax.random.fold_in, (address[1], address[2], sentence), jax.random.key(address[0])
        )

    return jax.vmap(key)(addresses)


def latent_noise(keys: PRNGKeyArray, size: int) -> Float[Array, "B Z"]:
    return jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, 0), (size,)))(keys)


def write_stories(
    writer: Writer, sentences: int, params: Params, choose: Chooser, prompts: Prompts
) -> Int[Array, "B S T"]:
    """Writes `sentences` lines for each title."""
    stories, spec = len(prompts.titles), writer.spec

    def write_next(story: _Story, index: Int[Array, ""]) -> tuple[_Story, Int[Array, "B T"]]:
        keys = sentence_keys(prompts.addresses, index)
        noise = choose.latent_temperature * latent_noise(keys, spec.latent_size)
        state, context = writer.bind({"params": params}).begin(story.previous, story.cache, noise)
        absent = story.previous[:, 0] == PAD
        start = _Sentence(
            state, jnp.full(stories, BOS), absent, jnp.zeros_like(story.previous), story.words
        )
        line, words = _write_sentence(writer, params, choose, start, context, keys)
        return _Story(line, advance(story.cache, story.previous, index, spec), words), line

    no_words = jnp.zeros((stories, sentences * choose.max_tokens), jnp.int32)
    start = _Story(prompts.titles, Cache.empty(stories, spec.cache_size), no_words)
    return lax.scan(write_next, start, jnp.arange(sentences))[1].swapaxes(0, 1)


def _write_sentence(
    writer: Writer,
    params: Params,
    choose: Chooser,
    start: _Sentence,
    context: Context,
    keys: PRNGKeyArray,
) -> tuple[Int[Array, "B T"], Int[Array, "B W"]]:
    """Writes in stages. When half the rows are done, the rest go on in a batch half the size."""
    model = writer.bind({"params": params})
    cell, output = model.cell(), model.output

    def write_word(
        context: Context, keys: PRNGKeyArray, carry: tuple[Array, _Sentence]
    ) -> tuple[Array, _Sentence]:
        t, now = carry
        state = cell(now.state, model.embed(now.word), context)
        word_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, t + 1)
        word = choose(
            output.logits(state, writer.execution.precision), word_keys, now.story_words, t
        )
        word = jnp.where(now.done, PAD, word)
        done = now.done | (word == EOS)
        ends = jnp.arange(len(word)), (now.story_words != PAD).sum(1)
        story_words = now.story_words.at[ends].set(jnp.where(done, PAD, word))
        return t + 1, _Sentence(state, word, done, now.line.at[:, t].set(word), story_words)

    def goes_on(next_size: int, carry: tuple[Array, _Sentence]) -> Bool[Array, ""]:
        t, now = carry
        return (t < choose.max_tokens) & ((~now.done).sum() > next_size)

    t, whole = jnp.asarray(0), start
    sizes = _stage_sizes(len(start.done))
    for size, next_size in zip(sizes, [*sizes[1:], 0], strict=True):
        rows = slice(None) if size == sizes[0] else jnp.argsort(whole.done, stable=True)[:size]
        part, *fixed = jax.tree.map(lambda x, rows=rows: x[rows], (whole, context, keys))
        step = functools.partial(write_word, *fixed)
        t, part = lax.while_loop(functools.partial(goes_on, next_size), step, (t, part))
        whole = jax.tree.map(lambda x, new, rows=rows: x.at[rows].set(new), whole, part)
    return whole.line.at[:, choose.max_tokens].set(
        jnp.where(whole.done, PAD, EOS)
    ), whole.story_words


def _stage_sizes(rows: int) -> list[int]:
    return [rows >> i for i in range(_MOST_STAGES) if i == 0 or rows >> i >= _SMALLEST_STAGE]


@functools.cache
def make_sampler(
    writer: Writer, sentences: int
) -> Callable[[tuple[Params, Chooser], Prompts], Array]:
    """Compiles ((params, chooser), prompts) -> lines, with the prompts sharded over devices."""

    def sample(shared: tuple[Params, Chooser], prompts: Prompts) -> Int[Array, "B S T"]:
        return write_stories(writer, sentences, *shared, prompts)

    return devices.data_parallel(sample, same_result=False)
