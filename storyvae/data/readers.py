"""Reads stories and titles from whichever layout a file has."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from storyvae.data import tables, textfiles
from storyvae.data.entries import Entry, ReadOptions, tidied
from storyvae.errors import UserError


class Row(NamedTuple):
    """A title, with its story if that was asked for. Without ids, rows are numbered from 1."""

    id: str
    title: str
    sentences: tuple[str, ...]
    where: str  # For messages.


def read_stories(
    path: str,
    encoding: str = "utf-8",
    *,
    title_column: str | None = None,
    story_column: str | None = None,
) -> Iterator[Row]:
    """Each story, uncut, with one sentence or more."""
    for entry in read_entries(path, ReadOptions(encoding, title_column, story_column)):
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
    return (Row(entry.id, entry.title, (), entry.where) for entry in read_entries(path, reading))


def read_entries(path: str, reading: ReadOptions) -> Iterator[Entry]:
    entry = None
    for entry in _read_layout(path, reading):
        yield tidied(entry, reading)
    if entry is None:
        what = "titles" if reading.titles_only else "stories"
        raise UserError(f"{path} holds no {what}; give a file with at least one.")


def _read_layout(path: str, reading: ReadOptions) -> Iterator[Entry]:
    folder, _, split = (path, "", "") if os.path.exists(path) else path.rpartition(":")
    if os.path.isfile(os.path.join(folder, "dataset_info.json")) and folder:
        from storyvae.data.datasets import read_dataset  # TFDS takes seconds to import.

        return read_dataset(folder, split, reading)
    if os.path.isdir(path):
        raise UserError(
            f"{path} is a folder with no dataset_info.json; name a file, or the version folder of "
            "a TFDS dataset, such as my_stories/1.0.0."
        )
    if textfiles.FAIRSEQ_NAME.search(path):
        return textfiles.read_fairseq(path, reading)
    if re.search(r"(?i)\.(jsonl?|ndjson)(\.gz)?$", path):
        return textfiles.read_json_lines(path, reading)
    if re.search(r"(?i)\.[ct]sv(\.gz)?$", path):
        return tables.read_table(path, reading)
    if re.search(r"(?i)\.(xlsx?|ods|docx?|pdf|parquet|zip|tgz|tar(\.gz)?)$", path):
        raise UserError(f"{path} is not a text file; unpack it, or save it as CSV or JSON Lines.")
    if textfiles.is_plan_and_write(path, reading):
        return textfiles.read_plan_and_write(path, reading)
    if reading.titles_only and not reading.title_column:
        return textfiles.read_title_list(path, reading)
    return tables.read_table(path, reading)
