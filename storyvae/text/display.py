"""Tokens back to readable text. Tokenising the result gives the same tokens again."""

import re
from collections.abc import Sequence

_CLOSING = re.compile(r"(?i)[.,!?;:%)\]}]|\.\.\.|n't|'(s|m|d|ll|re|ve)")
_OPENING = frozenset("$#([{")
_SPLIT_WORDS = frozenset(
    {("can", "not"), ("gon", "na"), ("got", "ta"), ("wan", "na"), ("lem", "me"), ("gim", "me")}
)
_ABBREVIATIONS = frozenset({"mr", "mrs", "ms", "dr", "st", "jr", "sr", "vs", "etc", "mt", "prof"})


def sentence_starts(words: Sequence[str]) -> set[int]:
    """The places that take a capital whatever the word: the first, and those after a full stop."""
    starts, waiting = set(), True
    for i, word in enumerate(words):
        if waiting and word[0].isalnum():
            starts.add(i)
            waiting = False
        elif word in ("!", "?", ".") and i:
            before = words[i - 1].lower()
            waiting = word != "." or not (before in _ABBREVIATIONS or "." in before)
    return starts


def readable(words: Sequence[str]) -> str:
    """Joins cased words into a sentence, with capitals and with punctuation attached."""
    starts, text, attach, quoted = sentence_starts(words), "", True, False
    for i, word in enumerate(words):
        before = words[i - 1].lower() if i else ""
        if word == '"':
            quoted = not quoted
        closes = (
            (word == '"' and not quoted)
            or (word == "'" and before.endswith("s"))
            or (before, word.lower()) in _SPLIT_WORDS
            or (_CLOSING.fullmatch(word) is not None and not word[0] == before[-1:] in tuple(".,:"))
        )
        shown = word[0].upper() + word[1:] if i in starts or word == "i" else word
        text += shown if attach or closes else " " + shown
        attach = word in _OPENING or (word == '"' and quoted)
    return text
