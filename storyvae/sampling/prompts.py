"""From users' titles, opening sentences and keywords to the sampler's arrays."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from storyvae.data.limits import checked_words
from storyvae.data.readers import Row
from storyvae.errors import UserError
from storyvae.models.folder import Description
from storyvae.sampling.sampler import Prompts
from storyvae.spec import MAX_LINE_TOKENS, ConvSpec, Request
from storyvae.text.keywords import Rake
from storyvae.text.sentences import split_sentences


class Order(NamedTuple):
    """One story to write."""

    row: Row
    example: int
    sample: int


class Outline(NamedTuple):
    """What is given of one story, in word ids. An empty line or a keyword of 0 is a gap."""

    title: Sequence[int]
    address: tuple[int, int, int]
    lines: Sequence[Sequence[int]]
    plan: Sequence[int]


def line_width(lines: Iterable[Sequence[int]], max_tokens: int) -> int:
    """Room for a written line. One more shape serves all longer lines."""
    return 1 + (max_tokens if max(map(len, lines)) <= max_tokens + 1 else MAX_LINE_TOKENS)


def pack(outlines: Sequence[Outline], size: int, count: int, max_tokens: int) -> Prompts:
    """`size` stories of `count` sentences. Those past the last outline are absent."""
    width = line_width((line for o in outlines for line in (o.title, *o.lines)), max_tokens)
    shapes = (size, width), (size, 3), (size, count, width), (size, count)
    titles, addresses, lines, plans = (np.zeros(shape, np.int32) for shape in shapes)
    for i, outline in enumerate(outlines):
        titles[i, : len(outline.title)], addresses[i] = outline.title, outline.address
        plans[i, : len(outline.plan)] = outline.plan[:count]
        for j, line in enumerate(outline.lines):
            lines[i, j, : len(line)] = line
    return Prompts(titles, addresses, lines, plans)  # type: ignore[arg-type]


def keyword_id(description: Description, word: str) -> int:
    """A blank is a gap for the planner."""
    if not description.spec.planner:
        raise UserError("this model has no planner, so it takes no keywords; train plan_cvae.")
    if (word := word.strip()) and word not in description.vocabulary:
        raise UserError(
            f"the model does not know the keyword {word!r}; give single, commoner words, "
            "separated by commas."
        )
    return description.vocabulary.encode([word])[0] if word else 0


class Prompter:
    """One request, checked against one model."""

    def __init__(self, description: Description, request: Request) -> None:
        self._spec, self._vocabulary, self._request = (*description[:2], request)
        self._rake = Rake(self._vocabulary) if self._spec.planner else None
        self._count = request.decoding.sentences or description.sentences
        self.opening = split_sentences(request.opening) if request.opening.strip() else []
        self._opening = [
            self._vocabulary.encode(checked_words(text, f"sentence {i} of the opening"))
            for i, text in enumerate(self.opening, 1)
        ]
        self._keywords = [keyword_id(description, word) for word in request.keywords]

        if (given := len(self.opening) + max(len(self._keywords), 1)) > self._count:
            raise UserError(
                f"the opening and keywords need a story of {given} sentences, and it has "
                f"{self._count}; set sentences to {given} or more."
            )
        needed = sum(map(len, self._opening)) + 2
        if isinstance(self._spec, ConvSpec) and needed > self._spec.positions:
            raise UserError(
                f"the opening fills this model's {self._spec.positions} positions; shorten it."
            )

    def prompts(self, batch: Sequence[Order], size: int) -> Prompts:
        """`size` rows, the last of which are absent if the batch is smaller."""
        outlines = []
        for order in batch:
            title = self._vocabulary.encode(title_words(order.row))
            address = self._request.seed, order.example, order.sample
            outlines.append(Outline(title, address, self._opening, self._plan(title)))
        return pack(outlines, size, self._count, self._request.decoding.max_tokens)

    def _plan(self, title: list[int]) -> list[int]:
        """The opening's keywords, then the user's. With neither, `expand` takes the title's."""
        if self._rake is None:
            return []
        plan = self._rake.of_story(title, self._opening) + self._keywords
        return plan or (self._rake.of_title(title) if self._spec.planner == "expand" else [])


def title_words(row: Row) -> list[str]:
    """Refuses an empty or overlong title."""
    return checked_words(row.title, f"{row.where}: the title" if row.where else "the title")


def rows_of(titles: Sequence[str]) -> list[Row]:
    """Titles that came from no file, numbered from 1."""
    several = len(titles) > 1
    return [
        Row(str(i), title.strip(), (), f"title {i}" if several else "")
        for i, title in enumerate(titles, 1)
    ]
