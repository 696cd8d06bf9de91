"""The methods of `StoryModel` that write from text."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
from jaxtyping import Float

from storyvae.api.arguments import (
    DecodingOptions,
    FillOptions,
    GenerateOptions,
    StoryLike,
    as_index,
    as_keywords,
    as_list,
    as_numbers,
    as_story,
    as_texts,
    check_options,
)
from storyvae.data.readers import Row
from storyvae.data.stories import GAP, Story, split_at_gaps
from storyvae.errors import UserError
from storyvae.probing.rewriter import fill_best
from storyvae.sampling.encoding import EncodedStory, StoryEncoder
from storyvae.sampling.generator import Generator
from storyvae.sampling.prompts import rows_of
from storyvae.spec.checks import MAX_SENTENCES
from storyvae.spec.decoding import Request, check_kind
from storyvae.storage.directions import Directions

_FILL_DRAFTS = 4


class WritingMethods:
    def __init__(self, generator: Generator, directions: Directions | None = None) -> None:
        self._generator, self._description = generator, generator.description
        self._encode, self._directions = StoryEncoder(generator.description), directions

    def generate(self, title: str, *, seed: int = 0, **options: Unpack[GenerateOptions]) -> Story:
        """Writes one story, and warns if the model does not know some of the words it is given.

        The options are those of `storyvae generate`, such as `opening`, `ending`, `keywords`,
        `mood` and `temperature`. docs/generating.md lists them all.
        """
        check_kind("the title", title, str)
        rows, request = self._request([title], seed, 1, None, options)
        return next(self._generator.batches(rows, 1, request))[0]

    def generate_many(
        self,
        titles: Iterable[str],
        *,
        seed: int = 0,
        samples: int = 1,
        batch_size: int | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Story]:
        """Writes `samples` stories for each title, in order. Each depends on its seed and index."""
        if isinstance(titles, str):
            raise UserError("generate_many takes a list of titles; use generate for one.")
        rows, request = self._request(titles, seed, samples, batch_size, options)
        return [s for batch in self._generator.batches(rows, len(rows), request) for s in batch]

    def fill(
        self,
        story: StoryLike | Sequence[str | None] | Sequence[Story],
        *,
        title: str = "",
        seed: int = 0,
        **options: Unpack[FillOptions],
    ) -> Any:
        """Writes each sentence that is `None`, or "___" in plain text.

        Of `best_of` drafts, it keeps the one that best fits the sentences around it. It
        takes a `Story`, a list of them, or one story's text or sentences with its `title`. It
        follows a story's `plan`, in which "" leaves a keyword to the model.
        """
        if isinstance(story, str):
            story = Story(title=title, sentences=tuple(split_at_gaps(story)))
        items: list[Any] = [story] if isinstance(story, Story) else as_list("the story", story)
        several = all(isinstance(x, Story) for x in items)
        stories = items if several else [Story(title=title, sentences=tuple(items))]
        if not all(GAP in x.sentences and len(x.sentences) <= MAX_SENTENCES for x in stories):
            raise UserError(
                f"fill needs a gap in a story of up to {MAX_SENTENCES:,} sentences; put None for "
                "each sentence to write."
            )
        given = [self._encode.with_gaps(self._encode.title(x.title), x.sentences) for x in stories]
        for i, own in enumerate(stories):
            if len(own.plan) == len(given[i].plan):
                pairs = zip(self._plan(own.plan), given[i].plan, strict=True)
                given[i] = given[i]._replace(plan=[asked or read for asked, read in pairs])
        filled = self._write(stories, given, seed, {"best_of": _FILL_DRAFTS, **options})
        return filled if several and not isinstance(story, Story) else filled[0]

    def redraw(
        self,
        story: StoryLike,
        index: int,
        *,
        keyword: str | None = None,
        seed: int = 0,
        **options: Unpack[FillOptions],
    ) -> Story:
        """Writes one sentence anew, from a fresh z. With `best_of` over 1, it fits what follows.

        It keeps its keyword, unless it is given another, or "" for the planner to choose.
        """
        given = self._encode(story := as_story(story))
        index = as_index(index, len(given.lines))
        lines, plan = [*given.lines], [*given.plan]
        lines[index] = []
        if keyword is not None:
            (plan[index],) = self._plan([keyword])
        return self._write([story], [EncodedStory(given.title, lines, plan)], seed, options)[0]

    def rewrite(
        self,
        story: StoryLike,
        plan: Sequence[str],
        *,
        seed: int = 0,
        **options: Unpack[FillOptions],
    ) -> Story:
        """Follows an edited plan, from the first keyword that changed. The planner fills blanks."""
        story, new = as_story(story), self._plan(plan)
        given = self._encode(story)
        if len(new) != len(given.lines):
            raise UserError(
                f"the plan has {len(new)} keywords for {len(given.lines)} sentences; give each "
                'sentence a keyword or "".'
            )
        if len(story.plan) == len(new):  # Its own keywords stand, even those that are not words.
            words = zip(as_keywords(plan), story.plan, given.plan, new, strict=True)
            new = [[*old] if asked == own else ids for asked, own, old, ids in words]
        same = np.cumprod([a == b for a, b in zip(new, given.plan, strict=True)])
        lines = [line if keep else [] for line, keep in zip(given.lines, same, strict=True)]
        return self._write([story], [EncodedStory(given.title, lines, new)], seed, options)[0]

    def keywords(self, story: StoryLike) -> tuple[str, ...]:
        """RAKE's keyword for each sentence, as a planner is trained on."""
        title, lines, _ = self._encode(as_story(story))
        return self._encode.decode([], self._description.tokenizer.keywords(title, lines))[1]

    def _request(
        self,
        titles: Iterable[str],
        seed: int,
        samples: int,
        batch_size: int | None,
        options: GenerateOptions,
    ) -> tuple[list[Row], Request]:
        check_options(options, GenerateOptions)
        opening, keywords = options.pop("opening", ""), as_keywords(options.pop("keywords", ()))
        ending, plan = options.pop("ending", ""), options.pop("plan", True)
        mood = self._mood(options.pop("mood", None), options.pop("mood_amount", 1.0))
        decoding = self._description.decoding.changed(**options)
        request = Request(
            decoding, seed, samples, batch_size, opening, keywords, ending, plan, mood=mood
        )
        rows = rows_of(as_texts("titles", titles))
        if notice := self._generator.check(rows, request)[1]:
            warnings.warn(notice, stacklevel=3)
        return rows, request

    def _plan(self, words: Sequence[str]) -> list[list[int]]:
        return [self._encode.keyword(word) for word in as_keywords(words)]

    def _latent_size(self) -> int:
        if not self._description.spec.traits.latent_size:
            raise UserError("this model has no latent; load a CVAE preset, such as cvae_cache.")
        return self._description.spec.traits.latent_size

    def _step(
        self, direction: Any, amount: float, *shapes: tuple[int, ...]
    ) -> Float[np.ndarray, "*S Z"]:
        """`amount` times a direction, which may be named, of the shape (Z,) or one of `shapes`."""
        shapes = (self._latent_size(),), *shapes
        if self._directions and isinstance(direction, str | os.PathLike):
            direction = self._directions.read(direction)
        if (found := as_numbers("the direction", direction)).shape not in shapes:
            wanted = " or ".join(map(str, shapes))
            raise UserError(f"direction has the shape {found.shape}; give {wanted}.")
        scale = as_numbers("amount", amount)
        if scale.shape not in ((), found.shape, *((*shape[:-1], 1) for shape in shapes)):
            raise UserError(f"amount has the shape {scale.shape}; give one number.")
        return as_numbers("the step", scale * found)

    def _mood(self, direction: Any, amount: float) -> tuple[float, ...]:
        return () if direction is None else tuple(self._step(direction, amount).tolist())

    def _write(
        self, stories: list[Story], given: list[EncodedStory], seed: int, options: FillOptions
    ) -> list[Story]:
        """Writes the gaps in `given`."""
        request = self._decoding(seed, options, FillOptions)
        written = fill_best(self._generator, given, request.decoding, seed)
        return [*map(self._retold, stories, given, written)]

    def _decoding(self, seed: int, options: DecodingOptions, kind: type) -> Request:
        check_options(options, kind)
        return Request(self._description.decoding.changed(**options), seed)

    def _retold(self, story: Story, old: EncodedStory, new: EncodedStory) -> Story:
        """`new` as text. A sentence that is still the old one stays as it was typed."""
        texts, plan = self._encode.decode(new.lines, new.plan)
        pairs = enumerate(zip(old.lines, new.lines, strict=True))
        sentences = (story.sentences[i] if a and a == b else texts[i] for i, (a, b) in pairs)
        return dataclasses.replace(story, sentences=tuple(sentences), plan=plan)
