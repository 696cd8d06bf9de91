"""CSV and TSV: reads them as spreadsheets save them, and writes the held-out stories."""

import csv
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from storyvae.data.columns import Columns, known_columns, plain
from storyvae.data.entries import Entry, Notes, ReadOptions
from storyvae.data.lines import read_lines
from storyvae.errors import UserError

_HEADER_WITHIN = 20  # Lines.
_LONGEST_HEADER = 20_000  # Characters.
_LONGEST_CELL = 2**24


Rows: TypeAlias = Iterator[tuple[str, list[str]]]  # Each row's place, and its cells.


def read_table(path: str, reading: ReadOptions) -> Iterator[Entry]:
    names, rows = read_rows(path, reading, lambda names: known_columns(names, reading))
    if names:
        columns = Columns.find(names, reading, path)
        for number, (where, cells) in enumerate(rows, 1):
            yield columns.entry(cells, number, where, reading)


def read_rows(
    path: str, reading: ReadOptions, known: Callable[[list[str]], int]
) -> tuple[list[str], Rows]:
    """The header, which is the line with the most `known` names, and the rows below it."""
    lines = read_lines(path, reading.encoding)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    candidates = [
        (i, separator, next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator)))
        for i, line in enumerate(head)
        if line.strip()
        for separator in ",;\t|"
    ]
    if not candidates:
        return [], iter(())
    header, separator, names = max(candidates, key=lambda c: (known(c[2]), -c[0], len(c[2])))
    for number, text in enumerate(head[:header], 1):
        if text.strip():
            reading.notes.add("lines above the header skipped", f"{path}, line {number}")
    body = itertools.chain(head[header + 1 :], lines)
    return names, _rows(path, body, header + 2, separator, names, reading.notes)


def _rows(
    path: str, body: Iterable[str], first: int, separator: str, names: list[str], notes: Notes
) -> Rows:
    keys = [plain(name) for name in names]
    unnamed = [i for i, key in enumerate(keys) if i and not key]  # The first may be an index.
    csv.field_size_limit(_LONGEST_CELL)
    reader, line = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True), first
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", first + reader.line_num
            cells += [""] * (len(names) - len(cells))
            if not any(map(str.strip, cells)):
                notes.add("blank rows skipped", where)
            elif len(keys) > 1 and all(plain(c) == k for c, k in zip(cells, keys, strict=False)):
                notes.add("repeated headers skipped", where)
            elif any(cells[i].strip() for i in (*unnamed, *range(len(names), len(cells)))):
                raise UserError(
                    f"{where} has more cells than the header; quote text that holds {separator!r}."
                )
            else:
                yield where, cells
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line} is not valid CSV ({error}); check its quotes."
        ) from None


class TableWriter:
    """Writes stories in the official ROCStories layout, with as many sentence columns as needed."""

    def __init__(self, scratch: os.PathLike[str]) -> None:
        self._rows, self._sentences = scratch, 0  # The header waits for the longest story.

    def add(self, rows: Iterable[Sequence[str]]) -> None:
        """Each row is an id, a title and the sentences."""
        with open(self._rows, "a", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            for row in rows:
                self._sentences = max(self._sentences, len(row) - 2)
                writer.writerow(map(as_text, row))

    def save(self, path: os.PathLike[str]) -> None:
        header = ["storyid", "storytitle", *(f"sentence{i + 1}" for i in range(self._sentences))]
        with open(path, "w", encoding="utf-8", newline="") as file:
            csv.writer(file, quoting=csv.QUOTE_ALL).writerow(header)
        with open(self._rows, "rb") as rows, open(path, "ab") as table:
            shutil.copyfileobj(rows, table)


def as_text(cell: str) -> str:
    """A space keeps a spreadsheet from running the cell as a formula. Readers trim it."""
    return " " + cell if cell.startswith(tuple("=+-@")) else cell
