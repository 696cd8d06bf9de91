"""Tells title lines from prose. A file sets its titles in one style, such as in capitals."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from storyvae.text.markup import LIST_NUMBER

_LONGEST = 80  # Characters in a title line.
_UNWRAPPED = 30  # Characters. No text is wrapped to shorter lines.
_RULE = re.compile(r"([=_#~*-]) ?(?:\1 ?){2,}")
_NO_TITLE = re.compile(
    r"(?i)the end\W*$|(?:chapter|part) \w+\b(?! \w)|(?:produced )?by (?!the )|author:|date:"
)


def line_style(line: str, below: str) -> str:
    """The style of a line that could be a title, or else nothing. `below` is the text after it."""
    mark = re.match(rf"(#+ )|{LIST_NUMBER}", line := line.strip())
    text = line[mark.end() if mark else 0 :].strip(" \t*_")
    if not any(map(str.isalpha, text)) or _NO_TITLE.match(text):
        return ""
    if mark and mark[1]:
        return mark[1]
    if len(text) > _LONGEST or not text[0].isalnum() or text[0].islower():
        return ""
    if mark:
        return "numbered"
    capitals = [word[0].isupper() for word in text.split() if len(word) > 3]
    is_capitalised = len(capitals) > 1 and all(capitals)
    if text[-1] in ".!?":
        is_title = text.isupper() or (is_capitalised and text[-1] != ".")
    else:  # It may be the start of a wrapped paragraph.
        is_alone = not below.partition("\n")[0].strip()
        is_whole = is_alone or is_capitalised or (len(text) < _UNWRAPPED and not below[0].islower())
        is_title = is_whole and (text[-1].isalnum() or text[-1] == ")")
    style = "bold" if line.startswith("**") else "capitals" if text.isupper() else "plain"
    return style if is_title else ""


def styled(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    """Adds to each numbered line its style, if it stands between paragraphs. Rules go blank."""
    plain = ((n, "\n" if _RULE.fullmatch(line.strip()) else line) for n, line in lines)
    may_open, last, number = True, "", 0
    for (place, line), (_, below) in itertools.pairwise(itertools.chain(plain, [(0, "")])):
        style = line_style(line, below) if may_open else ""
        if style == "numbered" and (digits := re.match(r"\W*(\d+)", line)):
            if int(digits[1]) == number + 1 or not re.search(r"[.!?]\W*$", line):
                number = int(digits[1])
            else:  # A sentence out of sequence, as in a list inside a story.
                style = ""
        yield place, line, style
        last = line.strip()[-1:] or last
        may_open = last not in (",", ":") and not (line.strip() and last.isalnum())


def title_style(start: Sequence[str]) -> str:
    """The style of a file's titles, if it opens with a title and has stories under two or more."""
    styles = [style for _, line, style in styled(enumerate(start)) if line.strip()]
    if not (styles and styles[0]):
        return ""
    counts = collections.Counter(filter(None, styles))
    style = styles[0] if counts[styles[0]] > 1 else counts.most_common()[0][0]  # Or a book's title.
    prose = (line for _, line, own in styled(enumerate(start)) if own != style)
    stops = sum(len(re.findall("[.!?]", line)) for line in prose if not re.match(LIST_NUMBER, line))
    return style if 2 <= counts[style] <= stops / 2 else ""
