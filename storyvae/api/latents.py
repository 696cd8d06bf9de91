"""The methods of `StoryModel` that work in the latent space."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from storyvae.api.arguments import (
    DecodingOptions,
    StoryLike,
    as_index,
    as_list,
    as_numbers,
    as_stories,
    as_texts,
    one_or_all,
)
from storyvae.api.writing import WritingMethods
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.probing.rewriter import fill_gaps
from storyvae.probing.scorer import score_stories
from storyvae.probing.scores import StoryScores
from storyvae.sampling.encoding import EncodedStory
from storyvae.spec.checks import MAX_LINE_TOKENS, MAX_SENTENCES

_MOVE_TEMPERATURE = 0.5
_GUIDANCE = 1.5  # Training's z is half noise, and a mean has none. More breaks the grammar.
_COUPLED_OPTIONS = {"temperature", "min_tokens", "max_tokens"}


class LatentMethods(WritingMethods):
    def encode(self, story: StoryLike | Iterable[StoryLike]) -> Any:
        """`Latents`: each sentence's posterior, q(z | sentence, context)."""
        return one_or_all(story, [s.posterior for s in self._scores(as_stories(story))])

    def prior(self, story: StoryLike | Iterable[StoryLike]) -> Any:
        """`Latents`: each sentence's prior, p(z | what precedes it)."""
        return one_or_all(story, [s.prior for s in self._scores(as_stories(story))])

    def decode(
        self,
        title: str | Iterable[str],
        latents: Any,
        *,
        keywords: Sequence[str] = (),
        seed: int = 0,
        **options: Unpack[DecodingOptions],
    ) -> Any:
        """Writes a sentence from each row of `latents`, an array or `Latents`.

        The title may be empty. A list of titles takes a list of latents.
        """
        titles = [title] if isinstance(title, str) else as_texts("titles", title)
        each = [latents] if isinstance(title, str) else as_list("latents", latents)
        zs, size, given = [as_numbers("a latent", z) for z in each], self._latent_size(), []
        if len(titles) != len(zs):
            raise UserError(f"there are {len(titles)} titles for {len(zs)} latents; pair them.")
        for ids, z in zip(map(self._encode.title, titles), zs, strict=True):
            if z.shape[1:] != (size,) or not 0 < len(z) <= MAX_SENTENCES:
                raise UserError(f"latents has the shape {z.shape}; give (sentences, {size}).")
            plan = self._plan(keywords) or self._encode.plan_of(ids, [])
            given.append(EncodedStory(ids, [[]] * len(z), plan))
        stories = [Story(title=x, sentences=()) for x in titles]
        return one_or_all(title, self._decode(stories, given, zs, seed, options))

    def interpolate(
        self,
        start: StoryLike | Iterable[StoryLike],
        end: StoryLike | Iterable[StoryLike],
        at: float | Sequence[float] = 0.5,
        *,
        seed: int = 0,
        **options: Unpack[DecodingOptions],
    ) -> Any:
        """Decodes the point `at`, or each point, on the line between two stories' posterior means.

        The result has the nearer story's title. A model whose z is too small to hold a sentence
        also writes from that story's title and plan. A pretrained one writes its own plan, and
        reads only a title that both stories share.
        """
        starts, ends, points = as_stories(start), as_stories(end), as_numbers("at", at)
        if len(starts) != len(ends) or not points.size:
            raise UserError("interpolate takes as many ends as starts, and at least one point.")
        nearer, given, zs = [], [], []
        for *pair, p, q in zip(starts, ends, self.encode(starts), self.encode(ends), strict=True):
            if len(a := p.mean) != len(b := q.mean):
                raise UserError(
                    f"the stories have {len(a)} and {len(b)} sentences; make them equal."
                )
            for x in points.ravel():
                nearer.append(story := pair[int(x > 0.5)])
                title, _, plan = self._encode(story)
                if self._description.spec.traits.residual_latent:
                    title, plan = (
                        title if pair[0].title == pair[1].title else self._encode.title(""),
                        [],
                    )
                given.append(EncodedStory(title, [[]] * len(a), plan))
                zs.append(as_numbers("a latent", a + x * (b - a)))
        stories = self._decode(nearer, given, zs, seed, options)
        paths = [stories[i : i + points.size] for i in range(0, len(stories), points.size)]
        return one_or_all(start, paths if points.ndim else stories)

    def direction(
        self, toward: Iterable[StoryLike], away: Iterable[StoryLike]
    ) -> Float[np.ndarray, " Z"]:
        """From the mean z of the sentences in `away` to that of the sentences in `toward`."""

        def centre(group: Iterable[StoryLike]) -> Float[np.ndarray, " Z"]:
            if isinstance(group, StoryLike) or not (members := as_stories(group)):
                raise UserError("direction takes two lists, each with at least one sentence.")
            each = self._scores(members)
            return np.concatenate([s.posterior.mean - s.prior.mean for s in each]).mean(0)

        return centre(toward) - centre(away)

    def save_direction(
        self, direction: ArrayLike, path: str | os.PathLike[str], *, overwrite: bool = False
    ) -> None:
        """Writes a file whose path `move` and `mood` take in place of the direction."""
        if not (self._directions and isinstance(path, str | os.PathLike)):
            raise UserError(f"path is {path!r:.40}; give a file's name.")
        self._directions.write(os.path.expanduser(path), self._step(direction, 1), overwrite)

    def move(
        self,
        story: StoryLike | Iterable[StoryLike],
        direction: ArrayLike | os.PathLike[str],
        amount: float = 1.0,
        *,
        index: int | None = None,
        seed: int = 0,
        **options: Unpack[DecodingOptions],
    ) -> Any:
        """Adds `amount` times a direction to each sentence's posterior mean, or to `index`'s alone.

        It decodes with noise under which the old means give the old words, so a small step changes
        few. At temperature 0, or with an option that bends the logits, it decodes as `decode` does.
        """
        stories, means, moved = as_stories(story), [], []
        for scores in self._scores(stories):
            means.append(z := scores.posterior.mean)
            step = self._step(direction, amount, z.shape)
            if index is not None:
                step = step * np.eye(len(z))[as_index(index, len(z))][:, None]
            moved.append(z + step)
        old = [*map(self._encode, stories)]
        kept = [0 if index is None else index % len(x.lines) for x in old]
        new = [
            x._replace(lines=[*x.lines[:n], *[[]] * (len(x.lines) - n)])
            for x, n in zip(old, kept, strict=True)
        ]
        if coupled := options.keys() <= _COUPLED_OPTIONS:
            options.setdefault("temperature", _MOVE_TEMPERATURE)
        decoding = self._decoding(seed, options, DecodingOptions).decoding
        if not (coupled and decoding.temperature):
            return one_or_all(story, self._decode(stories, new, moved, seed, options))

        if max((len(x) - 1 for s in old for x in s.lines), default=0) > decoding.max_tokens:
            decoding = decoding.changed(max_tokens=options.get("max_tokens", MAX_LINE_TOKENS))
        plan = not self._description.spec.traits.plan_inline  # A keyword would pin its sentence.
        given = [x if plan else x._replace(plan=[]) for x in _interleaved(old, new)]
        zs = _interleaved(means, moved)
        written = [*fill_gaps(self._generator, given, zs, decoding, seed, plan=plan, coupled=True)][
            1::2
        ]
        if not plan:
            written = [x._replace(plan=self._encode.plan_of(x.title, x.lines)) for x in written]
        return one_or_all(story, [*map(self._retold, stories, old, written)])

    def _scores(self, stories: list[Story]) -> Iterable[StoryScores]:
        self._latent_size()
        return score_stories(self._generator, [*map(self._encode, stories)], latents_only=True)

    def _decode(
        self,
        stories: list[Story],
        given: list[EncodedStory],
        zs: list[np.ndarray],
        seed: int,
        options: DecodingOptions,
    ) -> list[Story]:
        if "decoding" not in options:
            options.setdefault("temperature", 0.0)
        decoding = self._decoding(seed, options, DecodingOptions).decoding
        if self._description.spec.traits.plan_inline and not decoding.temperature:
            decoding = dataclasses.replace(decoding, plan_temperature=0.0)
        written = fill_gaps(self._generator, given, zs, decoding, seed, guidance=_GUIDANCE)
        return [*map(self._retold, stories, given, written)]


def _interleaved(evens: list[Any], odds: list[Any]) -> list[Any]:
    return [x for pair in zip(evens, odds, strict=True) for x in pair]
