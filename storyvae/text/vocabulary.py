"""The words a model knows, commonest first, each in the case that it is usually written in."""

import collections
import functools
from collections.abc import Iterable, Sequence

from storyvae.text.display import sentence_starts
from storyvae.types import EOS, UNK

SPECIALS = ("<pad>", "<unk>", "<s>", "</s>")


class Vocabulary:
    """Maps lower-cased tokens to ids, and ids back to cased words."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = tuple(words)

    @classmethod
    def build(
        cls, titles: Iterable[Sequence[str]], sentences: Iterable[Sequence[str]]
    ) -> "Vocabulary":
        """Counts cased tokens. Ties go alphabetically, so the order of the corpus does not matter.

        A word's case is its commonest one inside a sentence. Titles, first words and sentences
        that are all lower case prove little, and decide only for a word seen nowhere else.
        """
        counts: collections.Counter[str] = collections.Counter()
        inside: collections.Counter[str] = collections.Counter()
        for title in titles:
            counts.update(word.lower() for word in title)
        anywhere = counts.copy()
        for sentence in sentences:
            counts.update(word.lower() for word in sentence)
            anywhere.update(sentence)
            if not "".join(sentence).islower():
                starts = sentence_starts(sentence)
                inside.update(word for i, word in enumerate(sentence) if i not in starts)
        ranked = sorted(anywhere, key=lambda word: (inside[word], anywhere[word], word))
        cased = {word.lower(): word for word in ranked}
        tokens = sorted(counts, key=lambda token: (-counts[token], token))
        return cls([*SPECIALS, *(cased[token] for token in tokens)])

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {word.lower(): i for i, word in enumerate(self.words) if i >= len(SPECIALS)}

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
