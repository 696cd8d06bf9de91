"""Reads stories and titles from whichever layout a file has."""

import glob
import itertools
import logging
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from storyvae.data import folders, tables, textfiles
from storyvae.data.columns import entries_of
from storyvae.data.entries import FIRST_SENTENCE, Entry, ReadOptions, tidied
from storyvae.data.jsonfiles import read_json
from storyvae.data.lines import MAX_CHARACTERS, head, too_long
from storyvae.data.templates import without_template
from storyvae.errors import UserError
from storyvae.text.markup import MARKUP

_LOG = logging.getLogger(__name__)
MAX_SCORED_CHARACTERS = 1_000_000  # In a story that is never cut.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Row(NamedTuple):
    """A title, with its story if that was asked for. Without ids, rows are numbered from 1."""

    id: str
    title: str
    sentences: tuple[str, ...]
    where: str  # For messages.
    brief: str = ""  # As in `Entry`.


def read_stories(
    path: str,
    encoding: str = "utf-8",
    *,
    title_column: str | None = None,
    story_column: str | None = None,
) -> Iterator[Row]:
    """Each story, uncut, with one sentence or more."""
    reading = ReadOptions(encoding, title_column, story_column)
    for entry in read_entries(path, reading, MAX_SCORED_CHARACTERS):
        if not (sentences := entry.sentences()):
            raise UserError(f"{entry.where} has no story; fill it in, or remove the row.")
        yield Row(entry.id, entry.title, tuple(sentences), entry.where)


def read_titles(
    path: str,
    encoding: str = "utf-8",
    *,
    title_column: str | None = None,
    story_column: str | None = None,
) -> Iterator[Row]:
    """The titles in any file of stories, with the same ids, or in a list with one a line."""
    reading = ReadOptions(encoding, title_column, story_column, titles_only=True)
    return (Row(x.id, x.title, (), x.where, x.brief) for x in read_entries(path, reading))


def read_entries(path: str, reading: ReadOptions, limit: int = MAX_CHARACTERS) -> Iterator[Entry]:
    """Warns once of each kind of markup, and of rows that look like parts of stories."""
    unseen, count, title, repeats, first_repeat = dict(MARKUP), 0, None, 0, ""
    checked = (_checked(entry, limit) for entry in _read_layout(path, reading))
    for entry in without_template(checked, reading):
        for kind, pattern in list(unseen.items()):
            if found := pattern.search(entry.title) or pattern.search(entry.story):
                del unseen[kind]
                _LOG.warning(
                    "%s is the first with %s (%r), which counts as part of the text; remove them "
                    "unless they are meant.",
                    *(entry.where, kind, found[0][:40]),
                )
        entry = tidied(entry, reading)
        if entry.title and entry.title == title:
            repeats, first_repeat = repeats + 1, first_repeat or entry.where
        count, title = count + 1, entry.title
        yield entry
    if not count:
        what = "titles" if reading.titles_only else "stories"
        fix = "a folder of texts or of shards" if os.path.isdir(path) else "a file with one or more"
        raise UserError(f"{path} holds no {what}; give {fix}.")
    if 2 * repeats >= count and reading.needs_title and not reading.titles_only:
        _LOG.warning(
            "%s repeats the title above it, as most rows do, and each is read as a whole story; "
            "if they are parts of one, join them in one row.",
            first_repeat,
        )


def _checked(entry: Entry, limit: int) -> Entry:
    if len(entry.title) + len(entry.story) > limit:
        raise too_long(f"{entry.where}: the story", limit)
    if _NOT_TEXT.search(entry.id + entry.title + entry.story):
        raise UserError(f"{entry.where} holds a NUL or a broken character; remove it.")
    return entry


def _read_layout(path: str, reading: ReadOptions) -> Iterator[Entry]:
    folder, _, split = (path, "", "") if os.path.exists(path) else path.rpartition(":")
    if os.path.isdir(folder):
        if "dataset_info.json" in os.listdir(folder) and not glob.glob("*.arrow", root_dir=folder):
            from storyvae.data.datasets import read_dataset  # TFDS takes seconds to import.

            return read_dataset(folder, split, reading)
        return _read_files(folders.files_of(folder, split), reading)
    if not os.path.exists(path) and glob.glob(path, recursive=True):
        return _read_files(folders.files_of(path, ""), reading)
    return _read_file(path, reading)


def _read_files(paths: list[str], reading: ReadOptions) -> Iterator[Entry]:
    """A text file is one story, and any other a shard. Numbers run on from file to file."""
    entries = itertools.chain.from_iterable(
        (textfiles.read_story if folders.TEXT.search(path) else _read_file)(path, reading)
        for path in paths
    )
    return (x if x.has_id else x._replace(id=str(n)) for n, x in enumerate(entries, 1))


def _read_file(path: str, reading: ReadOptions) -> Iterator[Entry]:
    needs_source = reading.needs_title and reading.title_column != FIRST_SENTENCE
    if (pair := textfiles.pair_of(path)) and (needs_source or os.path.exists(pair[0])):
        return textfiles.read_pair(path, *pair, reading)
    suffix = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    if suffix in (".xls", ".ods", ".doc", ".docx", ".pdf", ".zip", ".tgz", ".tar"):
        raise UserError(f"{path} is not read; unpack it, or save it as CSV, .xlsx or text.")
    if suffix in (".parquet", ".arrow"):
        return entries_of(tables.read_columnar(path), reading)
    if suffix in (".csv", ".tsv", ".xlsx"):
        return tables.read_table(path, reading)
    start = [] if suffix in (".json", ".jsonl", ".ndjson") else head(path, reading.encoding)
    if not start or re.match(r'[\s\[]*[\[{]\s*"', "".join(start)):
        return entries_of(read_json(path, reading), reading)
    if tables.has_header(start, reading):
        return tables.read_table(path, reading)
    return textfiles.read_text(path, reading)
