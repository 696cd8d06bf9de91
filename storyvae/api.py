"""The Python interface."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import TypedDict, Unpack

import jax
import numpy as np
from jaxtyping import Float

from storyvae.data.readers import Row
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.models.folder import SHIPPED_MODEL, read_model
from storyvae.models.writer import Writer
from storyvae.probing.encoded import Encoded, Encoder
from storyvae.probing.rewriter import Rewriter
from storyvae.probing.scorer import Latents, Score, Scorer
from storyvae.probing.trace import SentenceTrace, Trace, trace
from storyvae.sampling.narrator import Narrator
from storyvae.sampling.prompts import keyword_id, rows_of
from storyvae.spec import MAX_DRAWS, MAX_SENTENCES, Execution, Request
from storyvae.text.display import readable

__all__ = ["Latents", "Score", "SentenceTrace", "Story", "StoryModel", "Trace", "load"]


class _Decoding(TypedDict, total=False):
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


class _Options(_Decoding, total=False):
    opening: str
    keywords: Sequence[str]
    sentences: int


class StoryModel:
    """A trained model. `storyvae.load` makes one.

    Where a method takes a story, plain text stands for one with no title. Sentences count from 0.
    Given latents decode to their likeliest words, unless `temperature` or `decoding` is named.
    """

    def __init__(self, narrator: Narrator) -> None:
        self._narrator, self._description = narrator, narrator.description
        parts = narrator.description, narrator.model, narrator.params
        self._encode = Encoder(narrator.description)
        self._scorer, self._rewriter = Scorer(*parts), Rewriter(*parts)

    # Writing.

    def generate(self, title: str, *, seed: int = 0, **options: Unpack[_Options]) -> Story:
        """Writes one story, and warns if the model does not know some of the title's words.

        The options are those of `storyvae generate`, such as `opening`, `keywords`, `sentences`,
        `decoding` and `temperature`. docs/generating.md lists them all.
        """
        rows, request = self._order([title], seed, 1, 1, options)
        return next(self._narrator.batches(rows, 1, request))[0]

    def generate_many(
        self,
        titles: Iterable[str],
        *,
        seed: int = 0,
        samples: int = 1,
        batch_size: int = Request.batch_size,
        **options: Unpack[_Options],
    ) -> list[Story]:
        """Writes `samples` stories for each title, in order. Each depends on its seed and place."""
        if isinstance(titles, str):
            raise UserError("generate_many takes a list of titles; use generate for one.")
        rows, request = self._order(list(titles), seed, samples, batch_size, options)
        return [s for batch in self._narrator.batches(rows, len(rows), request) for s in batch]

    def redraw(
        self, story: Story | str, index: int, *, seed: int = 0, **options: Unpack[_Decoding]
    ) -> Story:
        """Writes one sentence anew, from a fresh z. It sees the sentences before it, not after."""
        story = _as_story(story)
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
        **options: Unpack[_Decoding],
    ) -> Story:
        """Follows an edited plan, from the first keyword that changed. The planner fills blanks."""
        story, new = _as_story(story), self._plan(plan)
        given = self._encode(story)
        if len(new) != len(given.lines):
            raise UserError(
                f"the plan has {len(new)} keywords for {len(given.lines)} sentences; give each "
                'sentence a keyword or "".'
            )
        same = np.cumprod(np.equal(new, given.plan))
        lines = [line if keep else [] for line, keep in zip(given.lines, same, strict=True)]
        return self._fill(story, Encoded(given.title, lines, new), None, seed, options)

    # The latent space.

    def encode(self, story: Story | str) -> Latents:
        """Each sentence's posterior, q(z | sentence, context)."""
        self._latent_size()
        return self._scorer.latents(self._encode(_as_story(story)))[0]

    def prior(self, story: Story | str) -> Latents:
        """Each sentence's prior, p(z | context), where the context is what precedes it."""
        self._latent_size()
        return self._scorer.latents(self._encode(_as_story(story)))[1]

    def decode(
        self,
        title: str,
        latents: Float[np.ndarray, "S Z"],
        *,
        keywords: Sequence[str] = (),
        seed: int = 0,
        **options: Unpack[_Decoding],
    ) -> Story:
        """Writes a sentence from each row of `latents`. The title may be empty."""
        z, size = np.asarray(latents, float), self._latent_size()
        if z.shape[1:] != (size,) or not 0 < len(z) <= MAX_SENTENCES:
            raise UserError(f"latents has the shape {z.shape}; give (sentences, {size}).")
        ids = self._encode.title(title)
        given = Encoded(
            ids, [[]] * len(z), self._plan(keywords) or self._encode.first_keywords(ids)
        )
        return self._fill(Story(title=title, sentences=()), given, z, seed, options)

    def interpolate(
        self,
        start: Story | str,
        end: Story | str,
        at: float = 0.5,
        *,
        seed: int = 0,
        **options: Unpack[_Decoding],
    ) -> Story:
        """Decodes the point `at`, from 0 to 1, on the line between two stories' posterior means.

        The title and the plan are those of the nearer story.
        """
        a, b = self.encode(start).mean, self.encode(end).mean
        if len(a) != len(b):
            raise UserError(f"the stories have {len(a)} and {len(b)} sentences; make them equal.")
        return self._anew(start if at <= 0.5 else end, a + at * (b - a), seed, options)

    def direction(
        self, toward: Iterable[Story | str], away: Iterable[Story | str]
    ) -> Float[np.ndarray, " Z"]:
        """From the mean z of the sentences in `away` to that of the sentences in `toward`."""

        def centre(group: Iterable[Story | str]) -> Float[np.ndarray, " Z"]:
            if isinstance(group, str | Story) or not (members := list(group)):
                raise UserError("direction takes two lists, each with at least one sentence.")
            each = [(self.encode(member), self.prior(member)) for member in members]
            return np.concatenate([q.mean - p.mean for q, p in each]).mean(0)

        return centre(toward) - centre(away)

    def move(
        self,
        story: Story | str,
        direction: Float[np.ndarray, "*S Z"],
        amount: float = 1.0,
        *,
        seed: int = 0,
        **options: Unpack[_Decoding],
    ) -> Story:
        """Decodes a story's posterior means plus `amount` times one direction, or one for each."""
        z, shape = self.encode(story).mean, np.shape(direction)
        if shape not in (z.shape, z.shape[1:]):
            raise UserError(f"direction has the shape {shape}; give {z.shape[1:]} or {z.shape}.")
        return self._anew(story, z + amount * np.asarray(direction), seed, options)

    # Looking inside.

    def score(self, story: Story | str, *, draws: int = 20, seed: int = 0) -> Score:
        """How likely the story is under its title, from `draws` of each sentence's z."""
        if not 0 < draws <= MAX_DRAWS:
            raise UserError(f"draws is {draws}; give a number from 1 to {MAX_DRAWS}.")
        (s,) = self._scorer.score([self._encode(_as_story(story))], draws, Request(seed=seed).seed)
        return Score(s.weighted, s.bound, s.kl, s.tokens)

    def trace(self, title: str, *, seed: int = 0, **options: Unpack[_Options]) -> Trace:
        """The story that `generate` writes, with each word's attention, cache and gate."""
        model, params = self._narrator.model, self._narrator.params
        if not isinstance(model, Writer):
            raise UserError("hierarchical has no cache or gate to trace; load another preset.")
        (row,), request = self._order([title], seed, 1, 1, options)
        story, written = self._narrator.one(row, request)
        spread = request.decoding.latent_temperature
        return trace(self._description, model, params, spread, written, story)

    def _order(
        self, titles: list[str], seed: int, samples: int, batch_size: int, options: _Options
    ) -> tuple[list[Row], Request]:
        opening, keywords = options.pop("opening", ""), options.pop("keywords", ())
        decoding = self._description.decoding.changed(**options)
        request = Request(decoding, seed, samples, batch_size, opening, _listed(keywords))
        rows = rows_of(titles)
        if notice := self._narrator.check(rows, request)[1]:
            warnings.warn(notice, stacklevel=3)
        return rows, request

    def _plan(self, words: Sequence[str]) -> list[int]:
        return [keyword_id(self._description, word) for word in _listed(words)]

    def _latent_size(self) -> int:
        if not self._description.spec.latent_size:
            raise UserError("this model has no latent; load a CVAE preset, such as cvae_cache.")
        return self._description.spec.latent_size

    def _anew(self, story: Story | str, z: np.ndarray, seed: int, options: _Decoding) -> Story:
        given = self._encode(story := _as_story(story))
        return self._fill(story, given._replace(lines=[[]] * len(z)), z, seed, options)

    def _fill(
        self, story: Story, given: Encoded, z: np.ndarray | None, seed: int, options: _Decoding
    ) -> Story:
        """Writes the gaps in `given`. The other sentences keep their text in `story`."""
        if z is not None and not np.isfinite(z).all():
            raise UserError("some latents are not finite; give ordinary numbers.")
        if unknown := options.keys() - _Decoding.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        if z is not None and "decoding" not in options:
            options.setdefault("temperature", 0.0)
        request = Request(self._description.decoding.changed(**options), seed)
        (written,) = self._rewriter([given], None if z is None else [z], request.decoding, seed)
        spell = self._description.vocabulary.decode
        sentences = tuple(
            story.sentences[i] if given.lines[i] else readable(spell(line))
            for i, line in enumerate(written.lines)
        )
        return dataclasses.replace(story, sentences=sentences, plan=tuple(spell(written.plan)))


def _listed(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(words.split(",") if isinstance(words, str) else words)


def _as_story(story: Story | str) -> Story:
    return Story.from_text(story) if isinstance(story, str) else story


def load(path: str | os.PathLike[str] | None = None, *, precision: str = "float32") -> StoryModel:
    """Opens an export, a workdir at its best checkpoint, or by default the shipped model."""
    execution = Execution.for_platform(jax.default_backend(), precision)
    saved = read_model(SHIPPED_MODEL if path is None else os.path.expanduser(path))
    return StoryModel(Narrator(saved.description, saved.params, execution))
