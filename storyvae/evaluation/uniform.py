"""One spelling for every system's stories, so that case and spacing give no system away."""

from collections.abc import Iterable, Sequence

from storyvae.data.readers import Row
from storyvae.text.display import readable
from storyvae.text.tokens import split_words, tokenize
from storyvae.text.vocabulary import Vocabulary


class Speller:
    """Gives each word the case that it usually has in the references, and else lower case."""

    def __init__(self, references: Iterable[Row]) -> None:
        sentences = (split_words(sentence) for row in references for sentence in row.sentences)
        self._cased = {word.lower(): word for word in Vocabulary.build((), sentences).words}

    def __call__(self, sentences: Sequence[str]) -> str:
        lines = ([self._cased.get(word, word) for word in tokenize(text)] for text in sentences)
        return " ".join(map(readable, filter(None, lines)))
