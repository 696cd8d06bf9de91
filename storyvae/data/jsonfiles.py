"""JSON Lines, and JSON files that hold an array or an object of stories."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from storyvae.data.columns import known_columns, role_of
from storyvae.data.entries import ReadOptions
from storyvae.data.lines import MAX_CHARACTERS, joined, read_lines
from storyvae.errors import UserError

_MAX_DOCUMENT = 10**8  # Characters. It is parsed whole.


def read_json(path: str, reading: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Each record with its place."""
    limit = _MAX_DOCUMENT if path.lower().endswith((".json", ".json.gz")) else MAX_CHARACTERS
    first, *more = [
        *itertools.islice(filter(str.strip, read_lines(path, reading.encoding, limit)), 2)
    ] or [""]
    lines = read_lines(path, reading.encoding, limit)
    if first and not (more and first.rstrip().endswith(("}", "]", '"'))):
        document = _parsed(joined(lines, path, _MAX_DOCUMENT), path, 1)
        yield from _records(document, path, reading)
        return
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"{path}, line {number}", _parsed(line.rstrip(), path, number)
        else:
            reading.notes.add("blank rows skipped", f"{path}, line {number}")


def _records(document: Any, path: str, reading: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Those of an array, which an object may wrap, or of an object of columns or of ids."""
    fields = list(document.values()) if isinstance(document, dict) else []
    if fields and all(isinstance(column, dict) for column in fields):
        rows = dict.fromkeys(row for column in fields for row in column)
        if known_columns(rows, reading) > known_columns(document, reading):
            return ((f"{path}, record {id_!r}", {"id": id_} | x) for id_, x in document.items())
        document = [{name: column.get(row) for name, column in document.items()} for row in rows]
    lengths = {len(x) if isinstance(x, list) else 0 for x in fields}
    if len(fields) > 1 and len(lengths) == 1 and all(lengths) and known_columns(document, reading):
        document = [dict(zip(document, row, strict=True)) for row in zip(*fields, strict=True)]
    arrays = [x for x in fields if isinstance(x, list) and x and isinstance(x[0], dict)]
    records = arrays[0] if len(arrays) == 1 and not role_of(arrays[0][0]) else document
    if not isinstance(records, list):
        return iter([(f"{path}, line 1", records)])
    return ((f"{path}, record {number}", record) for number, record in enumerate(records, 1))


def _parsed(text: str, path: str, line: int) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        problem = "is nested past Python's recursion limit"
    except ValueError as error:
        line += getattr(error, "lineno", 1) - 1
        problem = f"is not valid JSON ({getattr(error, 'msg', error)})"
    raise UserError(
        f'{path}, line {line} {problem}; write an array of objects like {{"title": "...", '
        '"story": "..."}, or one a line.'
    )
