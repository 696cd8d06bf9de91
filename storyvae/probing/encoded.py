"""A story in one model's word ids, and the few shapes that hold any such story."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from storyvae.data.limits import checked_words
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.models.folder import Description
from storyvae.spec import MAX_SENTENCES, ConvSpec
from storyvae.text.keywords import Rake
from storyvae.types import EOS, UNK

_FEWEST_SENTENCES = 8


class Encoded(NamedTuple):
    """Each line ends with EOS."""

    title: list[int]
    lines: Sequence[list[int]]
    plan: Sequence[int]  # Empty if the model has no planner.


class Encoder:
    def __init__(self, description: Description) -> None:
        self._spec, self._vocabulary = description.spec, description.vocabulary
        self._rake = Rake(self._vocabulary) if self._spec.planner else None

    def title(self, title: str, where: str = "") -> list[int]:
        """A missing title reads as one unknown word."""
        return self._line(title, f"{where}the title") if title.strip() else [UNK, EOS]

    def __call__(self, story: Story, where: str = "") -> Encoded:
        """A story that has no plan of its own gets RAKE's, as in training."""
        if not 0 < len(story.sentences) <= MAX_SENTENCES:
            raise UserError(
                f"{where}the story has {len(story.sentences)} sentences; give it from 1 to "
                f"{MAX_SENTENCES:,}."
            )
        title = self.title(story.title, where)
        lines = [self._line(s, f"{where}sentence {i}") for i, s in enumerate(story.sentences, 1)]
        tokens = sum(map(len, lines)) + self._spec.open_ended
        if isinstance(self._spec, ConvSpec) and tokens > self._spec.positions:
            raise UserError(
                f"{where}the story has {tokens} tokens, and this model has "
                f"{self._spec.positions} positions; shorten it."
            )
        if self._rake and len(story.plan) == len(lines):
            return Encoded(title, lines, self._vocabulary.encode(story.plan)[:-1])
        return Encoded(title, lines, self._rake.of_story(title, lines) if self._rake else [])

    def first_keywords(self, title: Sequence[int]) -> list[int]:
        """How an `expand` planner starts."""
        return self._rake.of_title(title) if self._rake and self._spec.planner == "expand" else []

    def _line(self, text: str, what: str) -> list[int]:
        return self._vocabulary.encode(checked_words(text, what))


def room_for(sentences: int, description: Description) -> int:
    """The model's own count of sentences if that will do, and else a power of two."""
    if sentences <= description.sentences and not description.spec.open_ended:
        return description.sentences
    return max(_FEWEST_SENTENCES, 1 << (sentences - 1).bit_length())


def batches(rooms: Sequence[int], sentences: int) -> Iterator[tuple[slice, int]]:
    """Runs of stories that need the same room, each with its batch's size: about `sentences`."""
    first = 0
    for room, run in itertools.groupby(rooms):
        end, size = first + len(list(run)), min(len(rooms), max(1, sentences // room))
        yield from ((slice(i, min(i + size, end)), size) for i in range(first, end, size))
        first = end
