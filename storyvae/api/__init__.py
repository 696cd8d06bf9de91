"""The Python interface."""

import os
from collections.abc import Iterable
from typing import Any, Unpack

import jax

from storyvae.api.arguments import GenerateOptions, StoryLike, as_stories, one_or_all
from storyvae.api.latents import LatentMethods
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.probing.scorer import score_stories
from storyvae.probing.scores import Latents, Score
from storyvae.probing.trace import SentenceTrace, Trace, trace_story
from storyvae.sampling.generator import Generator
from storyvae.spec.checks import MAX_DRAWS
from storyvae.spec.decoding import Request, check_kind
from storyvae.spec.execution import Execution
from storyvae.storage.directions import Directions
from storyvae.storage.model_folder import SHIPPED_MODEL, folder_of, read_model

__all__ = ["Latents", "Score", "SentenceTrace", "Story", "StoryModel", "Trace", "load"]


class StoryModel(LatentMethods):
    """A trained model. `storyvae.load` makes one.

    Where a method takes a story, plain text stands for one with no title. Sentences count from 0.
    `fill`, `score` and the methods on latents also take lists, and run in batches.
    Given latents decode to their likeliest words, unless `temperature` or `decoding` is named.
    """

    def score(
        self, story: StoryLike | Iterable[StoryLike], *, draws: int = 20, seed: int = 0
    ) -> Any:
        """A `Score`: how likely the story is under its title, from `draws` of each sentence's z."""
        check_kind("draws", draws, int)
        if not 0 < draws <= MAX_DRAWS:
            raise UserError(f"draws is {draws}; give a number from 1 to {MAX_DRAWS}.")
        stories = [*map(self._encode, as_stories(story))]
        scores = score_stories(self._generator, stories, draws, Request(seed=seed).seed)
        return one_or_all(story, [Score(s.weighted, s.bound, s.kl, s.tokens) for s in scores])

    def trace(self, title: str, *, seed: int = 0, **options: Unpack[GenerateOptions]) -> Trace:
        """The story that `generate` writes, with each word's attention, cache and gate."""
        (row,), request = self._request([title], seed, 1, 1, options)
        return trace_story(self._generator, row, request)


def load(path: str | os.PathLike[str] | None = None, *, precision: str = "float32") -> StoryModel:
    """Opens "smol-360m", "smol-1.7b", "hf://OWNER/NAME", an export, or a workdir.

    The first two download their base once. The default is the embedded model, which needs nothing.
    """
    execution = Execution.for_platform(jax.default_backend(), precision)
    if not isinstance(path, str | os.PathLike | None):
        raise UserError(f"path is {path!r:.40}; give a model's name or folder.")
    folder = folder_of(SHIPPED_MODEL if path is None else os.path.expanduser(path))
    description, params, _ = read_model(folder)
    return StoryModel(Generator(description, params, execution), Directions(folder, params))
