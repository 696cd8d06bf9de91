"""Reads the files that users hold: tables of stories, and lists of titles."""

import csv
import gzip
import itertools
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from storyvae.errors import UserError
from storyvae.spec import MAX_LINE_TOKENS
from storyvae.text.tokens import split_words

OFFICIAL_COLUMNS = ("storyid", "storytitle", *(f"sentence{i}" for i in range(1, 6)))
MAX_LINE_CHARACTERS = 2000
_SYNONYMS = {"id": "storyid", "title": "storytitle"}
_HEADER_WITHIN = 20  # Lines.


class Row(NamedTuple):
    """A title, with its story if the file has one. Without ids, rows are numbered from 1."""

    id: str
    title: str
    sentences: tuple[str, ...]
    where: str  # For messages.


def read_lines(path: str, encoding: str = "utf-8") -> Iterator[str]:
    """Streams a text file, gzipped if its name says so."""
    opener = gzip.open if path.lower().endswith(".gz") else open
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} is a folder or a pipe; name a file, which can be read twice.")
    try:
        with opener(path, "rt", encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise UnicodeError
                yield line.removeprefix("\ufeff") if number == 1 else line
    except FileNotFoundError:
        raise UserError(f"{path} does not exist; check the path.") from None
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text; save it as UTF-8, or name its encoding, "
            "as in --encoding=cp1252 or --encoding=utf-16."
        ) from None
    except LookupError:
        raise UserError(f"--encoding={encoding} is unknown; try utf-8, cp1252 or utf-16.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{path} is not a whole gzip file; fetch or compress it again.") from None


def checked_words(text: str, what: str) -> list[str]:
    """The cased tokens of a title or sentence, which `what` names if it is empty or too long."""
    if len(text) > MAX_LINE_CHARACTERS or len(words := split_words(text)) > MAX_LINE_TOKENS:
        raise UserError(
            f"{what} is over the limit of {MAX_LINE_TOKENS} tokens or {MAX_LINE_CHARACTERS} "
            "characters; shorten it."
        )
    if not words:
        raise UserError(f"{what} is empty; give it at least one word.")
    return words


def read_stories(path: str, encoding: str = "utf-8") -> Iterator[Row]:
    """The rows of a table in the official ROCStories layout."""
    return _not_empty(_read_table(path, encoding, OFFICIAL_COLUMNS[1:]), path, "stories")


def read_titles(path: str, encoding: str = "utf-8") -> Iterator[Row]:
    """The titles in a .csv or .tsv table, or in any other file, one a line."""
    if re.search(r"(?i)\.[ct]sv(\.gz)?$", path):
        rows = _read_table(path, encoding, OFFICIAL_COLUMNS[1:2])
    else:
        lines = (
            (n, line.strip())
            for n, line in enumerate(read_lines(path, encoding), 1)
            if line.strip()
        )
        rows = (Row(str(i), line, (), f"{path}, line {n}") for i, (n, line) in enumerate(lines, 1))
    return _not_empty(rows, path, "titles")


def _not_empty(rows: Iterator[Row], path: str, what: str) -> Iterator[Row]:
    first = next(rows, None)
    if first is None:
        raise UserError(f"{path} holds no {what}; give a file with at least one.")
    yield from itertools.chain([first], rows)


def _column_names(cells: Sequence[str]) -> list[str]:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    return [name if _SYNONYMS.get(name) in names else _SYNONYMS.get(name, name) for name in names]


def _find_header(path: str, head: list[str], needed: Sequence[str]) -> tuple[int, str, list[str]]:
    """The index of the line that names most of our columns, its separator, and its names."""
    candidates = [
        (i, separator, _column_names(next(csv.reader([line[:10_000]], delimiter=separator), [])))
        for i, line in enumerate(head)
        for separator in ",;\t|"
    ]
    index, separator, names = max(candidates, key=lambda c: len(set(c[2]) & set(OFFICIAL_COLUMNS)))
    if missing := [name for name in needed if name not in names]:
        raise UserError(
            f"{path} has no column {missing[0]}; its header must name {', '.join(needed)}."
        )
    if twice := [name for name in OFFICIAL_COLUMNS if names.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}; remove or rename one.")
    if "sentence5" in needed and "sentence6" in names:
        raise UserError(f"{path} has a column sentence6; this layout holds five sentences a story.")
    return index, separator, names


def _read_table(path: str, encoding: str, needed: Sequence[str]) -> Iterator[Row]:
    lines = read_lines(path, encoding)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not "".join(head).strip():
        return
    header, separator, names = _find_header(path, head, needed)
    body = itertools.chain(head[header + 1 :], lines)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    count, line = 0, header + 2
    try:
        for raw in reader:
            where, line = f"{path}, line {line}", header + 2 + reader.line_num
            cells = [" ".join(cell.split()) for cell in raw]
            if not any(cells) or (len(raw) > 1 and _column_names(cells) == names):
                continue
            if any(
                cell and not name
                for cell, name in zip(cells[1:], [*names[1:], *[""] * len(cells)], strict=False)
            ):
                raise UserError(
                    f"{where} has more cells than the header; quote text that holds {separator!r}."
                )
            count += 1
            row = dict(itertools.zip_longest(names, cells, fillvalue=""))
            title, *sentences = (row[name] for name in needed)
            if row.get("storyid") == "":
                raise UserError(f"{where} has no storyid; give it one, or remove the row.")
            yield Row(row.get("storyid", str(count)), title, tuple(sentences), where)
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line} is not valid CSV ({error}); check its quotes."
        ) from None
