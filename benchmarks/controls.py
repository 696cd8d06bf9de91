"""How well a model can be steered. docs/steering.md explains each figure.

    python -m benchmarks.controls --model=smol-360m --stories=runs/roc/test.csv --out=runs/controls

It prints a line for each figure, and writes what each control wrote, for a blind reading.
The mood is judged by a classifier, which needs the `stand-ins` extra.
"""

import collections
import dataclasses
import difflib
import functools
import itertools
import json
import pathlib
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from absl import app, flags

import storyvae
from storyvae import Story
from storyvae.data.readers import read_stories
from storyvae.data.stories import GAP, to_line
from storyvae.runtime import startup
from storyvae.text.tokens import split_words

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CONTROLS = ("ending", "fill", "keywords", "decode", "pairs", "move", "mood", "style", "interpolate")
EXAMPLES = json.loads(pathlib.Path(__file__).with_name("directions.json").read_bytes())
PAIRS = json.loads(pathlib.Path(__file__).with_name("minimal_pairs.json").read_bytes())
_PRESENT = re.compile(r"\b(is|are|am|has|have|does|goes|feels|loves|decides|gets|makes|says)\b")
_PAST = re.compile(r"\b(was|were|had|did|went|felt|got|made|said|took|\w{2,}ed)\b")

_MODEL = flags.DEFINE_string("model", "smol-360m", "A model's name or folder.")
_STORIES = flags.DEFINE_string("stories", None, "Real stories of five sentences.", required=True)
_COUNT = flags.DEFINE_integer("count", 100, "How many of them, from the first.", 2)
_OUT = flags.DEFINE_string("out", None, "A folder for the story files.", required=True)
_ONLY = flags.DEFINE_list("only", [*CONTROLS], "The controls to measure.")
_AMOUNT = flags.DEFINE_float("amount", 1, "Scales each direction.")
_PRECISION = flags.DEFINE_string("precision", None, "As in `storyvae.load`.")

Figures = Iterator[tuple[str, float | list[float]]]


def f1(a: str, b: str) -> float:
    """Of two texts' lower-cased words. Punctuation does not count."""
    x, y = (collections.Counter(re.findall(r"\w+", text.lower())) for text in (a, b))
    return 2 * (x & y).total() / max(x.total() + y.total(), 1)


def in_order(a: str, b: str) -> float:
    """difflib's ratio, of the same words."""
    x, y = (re.findall(r"\w+", text.lower()) for text in (a, b))
    return difflib.SequenceMatcher(None, x, y).ratio()


def sentence_mean(
    stories: Sequence[Story], others: Sequence[Story], likeness: Callable[[str, str], float] = f1
) -> float:
    pairs = (
        zip(a.sentences, b.sentences, strict=True) for a, b in zip(stories, others, strict=True)
    )
    return float(np.mean([likeness(*pair) for pair in itertools.chain(*pairs)]))


@functools.cache
def _classifier() -> Callable[..., list[dict]]:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.pipeline("text-classification", CLASSIFIER)


def ends_happily(stories: Sequence[Story]) -> np.ndarray:
    found = _classifier()([story.sentences[-1] for story in stories], batch_size=32)
    return np.array([x["label"] == "POSITIVE" for x in found])


class Controls:
    """A method for each control, which yields its figures."""

    def __init__(self, model: storyvae.StoryModel, stories: list[Story], out: pathlib.Path) -> None:
        self.model, self.stories, self.out = model, stories, out
        self.titles = [story.title for story in stories]

    def ending(self) -> Figures:
        """`fill` is `generate` with an ending of its own for each title."""
        written = self._keep("ending", self.model.fill(self._without(0, 1, 2, 3)))
        pairs = zip(written, self.stories, strict=True)
        yield (
            "ending, kept as typed, %",
            _percent([a.sentences[4:] == b.sentences[4:] for a, b in pairs]),
        )

    def fill(self) -> Figures:
        written = self._keep("fill", self.model.fill(self._without(2)))
        pairs = zip(written, self.stories, strict=True)
        yield (
            "fill, F1 with the lost sentence",
            float(np.mean([f1(a.sentences[2], b.sentences[2]) for a, b in pairs])),
        )

    def keywords(self) -> Figures:
        """Each title is given its real story's keywords."""
        plans = [self.model.keywords(story) for story in self.stories]
        plans = [tuple(x if x.isalpha() else "" for x in plan) for plan in plans]
        asked = [
            dataclasses.replace(x, plan=plan)
            for x, plan in zip(self._without(*range(5)), plans, strict=True)
        ]
        written = self._keep("keywords", self.model.fill(asked))
        found = [
            word.lower() in split_words(sentence.lower())
            for plan, story in zip(plans, written, strict=True)
            for word, sentence in zip(plan, story.sentences, strict=True)
            if word
        ]
        yield "keywords in their sentences, %", _percent(found)

    def decode(self) -> Figures:
        for name, side in (("posterior", self.model.encode), ("prior", self.model.prior)):
            written = self._keep(name, self.model.decode(self.titles, side(self.stories)))
            yield f"decode, F1 from the {name}", sentence_mean(written, self.stories)
            yield "  words kept in order", sentence_mean(written, self.stories, in_order)

    def pairs(self) -> Figures:
        """Each sentence of a minimal pair is encoded alone. A tie counts as a miss."""
        texts = [[x for pair in pairs for x in pair] for pairs in PAIRS.values()]
        latents = self.model.encode([*itertools.chain(*texts)])
        written = iter(self.model.decode([""] * len(latents), latents))
        for kind, own in zip(PAIRS, texts, strict=True):
            found = enumerate(x.story for x in itertools.islice(written, len(own)))
            nearer = [in_order(x, own[i]) > in_order(x, own[i ^ 1]) for i, x in found]
            yield f"minimal pairs of {kind}, nearer their own, %", _percent(nearer)

    def move(self) -> Figures:
        """Each ending moves toward the mood that the classifier does not find in it."""
        way, happy = self._direction("happy", "sad"), ends_happily(self.stories)
        yield (
            "move by 0.01, F1",
            sentence_mean(self.model.move(self.stories, way, 0.01), self.stories),
        )
        moved = []
        for name, sign, was in (("happy", 1, ~happy), ("sad", -1, happy)):
            some = list(itertools.compress(self.stories, was))
            moved += (own := self.model.move(some, way, sign * _AMOUNT.value, index=-1))
            yield (
                f"move, of {len(some)} endings turned {name}, %",
                _percent(ends_happily(own) == (sign > 0)),
            )
        self._keep("move", moved)

    def mood(self) -> Figures:
        way = self._direction("happy", "sad")
        for name, sign in (("happy", 1), ("sad", -1)):
            written = self.model.generate_many(
                self.titles, mood=sign * _AMOUNT.value * way, best_of=1
            )
            yield (
                f"mood {name}, happy endings, %",
                _percent(ends_happily(self._keep(name, written))),
            )

    def style(self) -> Figures:
        """Tense is told by lists of verbs. Length's direction comes from the other sentences."""
        by_length = sorted((x for story in self.stories for x in story.sentences[:-1]), key=len)
        ways = (
            self._direction("present", "past"),
            self.model.direction(by_length[-50:], by_length[:50]),
        )
        present, longer = (self.model.move(self.stories, x, _AMOUNT.value, index=-1) for x in ways)
        before, after, longer = (
            [x.sentences[-1] for x in own]
            for own in (self.stories, self._keep("present", present), self._keep("longer", longer))
        )
        yield (
            "tense, endings in the present before and after, %",
            [
                _percent([bool(_PRESENT.search(x) and not _PAST.search(x)) for x in own])
                for own in (before, after)
            ],
        )
        yield (
            "length, an ending's words before and after",
            [float(np.mean([len(x.split()) for x in own])) for own in (before, longer)],
        )

    def interpolate(self) -> Figures:
        half = len(self.stories) // 2
        ends = self.stories[:half], self.stories[half : 2 * half]
        paths = self.model.interpolate(*ends, np.linspace(0, 1, 9).tolist())
        (self.out / "interpolate.jsonl").write_text("".join(map(to_line, itertools.chain(*paths))))
        for name, own in zip(("first", "second"), ends, strict=True):
            near = np.array(
                [
                    [sentence_mean([x], [end]) for x in path]
                    for path, end in zip(paths, own, strict=True)
                ]
            )
            yield f"interpolate, F1 with the {name}", near.mean(0).tolist()
            steps = np.abs(np.diff(near)).max(1).mean() / abs((near[:, -1] - near[:, 0]).mean())
            yield "  a path's largest step, % of the whole change", 100 * steps

    def _without(self, *indices: int) -> list[Story]:
        return [
            dataclasses.replace(
                story,
                sentences=tuple(GAP if i in indices else x for i, x in enumerate(story.sentences)),
            )
            for story in self.stories
        ]

    def _direction(self, toward: str, away: str) -> np.ndarray:
        return self.model.direction(EXAMPLES[toward], EXAMPLES[away])

    def _keep(self, name: str, stories: list[Story]) -> list[Story]:
        """With the real stories' ids."""
        ids = {story.id for story in self.stories}
        if not ids >= {story.id for story in stories}:
            stories = [
                dataclasses.replace(x, id=y.id) for x, y in zip(stories, self.stories, strict=True)
            ]
        (self.out / f"{name}.jsonl").write_text("".join(map(to_line, stories)))
        return stories


def _percent(hits: Sequence[bool] | np.ndarray) -> float:
    return 100 * float(np.mean(hits))


def main(_: list[str]) -> None:
    startup.keep_freed_memory()
    startup.cache_compiled_programs()
    rows = itertools.islice(read_stories(_STORIES.value), _COUNT.value)
    stories = [Story(id=row.id, title=row.title, sentences=row.sentences) for row in rows]
    (out := pathlib.Path(_OUT.value)).mkdir(parents=True, exist_ok=True)
    controls = Controls(storyvae.load(_MODEL.value, precision=_PRECISION.value), stories, out)
    for control in _ONLY.value:
        for name, value in getattr(controls, control)():
            print(f"{name:<52}", *(f"{x:.2f}" for x in np.ravel(value)), flush=True)


if __name__ == "__main__":
    flags.register_validator("only", lambda x: set(x) <= set(CONTROLS), f"choose among {CONTROLS}")
    app.run(main)
