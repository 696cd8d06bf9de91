"""Text to tokens, by the Penn Treebank's conventions as NLTK 3.10 applies them.

The rules are here because NLTK's change between versions, and fingerprints must not. Raw text and
text that was already tokenised give the same tokens. For that, every kind of double quote becomes
`"`, and a full stop is split from its word wherever it stands, not only at the end.
"""

import functools
import itertools
import re
import unicodedata

_PLAIN_FORMS = str.maketrans("\u2018\u2019\u2013\u2014", "''--", "\u200b\ufeff")
_DOUBLE_QUOTE = re.compile("``|''|[\u201c\u201d\u201e]")
_MARK = re.compile(
    r"""(
    <(?i:unk)> | \.{2,} | -- | ["`;@\#$%&?!*()\[\]{}<>\u00ab\u00bb\u2012\u2015]
    | [,:](?!\d)
    | \.(?=[\s"`')\],;:!?] | [}>\u00bb]*$)
    | (?<!\w)'(?=\w)(?!(?i:[dmnst]|ll|re|ve)\b)  # A quote that opens, and no clitic.
    )""",
    re.VERBOSE,
)
_CLITICS = re.compile(r"(.*?[^'])('ll|'re|'ve|n't|'LL|'RE|'VE|N'T)?('[sSmMdD]|')?")
_TWO_WORDS = re.compile(
    r"(?i)\b(?:(can)(not)|(gim|lem)(me)|(gon|wan(?=na$))(na)|(got)(ta)|(d)('ye)|(more)('n))\b"
)


def split_words(text: str) -> list[str]:
    """The tokens of `text`, in their own case."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2014", " -- ").translate(_PLAIN_FORMS)
    return list(itertools.chain.from_iterable(map(_split_piece, text.split())))


@functools.lru_cache(maxsize=2**17)
def _split_piece(piece: str) -> tuple[str, ...]:
    """The tokens between two spaces. They do not depend on their neighbours, so they are cached."""
    tokens: list[str] = []
    for part in _MARK.split(_DOUBLE_QUOTE.sub('"', piece)):
        found = _CLITICS.fullmatch(part)
        for word in filter(None, found.groups() if found else [part]):
            tokens += filter(None, _TWO_WORDS.split(word))
    return tuple(tokens)


def tokenize(text: str) -> list[str]:
    """The lower-cased tokens that models read and metrics count."""
    return [token.lower() for token in split_words(text)]
