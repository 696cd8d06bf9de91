"""The words a model knows, commonest first, each in the case that it is usually written in."""

import collections
import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from storyvae.text.display import sentence_starts
from storyvae.types import EOS, UNK

SPECIALS = ("<pad>", "<unk>", "<s>", "</s>")


class WordCounts(NamedTuple):
    """Counts of cased tokens. Those of the parts of a corpus add up to those of the whole.

    A word's case is its commonest one inside a sentence. Titles, first words and sentences that
    are all lower case prove little, and decide only for a word seen nowhere else.
    """

    anywhere: collections.Counter[str]
    inside: collections.Counter[str]

    @classmethod
    def of(
        cls, titles: Iterable[Sequence[str]] = (), sentences: Iterable[Sequence[str]] = ()
    ) -> "WordCounts":
        weak = [word.lower() for title in titles for word in title]
        strong: list[str] = []
        first_words: list[str] = []
        for sentence in sentences:
            if "".join(sentence).islower():
                weak += sentence
            else:
                strong += sentence
                first_words += [sentence[i] for i in sentence_starts(sentence)]
        inside = collections.Counter(strong)
        anywhere = inside.copy()
        anywhere.update(weak)
        inside.subtract(collections.Counter(first_words))
        return cls(anywhere, inside)

    def add(self, other: "WordCounts") -> None:
        self.anywhere.update(other.anywhere)
        self.inside.update(other.inside)


class Vocabulary:
    """Maps lower-cased tokens to ids, and ids back to cased words."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = tuple(words)

    @classmethod
    def build(
        cls, titles: Iterable[Sequence[str]], sentences: Iterable[Sequence[str]]
    ) -> "Vocabulary":
        return cls.from_counts(WordCounts.of(titles, sentences))

    @classmethod
    def from_counts(cls, seen: WordCounts) -> "Vocabulary":
        """Ties go alphabetically, so the order of the corpus does not matter."""
        counts: collections.Counter[str] = collections.Counter()
        for word, count in seen.anywhere.items():
            counts[word.lower()] += count
        ranked = sorted(seen.anywhere, key=lambda w: (seen.inside[w], seen.anywhere[w], w))
        cased = {word.lower(): word for word in ranked}
        tokens = sorted(counts.keys() - SPECIALS, key=lambda token: (-counts[token], token))
        return cls([*SPECIALS, *(cased[token] for token in tokens)])

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {word.lower(): i for i, word in enumerate(self.words) if i >= len(SPECIALS)}

    @property
    def checksum(self) -> int:
        return zlib.crc32("\n".join(self.words).encode(errors="replace"))

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, token: str) -> bool:
        return token.lower() in self._ids

    def first(self, size: int) -> "Vocabulary":
        return Vocabulary(self.words[:size])

    def encode(self, tokens: Iterable[str]) -> list[int]:
        """A line of ids, with its EOS."""
        return [*(self._ids.get(token.lower(), UNK) for token in tokens), EOS]

    def decode(self, ids: Iterable[int]) -> list[str]:
        """The cased words of a line, without its EOS and padding."""
        return [self.words[i] for i in ids if i == UNK or i >= len(SPECIALS)]
