"""Tokens back to readable text."""

import re
from collections.abc import Sequence

_CLOSING = re.compile(r"(?i)[.,!?;:%)\]}]|\.\.\.|n't|'(s|m|d|ll|re|ve)")
_OPENING = frozenset("$#([{")
_STOPS = frozenset(".!?")
_SPLIT_WORDS = frozenset(
    {("can", "not"), ("gon", "na"), ("got", "ta"), ("wan", "na"), ("lem", "me"), ("gim", "me")}
)
_ABBREVIATIONS = frozenset(
    {"mr", "mrs", "ms", "dr", "st", "jr", "sr", "vs", "etc", "mt", "prof", "inc"}
)


def sentence_starts(words: Sequence[str]) -> set[int]:
    """The places that take a capital whatever the word: the first, and those after a full stop."""
    if words and words[0][0].isalnum() and _STOPS.isdisjoint(words[:-1]):
        return {0}  # Nearly every sentence, without the loop.
    starts, waiting = set(), True
    for i, word in enumerate(words):
        if waiting and word[0].isalnum():
            starts.add(i)
            waiting = False
        elif word in ("!", "?") and i:
            waiting = list(words[i + 1 : i + 2]) != ['"']  # As in: "Help!" she cried.
        elif word == "." and i:
            waiting = words[i - 1].lower() not in _ABBREVIATIONS and "." not in words[i - 1]
    return starts


def _opening_quotes(words: Sequence[str]) -> set[int]:
    """Where quotes open. Any other quote closes one, or is an apostrophe as in "the boys' dog"."""
    doubles, singles = ([i for i, word in enumerate(words) if word == mark] for mark in "\"'")
    opening = set(doubles[::2]) - {len(words) - 1}  # A speech may have begun in an earlier line.
    while singles:
        i = singles.pop(0)
        if not (i and words[i - 1].endswith(("s", "in"))) or len(singles) == 1:
            opening.add(i)
            singles = singles[1:]
    return opening


def readable(words: Sequence[str]) -> str:
    """Joins cased words into a sentence, with capitals and with punctuation attached."""
    starts, quotes, text, before = sentence_starts(words), _opening_quotes(words), "", ""
    for i, word in enumerate(words):
        merges = word[0] in ".,:" and before.endswith(word[0])  # Two stops would read as one token.
        attached = (
            i == 0
            or i - 1 in quotes
            or before in _OPENING
            or (word in ('"', "'") and i not in quotes)
            or (before, word.lower()) in _SPLIT_WORDS
            or (_CLOSING.fullmatch(word) and not merges)
        )
        shown = word[0].upper() + word[1:] if i in starts or word == "i" else word
        text += shown if attached else " " + shown
        before = word.lower()
    return text
