"""From users' titles, opening sentences and keywords to the sampler's arrays."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from storyvae.data.readers import Row
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.models.batch import SequenceLength, StoryBatch, arrange, padded
from storyvae.models.interface import Traits
from storyvae.sampling.encoding import EncodedStory, StoryEncoder
from storyvae.sampling.sampler import Prompts
from storyvae.spec.checks import MAX_LINE_TOKENS
from storyvae.spec.decoding import Request
from storyvae.storage.model_folder import Description
from storyvae.text.sentences import split_sentences
from storyvae.text.tokenizers.interface import Ids

_BATCH_SIZE = 256


class Example(NamedTuple):
    """One story to write."""

    row: Row
    number: int  # Of the title, from 0.
    sample: int  # With `best_of`, each draft counts.


def line_width(stories: Iterable[EncodedStory], max_tokens: int, traits: Traits) -> int:
    """Holds `max_tokens` and EOS, and any longer line that is given."""
    longest = max(len(line) for story in stories for line in (story.title, *story.lines))
    if longest <= max_tokens + 1:
        return max_tokens + 1
    # One more shape serves every longer line, unless a key-value cache would grow with it.
    return -(-longest // 16) * 16 if traits.has_kv_cache else MAX_LINE_TOKENS + 1


def pack(
    description: Description,
    stories: Sequence[EncodedStory],
    rng_indices: Sequence[Ids],
    size: int,
    count: int,
    max_tokens: int,
) -> Prompts:
    """`size` stories of `count` sentences. Those past the last given one are absent."""
    width = line_width(stories, max_tokens, description.spec.traits)
    lines = padded([(s.title, *s.lines) for s in stories], size, 1 + count, width)
    plan = padded(
        [s.plan[:count] for s in stories], size, count, description.tokenizer.keyword_length
    )
    return Prompts(lines[:, 0], padded([rng_indices], 1, size, 3)[0], lines[:, 1:], plan)  # type: ignore[arg-type]


def forced_batch(
    description: Description, stories: Sequence[EncodedStory], size: int, count: int
) -> StoryBatch:
    """For teacher forcing: `size` stories of `count` sentences."""
    spec, width = (
        description.spec,
        line_width(stories, description.decoding.max_tokens, description.spec.traits),
    )
    lines = padded([(s.title, *s.lines) for s in stories], size, 1 + count, width)
    plan = padded([s.plan for s in stories], size, count, description.tokenizer.keyword_length)
    whole = min(count * width, spec.traits.max_length)
    batch = arrange(lines, plan, spec.open_ended, whole * spec.traits.one_pass)
    if not spec.traits.sentence_overhead:
        return batch
    longest = max(sum(map(len, (s.title, *s.lines, *s.plan))) + len(s.lines) + 2 for s in stories)
    step = max(32, 1 << longest.bit_length() >> 3)  # Few lengths, so few programs.
    return batch._replace(length=SequenceLength(-(-longest // step) * step))


class Prompter:
    """One request, checked against one model."""

    def __init__(self, description: Description, request: Request) -> None:
        self._encoder, self._request = StoryEncoder(description), request
        self._description = description
        self._count = request.decoding.sentences or description.sentences
        self._opening = split_sentences(request.opening) if request.opening.strip() else []
        self._lines = [
            self._encoder.line(text, f"sentence {i} of the opening")
            for i, text in enumerate(self._opening, 1)
        ]
        self._keywords = [self._encoder.keyword(word) for word in request.keywords]

        traits = description.spec.traits
        if not request.plan and (self._keywords or (traits.has_plan and not traits.plan_inline)):
            raise UserError(
                "only a pretrained model, given no keywords, can skip its plan; leave plan on."
            )
        self._ending = split_sentences(request.ending) if request.ending.strip() else []
        self._last_lines = [self._encoder.line(text, "the ending") for text in self._ending]
        if self._ending and description.spec.open_ended and not request.decoding.sentences:
            raise UserError(
                "this model's stories end by themselves; with an ending, set sentences."
            )

        if (given := len(self._opening + self._ending) + max(len(self._keywords), 1)) > self._count:
            raise UserError(
                f"the opening, keywords and ending need {given} sentences, and the story has "
                f"{self._count}; set sentences to {given} or more."
            )
        if sum(map(len, self._lines + self._last_lines)) + 2 > (
            positions := description.spec.traits.max_length
        ):
            raise UserError(f"the opening fills this model's {positions} positions; shorten it.")

    @property
    def batch_size(self) -> int:
        """The request's, or else the default that fits the model."""
        each = self._count * (self._request.decoding.max_tokens + 1)
        fits = max(1, self._description.spec.traits.batch_tokens // each)
        return self._request.batch_size or min(_BATCH_SIZE, fits)

    def prompts(self, batch: Sequence[Example], size: int) -> Prompts:
        """`size` rows, the last of which are absent if the batch is smaller."""
        stories = [self._given(self._encoder.title(example.row.title)) for example in batch]
        indices = [(self._request.seed, example.number, example.sample) for example in batch]
        max_tokens = self._request.decoding.max_tokens
        return pack(self._description, stories, indices, size, self._count, max_tokens)

    def story(self, example: Example, lines: np.ndarray, plan: np.ndarray) -> Story:
        """What the sampler wrote for one row, with the opening and ending as they were typed."""
        own = lines[len(self._opening) : self._count - len(self._ending)]
        written, keywords = self._encoder.decode(own.tolist(), plan.tolist())
        row, sentences = example.row, (*self._opening, *filter(None, written), *self._ending)
        return Story(
            id=row.id,
            title=row.title,
            sentences=sentences,
            sample=example.sample // self._request.decoding.best_of,
            plan=keywords,
        )

    def _given(self, title: Ids) -> EncodedStory:
        """The plan is the opening's keywords, and then the user's."""
        plan = (
            self._encoder.plan_of(title, self._lines) if self._lines or not self._keywords else []
        )
        lines, plan = self._lines, plan + self._keywords
        if self._ending:
            before = self._count - len(self._ending)
            lines = (lines + [[]] * before)[:before] + self._last_lines
            plan = (plan + [[]] * before)[:before] + self._encoder.plan_of(title, self._last_lines)
        return EncodedStory(title, lines, plan if self._request.plan else [])


def rows_of(titles: Sequence[str]) -> list[Row]:
    """Titles that came from no file, numbered from 1."""
    several = len(titles) > 1
    return [
        Row(str(i), title.strip(), (), f"title {i}" if several else "")
        for i, title in enumerate(titles, 1)
    ]
