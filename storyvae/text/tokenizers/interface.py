"""The tokenizer interface. Every tokenizer gives ids 0 to 3 to PAD, UNK, BOS and EOS."""

from collections.abc import Hashable, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from storyvae.text.vocabulary import Vocabulary

Ids: TypeAlias = Sequence[int]


@runtime_checkable
class Tokenizer(Hashable, Protocol):
    keyword_length: int  # The most tokens in a keyword.

    @property
    def tokens(self) -> Sequence[str]:
        """The text of each id, commonest first."""

    @property
    def names(self) -> Ids:
        """The ids that start a proper noun."""

    @property
    def vocabulary(self) -> Vocabulary | None:
        """If its tokens are whole words, as a prepared corpus numbers them."""

    def encode(self, text: str) -> list[int]:
        """A title or a sentence, with its EOS."""

    def decode(self, ids: Ids) -> str:
        """Readable text, without EOS and padding."""

    def unknown(self, text: str) -> list[str]:
        """The words that it would read as UNK."""

    def encode_keyword(self, word: str) -> list[int]:
        """Without EOS."""

    def decode_keyword(self, ids: Ids) -> str: ...

    def keywords(self, title: Ids, sentences: Sequence[Ids]) -> list[list[int]]:
        """RAKE's keyword for each sentence."""

    def title_keywords(self, title: Ids) -> list[list[int]]: ...
