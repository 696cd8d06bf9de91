"""Tokens back to readable text."""

import re
from collections.abc import Iterator, Sequence

_CLOSING = re.compile(r"(?i)[.,!?;:%)\]}]|\.\.\.|n't|'(s|m|d|ll|re|ve)")
_OPENING = frozenset("$#([{")
_BEFORE_QUOTES = frozenset({"as", "in", "is", "says", "was"})
_STOPS = frozenset(".!?")
_SPLIT_WORDS = frozenset(
    {("can", "not"), ("gon", "na"), ("got", "ta"), ("wan", "na"), ("lem", "me"), ("gim", "me")}
)
_ABBREVIATIONS = frozenset(
    {"mr", "mrs", "ms", "dr", "st", "jr", "sr", "vs", "etc", "mt", "prof", "inc"}
)
_SUBJECTS = "i|you|he|she|it|we|they|who|what|that|there|where|how|why"
_NO_NOUN = "an|the|and|or|but|of|to|at|in|for|with|my|your|his|its|our|their|was|were|is|had"
# Each token that is only the end of a word: what may stand before it, and how it reads elsewhere.
_ENDINGS = {
    "n't": ("do|does|did|is|are|was|were|ha[sd]|have|[cw]ould|should|might|must|need|ought|dare"
            "|ca|wo|sha|ai", "not"),
    "'m": ("i", "am"),
    "'re": ("you|we|they|who|what|there|where|how|why", "are"),
    "'ve": (f"(?!s?he|it)(?:{_SUBJECTS})|[cw]ould|should|might|must", "have"),
    "'ll": (_SUBJECTS, "will"),
    "'d": (_SUBJECTS, "would"),
    "'s": (rf"(?!(?:{_NO_NOUN}|i|you|we|they|n't)$)\w.*", "is"),
    "na": ("gon|wan", "to"),
    "ta": ("got", "to"),
}  # fmt: skip
# Each that is only the start of one: its end, and how it reads without that.
_STEMS = {
    "ca": ("n't", "can"),
    "wo": ("n't", "will"),
    "sha": ("n't", "shall"),
    "gon": ("na", "going"),
    "wan": ("na", "want"),
}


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
    if len(doubles) % 2:
        doubles = [i for i in doubles if not (i and words[i - 1].isdigit())]  # Inches.
    opening = set(doubles[::2]) - {len(words) - 1}  # A speech may have begun in an earlier line.

    def may_be_apostrophe(i: int) -> bool:
        return i > 0 and words[i - 1].endswith(("s", "in")) and words[i - 1] not in _BEFORE_QUOTES

    def closes(i: int) -> bool:
        return not (may_be_apostrophe(i) and "".join(words[i + 1 : i + 2]).isalpha())

    while singles:
        i = singles.pop(0)
        if re.fullmatch(r"\d0s", "".join(words[i + 1 : i + 2])):  # A decade.
            opening.add(i)
        elif not may_be_apostrophe(i) or (len(singles) == 1 and closes(singles[0])):
            opening.add(i)
            singles = singles[1:]
    return opening


def _whole_words(words: Sequence[str]) -> Iterator[str]:
    """Spells out half a contraction whose other half is missing, as in "needed n't"."""
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        ending = _ENDINGS.get(word.lower() if "'" in word else word)  # TA and Na are words.
        if ending and not re.fullmatch(ending[0], before.lower()):
            yield ending[1]
        elif word in _STEMS and after.lower() != _STEMS[word][0]:
            yield _STEMS[word][1]
        else:
            yield word


def readable(words: Sequence[str]) -> str:
    """A sentence that a model wrote, in which any token may follow any other."""
    return detokenize(list(_whole_words(words)))


def detokenize(words: Sequence[str]) -> str:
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
