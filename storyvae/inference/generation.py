"""Titles in, readable stories out, in order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from storyvae.data.readers import Row
from storyvae.data.stories import GAP, Story, split_at_gaps
from storyvae.errors import UserError
from storyvae.inference import writer
from storyvae.inference.briefs import asks_for_a_long_story, brief_of
from storyvae.inference.encoding import EncodedStory
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.long_generation import LongGeneration
from storyvae.inference.token_sampler import TokenSampler
from storyvae.inference.writer import Prompt
from storyvae.spec.checks import MAX_SENTENCES
from storyvae.spec.decoding import Request
from storyvae.storage.model_folder import LONG_MODEL
from storyvae.text.sentences import split_sentences

# The share of a mood in each of the last sentences. A whole one is for `move`, which must outweigh
# the words that are already there.
_MOOD_RAMP = 0.2, 0.4, 0.6
_BAN = ("ban",)


class Generation:
    """One request, checked against one model."""

    def __init__(self, model: LoadedModel, request: Request) -> None:
        self._model, self._request, description = model, request, model.description
        traits, decoding = description.spec.traits, request.decoding
        if request.brief.is_for_a_long_story:
            raise UserError(
                "premise, characters, words and outline need a model with an outline; name "
                f"{LONG_MODEL}, or leave them out."
            )
        self._keywords = [model.encode.keyword(word) for word in request.keywords]
        if not request.plan and (self._keywords or (traits.has_plan and not traits.plan_inline)):
            raise UserError(
                "only a pretrained model, given no keywords, can skip its plan; leave plan on."
            )
        is_counted = bool(decoding.sentences or request.fill.strip())
        ends = description.spec.open_ended and not is_counted
        plans = request.plan and description.plans(decoding, any(self._keywords))
        self.sampler = TokenSampler.of(decoding, description.tokenizer, ends, plans)
        self._texts = self._given_sentences(decoding.sentences or description.sentences)
        if len(self._keywords) > (gaps := self._texts.count(GAP)) or not gaps:
            raise UserError(
                f"the story has {gaps} gaps for {len(self._keywords)} keywords; mark each "
                f"sentence to write with {GAP}."
            )
        self._given("", self._texts)
        # Where training stories varied in length, each story draws a length that has room.
        self._odds = np.array(() if is_counted or ends else description.sentence_counts, float)
        self._odds[: len(self._texts) - gaps + max(len(self._keywords), 1) - 1] = 0

    def check(self, rows: Iterable[Row]) -> tuple[int, str | None]:
        """Refuses a bad title. Returns the count, and a notice of any unknown words."""
        unknown_in, count, affected = self._model.description.tokenizer.unknown, 0, 0
        examples: dict[str, None] = {}
        unread = False
        for row in rows:
            brief_of(row, self._request, _BAN)
            unread |= asks_for_a_long_story(row)
            self._model.encode.line(
                row.title, f"{row.where}: the title" if row.where else "the title"
            )
            unknown = unknown_in(row.title)
            count, affected = count + 1, affected + bool(unknown)
            if len(examples) < 5:
                examples.update(dict.fromkeys(unknown))
        words, notices = ", ".join(map(repr, examples)), []
        if affected and count == 1:
            notices.append(f"the model does not know {words}, so the story may miss the title")
        elif affected:
            share = f"{affected:,} of {count:,} titles"
            notices.append(f"{share} have words that the model does not know, such as {words}")
        if given := dict.fromkeys(word for x in self._texts if x != GAP for word in unknown_in(x)):
            words = ", ".join(map(repr, [*given][:5]))
            notices.append(f"the model cannot write {words} again, as it does not know the word")
        if unread:
            notices.append(f"only {LONG_MODEL} and its kind read characters, words and outlines")
        return count, "; ".join(notices) + "." if notices else None

    def batches(self, rows: Iterable[Row], count: int, skip: int = 0) -> Iterator[list[Story]]:
        """The stories of `count` titles, less the first `skip`. Every host must call it alike.

        Skipping leaves the batches as they would have been, so even rounding is the same.
        """
        request, model = self._request, self._model
        shape = count * request.samples, len(self._texts), request.batch_size or 0
        size = writer.stories_at_once(model.description, self.sampler, *shape)
        every = (
            (row, i, sample) for i, row in enumerate(rows) for sample in range(request.samples)
        )
        asked, answered = itertools.tee(itertools.islice(every, skip // size * size, None))
        skip %= size
        for batch in writer.write(model, itertools.starmap(self.prompt, asked), self.sampler, size):
            yield [self.story(written, *next(answered)) for written in batch][skip:]
            skip = 0

    def streams(self, rows: Iterable[Row]) -> Iterator[Iterator[Story]]:
        """A short story comes whole, as it is the best of its drafts."""
        rows = list(rows)
        return (iter([story]) for batch in self.batches(rows, len(rows)) for story in batch)

    def prompt(self, row: Row, number: int, sample: int) -> Prompt:
        request, texts = self._request, self._texts_of(row, number, sample)
        ramp = np.pad(_MOOD_RAMP, (len(texts), 0))[-len(texts) :]
        if self.sampler.ends_by_itself:
            ramp[:] = _MOOD_RAMP[0]  # Any sentence may be among the last.
        shifts = np.outer(ramp, request.mood) if request.mood else None
        given, ban = self._given(row.title, texts), brief_of(row, request, _BAN).ban
        return Prompt(given, request.seed, number, sample, shifts=shifts, ban=ban)

    def story(self, written: EncodedStory, row: Row, number: int, sample: int) -> Story:
        """With the given sentences as they were typed. A plan that was not written is read."""
        if self._request.plan and not self.sampler.plan:
            written = written._replace(plan=self._model.encode.plan_of(*written[:2]))
        own, plan = self._model.encode.decode(written.lines, written.plan)
        pairs = zip(self._texts_of(row, number, sample), own, strict=False)
        sentences = tuple(new if text == GAP else text for text, new in pairs)
        return Story(id=row.id, title=row.title, sentences=sentences, sample=sample, plan=plan)

    def _texts_of(self, row: Row, number: int, sample: int) -> list[str]:
        if not self._odds.any():
            return self._texts
        rng = np.random.RandomState([self._request.seed, number, sample, *map(ord, row.title)])
        return self._given_sentences(
            1 + rng.choice(len(self._odds), p=self._odds / self._odds.sum())
        )

    def _given(self, title: str, texts: Sequence[str]) -> EncodedStory:
        """The user's keywords go to the gaps. With none, a plan may start from the title's."""
        encode = self._model.encode
        story = encode.with_gaps(ids := encode.title(title), texts)
        if not (self.sampler.plan and story.plan):
            return story._replace(plan=[])
        own = iter(self._keywords or ([] if story.lines[0] else encode.plan_of(ids, [])))
        return story._replace(plan=[keyword or next(own, []) for keyword in story.plan])

    def _given_sentences(self, count: int) -> list[str]:
        """The story's sentences, with `GAP` for each that is to be written."""
        request = self._request
        if request.fill.strip():
            if request.opening or request.ending or request.decoding.sentences:
                raise UserError("fill is the whole story; leave out opening, ending and sentences.")
            if len(texts := split_at_gaps(request.fill)) > MAX_SENTENCES:
                raise UserError(f"fill has over {MAX_SENTENCES:,} sentences; shorten it.")
            return texts
        opening, ending = split_sentences(request.opening), split_sentences(request.ending)
        if ending and self.sampler.ends_by_itself:
            raise UserError(
                "this model's stories end by themselves; with an ending, set sentences."
            )
        if (needed := len(opening + ending) + max(len(request.keywords), 1)) > count:
            raise UserError(
                f"the opening, keywords and ending need {needed} sentences, and the story has "
                f"{count}; set sentences to {needed} or more."
            )
        return [*opening, *[GAP] * (count - len(opening + ending)), *ending]


def generation_for(model: LoadedModel, request: Request) -> Generation | LongGeneration:
    return (LongGeneration if model.description.spec.traits.outlined else Generation)(
        model, request
    )


def rows_of(titles: Sequence[str]) -> list[Row]:
    """Titles that came from no file, numbered from 1."""
    several = len(titles) > 1
    return [
        Row(str(i), title.strip(), (), f"title {i}" if several else "")
        for i, title in enumerate(titles, 1)
    ]
