"""Splits a story into sentences, by rule. Raw, tokenised and lower-cased text all work.

A sentence ends at a stop before a space, and at a blank line or a line break. It goes on past an
abbreviation, a stop inside a short quotation or before its speaker, and a break before a small
letter or in hard-wrapped text.
"""

import itertools
import re
from collections.abc import Iterator

_LONGEST_QUOTATION = 200  # Characters. A longer speech is split like any other text.
_NEAR = 100  # Characters around a stop that are looked at.
_WRAP_WIDTHS = range(30, 133)  # Characters in the longest line of hard-wrapped text.
_FULL_LINE = 0.7  # Of that width, with the next word added.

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
    r"|Finally|Luckily|Unfortunately|However|Suddenly|Soon|Nobody|Nothing|Some\w*)\b(?! ?\.)"
)
_AFTER_TIME = re.compile(r"[^A-Z]|\w+day\b|[A-Z]{2}|Eastern|Central|Pacific")
# As in "Then at 4 p.m", which cannot be a whole sentence.
_OPENING_PHRASE = re.compile(
    r"(?i)\W*(?:(?:and|but|so|then|today|yesterday|(?:one|last|every|that|this) \w+),? )?"
    r"(?:at|by|around|about|after|before|until|from|on|in|since|when)(?: \S+){1,4} ?"
)
_SPEAKER = re.compile(
    r"(?!The |A |An |Then )(?:[\w.]+ ){1,3}"
    r"(?:said|says|asked|asks|cried|shouted|yelled|screamed|replied|answered"
    r"|whispered|muttered|called|exclaimed|demanded|added|admitted|agreed|announced|barked|begged"
    r"|bellowed|blurted|boomed|breathed|cheered|chirped|commanded|complained|continued|croaked"
    r"|declared|echoed|enquired|explained|gasped|giggled|groaned|growled|grumbled|grunted|hissed"
    r"|hollered|howled|inquired|insisted|interrupted|laughed|moaned|mumbled|murmured|mused|ordered"
    r"|panted|pleaded|protested|repeated|responded|retorted|roared|sang|shrieked|sighed|snapped"
    r"|snarled|sneered|sobbed|squeaked|squealed|stammered|suggested|teased|thought|urged|wailed"
    r"|warned|whimpered|whined|wondered|yelped|shouts|yells|cries|replies|whispers|screams)\b"
)

_STOP = re.compile(r"[.!?\u2026]")
_UNSPACED = re.compile(r"[.!?](?<=[a-z]{2}.)(?=[A-Z][a-z]|[AI][ '\u2019])(?!Com\b|Net\b|Org\b)")
_QUOTATION = re.compile(
    r"""(``|[\u201c\u201e]|"(?<![\w.,!?]")|''(?<![\w.,!?]''))"""
    r"""((?:[^"\u201c\u201d\u201e`']+|`(?!`)|'(?!'))*+)"""
    r"""(\u201d|''|["\u201c](?!\w))"""
)
_SINGLE_QUOTATION = re.compile(
    r"(['\u2018](?<![^\s(].)(?!(?:[dmst]|ll|re|ve|em|till?|cause)\b)(?=[^\W\d]))"
    r"((?:[^'\u2018\u2019]|(?<=\w)['\u2019])*+)((?<=[.,!?\u2026-])['\u2019](?!\w))"
)
_INNER_STOP = re.compile(r"[.!?\u2026](?=.*\w)")
_END = re.compile(
    r"""([.!?\u2026](?: ?[.!?\u2026])*+)((?:[\u201d\u2019'")\]*_]| [\u201d\u2019)\]])*+)( ?)"""
)
_LETTER = re.compile(r"[^\W\d_]")
_WORD = re.compile(r"\w")
_I = re.compile("I[ '\u2019]")  # Its capital says nothing of where a sentence starts.


def split_sentences(text: str) -> list[str]:
    """The sentences of `text`, which differ from it only in white space."""
    return [sentence for paragraph in split_paragraphs(text) for sentence in paragraph]


def split_paragraphs(text: str) -> list[list[str]]:
    """The same sentences, paragraph by paragraph."""
    blocks = re.split(r"\n\s*\n", text)
    return [[*_split(paragraph)] for block in blocks for paragraph in _unwrapped(block)]


def spaced(text: str) -> str:
    """Puts back a space that was left out after a sentence, but not in an address or a name."""
    return _UNSPACED.sub(_spaced, text)


def _spaced(stop: re.Match[str]) -> str:
    before = stop.string[max(0, stop.start() - _NEAR) : stop.start()].split()[-1]
    after = stop.string[stop.end() : stop.end() + _NEAR].split()[0]
    is_one_word = _LEADING.fullmatch(before) or re.search(r"[/@=_]|www\.", before + after)
    is_dotted = re.fullmatch(r"\W*[A-Z]\w+(?:\.[A-Z]\w+){2,}\W*", before + stop[0] + after)
    return stop[0] if is_one_word or is_dotted else stop[0] + " "


def _unwrapped(block: str) -> list[str]:
    """The paragraphs of lines with no blank one between. If none has a stop, each is one."""
    lines = [line for raw in block.split("\n") if (line := " ".join(raw.split()))]
    if len(lines) < 2 or not _STOP.search(block):
        return lines
    width, paragraphs = max(map(len, lines)), [[lines[0]]]
    for line, after in itertools.pairwise(lines):
        if not (after[0].islower() or (width in _WRAP_WIDTHS and _is_wrapped(line, after, width))):
            paragraphs.append([])
        paragraphs[-1].append(after)
    return [" ".join(paragraph) for paragraph in paragraphs]


def _is_wrapped(line: str, after: str, width: int) -> bool:
    """Whether `line` ended for lack of room. After a stop, the rules for any text decide."""
    word = after.partition(" ")[0]
    if len(line) + 1 + len(word) < max(_FULL_LINE * width, _WRAP_WIDTHS.start):
        return False
    if _STOP.search(line[-3:]) or (line[-1] in ",:" and not word[0].isalpha()):
        return True
    is_heading = all(word[0].isupper() for word in line.split() if len(word) > 3)
    return not is_heading and (not _FIRST_WORD.match(after) or bool(_I.match(after)))


def _split(paragraph: str) -> Iterator[str]:
    marked = _QUOTATION.sub(_marked, paragraph).replace(" '' ", " \u201d\u201d ")
    marked = _SINGLE_QUOTATION.sub(_marked, marked)
    start = 0
    for end in _END.finditer(marked):
        stop, after = end.span()
        if (
            end[3]
            and _ends_sentence(end, start)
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


def _ends_sentence(end: re.Match[str], start: int) -> bool:
    stop, closing, _ = end.groups()
    after = end.string[end.end() : end.end() + _NEAR]
    if after.startswith((",", ";", ":")):
        return False
    if stop == "." and not closing:
        return not _is_abbreviation(
            end.string[max(start, end.start() - _NEAR) : end.start()], after
        )
    if stop == ".":
        return True
    if closing:  # As in: "Help!" she cried.
        return not (after[:1].islower() or _SPEAKER.match(after))
    return stop[-1] in "!?" or not (after[:1].islower() or _I.match(after))


def _is_abbreviation(before: str, after: str) -> bool:
    """Whether the last word of `before` owns the full stop, so that the sentence goes on."""
    word = before.rstrip().rpartition(" ")[2].lstrip("\u201c\u2018\"'`([*_")
    is_time = re.fullmatch(r"(?i)[\d:]*[ap]\.m", word)
    if is_time or _TRAILING.fullmatch(word):
        is_phrase = bool(_OPENING_PHRASE.fullmatch(before))
        if _FIRST_WORD.match(after):
            return is_phrase and bool(_I.match(after))
        return not is_time or is_phrase or bool(_AFTER_TIME.match(after))
    return bool(
        _LEADING.fullmatch(word) or (after[:1].isdigit() and _BEFORE_NUMBER.fullmatch(word))
    )
