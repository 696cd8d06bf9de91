"""The methods of `StoryModel` that write from text."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import TypedDict, Unpack

import numpy as np

from storyvae.data.readers import Row
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.probing.rewriter import fill_gaps
from storyvae.sampling.encoding import EncodedStory, StoryEncoder
from storyvae.sampling.generator import Generator
from storyvae.sampling.prompts import rows_of
from storyvae.spec.decoding import Request


class DecodingOptions(TypedDict, total=False):
    decoding: str
    temperature: float
    top_k: int
    top_p: float
    beam_size: int
    latent_temperature: float
    plan_temperature: float
    block_ngrams: int
    min_tokens: int
    max_tokens: int
    rarity: float
    plan_rarity: float
    stop_penalty: float
    name_temperature: float


class GenerateOptions(DecodingOptions, total=False):
    opening: str
    ending: str
    plan: bool
    best_of: int
    keywords: Sequence[str]
    sentences: int


class WritingMethods:
    def __init__(self, generator: Generator) -> None:
        self._generator, self._description = generator, generator.description
        self._encode = StoryEncoder(generator.description)

    def generate(self, title: str, *, seed: int = 0, **options: Unpack[GenerateOptions]) -> Story:
        """Writes one story, and warns if the model does not know some of the title's words.

        The options are those of `storyvae generate`, such as `opening`, `keywords`, `sentences`,
        `decoding` and `temperature`. docs/generating.md lists them all.
        """
        rows, request = self._request([title], seed, 1, 1, options)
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
        rows, request = self._request(list(titles), seed, samples, batch_size, options)
        return [s for batch in self._generator.batches(rows, len(rows), request) for s in batch]

    def redraw(
        self, story: Story | str, index: int, *, seed: int = 0, **options: Unpack[DecodingOptions]
    ) -> Story:
        """Writes one sentence anew, from a fresh z and the sentences before it.

        A pretrained model also sees the last sentence.
        """
        story = as_story(story)
        given = self._encode(story)
        if not -(count := len(given.lines)) <= index < count:
            raise UserError(f"the story has no sentence {index}; give 0 to {count - 1}.")
        lines = [[] if i == index % count else line for i, line in enumerate(given.lines)]
        return self._fill(story, given._replace(lines=lines), None, seed, options)

    def rewrite(
        self,
        story: Story | str,
        plan: Sequence[str],
        *,
        seed: int = 0,
        **options: Unpack[DecodingOptions],
    ) -> Story:
        """Follows an edited plan, from the first keyword that changed. The planner fills blanks."""
        story, new = as_story(story), self._plan(plan)
        given = self._encode(story)
        if len(new) != len(given.lines):
            raise UserError(
                f"the plan has {len(new)} keywords for {len(given.lines)} sentences; give each "
                'sentence a keyword or "".'
            )
        same = np.cumprod([a == b for a, b in zip(new, given.plan, strict=True)])
        lines = [line if keep else [] for line, keep in zip(given.lines, same, strict=True)]
        return self._fill(story, EncodedStory(given.title, lines, new), None, seed, options)

    def _request(
        self,
        titles: list[str],
        seed: int,
        samples: int,
        batch_size: int | None,
        options: GenerateOptions,
    ) -> tuple[list[Row], Request]:
        opening, keywords = options.pop("opening", ""), options.pop("keywords", ())
        ending, plan = options.pop("ending", ""), options.pop("plan", True)
        decoding = self._description.decoding.changed(**options)
        request = Request(
            decoding, seed, samples, batch_size, opening, _listed(keywords), ending, plan
        )
        rows = rows_of(titles)
        if notice := self._generator.check(rows, request)[1]:
            warnings.warn(notice, stacklevel=3)
        return rows, request

    def _plan(self, words: Sequence[str]) -> list[list[int]]:
        return [self._encode.keyword(word) for word in _listed(words)]

    def _fill(
        self,
        story: Story,
        given: EncodedStory,
        z: np.ndarray | None,
        seed: int,
        options: DecodingOptions,
    ) -> Story:
        """Writes the gaps in `given`. The other sentences keep their text in `story`."""
        if z is not None and not np.isfinite(z).all():
            raise UserError("some latents are not finite; give ordinary numbers.")
        if unknown := options.keys() - DecodingOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        if z is not None and "decoding" not in options:
            options.setdefault("temperature", 0.0)
        request = Request(self._description.decoding.changed(**options), seed)
        latents = None if z is None else [z]
        (written,) = fill_gaps(self._generator, [given], latents, request.decoding, seed)
        texts, plan = self._encode.decode(written.lines, written.plan)
        sentences = (story.sentences[i] if given.lines[i] else x for i, x in enumerate(texts))
        return dataclasses.replace(story, sentences=tuple(sentences), plan=plan)


def _listed(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(words.split(",") if isinstance(words, str) else words)


def as_story(story: Story | str) -> Story:
    return Story.from_text(story) if isinstance(story, str) else story
