"""The papers' tokenizer: lower-cased words, of which the rare ones are unknown."""

from collections.abc import Sequence

from storyvae.text.display import readable
from storyvae.text.keywords import Rake
from storyvae.text.tokenizers.interface import Ids
from storyvae.text.tokens import split_words
from storyvae.text.vocabulary import Vocabulary


class WordTokenizer:
    keyword_length = 1

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.tokens, self._rake = vocabulary, vocabulary.words, Rake(vocabulary)
        self.names = [i for i, word in enumerate(self.tokens) if word[0].isupper() and word[1:]]

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(split_words(text))

    def decode(self, ids: Ids) -> str:
        return readable(self.vocabulary.decode(ids))

    def unknown(self, text: str) -> list[str]:
        return [word for word in split_words(text) if word not in self.vocabulary]

    def encode_keyword(self, word: str) -> list[int]:
        return self.vocabulary.encode([word])[:1]

    def decode_keyword(self, ids: Ids) -> str:
        return "".join(self.vocabulary.decode(ids))

    def keywords(self, title: Ids, sentences: Sequence[Ids]) -> list[list[int]]:
        return [[word] for word in self._rake.of_story(title, sentences)]

    def title_keywords(self, title: Ids) -> list[list[int]]:
        return [[word] for word in self._rake.of_title(title)]
