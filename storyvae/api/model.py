"""`StoryModel`: it checks each method's arguments, and hands the work to `inference`."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from storyvae.api.arguments import (
    StoryLike,
    as_gapped,
    as_index,
    as_keywords,
    as_list,
    as_numbers,
    as_step,
    as_stories,
    as_story,
    as_texts,
    check_options,
    one_or_all,
)
from storyvae.api.stream import StoryStream
from storyvae.data.readers import Row
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.inference import editing
from storyvae.inference.editing import Edit
from storyvae.inference.encoding import EncodedStory
from storyvae.inference.generation import Generation, generation_for, rows_of
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.long_generation import LongGeneration
from storyvae.inference.scorer import score_stories
from storyvae.inference.scores import Score, StoryScores
from storyvae.inference.trace import Trace, trace_story
from storyvae.spec.brief import BRIEF_FIELDS, Brief
from storyvae.spec.checks import MAX_DRAWS, MAX_SENTENCES
from storyvae.spec.decoding import Decoding, Request, check_kind, mood_amount_of, options_of
from storyvae.storage.directions import Directions

_FILL_OPTIONS = {"decoding", *options_of(Decoding)} - {"sentences"}
_LATENT_OPTIONS = _FILL_OPTIONS - {"best_of"}
_COUPLED_OPTIONS = {"temperature", "min_tokens", "max_tokens"}
_FILL_DRAFTS, _MOVE_TEMPERATURE = 4, 0.5
_FULL_STEP = 2.5  # It must outweigh the words that a sentence already has.


class StoryModel:
    """A trained model. `storyvae.load` makes one.

    Where a method takes a story, plain text stands for one with no title. Sentences count from 0.
    `fill`, `score` and the methods on latents also take lists, and run in batches. The options are
    those of `storyvae generate`, such as `temperature`; docs/generating.md lists them all.
    Given latents decode to their likeliest words, unless `temperature` or `decoding` is named.
    """

    def __init__(
        self,
        model: LoadedModel,
        directions: Directions | None = None,
        for_long_stories: Callable[[], "StoryModel"] | None = None,
    ) -> None:
        self._for_long_stories = for_long_stories
        self._model, self._encode, self._directions = model, model.encode, directions
        self._description, self._traits = model.description, model.description.spec.traits

    def generate(self, title: str = "", *, seed: int = 0, **options: Any) -> Story:
        """Writes one story, and warns if the model does not know some of the words it is given.

        It also takes `opening`, `ending`, `keywords`, `plan`, `mood`, `mood_amount` and `ban`.
        A long story takes `premise`, `characters`, `words` and `outline`, and needs no title.
        """
        check_kind("the title", title, str)
        generation, rows = self._generation([title], options, seed=seed)
        return next(generation.batches(rows, 1))[0]

    def stream(self, title: str = "", *, seed: int = 0, **options: Any) -> StoryStream:
        """The story of `generate`, a sentence at a time. A long one is given as it is written."""
        check_kind("the title", title, str)
        generation, rows = self._generation([title], options, seed=seed)
        return StoryStream(next(generation.streams(rows)))

    def generate_many(
        self,
        titles: Iterable[str],
        *,
        seed: int = 0,
        samples: int = 1,
        batch_size: int | None = None,
        **options: Any,
    ) -> list[Story]:
        """Writes `samples` stories for each title, in order. Each depends on its seed and index."""
        if isinstance(titles, str):
            raise UserError("generate_many takes a list of titles; use generate for one.")
        counts = {"seed": seed, "samples": samples, "batch_size": batch_size}
        generation, rows = self._generation(titles, options, **counts)
        return [story for batch in generation.batches(rows, len(rows)) for story in batch]

    def trace(self, title: str, *, seed: int = 0, **options: Any) -> Trace:
        """The story that `generate` writes, with each word's attention, cache and gate."""
        generation, (row,) = self._generation([title], options, seed=seed)
        if not (self._traits.traceable and isinstance(generation, Generation)):
            raise UserError(
                'this model has no cache or gate to trace; load a recurrent one, like "embedded".'
            )
        return trace_story(self._model, generation, row)

    def fill(
        self,
        story: StoryLike | Sequence[str | None] | Sequence[Story],
        *,
        title: str = "",
        seed: int = 0,
        **options: Any,
    ) -> Any:
        """Writes each sentence that is `None`, or "___" in plain text.

        Of `best_of` drafts, it keeps the one that best fits the sentences around it. It
        takes a `Story`, a list of them, or one story's text or sentences with its `title`. It
        follows a story's `plan`, in which "" leaves a keyword to the model.
        """
        stories, several = as_gapped(story, title)
        edits = [Edit(x, self._encode.gapped(x)) for x in stories]
        request = self._request(seed, {"best_of": _FILL_DRAFTS} | options, _FILL_OPTIONS)
        filled = editing.fill_gaps(self._model, edits, request)
        return filled if several else filled[0]

    def redraw(
        self, story: StoryLike, index: int, *, keyword: str = "", seed: int = 0, **options: Any
    ) -> Story:
        """Writes one sentence anew, from a fresh z. With `best_of` over 1, it fits what follows.

        The planner chooses its keyword, unless it is given one.
        """
        title, lines, plan = self._encode(story := as_story(story))
        index, lines, plan = as_index(index, len(lines)), [*lines], [*plan]
        lines[index] = []
        if plan or keyword:
            (plan[index],) = self._plan([keyword or ""])
        return self._fill(Edit(story, EncodedStory(title, lines, plan)), seed, options)

    def rewrite(
        self, story: StoryLike, plan: Sequence[str], *, seed: int = 0, **options: Any
    ) -> Story:
        """Follows an edited plan, from the first keyword that changed. The planner fills blanks."""
        given, words = self._encode(story := as_story(story)), as_keywords(plan)
        if len(words) != len(given.lines):
            raise UserError(
                f"the plan has {len(words)} keywords for {len(given.lines)} sentences; give each "
                'sentence a keyword or "".'
            )
        # The story's own keywords stand, even those that the model would not take from a user.
        own = dict(zip(self._encode.decode([], given.plan)[1], given.plan, strict=False))
        new = [own.get(word) or self._encode.keyword(word) for word in words]
        same = np.cumprod([a == b for a, b in zip(new, given.plan, strict=True)])
        lines = [line if keep else [] for line, keep in zip(given.lines, same, strict=True)]
        return self._fill(Edit(story, EncodedStory(given.title, lines, new)), seed, options)

    def keywords(self, story: StoryLike) -> tuple[str, ...]:
        """RAKE's keyword for each sentence, as a planner is trained on."""
        title, lines, _ = self._encode(as_story(story))
        return self._encode.decode([], self._description.tokenizer.keywords(title, lines))[1]

    def score(
        self, story: StoryLike | Iterable[StoryLike], *, draws: int = 20, seed: int = 0
    ) -> Any:
        """A `Score`: how likely the story is under its title, from `draws` of each sentence's z."""
        check_kind("draws", draws, int)
        if not 0 < draws <= MAX_DRAWS:
            raise UserError(f"draws is {draws}; give a number from 1 to {MAX_DRAWS}.")
        stories, seed = [*map(self._encode, as_stories(story))], Request(seed=seed).seed
        exact = self._traits.optional_latent  # Then only the bound needs a z, and one will do.
        drawn = [*score_stories(self._model, stories, 1 if exact else draws, seed)]
        pairs = zip(score_stories(self._model, stories, 0) if exact else drawn, drawn, strict=True)
        return one_or_all(story, [Score(a.weighted, b.bound, b.kl, b.tokens) for a, b in pairs])

    def encode(self, story: StoryLike | Iterable[StoryLike]) -> Any:
        """`Latents`: each sentence's posterior, q(z | sentence, context)."""
        return one_or_all(story, [s.posterior for s in self._scores(as_stories(story))])

    def prior(self, story: StoryLike | Iterable[StoryLike]) -> Any:
        """`Latents`: each sentence's prior, p(z | what precedes it)."""
        return one_or_all(story, [s.prior for s in self._scores(as_stories(story))])

    def decode(
        self,
        title: str | Iterable[str],
        latents: Any,
        *,
        keywords: Sequence[str] = (),
        seed: int = 0,
        **options: Any,
    ) -> Any:
        """Writes a sentence from each row of `latents`, an array or `Latents`.

        The title may be empty. A list of titles takes a list of latents.
        """
        titles = [title] if isinstance(title, str) else as_texts("titles", title)
        each = [latents] if isinstance(title, str) else as_list("latents", latents)
        zs, size, edits = [as_numbers("a latent", z) for z in each], self._latent_size(), []
        if len(titles) != len(zs):
            raise UserError(f"there are {len(titles)} titles for {len(zs)} latents; pair them.")
        for text, z in zip(titles, zs, strict=True):
            if z.shape[1:] != (size,) or not 0 < len(z) <= MAX_SENTENCES:
                raise UserError(f"latents has the shape {z.shape}; give (sentences, {size}).")
            if len(asked := self._plan(keywords)) > len(z):
                raise UserError(f"there are {len(asked)} keywords for {len(z)} latents; pair them.")
            plan = asked or self._encode.plan_of(self._encode.title(text), [])
            given = EncodedStory(self._encode.title(text), [[]] * len(z), plan)
            edits.append(Edit(Story(title=text, sentences=()), given, z))
        return one_or_all(title, editing.fill_gaps(self._model, edits, self._greedy(seed, options)))

    def interpolate(
        self,
        start: StoryLike | Iterable[StoryLike],
        end: StoryLike | Iterable[StoryLike],
        at: float | Sequence[float] = 0.5,
        *,
        seed: int = 0,
        **options: Any,
    ) -> Any:
        """Decodes the point `at`, or each point, on the line between two stories' posterior means.

        The result has the nearer story's title. A model whose z is too small to hold a sentence
        also writes from that story's title and plan. A pretrained one writes its own plan, and
        reads only a title that both stories share.
        """
        starts, ends, points = as_stories(start), as_stories(end), as_numbers("at", at)
        if len(starts) != len(ends) or not points.size:
            raise UserError("interpolate takes as many ends as starts, and at least one point.")
        edits = []
        for a, b in zip(self._whole(starts), self._whole(ends), strict=True):
            edits += [editing.between(self._model, a, b, x) for x in points.ravel()]
        for edit in edits:
            as_numbers("a latent", edit.latents)
        stories = editing.fill_gaps(self._model, edits, self._greedy(seed, options))
        paths = [stories[i : i + points.size] for i in range(0, len(stories), points.size)]
        return one_or_all(start, paths if points.ndim else stories)

    def direction(
        self, toward: Iterable[StoryLike], away: Iterable[StoryLike]
    ) -> Float[np.ndarray, " Z"]:
        """From the mean z of the sentences in `away` toward that of the sentences in `toward`.

        The difference of two means shrinks as they cover more sentences, so its length is set by
        their mean distance from their priors. An `amount` of 1 is then a full step.
        """

        def offsets(group: Iterable[StoryLike]) -> Float[np.ndarray, "N Z"]:
            if isinstance(group, StoryLike) or not (members := as_stories(group)):
                raise UserError("direction takes two lists, each with at least one sentence.")
            return np.concatenate([s.posterior.mean - s.prior.mean for s in self._scores(members)])

        ends = offsets(toward), offsets(away)
        if not (way := ends[0].mean(0) - ends[1].mean(0)).any():
            raise UserError("toward and away have the same mean; give sentences that differ.")
        length = _FULL_STEP * np.linalg.norm(np.concatenate(ends), axis=1).mean()
        return way * length / np.linalg.norm(way)

    def save_direction(
        self, direction: ArrayLike, path: str | os.PathLike[str], *, overwrite: bool = False
    ) -> None:
        """Writes a file whose path `move` and `mood` take in place of the direction."""
        if not (self._directions and isinstance(path, str | os.PathLike)):
            raise UserError(f"path is {path!r:.40}; give a file's name.")
        self._directions.write(os.path.expanduser(path), self._step(direction, 1), overwrite)

    def move(
        self,
        story: StoryLike | Iterable[StoryLike],
        direction: ArrayLike | os.PathLike[str],
        amount: float = 1.0,
        *,
        index: int | None = None,
        seed: int = 0,
        **options: Any,
    ) -> Any:
        """Adds `amount` times a direction to each sentence's posterior mean, or to `index`'s alone.

        Only a sentence that takes a step is written anew. That is done with noise under which the
        old mean gives the old words, so a small step changes few. At temperature 0, or with an
        option that bends the logits, it is done as `decode` does.
        """
        edits, steps = self._whole(as_stories(story)), []
        for shape in (np.asarray(edit.latents).shape for edit in edits):
            step = np.broadcast_to(self._step(direction, amount, shape), shape)
            steps.append(
                step if index is None else step * np.eye(len(step))[:, [as_index(index, len(step))]]
            )
        if coupled := options.keys() <= _COUPLED_OPTIONS:
            options.setdefault("temperature", _MOVE_TEMPERATURE)
        request = self._greedy(seed, options)
        coupled &= request.decoding.temperature > 0
        return one_or_all(story, editing.move(self._model, edits, steps, request, coupled))

    def _generation(
        self, titles: Iterable[str], options: dict[str, Any], **counts: Any
    ) -> tuple[Generation | LongGeneration, list[Row]]:
        own = options_of(Request).keys() - {"seed", "samples", "fill"}
        check_options(
            options, {*own, *_FILL_OPTIONS, *BRIEF_FIELDS, "sentences", "mood", "mood_amount"}
        )
        brief = Brief.of(options)
        if brief.is_for_a_long_story and self._for_long_stories:
            return self._for_long_stories()._generation(titles, options, **counts)
        options = {name: x for name, x in options.items() if name not in BRIEF_FIELDS}
        asked = {name: options.pop(name) for name in own & options.keys()}
        asked["keywords"] = as_keywords(asked.get("keywords", ()))
        mood = options.pop("mood", None)
        amount = mood_amount_of(mood, options.pop("mood_amount", None))
        asked["mood"] = () if mood is None else tuple(self._step(mood, amount).tolist())
        request = Request(
            self._description.decoding_with(**options), **asked, **counts, brief=brief
        )
        generation, rows = generation_for(self._model, request), rows_of(as_texts("titles", titles))
        if notice := generation.check(rows)[1]:
            warnings.warn(notice, stacklevel=3)
        return generation, rows

    def _request(self, seed: int, options: dict[str, Any], known: set[str]) -> Request:
        check_options(options, known)
        return Request(self._description.decoding.changed(**options), seed)

    def _greedy(self, seed: int, options: dict[str, Any]) -> Request:
        """For given latents: one draft, of the likeliest words unless the options say otherwise."""
        options = options if "decoding" in options else {"temperature": 0.0} | options
        decoding = self._request(seed, options, _LATENT_OPTIONS).decoding
        if self._traits.plan_inline and not decoding.temperature:
            decoding = dataclasses.replace(decoding, plan_temperature=0.0)
        return Request(dataclasses.replace(decoding, best_of=1), seed)

    def _fill(self, edit: Edit, seed: int, options: dict[str, Any]) -> Story:
        request = self._request(seed, options, _FILL_OPTIONS)
        return editing.fill_gaps(self._model, [edit], request)[0]

    def _plan(self, words: Sequence[str]) -> list[list[int]]:
        return [self._encode.keyword(word) for word in as_keywords(words)]

    def _latent_size(self) -> int:
        if not self._traits.latent_size:
            raise UserError("this model has no latent; load a CVAE preset, such as cvae_cache.")
        return self._traits.latent_size

    def _scores(self, stories: list[Story]) -> Iterable[StoryScores]:
        self._latent_size()
        return score_stories(self._model, [*map(self._encode, stories)])

    def _whole(self, stories: list[Story]) -> list[Edit]:
        """Each story with all of its sentences, and their posterior means."""
        pairs = zip(stories, self._scores(stories), strict=True)
        return [Edit(story, self._encode(story), found.posterior.mean) for story, found in pairs]

    def _step(self, direction: Any, amount: Any, *shapes: tuple[int, ...]) -> np.ndarray:
        """`amount` times a direction, which may be named, of the shape (Z,) or one of `shapes`."""
        shapes = (self._latent_size(),), *shapes
        if self._directions and isinstance(direction, str | os.PathLike):
            direction = self._directions.read(direction)
        return as_step(direction, amount, shapes)
