"""From users' titles, opening sentences and keywords to the sampler's arrays."""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from storyvae.data.readers import Row
from storyvae.data.stories import GAP, Story, split_at_gaps
from storyvae.errors import UserError
from storyvae.models.batch import SequenceLength, StoryBatch, arrange, padded
from storyvae.models.interface import Traits
from storyvae.sampling.encoding import EncodedStory, StoryEncoder
from storyvae.sampling.sampler import Prompts
from storyvae.spec.checks import MAX_LINE_TOKENS, MAX_SENTENCES
from storyvae.spec.decoding import Request
from storyvae.storage.model_folder import Description
from storyvae.text.sentences import split_sentences
from storyvae.text.tokenizers.interface import Ids

_BATCH_SIZE = 256
_MOOD_RAMP = 0.2, 0.4, 0.6  # Of a direction, in the last sentences. `move` has words to dislodge.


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
    if description.spec.traits.title_in_seed:
        titles = (zlib.crc32(str(list(s.title)).encode()) >> 1 for s in stories)
        rng_indices = [(a, b ^ x, c) for (a, b, c), x in zip(rng_indices, titles, strict=True)]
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
        self._description, traits = description, description.spec.traits
        self._keywords = [self._encoder.keyword(word) for word in request.keywords]
        if not request.plan and (self._keywords or (traits.has_plan and not traits.plan_inline)):
            raise UserError(
                "only a pretrained model, given no keywords, can skip its plan; leave plan on."
            )
        self.texts = _given_sentences(description, request)
        self._count = len(self.texts)
        if len(self._keywords) > (gaps := self.texts.count(GAP)) or not gaps:
            raise UserError(
                f"the story has {gaps} gaps for {len(self._keywords)} keywords; mark each "
                f"sentence to write with {GAP}."
            )
        self.given("")

    @property
    def batch_size(self) -> int:
        """The request's, or else the default that fits the model."""
        each = self._count * (self._request.decoding.max_tokens + 1)
        fits = max(1, self._description.spec.traits.batch_tokens // each)
        return self._request.batch_size or min(_BATCH_SIZE, fits)

    def prompts(self, batch: Sequence[Example], size: int) -> Prompts:
        """`size` rows, the last of which are absent if the batch is smaller."""
        stories = [self.given(example.row.title) for example in batch]
        indices = [(self._request.seed, example.number, example.sample) for example in batch]
        max_tokens = self._request.decoding.max_tokens
        prompts = pack(self._description, stories, indices, size, self._count, max_tokens)
        if not self._request.mood:
            return prompts
        ramp = np.pad(_MOOD_RAMP, (self._count, 0))[-self._count :]
        if self._description.spec.open_ended and not self._request.decoding.sentences:
            ramp[:] = _MOOD_RAMP[0]  # Any sentence may be among the last.
        shifts = np.outer(ramp, self._request.mood).astype(np.float32)
        return prompts._replace(shifts=np.tile(shifts, (size, 1, 1)))  # type: ignore[arg-type]

    def story(self, example: Example, lines: np.ndarray, plan: np.ndarray) -> Story:
        """What the sampler wrote for one row, with the given sentences as they were typed."""
        written, keywords = self._encoder.decode(lines.tolist(), plan.tolist())
        texts = (own if x == GAP else x for x, own in zip(self.texts, written, strict=True))
        return Story(
            id=example.row.id,
            title=example.row.title,
            sentences=tuple(filter(None, texts)),
            sample=example.sample // self._request.decoding.best_of,
            plan=keywords,
        )

    def given(self, title: str) -> EncodedStory:
        """The user's keywords go to the gaps. With none, a plan may start from the title's."""
        ids = self._encoder.title(title)
        story = self._encoder.with_gaps(ids, self.texts)
        if not (self._request.plan and story.plan):
            return story._replace(plan=[])
        own = iter(self._keywords or ([] if story.lines[0] else self._encoder.plan_of(ids, [])))
        return story._replace(plan=[keyword or next(own, []) for keyword in story.plan])


def _given_sentences(description: Description, request: Request) -> list[str]:
    """The story's sentences, with `GAP` for each that is to be written."""
    if request.fill.strip():
        if request.opening or request.ending or request.decoding.sentences:
            raise UserError("fill gives the whole story; leave out opening, ending and sentences.")
        if len(texts := split_at_gaps(request.fill)) > MAX_SENTENCES:
            raise UserError(f"fill has over {MAX_SENTENCES:,} sentences; shorten it.")
        return texts
    opening, ending = split_sentences(request.opening), split_sentences(request.ending)
    if ending and description.spec.open_ended and not request.decoding.sentences:
        raise UserError("this model's stories end by themselves; with an ending, set sentences.")
    count = request.decoding.sentences or description.sentences
    if (needed := len(opening + ending) + max(len(request.keywords), 1)) > count:
        raise UserError(
            f"the opening, keywords and ending need {needed} sentences, and the story has "
            f"{count}; set sentences to {needed} or more."
        )
    return [*opening, *[GAP] * (count - len(opening + ending)), *ending]


def rows_of(titles: Sequence[str]) -> list[Row]:
    """Titles that came from no file, numbered from 1."""
    several = len(titles) > 1
    return [
        Row(str(i), title.strip(), (), f"title {i}" if several else "")
        for i, title in enumerate(titles, 1)
    ]
