"""A system's stories, each matched to its reference. Whatever does not match is refused."""

import dataclasses
import hashlib
import itertools
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

from storyvae.data.entries import Entry, ReadOptions, tidied
from storyvae.data.lines import read_lines
from storyvae.data.readers import Row, read_entries, read_stories
from storyvae.data.stories import Story, read_story_file
from storyvae.errors import UserError
from storyvae.text.tokens import tokenize

_LOG = logging.getLogger(__name__)


class References:
    """The human stories of a test set, by id and in order."""

    def __init__(self, path: str, **reading: Any) -> None:
        self.path, self.encoding = path, reading.get("encoding", "utf-8")
        self.rows: dict[str, Row] = {}
        for row in read_stories(path, **reading):
            if self.rows.setdefault(row.id, row) is not row:
                raise UserError(
                    f"{row.where} repeats the id {row.id!r}; give each reference its own."
                )


@dataclasses.dataclass(frozen=True)
class System:
    name: str
    references: Sequence[Row]  # Those that have a story.
    stories: Sequence[Story]  # In the same order, and then by sample.
    titles: Sequence[int]  # For each story, its place in `references`.

    @classmethod
    def of(cls, name: str, references: Iterable[Row], stories: Iterable[Story]) -> "System":
        stories = list(stories)
        ids = {story.id for story in stories}
        rows = [row for row in references if row.id in ids]
        places = {row.id: i for i, row in enumerate(rows)}
        stories.sort(key=lambda story: (places[story.id], story.sample))
        return cls(name, rows, stories, [places[story.id] for story in stories])

    def first_samples(self) -> dict[str, Story]:
        return {story.id: story for story in reversed(self.stories)}


def fingerprint(references: Iterable[Row]) -> str:
    """Equal for the same tokens in the same order, whatever the file's layout."""
    lines = (" ".join(tokenize(" ".join((row.title, *row.sentences)))) for row in references)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


def check_same_titles(systems: Sequence[System]) -> None:
    for one, other in itertools.permutations(systems, 2):
        if missing := one.first_samples().keys() - other.first_samples().keys():
            raise UserError(
                f"{other.name} has no story for {len(missing):,} of {one.name}'s titles, such as "
                f"id {min(missing)!r}; give every system the same titles."
            )


def read_system(name: str, path: str, references: References) -> System:
    """Reads JSON Lines or a table, matched by id, or plain text, matched by line."""
    first_line = next(filter(str.strip, read_lines(path, references.encoding)), "").lstrip()
    found: Iterable[tuple[str, Story]]
    if not first_line:
        raise UserError(f"{path} holds no stories; write some with `storyvae generate --out`.")
    if re.search(r"(?i)\.[ct]sv(\.gz)?$", path):
        reading = ReadOptions(references.encoding, needs_title=False)
        found = [(entry.where, _story(entry)) for entry in read_entries(path, reading)]
        for what in (what for what in reading.notes if what.endswith("not read")):
            _LOG.warning("%s: %s.", path, what)
    elif first_line.startswith("{") or re.search(r"(?i)\.(jsonl?|ndjson)(\.gz)?$", path):
        found = read_story_file(path, references.encoding)
    else:
        found = ((entry.where, _story(entry)) for entry in _plain_text(path, references))

    stories: dict[tuple[str, int], Story] = {}
    fix = f"generate with --titles={references.path}"
    for where, story in found:
        if (row := references.rows.get(story.id)) is None:
            raise UserError(f"{where}: the id {story.id!r} is not in {references.path}; {fix}.")
        title = tidied(Entry.of("", story.title, "", where), ReadOptions()).title
        if title not in ("", row.title) and tokenize(title) != tokenize(row.title):
            raise UserError(
                f"{where}: the title of id {story.id!r} is {story.title[:60]!r}, and "
                f"{row.where} has {row.title[:60]!r}; {fix}."
            )
        if stories.setdefault((story.id, story.sample), story) is not story:
            raise UserError(
                f"{where} repeats the id {story.id!r}; remove it, or use JSON Lines and give it "
                "its own `sample` number."
            )
    system = System.of(name, references.rows.values(), stories.values())
    if unused := (total := len(references.rows)) - len(system.references):
        _LOG.warning(
            "%d of %d references have no story in %s, and are left out.", unused, total, path
        )
    if empty := [story.id for story in system.stories if not story.story.strip()]:
        _LOG.warning(
            "%d stories in %s are empty, and count as no words (first: id %s).",
            len(empty),
            path,
            empty[0],
        )
    return system


def _story(entry: Entry) -> Story:
    return Story(id=entry.id, title=entry.title, sentences=tuple(entry.sentences()))


def _plain_text(path: str, references: References) -> list[Entry]:
    """One story a line. Blank lines before the last story are empty ones, if the count needs it."""
    lines, count = list(enumerate(read_lines(path, references.encoding), 1)), len(references.rows)
    filled = [(number, line) for number, line in lines if line.strip()]
    lines = lines[: filled[-1][0]]
    if count not in (len(filled), len(lines)):
        raise UserError(
            f"{path} has {len(filled):,} stories on {len(lines):,} lines, and {references.path} "
            f"has {count:,}; give one line for each reference, in order, or JSON Lines with ids."
        )
    entries = []
    for id_, (number, line) in zip(
        references.rows, lines if len(lines) == count else filled, strict=True
    ):
        title, _, rest = line.rpartition("<EOT>")  # Plan-and-Write's marks, if it has them.
        text = rest.rpartition("<EOL>")[2]
        story = text.split("</s>") if "</s>" in text else text
        entries.append(Entry.of(id_, title, story, f"{path}, line {number}"))
    return entries
