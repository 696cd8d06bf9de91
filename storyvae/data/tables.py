"""Reads CSV, TSV, Excel, Parquet and Arrow as people save them, and writes the held-out stories."""

import csv
import itertools
import logging
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from storyvae.data.columns import Columns, known_columns, plain
from storyvae.data.entries import Entry, Notes, ReadOptions
from storyvae.data.lines import MAX_CHARACTERS, head, read_lines, too_long
from storyvae.errors import UserError

_LOG = logging.getLogger(__name__)
_HEADER_WITHIN = 20  # Lines.
_MAX_WORKBOOK = 500_000_000  # Bytes, unpacked.
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_NAME = re.compile(r"\s*+(?:[\w:-]+ ?){0,2}\s*")

Rows: TypeAlias = Iterator[tuple[str, list[str]]]  # Each row's place, and its cells.
Known: TypeAlias = Callable[[list[str]], int]  # How many of a row's cells name a column.


def read_table(path: str, reading: ReadOptions) -> Iterator[Entry]:
    names, rows = read_rows(path, reading, lambda names: known_columns(names, reading))
    if names:
        columns = Columns.find(names, reading, path)
        for number, (where, cells) in enumerate(rows, 1):
            yield columns.entry(cells, number, where, reading)


def has_header(start: Sequence[str], reading: ReadOptions) -> bool:
    """For text under any name: a line has two known columns, or the first is only names."""
    line, separator, names = _header(start, lambda names: known_columns(names, reading))
    known = known_columns(names, reading)
    only_names = all(len(name) < 30 and _NAME.fullmatch(name) for name in names)
    is_first = not "".join(start[:line]).strip()
    return known > 1 or (is_first and only_names and (known > 0 or separator == "\t"))


def read_rows(path: str, reading: ReadOptions, known: Known) -> tuple[list[str], Rows]:
    """The header, which is the line with the most `known` names, and the rows below it."""
    read = _sheet_rows if path.lower().endswith(".xlsx") else _text_rows
    above, rows = read(path, reading, known)
    for where in above:
        reading.notes.add("lines above the header skipped", where)
    _, names = next(rows, ("", []))
    return names, _below(names, rows, reading.notes)


def _below(names: list[str], rows: Rows, notes: Notes) -> Rows:
    keys = [plain(name) for name in names]
    unnamed = [i for i, key in enumerate(keys) if i and not key]  # The first may be an index.
    for where, cells in rows:
        cells += [""] * (len(names) - len(cells))
        if not any(map(str.strip, cells)):
            notes.add("blank rows skipped", where)
        elif len(keys) > 1 and all(plain(c) == k for c, k in zip(cells, keys, strict=False)):
            notes.add("repeated headers skipped", where)
        elif any(cells[i].strip() for i in (*unnamed, *range(len(names), len(cells)))):
            raise UserError(
                f"{where} has more cells than the header; name every column, and quote text that "
                "holds the separator."
            )
        else:
            yield where, cells


def _header(start: Sequence[str], known: Known) -> tuple[int, str, list[str]]:
    """Its place, its separator and its names."""
    candidates = (
        (i, separator, next(csv.reader([line], delimiter=separator)))
        for i, line in enumerate(start[:_HEADER_WITHIN])
        if line.strip()
        for separator in ",;\t|"
    )
    return max(candidates, key=lambda c: (known(c[2]), -c[0], len(c[2])), default=(0, ",", []))


def _text_rows(path: str, reading: ReadOptions, known: Known) -> tuple[list[str], Rows]:
    start = head(path, reading.encoding)
    first, separator, names = _header(start, known)
    if len(names) == 1 and ".csv" not in path.lower()[-7:]:
        separator = "\t"

    def lines() -> Iterator[str]:
        return itertools.islice(read_lines(path, reading.encoding), first, None)

    def is_row(line: str) -> bool:
        return line.count("\t") == len(names) - 1 and (len(names) > 1 or line.count('"') % 2 == 0)

    def rows() -> Rows:
        # Much TSV quotes nothing, and its dialogue would open a cell that runs on for rows.
        if separator == "\t" and all(map(is_row, filter(str.strip, lines()))):
            for number, line in enumerate(lines(), first + 1):
                yield f"{path}, line {number}", [_unquoted(x.strip()) for x in line.split("\t")]
            return
        csv.field_size_limit(MAX_CHARACTERS)
        reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
        where = f"{path}, line {first + 1}"
        try:
            for cells in reader:
                yield where, cells
                where = f"{path}, line {first + 1 + reader.line_num}"
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(f"{where}: a cell", MAX_CHARACTERS) from None
            raise UserError(f"{where} is not valid CSV ({error}); check its quotes.") from None

    return [f"{path}, line {i}" for i, x in enumerate(start[:first], 1) if x.strip()], rows()


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _sheet_rows(path: str, reading: ReadOptions, known: Known) -> tuple[list[str], Rows]:
    """Of the visible sheet with the best header."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > _MAX_WORKBOOK:
                raise UserError(f"{path} unpacks to over {_MAX_WORKBOOK:,} bytes; save it as CSV.")
        book = CalamineWorkbook.from_path(path)
        names = [x.name for x in book.sheets_metadata if x.visible == SheetVisibleEnum.Visible]
        sheets = [
            [
                (f"{path}, sheet {name}, row {number}", [*map(_shown, row)])
                for number, row in enumerate(book.get_sheet_by_name(name).to_python(False), 1)
            ]
            for name in names
        ]
    except (zipfile.BadZipFile, CalamineError):
        raise UserError(
            f"{path} is not a whole Excel workbook; save it again, or as CSV."
        ) from None
    headers = (
        (rows, i) for rows in sheets for i, row in enumerate(rows[:_HEADER_WITHIN]) if any(row[1])
    )
    rows, first = max(headers, key=lambda x: known(x[0][x[1]][1]), default=([], 0))
    if rows and sum(map(bool, sheets)) > 1:
        _LOG.warning("only one sheet of a workbook is read, from %s.", rows[first][0])
    return [where for where, cells in rows[:first] if any(cells)], iter(rows[first:])


def _shown(cell: Any) -> str:
    """Excel keeps every number as a float."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def read_columnar(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Parquet, or the Arrow stream that `datasets` saves."""
    import pyarrow.parquet

    def convertible(field: Any) -> Any:
        """Python has no nanoseconds, so such times become text."""
        if pyarrow.types.is_struct(kind := field.type):
            return field.with_type(pyarrow.struct(map(convertible, kind)))
        if hasattr(kind, "value_field"):
            return field.with_type(pyarrow.large_list(convertible(kind.value_field)))
        return field.with_type(pyarrow.string()) if getattr(kind, "unit", "") == "ns" else field

    name = "Arrow" if path.lower().endswith(".arrow") else "Parquet"
    with open(path, "rb") as file:
        try:
            if name == "Arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(64)
            batches = (x.cast(pyarrow.schema(map(convertible, x.schema))) for x in batches)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        except (ValueError, OSError, NotImplementedError):
            raise UserError(f"{path} is not a whole {name} file; export it again.") from None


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
