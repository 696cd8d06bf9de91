"""Prepared data: each story's text and word ids, and the batches cut from them."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Int

from storyvae.data.checksums import checksums, fingerprint
from storyvae.data.outlined import training_lines
from storyvae.errors import UserError
from storyvae.storage import files
from storyvae.storage.model_folder import Description
from storyvae.storage.records import check_unchanged, read_record, read_vocabulary
from storyvae.text.display import detokenize
from storyvae.text.tokenizers.interface import Tokenizer
from storyvae.text.vocabulary import SPECIALS, Vocabulary
from storyvae.types import EOS, PAD, UNK


class Split(NamedTuple):
    """Stories of any shape, end to end. Each is a title and then its sentences."""

    tokens: Int[np.ndarray, " tokens"]
    line_starts: Int[np.ndarray, " lines+1"]  # Into `tokens`.
    story_starts: Int[np.ndarray, " stories+1"]  # Into `line_starts`.

    @classmethod
    def pack(cls, stories: Sequence[Sequence[Sequence[int]]]) -> "Split":
        lines = list(itertools.chain.from_iterable(stories))
        tokens = np.fromiter(itertools.chain.from_iterable(lines), np.int32)
        return cls(tokens, np.cumsum([0, *map(len, lines)]), np.cumsum([0, *map(len, stories)]))

    @property
    def size(self) -> int:
        return len(self.story_starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        """The most lines in a story and the most tokens in a line: a shape that drops nothing."""
        return int(np.diff(self.story_starts).max()), int(np.diff(self.line_starts).max())

    def first(self, count: int) -> "Split":
        return self._replace(story_starts=self.story_starts[: count + 1])

    def padded(
        self, stories: Int[np.ndarray, " B"], shape: tuple[int, int], vocab_size: int
    ) -> Int[np.ndarray, "B L T"]:
        """The given stories, with rare words as UNK. An index past the end is an absent story."""
        first = self.story_starts.take(stories, mode="clip")[:, None]
        end = self.story_starts.take(stories + 1, mode="clip")[:, None]
        lines = first + np.arange(shape[0])
        starts, ends = (self.line_starts[np.minimum(i, end)][..., None] for i in (lines, lines + 1))
        places = starts + np.arange(shape[1])
        ids = np.where(places < ends, self.tokens.take(places, mode="clip"), PAD)
        return np.where(ids < vocab_size, ids, UNK).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A prepared folder. Arrays are memory-mapped, so a host holds only its own stories."""

    vocabulary: Vocabulary
    train: Split
    valid: Split
    fingerprint: str
    text_folder: epath.Path | None  # Format 1 kept no text.
    has_briefs: bool  # Formats 1 and 2 kept no paragraphs, characters or outlines.
    _subwords: dict[tuple[str, Tokenizer, bool], Split] = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, path: str) -> "Corpus":
        files.check_local(path)
        folder = epath.Path(path)
        if not (folder / "corpus.json").exists():
            raise UserError(
                f"{path} holds no prepared data; make it with `storyvae prepare --out={path}`."
            )
        record, vocabulary = read_record(folder / "corpus.json", "corpus"), read_vocabulary(folder)
        if "checksums" in record:
            for name, checksum in checksums(folder, vocabulary, record["has_briefs"]).items():
                check_unchanged(record, folder / name, checksum)
        try:
            train, valid = (
                Split(
                    *(
                        np.load(folder / f"{name}.{field}.npy", mmap_mode="r")
                        for field in Split._fields
                    )
                )
                for name in ("train", "valid")
            )
            # Early data has only its fingerprints, and only training has every word to match one.
            is_whole = "checksums" in record or (
                fingerprint(vocabulary, *map(np.asarray, train))
                == record["splits"]["train"]["fingerprint"]
                and valid.tokens.min() > PAD
                and np.array_equal(np.flatnonzero(valid.tokens == EOS) + 1, valid.line_starts[1:])
            )
        except (ValueError, EOFError, IndexError):
            is_whole = False
        if not is_whole:
            raise UserError(f"{path} holds a damaged array or vocabulary; prepare it again.")
        text_folder = folder if record["has_text"] else None
        return cls(
            vocabulary, train, valid, record["fingerprint"], text_folder, record["has_briefs"]
        )

    def text(self, name: str) -> Iterator[str]:
        """Each line of a split as it was typed, or else as its words spell it."""
        if self.text_folder:
            with open(
                self.text_folder / f"{name}.text.txt", encoding="utf-8", newline="\n"
            ) as file:
                yield from (line[:-1] for line in file)
        else:
            tokens, starts, _ = getattr(self, name)
            for start, end in itertools.pairwise(starts):
                yield detokenize(self.vocabulary.decode(tokens[start:end].tolist()))

    def text_fingerprint(self, tokenizer: Tokenizer, outlined: bool = False) -> str:
        """Empty for a tokenizer of words, which reads no more than `fingerprint` covers."""
        if tokenizer.vocabulary:
            return ""
        digest = hashlib.sha256()
        lines = itertools.chain(self.text("train"), self.text("valid"))
        if outlined:
            lines = itertools.chain(*self._laid_out("train"), *self._laid_out("valid"))
        for line in lines:
            digest.update(f"{line}\n".encode())
        return digest.hexdigest()[:16]

    def for_model(self, name: str, model: Description) -> tuple[Split, Int[np.ndarray, " ids"]]:
        return self.tokenized(name, model.tokenizer, model.spec.traits.outlined)

    def tokenized(
        self, name: str, tokenizer: Tokenizer, outlined: bool = False
    ) -> tuple[Split, Int[np.ndarray, " ids"]]:
        """A split, and the tokenizer's id for each of its own. Words are not tokenised again."""
        split = getattr(self, name)
        if tokenizer.vocabulary:
            known = tokenizer.vocabulary.encode(self.vocabulary.words[len(SPECIALS) :])[:-1]
            return split, np.array([*range(len(SPECIALS)), *known], np.int32)
        if (key := (name, tokenizer, outlined)) not in self._subwords:
            lines, starts = self.text(name), split.story_starts
            if outlined:
                stories = self._laid_out(name)
                lines, starts = itertools.chain(*stories), np.cumsum([0, *map(len, stories)])
            ids = [np.array(tokenizer.encode(line), np.int32) for line in lines]
            if len(ids) != starts[-1]:
                raise UserError(f"{self.text_folder} holds damaged text; prepare it again.")
            self._subwords[key] = Split(np.concatenate(ids), np.cumsum([0, *map(len, ids)]), starts)
        return self._subwords[key], np.arange(len(tokenizer.tokens), dtype=np.int32)

    def _laid_out(self, name: str) -> list[list[str]]:
        """For a model with an outline. A story that was cut would teach it to stop midway."""
        if not (self.text_folder and self.has_briefs):
            raise UserError(
                "this data was prepared without its paragraphs, which a model with an outline "
                "needs; run `storyvae prepare` again."
            )
        text, sizes = self.text(name), np.diff(getattr(self, name).story_starts)
        briefs = map(
            json.loads, (self.text_folder / f"{name}.briefs.jsonl").read_text().splitlines()
        )
        pairs = zip(([*itertools.islice(text, size)] for size in sizes), briefs, strict=True)
        if not (stories := [training_lines(*x, **own) for x, own in pairs if own.pop("is_whole")]):
            raise UserError(f"every story of {name} was cut short; give it some whole ones.")
        return stories


@functools.lru_cache(maxsize=4)
def shuffled(count: int, seed: int, epoch: int = 0) -> Int[np.ndarray, " count"]:
    """A seeded order. `RandomState` is the generator that NumPy promises never to change."""
    return np.random.RandomState([seed, epoch]).permutation(count)


def stories_of_step(step: int, batch_size: int, count: int, seed: int) -> Int[np.ndarray, " B"]:
    """The stories of one step. Epochs run end to end, so no story is ever left over."""
    places = (divmod(place, count) for place in range(step * batch_size, (step + 1) * batch_size))
    return np.array([shuffled(count, seed, epoch)[i] for epoch, i in places])
