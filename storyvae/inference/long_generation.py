"""Premises in, long stories out: first the best of several outlines, and then the story."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax

from storyvae.data.readers import Row
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.inference import batching
from storyvae.inference.briefs import brief_of
from storyvae.inference.line_sampler import ScriptedRow, write_lines
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.long_story import LongStory, OutlineDraft
from storyvae.inference.token_sampler import TokenSampler
from storyvae.spec.brief import Brief
from storyvae.spec.checks import MAX_LINE_TOKENS
from storyvae.spec.decoding import Request
from storyvae.text.markup import REDDIT_TAGS, mended
from storyvae.text.outline import count_words
from storyvae.text.sentences import split_paragraphs
from storyvae.text.tokenizers.interface import Ids
from storyvae.text.untokenize import untokenize
from storyvae.types import EOS

DEFAULT_WORDS = 300
_POINT_TOKENS, _FEWEST_WORDS_A_PART, _POSITIONS_A_WORD = 40, 15, 3
_STORY_DRAWS = 2**20  # Past the sample numbers of the outlines, so that the two share no noise.


class _Job(NamedTuple):
    """One story to write."""

    story: Story  # With its opening, and its outline once it has one.
    brief: Brief
    title: Ids  # What the model reads as one: the premise, if there is one.
    number: int  # Its place among the titles.


class LongGeneration:
    """One request, checked against a model with an outline. It has `Generation`'s methods."""

    def __init__(self, model: LoadedModel, request: Request) -> None:
        self._model, self._request, decoding = model, request, request.decoding
        unused = {name: getattr(request, name) for name in ("keywords", "ending", "fill", "mood")}
        for name, value in (unused | {"sentences": decoding.sentences}).items():
            if value:
                raise UserError(
                    f"a long story takes no {name}; give it an outline, or its length in words."
                )
        if decoding.beam_size > 1:
            raise UserError("a long story is not searched for; leave out beam_size.")
        tokenizer, self._most_words = model.description.tokenizer, DEFAULT_WORDS
        self._sampler = TokenSampler.of(decoding, tokenizer)
        longest = min(_POINT_TOKENS, decoding.max_tokens)
        planning = decoding.changed(max_tokens=longest, latent_temperature=0.0)
        planning = planning.changed(temperature=decoding.plan_temperature)
        self._planner = TokenSampler.of(planning, tokenizer)
        paragraphs = split_paragraphs(request.opening)
        starts = itertools.accumulate(map(len, paragraphs[:-1]))
        self._opening = Story(title="", sentences=itertools.chain(*paragraphs), paragraphs=starts)  # type: ignore[arg-type]
        for i, sentence in enumerate(self._opening.sentences, 1):
            model.encode.line(sentence, f"sentence {i}")

    def check(self, rows: Iterable[Row]) -> tuple[int, str | None]:
        """Refuses a bad premise or brief. Returns the count."""
        count = 0
        for job in (self._job(row, 0, 0) for row in rows):
            count, self._most_words = count + 1, max(self._most_words, job.brief.words)
            if count > 1 and self._request.brief.premise:
                raise UserError("one premise is given for several titles; give each its own.")
            if self._long_story(job).is_crowded:
                raise UserError(
                    f"this model's {self._model.description.spec.traits.max_length:,} positions "
                    "may not hold the story; ask for fewer words."
                )
        return count, None

    def batches(self, rows: Iterable[Row], count: int, skip: int = 0) -> Iterator[list[Story]]:
        """The stories of `count` titles, less the first `skip`. Every host must call it alike."""
        request, tokens = self._request, self._model.description.spec.traits.batch_tokens
        fitting = batching.room() * tokens // (_POSITIONS_A_WORD * self._most_words)
        size = batching.batch_size(request.batch_size or fitting, count * request.samples)
        jobs = itertools.islice(self._jobs(rows), skip // size * size, None)
        skip %= size
        while batch := [*itertools.islice(jobs, size)]:
            *_, stories = self._write(batch, size)
            yield stories[skip:]
            skip = 0

    def streams(self, rows: Iterable[Row]) -> Iterator[Iterator[Story]]:
        """For each story, the story so far: with its outline, and again after every line."""
        for job in self._jobs(rows):
            yield (stories[0] for stories in self._write([job], jax.device_count()))

    def _jobs(self, rows: Iterable[Row]) -> Iterator[_Job]:
        for (i, row), sample in (
            (x, s) for x in enumerate(rows) for s in range(self._request.samples)
        ):
            yield self._job(row, i, sample)

    def _job(self, row: Row, number: int, sample: int) -> _Job:
        brief, where = brief_of(row, self._request), f"{row.where}: " if row.where else ""
        brief = dataclasses.replace(brief, words=brief.words or DEFAULT_WORDS)
        if brief.outline and not self._request.plan:
            raise UserError(f"{where}an outline is given with plan turned off; leave out one.")
        opening = count_words(*self._opening.sentences)
        if (needed := max(_FEWEST_WORDS_A_PART * len(brief.outline), opening + 1)) > brief.words:
            raise UserError(
                f"{where}the outline or opening needs {needed} words, and the story has "
                f"{brief.words}; set words to {needed} or more."
            )
        title = self._model.encode.line(
            untokenize(mended(REDDIT_TAGS.sub("", brief.premise)) or row.title),
            f"{where}the premise",
        )
        own = {"id": row.id, "title": row.title or brief.premise, "outline": brief.outline}
        return _Job(dataclasses.replace(self._opening, **own, sample=sample), brief, title, number)  # type: ignore[arg-type]

    def _long_story(self, job: _Job) -> LongStory:
        decoding = self._request.decoding
        given = job.title, job.brief, decoding.max_tokens, job.story
        return LongStory(self._model.description, *given, not decoding.dry)

    def _write(self, jobs: Sequence[_Job], size: int) -> Iterator[list[Story]]:
        jobs = self._with_outlines(jobs, size)
        stories = [*map(self._long_story, jobs)]
        yield [x.story for x in stories]
        rows = [
            self._row(x, job, _STORY_DRAWS + job.story.sample)
            for x, job in zip(stories, jobs, strict=True)
        ]
        for _ in write_lines(self._model, self._sampler, rows, size):
            yield [x.story for x in stories]

    def _with_outlines(self, jobs: Sequence[_Job], size: int) -> list[_Job]:
        drafts = self._outline_drafts([x for x in jobs if self._lacks_outline(x)], size)

        def planned(job: _Job) -> _Job:
            best = max(next(drafts), key=OutlineDraft.rank)
            return job._replace(story=dataclasses.replace(job.story, outline=tuple(best.points)))

        return [planned(job) if self._lacks_outline(job) else job for job in jobs]

    def _lacks_outline(self, job: _Job) -> bool:
        return self._request.plan and not job.story.outline

    def _outline_drafts(self, jobs: Sequence[_Job], size: int) -> Iterator[list[OutlineDraft]]:
        """An opening is read as part of the premise, as far as there is room."""
        description, each = self._model.description, self._planner.drafts
        opening = description.tokenizer.encode(self._opening.story)
        size = batching.batch_size(2 * size, size, each)  # An outline needs half a story's cache.
        for some in (jobs[i : i + size] for i in range(0, len(jobs), size)):
            drafts, rows = [], []
            for job, i in itertools.product(some, range(each)):
                title = [*[*job.title[:-1], *opening[:-1]][:MAX_LINE_TOKENS], EOS]
                drafts.append(OutlineDraft(description, title, job.brief, self._planner.max_tokens))
                rows.append(self._row(drafts[-1], job, job.story.sample * each + i))
            for _ in write_lines(self._model, self._planner, rows, size * each):
                pass
            yield from (drafts[i : i + each] for i in range(0, len(drafts), each))

    def _row(self, writer: LongStory | OutlineDraft, job: _Job, sample: int) -> ScriptedRow:
        rng_indices = self._request.seed, job.number, sample
        return ScriptedRow(writer.script(), writer.positions, job.title, rng_indices, job.brief.ban)
