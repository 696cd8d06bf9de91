"""Layouts with one story a line: JSON Lines, Plan-and-Write, fairseq, and lists of titles."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from storyvae.data.columns import entries_of
from storyvae.data.entries import Entry, ReadOptions
from storyvae.data.lines import read_lines
from storyvae.errors import UserError

FAIRSEQ_NAME = re.compile(r"\.wp_(?:source|target)(?=(?:\.gz)?$)")


def _filled_lines(path: str, reading: ReadOptions) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_lines(path, reading.encoding), 1):
        if line.strip():
            yield f"{path}, line {number}", line
        else:
            reading.notes.add("blank rows skipped", f"{path}, line {number}")


def read_title_list(path: str, reading: ReadOptions) -> Iterator[Entry]:
    for number, (where, line) in enumerate(_filled_lines(path, reading), 1):
        yield Entry.of(str(number), line, "", where)


def read_json_lines(path: str, reading: ReadOptions) -> Iterator[Entry]:
    records = ((where, _json_object(line, where)) for where, line in _filled_lines(path, reading))
    return entries_of(records, reading)


def _json_object(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise UserError(
            f'{where} is not a JSON object; write one a line, as in {{"title": "...", "story": '
            '"..."}.'
        )
    return record


def is_plan_and_write(path: str, reading: ReadOptions) -> bool:
    return "<EOT>" in next(filter(str.strip, read_lines(path, reading.encoding)), "")


def read_plan_and_write(path: str, reading: ReadOptions) -> Iterator[Entry]:
    """Lines of the form: title <EOT> keywords <EOL> </s> sentence </s> sentence."""
    for number, (where, line) in enumerate(_filled_lines(path, reading), 1):
        title, found, rest = line.partition("<EOT>")
        if not found:
            raise UserError(
                f"{where} has no <EOT>, as the first line has; put one after the title."
            )
        keywords, _, story = rest.rpartition("<EOL>")
        if keywords.strip():
            reading.notes.add("lists of keywords not read", where)
        yield Entry.of(str(number), title, story.split("</s>") if "</s>" in story else story, where)


def without_partners(paths: Sequence[str]) -> list[str]:
    """Drops a .wp_target whose .wp_source is listed too, as the pair would be read twice."""
    sources = [FAIRSEQ_NAME.sub(".wp_source", path) for path in paths]
    return [
        p for p, source in zip(paths, sources, strict=True) if p == source or source not in paths
    ]


def read_fairseq(path: str, reading: ReadOptions) -> Iterator[Entry]:
    """Either file of a pair names both. Line n of the source is the prompt of line n's story."""
    source, target = (FAIRSEQ_NAME.sub(f".wp_{side}", path) for side in ("source", "target"))
    prompts = read_lines(source, reading.encoding)
    stories = () if reading.titles_only else read_lines(target, reading.encoding)
    for number, (prompt, story) in enumerate(itertools.zip_longest(prompts, stories), 1):
        where = f"{path}, line {number}"
        if not (prompt or "").strip() and not (story or "").strip():
            reading.notes.add("blank rows skipped", where)
        elif prompt is None or (story is None and not reading.titles_only):
            short, long = (source, target) if prompt is None else (target, source)
            raise UserError(
                f"{short} ends at line {number - 1}, before {long} does; give each prompt one "
                "line, and its story the same line."
            )
        else:
            yield Entry.of(str(number), prompt, story or "", where)
