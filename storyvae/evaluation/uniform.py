"""Spells tokenised or lower-cased stories as prose, so that this gives no system away."""

import re
from collections.abc import Iterable, Sequence

from storyvae.data.readers import Row
from storyvae.text.display import detokenize
from storyvae.text.tokens import split_words, tokenize
from storyvae.text.vocabulary import Vocabulary

_TOKENISED = re.compile(r"\w (?:[,.!?](?: (?![.!?])|$)|n't\b|'s\b)|``")


class Speller:
    """Gives each word the case that it usually has in the references, and else lower case."""

    def __init__(self, references: Iterable[Row]) -> None:
        sentences = (split_words(sentence) for row in references for sentence in row.sentences)
        self._cased = {word.lower(): word for word in Vocabulary.build((), sentences).words}

    def __call__(self, sentences: Sequence[str]) -> str:
        lines = ([self._cased.get(word, word) for word in tokenize(text)] for text in sentences)
        return " ".join(map(detokenize, filter(None, lines)))

    def as_prose(self, sentences: Sequence[str]) -> str:
        """A story as typed, unless it has no capital or was tokenised. No capital is lost."""
        text = " ".join(sentences)
        if not (text.islower() or _TOKENISED.search(text)):
            return text
        cased = self._cased if next(filter(str.isalpha, text), "").islower() else {}
        lines = ([cased.get(word, word) for word in split_words(text)] for text in sentences)
        return " ".join(map(detokenize, filter(None, lines)))
