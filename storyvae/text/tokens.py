"""Text to tokens, with NLTK's word tokeniser, which needs no download.

Raw text and text that was already tokenised give the same tokens. For that, every kind of double
quote becomes `"`, and a full stop is split from its word wherever it stands, not only at the end.
"""

import functools
import re
import unicodedata

from nltk.tokenize import NLTKWordTokenizer

_NLTK = NLTKWordTokenizer()
_PLAIN_FORMS = str.maketrans("\u2018\u2019\u2013\u2014", "''--", "\u200b\ufeff")
_DOUBLE_QUOTE = re.compile("``|''|[\"\u201c\u201d\u201e]")
_FULL_STOP = re.compile(r"(?<!\.)\.(?=[\s\"`')\],;:!?]|$)")


def split_words(text: str) -> list[str]:
    """The tokens of `text`, in their own case."""
    text = unicodedata.normalize("NFKC", text).replace("\u2014", " -- ").translate(_PLAIN_FORMS)
    return [token for piece in text.split() for token in _split_piece(piece)]


@functools.lru_cache(maxsize=2**16)
def _split_piece(piece: str) -> tuple[str, ...]:
    """The tokens between two spaces. They do not depend on their neighbours, so they are cached."""
    piece = _DOUBLE_QUOTE.sub(' " ', _FULL_STOP.sub(" . ", piece))
    return tuple('"' if token in ("``", "''") else token for token in _NLTK.tokenize(piece))


def tokenize(text: str) -> list[str]:
    """The lower-cased tokens that models read and metrics count."""
    return [token.lower() for token in split_words(text)]
