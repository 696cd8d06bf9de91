"""Replays a written story, and records where the decoder looked for each word."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from storyvae.data.stories import Story
from storyvae.models.decoder import Glance
from storyvae.models.folder import Description
from storyvae.models.forcing import decoder_inputs
from storyvae.models.past import Past
from storyvae.models.writer import Place, Progress, Writer
from storyvae.sampling.sampler import Prompts, latent_noise, sentence_keys
from storyvae.types import PAD, Params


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


@functools.partial(jax.jit, static_argnums=0)
def _replay(
    model: Writer, params: Params, latent_temperature: float, written: Prompts
) -> tuple[Past, Glance]:
    """The past of each sentence, [S, B, ...], and the glance of each word, [S, T, B, ...]."""

    def sentence(progress: Progress, index: Int[Array, ""]) -> tuple[Progress, tuple[Past, Glance]]:
        def word(state: Place, before: Int[Array, " B"]) -> tuple[Place, Glance]:
            bound = model.bind({"params": params})
            return bound.step(state, before, context)[0], bound.glance(state, context)

        bound, line = model.bind({"params": params}), written.lines[:, index]
        noise = latent_noise(sentence_keys(written.addresses, index), model.spec.latent_size)
        state, context = bound.begin_sentence(progress, index, latent_temperature * noise)
        state, glances = lax.scan(word, state, decoder_inputs(line).T)
        return bound.end_sentence(progress, index, line, state), (progress.past, glances)

    start = model.bind({"params": params}).begin_story(written.titles, written.plan, 0)
    return lax.scan(sentence, start, jnp.arange(written.lines.shape[1]))[1]


def trace(
    description: Description,
    model: Writer,
    params: Params,
    latent_temperature: float,
    written: Prompts,
    story: Story,
) -> Trace:
    """`written` holds the one story, with its address, so each z is drawn again as it was."""
    pasts, glances = jax.device_get(_replay(model, params, float(latent_temperature), written))

    def spelled(line: Int[np.ndarray, " T"]) -> tuple[str, ...]:
        return tuple(description.vocabulary.words[i] for i in line if i != PAD)

    def sentence(i: int) -> SentenceTrace:
        lines = np.asarray(written.lines[0, i]), pasts.source[i, 0], pasts.cache[i, 0]
        words, source, cache = map(spelled, lines)
        arrays = (
            None if x is None else x[i, : len(words), 0, :width]
            for x, width in zip(glances, (len(source), len(cache), None), strict=True)
        )
        return SentenceTrace(words, source, cache, *arrays)

    return Trace(story, tuple(map(sentence, range(len(story.sentences)))))
