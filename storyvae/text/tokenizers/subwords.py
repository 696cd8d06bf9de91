"""A pretrained model's tokenizer. Text keeps its case, and no word is unknown."""

import functools
import math
import pathlib
import re
from collections.abc import Sequence

from storyvae.errors import UserError
from storyvae.text.keywords import STOP_WORDS, Rake
from storyvae.text.tokenizers.interface import Ids
from storyvae.text.tokens import split_words
from storyvae.text.vocabulary import SPECIALS, Vocabulary
from storyvae.types import EOS

RAKE_TOKENS = 2  # The most in a keyword that is extracted from a sentence.
_SHIFT = len(SPECIALS)  # The base's ids come after PAD, UNK, BOS and EOS.


class SubwordTokenizer:
    keyword_length, vocabulary = 6, None

    def __init__(self, path: pathlib.Path) -> None:
        import tokenizers

        try:
            self._base = tokenizers.Tokenizer.from_file(str(path))
        except Exception:  # The library raises nothing narrower.
            raise UserError(f"{path} is not a tokenizer; fetch the base again.") from None
        self._base.no_padding()
        self._base.no_truncation()
        self._base.encode_special_tokens = True  # A user's "<|endoftext|>" is only text.
        # Text is read and written after a colon, so that its first word is like any other.
        self._colon = self.base_ids(":")
        every = [[*self._colon, i] for i in range(self._base.get_vocab_size())]
        self.tokens = (*SPECIALS, *(text[1:] for text in self._base.decode_batch(every)))

    @functools.cached_property
    def names(self) -> list[int]:
        """Capitalised words that are commoner than their lower-case forms."""
        ids = {token: i for i, token in enumerate(self.tokens)}
        return [
            i
            for token, i in ids.items()
            if re.fullmatch(" [A-Z][a-z]+", token) and i < ids.get(token.lower(), math.inf)
        ]

    def base_ids(self, text: str) -> list[int]:
        return self._base.encode(text, add_special_tokens=False).ids

    def encode(self, text: str) -> list[int]:
        words = re.sub(r"[\x00-\x1f]", " ", text).split()  # No model writes control characters.
        ids = self.base_ids(" ".join([":", *words]))[len(self._colon) :]
        return [*(i + _SHIFT for i in ids), EOS]

    def decode(self, ids: Ids) -> str:
        own = [i - _SHIFT for i in ids if i >= _SHIFT]
        return self._base.decode([*self._colon, *own])[1:].strip()

    def unknown(self, text: str) -> list[str]:
        return []

    def encode_keyword(self, word: str) -> list[int]:
        return self.encode(word)[:-1][: self.keyword_length]

    decode_keyword = decode

    def keywords(self, title: Ids, sentences: Sequence[Ids]) -> list[list[int]]:
        """RAKE works on words, so it gets a vocabulary of this story's own."""
        first, *rest = lines = [split_words(self.decode(line)) for line in (title, *sentences)]
        usable = (
            word
            for word in Vocabulary.build([first], rest).words[_SHIFT:]
            if not any(map(str.isalnum, word))
            or word.lower() in STOP_WORDS
            or (word.isalpha() and len(self.encode(word)) <= RAKE_TOKENS + 1)
        )
        words = Vocabulary([*SPECIALS, *usable])
        own_title, *own_sentences = map(words.encode, lines)
        plan = Rake(words).of_story(own_title, own_sentences)
        return [
            (self.encode(words.words[word]) if word > EOS else list(line))[:-1][:RAKE_TOKENS]
            for word, line in zip(plan, sentences, strict=True)
        ]

    def title_keywords(self, title: Ids) -> list[list[int]]:
        return self.keywords(title, [title])
