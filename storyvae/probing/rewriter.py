"""Writing the gaps of stories whose other sentences, keywords and latents are given."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from storyvae.probing.batching import batches, padded_count
from storyvae.runtime import devices
from storyvae.sampling.encoding import EncodedStory
from storyvae.sampling.generator import Generator
from storyvae.sampling.prompts import pack
from storyvae.sampling.sampler import write_stories
from storyvae.sampling.token_sampler import TokenSampler
from storyvae.spec.decoding import Decoding
from storyvae.types import EOS, PAD

_SENTENCES_AT_ONCE = 640
_SAMPLE = 1  # `generate` writes sample 0, and a redrawn sentence must not get the same z.
_write = devices.jit_for_model(write_stories)


def fill_gaps(
    generator: Generator,
    stories: Sequence[EncodedStory],
    latents: Sequence[Float[np.ndarray, "S Z"]] | None,
    decoding: Decoding,
    seed: int,
    **settings: Any,
) -> Iterator[EncodedStory]:
    """A gap is an empty line or keyword, or NaN in a latent.

    `settings` change the `TokenSampler`. If it is coupled, the stories come in pairs.
    """
    spec, tokenizer, *_ = generator.description
    sampler = dataclasses.replace(TokenSampler.of(decoding, tokenizer), **settings)
    counts = [padded_count(len(story.lines), generator.description) for story in stories]
    at_once = min(_SENTENCES_AT_ONCE, spec.traits.batch_tokens // (decoding.max_tokens + 1))
    for run, size in batches(counts, at_once, 1 + sampler.coupled):
        some, count = stories[run], counts[run.start]
        ended = [s._replace(lines=[*s.lines, *[[EOS]] * (count - len(s.lines))]) for s in some]
        indices = [(seed, i, _SAMPLE) for i in range(run.start, run.stop)]
        prompts = pack(generator.description, ended, indices, size, count, decoding.max_tokens)
        given = np.full((size, count, spec.traits.latent_size), np.nan, np.float32)
        for i, z in enumerate(latents[run] if latents else ()):
            given[i, : len(z)] = z
        prompts = prompts._replace(latents=given)  # type: ignore[arg-type]
        written = _write(generator.model, generator.params, sampler, prompts)
        for story, *parts in zip(some, *jax.device_get(written), strict=False):
            lines, keywords = (
                [x[x != PAD].tolist() for x in part[: len(story.lines)]] for part in parts
            )
            yield EncodedStory(story.title, lines, keywords)


def fill_best(
    generator: Generator, stories: Sequence[EncodedStory], decoding: Decoding, seed: int
) -> list[EncodedStory]:
    """The best of `decoding.best_of` drafts of each story's gaps."""
    given = [story for story in stories for _ in range(decoding.best_of)]
    drafts = list(fill_gaps(generator, given, None, decoding, seed))
    if decoding.best_of == 1 or not drafts:
        return drafts
    return [drafts[i] for i in generator.reranker.best(given, drafts, decoding.best_of)]
