"""From users' titles, opening sentences and keywords to the sampler's arrays."""

from collections.abc import Sequence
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
        self._keywords = [self._keyword(word.strip()) for word in request.keywords]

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

    def _keyword(self, word: str) -> int:
        """A keyword's id. A blank is a gap for the planner."""
        if not self._spec.planner:
            raise UserError("this model has no planner, so it takes no keywords; train plan_cvae.")
        if word and word not in self._vocabulary:
            raise UserError(
                f"the model does not know the keyword {word!r}; give single, commoner words, "
                "separated by commas."
            )
        return self._vocabulary.encode([word])[0] if word else 0

    def prompts(self, batch: Sequence[Order], size: int) -> Prompts:
        """`size` rows, the last of which are absent if the batch is smaller."""
        titles = [self._vocabulary.encode(title_words(order.row)) for order in batch]
        width = self._request.decoding.max_tokens + 1
        if max(map(len, titles + self._opening)) > width:  # One more shape serves all longer lines.
            width = MAX_LINE_TOKENS + 1
        shapes = (size, width), (size, 3), (size, self._count, width), (size, self._count)
        prompts = Prompts(*(np.zeros(shape, np.int32) for shape in shapes))  # type: ignore[arg-type]
        for i, (order, title) in enumerate(zip(batch, titles, strict=True)):
            plan = self._plan(title)[: self._count]
            prompts.titles[i, : len(title)], prompts.plan[i, : len(plan)] = title, plan
            prompts.addresses[i] = self._request.seed, order.example, order.sample
        for j, line in enumerate(self._opening):
            prompts.lines[: len(batch), j, : len(line)] = line
        return prompts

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
