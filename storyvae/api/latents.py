"""The methods of `StoryModel` that work in the latent space."""

from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np
from jaxtyping import Float

from storyvae.api.writing import DecodingOptions, WritingMethods, as_story
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.probing.scorer import score_stories
from storyvae.probing.scores import Latents, StoryScores
from storyvae.sampling.encoding import EncodedStory
from storyvae.spec.checks import MAX_SENTENCES


class LatentMethods(WritingMethods):
    def encode(self, story: Story | str) -> Latents:
        """Each sentence's posterior, q(z | sentence, context)."""
        return self._scores(story).posterior

    def prior(self, story: Story | str) -> Latents:
        """Each sentence's prior, p(z | context), where the context is what precedes it."""
        return self._scores(story).prior

    def decode(
        self,
        title: str,
        latents: Float[np.ndarray, "S Z"],
        *,
        keywords: Sequence[str] = (),
        seed: int = 0,
        **options: Unpack[DecodingOptions],
    ) -> Story:
        """Writes a sentence from each row of `latents`. The title may be empty."""
        z, size = np.asarray(latents, float), self._latent_size()
        if z.shape[1:] != (size,) or not 0 < len(z) <= MAX_SENTENCES:
            raise UserError(f"latents has the shape {z.shape}; give (sentences, {size}).")
        ids = self._encode.title(title)
        given = EncodedStory(
            ids, [[]] * len(z), self._plan(keywords) or self._encode.plan_of(ids, [])
        )
        return self._fill(Story(title=title, sentences=()), given, z, seed, options)

    def interpolate(
        self,
        start: Story | str,
        end: Story | str,
        at: float = 0.5,
        *,
        seed: int = 0,
        **options: Unpack[DecodingOptions],
    ) -> Story:
        """Decodes the point `at`, from 0 to 1, on the line between two stories' posterior means.

        The title and the plan are those of the nearer story.
        """
        a, b = self.encode(start).mean, self.encode(end).mean
        if len(a) != len(b):
            raise UserError(f"the stories have {len(a)} and {len(b)} sentences; make them equal.")
        return self._anew(start if at <= 0.5 else end, a + at * (b - a), seed, options)

    def direction(
        self, toward: Iterable[Story | str], away: Iterable[Story | str]
    ) -> Float[np.ndarray, " Z"]:
        """From the mean z of the sentences in `away` to that of the sentences in `toward`."""

        def centre(group: Iterable[Story | str]) -> Float[np.ndarray, " Z"]:
            if isinstance(group, str | Story) or not (members := list(group)):
                raise UserError("direction takes two lists, each with at least one sentence.")
            each = map(self._scores, members)
            return np.concatenate([s.posterior.mean - s.prior.mean for s in each]).mean(0)

        return centre(toward) - centre(away)

    def move(
        self,
        story: Story | str,
        direction: Float[np.ndarray, "*S Z"],
        amount: float = 1.0,
        *,
        seed: int = 0,
        **options: Unpack[DecodingOptions],
    ) -> Story:
        """Decodes a story's posterior means plus `amount` times one direction, or one for each."""
        z, shape = self.encode(story).mean, np.shape(direction)
        if shape not in (z.shape, z.shape[1:]):
            raise UserError(f"direction has the shape {shape}; give {z.shape[1:]} or {z.shape}.")
        return self._anew(story, z + amount * np.asarray(direction), seed, options)

    def _scores(self, story: Story | str) -> StoryScores:
        self._latent_size()
        return next(score_stories(self._generator, [self._encode(as_story(story))]))

    def _latent_size(self) -> int:
        if not self._description.spec.traits.latent_size:
            raise UserError("this model has no latent; load a CVAE preset, such as cvae_cache.")
        return self._description.spec.traits.latent_size

    def _anew(
        self, story: Story | str, z: np.ndarray, seed: int, options: DecodingOptions
    ) -> Story:
        given = self._encode(story := as_story(story))
        return self._fill(story, given._replace(lines=[[]] * len(z)), z, seed, options)
