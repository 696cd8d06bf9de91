"""From users' titles, opening sentences and keywords to the sampler's arrays."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from storyvae.data.readers import Row
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.models.batch import padded
from storyvae.sampling.encoding import EncodedStory, StoryEncoder
from storyvae.sampling.sampler import Prompts
from storyvae.spec.checks import MAX_LINE_TOKENS
from storyvae.spec.decoding import Request
from storyvae.storage.model_folder import Description
from storyvae.text.sentences import split_sentences
from storyvae.text.tokenizers.interface import Ids


class Example(NamedTuple):
    """One story to write."""

    row: Row
    number: int  # Of the title, from 0.
    sample: int


def line_width(stories: Iterable[EncodedStory], max_tokens: int) -> int:
    """Holds `max_tokens` and EOS. If a given line is longer, it holds the longest allowed."""
    longest = max(len(line) for story in stories for line in (story.title, *story.lines))
    return 1 + (max_tokens if longest <= max_tokens + 1 else MAX_LINE_TOKENS)


def pack(
    stories: Sequence[EncodedStory],
    rng_indices: Sequence[Ids],
    size: int,
    count: int,
    max_tokens: int,
    keyword_length: int,
) -> Prompts:
    """`size` stories of `count` sentences. Those past the last given one are absent."""
    width = line_width(stories, max_tokens)
    lines = padded([(s.title, *s.lines) for s in stories], size, 1 + count, width)
    plan = padded([s.plan[:count] for s in stories], size, count, keyword_length)
    return Prompts(lines[:, 0], padded([rng_indices], 1, size, 3)[0], lines[:, 1:], plan)  # type: ignore[arg-type]


class Prompter:
    """One request, checked against one model."""

    def __init__(self, description: Description, request: Request) -> None:
        self._encoder, self._request = StoryEncoder(description), request
        self._keyword_length = description.tokenizer.keyword_length
        self._count = request.decoding.sentences or description.sentences
        self._opening = split_sentences(request.opening) if request.opening.strip() else []
        self._lines = [
            self._encoder.line(text, f"sentence {i} of the opening")
            for i, text in enumerate(self._opening, 1)
        ]
        self._keywords = [self._encoder.keyword(word) for word in request.keywords]

        if (given := len(self._lines) + max(len(self._keywords), 1)) > self._count:
            raise UserError(
                f"the opening and keywords need a story of {given} sentences, and it has "
                f"{self._count}; set sentences to {given} or more."
            )
        if sum(map(len, self._lines)) + 2 > (positions := description.spec.traits.max_length):
            raise UserError(f"the opening fills this model's {positions} positions; shorten it.")

    def prompts(self, batch: Sequence[Example], size: int) -> Prompts:
        """`size` rows, the last of which are absent if the batch is smaller."""
        stories = [self._given(self._encoder.title(example.row.title)) for example in batch]
        indices = [(self._request.seed, example.number, example.sample) for example in batch]
        max_tokens = self._request.decoding.max_tokens
        return pack(stories, indices, size, self._count, max_tokens, self._keyword_length)

    def story(self, example: Example, lines: np.ndarray, plan: np.ndarray) -> Story:
        """What the sampler wrote for one row, with the opening as it was typed."""
        written, keywords = self._encoder.decode(lines[len(self._lines) :].tolist(), plan.tolist())
        row, sentences = example.row, (*self._opening, *filter(None, written))
        return Story(
            id=row.id, title=row.title, sentences=sentences, sample=example.sample, plan=keywords
        )

    def _given(self, title: Ids) -> EncodedStory:
        """The plan is the opening's keywords, and then the user's."""
        plan = (
            self._encoder.plan_of(title, self._lines) if self._lines or not self._keywords else []
        )
        return EncodedStory(title, self._lines, plan + self._keywords)


def rows_of(titles: Sequence[str]) -> list[Row]:
    """Titles that came from no file, numbered from 1."""
    several = len(titles) > 1
    return [
        Row(str(i), title.strip(), (), f"title {i}" if several else "")
        for i, title in enumerate(titles, 1)
    ]
