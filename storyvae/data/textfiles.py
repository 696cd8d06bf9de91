"""Plain text: a story a line, a block of lines or a file, and pairs of files."""

import collections
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence

from storyvae.data.entries import FIRST_SENTENCE, Entry, ReadOptions, untitled
from storyvae.data.lines import head, joined, read_lines
from storyvae.errors import UserError
from storyvae.text.headings import styled, title_style
from storyvae.text.markdown import from_markdown, is_document, is_markdown
from storyvae.text.markup import without_licence

_LOG = logging.getLogger(__name__)
FAIRSEQ_NAME = re.compile(r"\.wp_(?:source|target)(?=(?:\.gz)?$)")
_PAIRS = (".wp_source", ".wp_target"), (".source", ".target"), (".src", ".tgt")
_AFTER_TITLE = "<EOT>", "|||", "\t"
# Lines that stand between stories. The first kind that a file has counts.
_SEPARATORS = (
    r"<\|\w+\|>|</?s>|[<\[](?i:[be]o[dst]|end\w*|sep)[>\]]",
    *(rf"(?:{re.escape(mark)} ?){{3,}}" for mark in "=-_#~*"),
)
_SENTENCES = re.compile(r"[^.!?]*+[.!?]++\W++\w.*[.!?]\W{0,4}")  # Several, and the last is whole.

Lines = Iterator[tuple[int, str]]  # Each with its number.


def read_text(path: str, reading: ReadOptions) -> Iterator[Entry]:
    opening = head(path, reading.encoding)
    start = [line.strip() for _, line in without_licence(opening, opening)]
    lines = without_licence(read_lines(path, reading.encoding), opening)
    filled = list(filter(None, start))
    marks = collections.Counter(_title_mark(line) for line in filled)
    mark = next((x for x in _AFTER_TITLE if marks[x] and 2 * marks[x] >= len(filled)), "")
    # A system's blank lines are empty stories, if that gives the count of references.
    every = (n for n, line in enumerate(read_lines(path, reading.encoding), 1) if line.strip())
    places = list(itertools.islice(every, reading.count + 1))
    with_blanks = places[-1:] == [reading.count]
    if not (mark or with_blanks or len(places) == reading.count):
        style = not any(re.fullmatch(_SEPARATORS[0], x) for x in start) and title_style(start)
        if is_document(path, "".join(opening), bool(style) or reading.titles_only):
            yield from read_story(path, reading)
            return
        if style:
            lines = _divided(lines, style, path, reading)
        if (separator := "\0" if style else _separator(start, path, reading)) is not None:
            yield from _blocks(lines, separator, path, reading)
            return
    numbers = itertools.count(1)
    for place, line in lines:
        where = f"{path}, line {place}"
        if line.strip():
            yield _line_entry(next(numbers), line, mark, where, reading)
        elif with_blanks and place < places[-1]:
            yield Entry.of(str(next(numbers)), "", "", where)
        else:
            reading.notes.add("blank rows skipped", where)


def _title_mark(line: str) -> str:
    """What divides the line in two, unless the first part is a number or a bullet, and no title."""
    mark = next((mark for mark in _AFTER_TITLE if line.count(mark) == 1), "")
    is_listed = re.match(r"(?:(?:\w-)?\d+|\(?(?:\d+|[IVXLC]+|[a-z])[.)]|[\Wo])\t", line)
    return "" if mark == "\t" and is_listed else mark


def _line_entry(number: int, line: str, mark: str, where: str, reading: ReadOptions) -> Entry:
    """The fullest form is Plan-and-Write's: title <EOT> keywords <EOL> </s> sentence </s> ..."""
    if mark not in line:
        name = "tab" if mark == "\t" else mark
        raise UserError(f"{where} has no {name}, as other lines have; put one after the title.")
    title, text = line.split(mark, 1) if mark else ("", line)
    keywords, _, text = text.rpartition("<EOL>")
    if keywords.strip():
        reading.notes.add("lists of keywords not read", where)
    text = text.strip().removesuffix("</s>")
    story = text.split("</s>") if "</s>" in text else text
    if mark:
        return Entry.of(str(number), title, story, where)
    return untitled(number, story, where, reading)


def _divided(lines: Lines, style: str, path: str, reading: ReadOptions) -> Lines:
    """Puts a NUL, which no file holds, before each title line, and starts at the first."""
    if reading.titles_only or style in ("plain", "bold", "capitals"):
        _LOG.warning("%s: each line that looks like a title starts a story; check the count.", path)
    titles = 0
    for place, line, own in styled(lines):
        if titles := titles + (own == style):
            yield from [(place, "\0"), (place, line)] if own == style else [(place, line)]
        elif line.strip():
            reading.notes.add("lines above the first title not read", f"{path}, line {place}")


def _separator(start: Sequence[str], path: str, reading: ReadOptions) -> str | None:
    """The pattern of the lines between stories, or None if each line is a story or a title."""
    for pattern in _SEPARATORS:
        if any(re.fullmatch(pattern, line) for line in start):
            return pattern
    runs = [len(list(run)) for is_filled, run in itertools.groupby(start, bool) if is_filled]
    are_parts = 2 * sum(bool(_SENTENCES.fullmatch(line)) for line in start) < sum(runs)
    are_grouped = 1 < len(runs) < 2 * sum(run > 1 for run in runs)
    if reading.titles_only and not reading.title_column:
        return None
    if (are_parts or are_grouped) and reading.title_column == FIRST_SENTENCE:
        unit = "run of lines between blank ones" if are_parts and are_grouped else "line"
        _LOG.warning(
            "%s: each %s is read as a story; if that is wrong, put a line of --- between stories.",
            path,
            unit,
        )
    return "" if are_parts and are_grouped else None


def _blocks(lines: Lines, separator: str, path: str, reading: ReadOptions) -> Iterator[Entry]:
    numbers = itertools.count(1)
    for between, run in itertools.groupby(
        lines, lambda x: bool(re.fullmatch(separator, x[1].strip()))
    ):
        place, first = next((x for x in run if x[1].strip()), (0, ""))
        if first and not between:
            where = f"{path}, line {place}"
            reading.notes.add("stories read between separators or title lines", where)
            text = joined(itertools.chain([first], (line for _, line in run)), where)
            yield _document(next(numbers), "", text, path, where)


def read_story(path: str, reading: ReadOptions) -> Iterator[Entry]:
    """A file that is one story. Its name is the title, unless it holds a better one."""
    name = os.path.splitext(os.path.basename(path))[0].replace("_", " ")
    lines = without_licence(read_lines(path, reading.encoding), head(path, reading.encoding))
    text = joined((line for _, line in lines), path)
    yield _document(1, name if " " in name else name.replace("-", " "), text, path, path)


def _document(number: int, name: str, text: str, path: str, where: str) -> Entry:
    title, text = from_markdown(text, where) if is_markdown(path, text) else ("", text)
    return Entry(str(number), title or name, text, False, where, has_title=bool(title))


def pair_of(path: str) -> tuple[str, str] | None:
    """Either file of a pair names both."""
    stem, suffix = os.path.splitext(plain := path.removesuffix(".gz"))
    sides = next((sides for sides in _PAIRS if suffix in sides), None)
    return sides and (stem + sides[0] + path[len(plain) :], stem + sides[1] + path[len(plain) :])


def without_partners(paths: Sequence[str]) -> list[str]:
    """Drops a target whose source is listed too, as the pair would be read twice."""
    sources = [(pair_of(path) or [path])[0] for path in paths]
    return [
        p for p, source in zip(paths, sources, strict=True) if p == source or source not in paths
    ]


def read_pair(path: str, source: str, target: str, reading: ReadOptions) -> Iterator[Entry]:
    """Line n of the source is the prompt of line n's story."""
    prompts = read_lines(source, reading.encoding)
    titles_only = reading.titles_only and reading.title_column != FIRST_SENTENCE
    stories = () if titles_only else read_lines(target, reading.encoding)
    for number, (prompt, story) in enumerate(itertools.zip_longest(prompts, stories), 1):
        where = f"{path}, line {number}"
        if not (prompt or "").strip() and not (story or "").strip():
            reading.notes.add("blank rows skipped", where)
        elif prompt is None or (story is None and not titles_only):
            short, long = (source, target) if prompt is None else (target, source)
            raise UserError(
                f"{short} ends at line {number - 1}, before {long} does; give each prompt one "
                "line, and its story the same line."
            )
        else:
            yield Entry.of(str(number), prompt, story or "", where)
