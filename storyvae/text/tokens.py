"""Text to tokens, with NLTK's word tokeniser, which needs no download.

Raw text and text that was already tokenised give the same tokens. For that, every kind of double
quote becomes `"`, and a full stop is split from its word wherever it stands, not only at the end.
NLTK 3.9 and 3.10 give the same tokens.
"""

import functools
import itertools
import re
import unicodedata

_PLAIN_FORMS = str.maketrans("\u2018\u2019\u2013\u2014", "''--", "\u200b\ufeff")
_DOUBLE_QUOTE = re.compile("``|''|[\"\u201c\u201d\u201e]")
_FULL_STOP = re.compile(r"(?<!\.)\.(?=[\s\"\u201c\u201d\u201e`')\],;:!?]|$)")
# NLTK's versions differ on a quote that opens, so it never sees one. A clitic's is not one.
_OWN_TOKEN = re.compile(r"(?i)(<unk>|(?<!\w)'(?=\w)(?!(?:[dmnst]|ll|re|ve)\b))")
_INNER_QUOTE = re.compile(r"(?i)(?<=\w)'(?![dmnst])(?=\w\b)")  # Hidden, as 3.9 would split "5'4".
# A word and one mark need no NLTK, unless the word is one of the few that it splits.
_PLAIN_WORD = re.compile(
    r"(?ai)(?!.*(?:cannot|gimme|gonna|gotta|lemme|wanna))([a-z\d]+(?:-[a-z\d]+)*)([.,;:!?])?"
)


def split_words(text: str) -> list[str]:
    """The tokens of `text`, in their own case."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2014", " -- ").translate(_PLAIN_FORMS)
    return list(itertools.chain.from_iterable(map(_split_piece, text.split())))


@functools.lru_cache(maxsize=2**17)
def _split_piece(piece: str) -> tuple[str, ...]:
    """The tokens between two spaces. They do not depend on their neighbours, so they are cached."""
    if plain := _PLAIN_WORD.fullmatch(piece):
        return tuple(filter(None, plain.groups()))
    from nltk.tokenize import NLTKWordTokenizer  # It takes seconds to import.

    piece = _DOUBLE_QUOTE.sub(' " ', _FULL_STOP.sub(" . ", piece))
    tokens: list[str] = []
    for i, part in enumerate(_OWN_TOKEN.split(_INNER_QUOTE.sub("\ue000", piece))):
        tokens += [part] if i % 2 else NLTKWordTokenizer().tokenize(part)
    return tuple('"' if x in ("``", "''") else x.replace("\ue000", "'") for x in tokens)


def tokenize(text: str) -> list[str]:
    """The lower-cased tokens that models read and metrics count."""
    return [token.lower() for token in split_words(text)]
