"""Splits a story into sentences, by rule. Raw, tokenised and lower-cased text all work."""

import re
from collections.abc import Iterator

_LONGEST_QUOTATION = 200  # Characters. A longer speech is split like any other text.
_NEAR = 100  # Characters around a stop that are looked at.

# Abbreviations that lead into the next word, and ones that may also end a sentence.
_LEADING = re.compile(
    r"(?i)mrs?|ms|messrs|prof|rev|fr|capt|cpt|sgt|lt|col|gen|maj|cpl|pvt|cmdr|adm|gov|sen|det|mt"
    r"|vs|cf|e\.g|i\.e|approx"
)
_TRAILING = re.compile(
    r"(?i)dr|st|ave|rd|blvd|jr|sr|inc|ltd|co|corp|bros|dept|etc|ft|lbs?|oz|jan|feb|aug|sept?|oct"
    r"|nov|dec|(?:[a-z]{1,2}\.)+[a-z]|(?-i:[A-HJ-Z])"
)
_BEFORE_NUMBER = re.compile(r"(?i)no|vol|ch|fig|pp?")
_FIRST_WORD = re.compile(
    r"\W*(?:The|A|An|I|He|She|It|We|You|They|His|Her|Its|My|Our|Their|This|That|There|These|Then"
    r"|But|And|So|When|While|After|Before|As|At|In|On|By|If|Now|One|What|Why|How|No|Every\w*"
    r"|Finally|Luckily|Unfortunately|However|Suddenly|Soon)\b(?! ?\.)"
)
_SPEAKER = re.compile(
    r"(?!The |A |An |Then )(?:[\w.]+ ){1,3}"
    r"(?:said|says|asked|asks|cried|shouted|yelled|screamed|replied|answered"
    r"|whispered|muttered|called|exclaimed|demanded)\b"
)

_LINE_BREAK = re.compile(r"\n(?![ \t]*[a-z])")  # Before a small letter, a line is only wrapped.
_QUOTATION = re.compile(
    r"""(``|[\u201c\u201e]|"(?<![\w.,!?]")|''(?<![\w.,!?]''))"""
    r"""((?:[^"\u201c\u201d\u201e`']+|`(?!`)|'(?!'))*+)"""
    r"""(\u201d|''|["\u201c](?!\w))"""
)
_INNER_STOP = re.compile(r"[.!?\u2026](?=.*\w)")
_END = re.compile(
    r"""([.!?\u2026](?: ?[.!?\u2026])*+)((?:[\u201d\u2019'")\]*_]| [\u201d\u2019)\]])*+)( ?)"""
)
_LETTER = re.compile(r"[^\W\d_]")
_WORD = re.compile(r"\w")


def split_sentences(text: str) -> list[str]:
    """The sentences of `text`, which differ from it only in white space.

    A sentence does not end at an abbreviation, inside a short quotation, or between a quotation and
    its speaker. It does end at a line break, unless the next line starts with a small letter.
    """
    paragraphs = (
        " ".join(paragraph.split())
        for block in re.split(r"\n\s*\n", text)
        for paragraph in _LINE_BREAK.split(block)
    )
    return [sentence for paragraph in paragraphs if paragraph for sentence in _split(paragraph)]


def _split(paragraph: str) -> Iterator[str]:
    marked = _QUOTATION.sub(_marked, paragraph).replace(" '' ", " \u201d\u201d ")
    start = 0
    for end in _END.finditer(marked):
        stop, after = end.span()
        if (
            end[3]
            and _ends_sentence(end)
            and _LETTER.search(marked, max(start, stop - _NEAR), stop)  # Not a list item's number.
            and _WORD.search(marked, after, after + _NEAR)  # Stray marks stay with their sentence.
        ):
            yield paragraph[start : after - 1]
            start = after
    yield paragraph[start:]


def _marked(quotation: re.Match[str]) -> str:
    """A copy of the same length, with curly marks, and with no stops inside if it is short."""
    opening, speech, closing = quotation.groups()
    if len(speech) <= _LONGEST_QUOTATION:
        speech = _INNER_STOP.sub(",", speech)
    return "\u201c" * len(opening) + speech + "\u201d" * len(closing)


def _ends_sentence(end: re.Match[str]) -> bool:
    stop, closing, _ = end.groups()
    after = end.string[end.end() : end.end() + _NEAR]
    if after.startswith((",", ";", ":")):
        return False
    if stop == "." and not closing:
        before = end.string[max(0, end.start() - 12) : end.start()]
        return not _is_abbreviation(before.rstrip().rpartition(" ")[2], after)
    if stop == ".":
        return True
    if closing:  # As in: "Help!" she cried.
        return not (after[:1].islower() or _SPEAKER.match(after))
    return stop[-1] in "!?" or not (
        after[:1].islower() or after.startswith(("I ", "I'", "I\u2019"))
    )


def _is_abbreviation(word: str, after: str) -> bool:
    """Whether `word` owns the full stop that follows it, so that the sentence goes on."""
    word = word.lstrip("\u201c\u2018\"'`([*_")
    if _TRAILING.fullmatch(word):
        return not _FIRST_WORD.match(after)
    return bool(
        _LEADING.fullmatch(word) or (after[:1].isdigit() and _BEFORE_NUMBER.fullmatch(word))
    )
