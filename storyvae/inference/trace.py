"""Replays a written story, and records where the decoder looked for each word."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from storyvae.data.readers import Row
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.inference.generation import Generation
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.sampler import Prompts, latent_input
from storyvae.inference.writer import as_prompts, write_all
from storyvae.models.batch import StoryBatch, decoder_inputs
from storyvae.models.interface import AttentionWeights, Network
from storyvae.types import PAD, Params, PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class SentenceTrace:
    """How one sentence was written. Row t of an array belongs to `words[t]`.

    A part that the model lacks is None. `</s>` is the end of a line.
    """

    words: tuple[str, ...]
    source: tuple[str, ...]  # What the encoder read: the line before, the history or the title.
    cache: tuple[str, ...]  # Oldest first.
    attention: Float[np.ndarray, "words source"] | None
    cache_attention: Float[np.ndarray, "words cache"] | None
    gate: Float[np.ndarray, "words C"] | None  # 1 passes the source's read, and 0 the cache's.


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    story: Story
    sentences: tuple[SentenceTrace, ...]


def _replay(
    model: Network, params: Params, temperature: float, written: Prompts
) -> AttentionWeights:
    """The attention weights of each word, as [S, T, B, ...]."""

    def sentence(story: PyTree, index: Int[Array, ""]) -> tuple[PyTree, AttentionWeights]:
        def word(state: PyTree, before: Int[Array, " B"]) -> tuple[PyTree, AttentionWeights]:
            bound = model.bind({"params": params})
            return bound.step(state, before, context)[0], bound.attention_weights(
                story, state, context
            )

        bound, line = model.bind({"params": params}), written.lines[:, index]
        latent = latent_input(written, index, model.spec.traits.latent_size, temperature)
        state, context = bound.begin_sentence(story, index, latent)
        state, weights = lax.scan(word, state, decoder_inputs(line).T)
        return bound.end_sentence(story, index, line, state), weights

    given = StoryBatch(written.titles, written.lines, written.plan)
    start = model.bind({"params": params}).begin_story(given, 1)
    return lax.scan(sentence, start, jnp.arange(written.lines.shape[1]))[1]


def trace_story(model: LoadedModel, generation: Generation, row: Row) -> Trace:
    """Writes a story, and replays it with the same keys, so that each z is drawn as it was."""
    if (sampler := generation.sampler).drafts > 1:
        raise UserError("a trace follows one draft; pass best_of=1.")
    (ids,) = write_all(model, [prompt := generation.prompt(row, 0, 0)], sampler)
    written = as_prompts(
        model.description, [prompt._replace(story=ids)], sampler, jax.device_count()
    )
    found = model.placed(model.writing).run(_replay, sampler.latent_temperature, written)
    story, found = generation.story(ids, row, 0, 0), jax.tree.map(lambda x: np.array(x)[0], found)

    def sentence(i: int) -> SentenceTrace:
        lines = written.lines[0, i], found.source_tokens[i, 0, 0], found.cache_tokens[i, 0, 0]
        tokens = model.description.tokenizer.tokens
        words, source, cache = (tuple(tokens[x] for x in line if x != PAD) for line in lines)
        arrays = (
            None if x is None else x[i, : len(words), 0, :width]
            for x, width in zip(found[2:], (len(source), len(cache), None), strict=True)
        )
        return SentenceTrace(words, source, cache, *arrays)

    return Trace(story, tuple(map(sentence, range(len(story.sentences)))))
