"""A system's stories, each matched to its reference. Whatever does not match is refused."""

import collections
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from storyvae.data.entries import FIRST_SENTENCE, Entry, ReadOptions, tidied
from storyvae.data.holdout import title_key
from storyvae.data.limits import CUT_LINE_TOKENS
from storyvae.data.readers import MAX_SCORED_CHARACTERS, Row, read_entries, read_stories
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.text.tokens import tokenize

_LOG = logging.getLogger(__name__)


class References:
    """The human stories of a test set, by id and in order."""

    def __init__(self, path: str, **reading: Any) -> None:
        self.path, self.reading = path, ReadOptions(**reading)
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
    """Reads any layout. Stories are matched by id, or else by order or title."""
    columns = references.reading.title_column, references.reading.story_column
    reading = ReadOptions(
        references.reading.encoding,
        None if columns[0] == FIRST_SENTENCE else columns[0],
        columns[1],
        needs_title=False,
        count=len(references.rows),
    )
    entries = list(read_entries(path, reading, MAX_SCORED_CHARACTERS))
    for what, (_, where) in reading.notes.items():
        if what.endswith("not read"):
            _LOG.warning("%s (first: %s).", what, where)
    if columns[0] == FIRST_SENTENCE:
        entries = _without_openings(entries, references)

    stories: dict[tuple[str, int], Story] = {}
    fix = f"generate with --titles={references.path}"
    for entry, id_ in zip(entries, _ids(entries, path, references), strict=True):
        where, sentences = entry.where, tuple(entry.sentences())
        if (row := references.rows.get(id_)) is None:
            raise UserError(f"{where}: the id {id_!r} is not in {references.path}; {fix}.")
        if not _fits(entry, row):
            raise UserError(
                f"{where}: the title of id {id_!r} is {entry.title[:60]!r}, and "
                f"{row.where} has {row.title[:60]!r}; {fix}."
            )
        story = Story(
            id=id_, title=entry.title, sentences=sentences, sample=entry.sample, plan=entry.plan
        )
        if stories.setdefault((story.id, story.sample), story) is not story:
            raise UserError(
                f"{where} repeats the id {story.id!r}; remove it, or give it its own "
                "`sample` number."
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


def _without_openings(entries: Sequence[Entry], references: References) -> list[Entry]:
    """Where an opening stands as the title, an untitled story that starts with it loses it too."""
    titles = {title_key(row.title) for row in references.rows.values()}
    opened = ((entry, tidied(entry, references.reading)) for entry in entries)
    return [
        new if title_key(old.title) not in titles and title_key(new.title) in titles else old
        for old, new in opened
    ]


def _fits(entry: Entry, row: Row) -> bool:
    """Whether it has no title or the reference's, which `prepare` may have cut."""
    own, theirs = title_key(entry.title), title_key(row.title)
    return own in ("", theirs) or (
        own.startswith(theirs) and len(tokenize(entry.title)) > CUT_LINE_TOKENS
    )


def _ids(entries: Sequence[Entry], path: str, references: References) -> list[str]:
    """The reference of each story."""
    if all(entry.has_id for entry in entries):
        return [entry.id for entry in entries]
    if any(entry.has_id for entry in entries):
        where = next(entry.where for entry in entries if not entry.has_id)
        raise UserError(f"{where} has no id, as other stories have; give it its reference's.")
    rows = list(references.rows.values())
    if len(entries) == len(rows) and all(map(_fits, entries, rows)):
        return [row.id for row in rows]
    if not any(entry.title for entry in entries):
        raise UserError(
            f"{path} has {len(entries):,} stories with no id or title, and {references.path} has "
            f"{len(rows):,}; give one for each reference, in order, or add the references' ids."
        )
    if len(entries) < len(rows) and all(
        e.title and _fits(e, r) for e, r in zip(entries, rows, strict=False)
    ):
        return [row.id for row in rows[: len(entries)]]
    by_title = collections.defaultdict(list)
    for row in rows:
        by_title[title_key(row.title)].append(row.id)
    for entry in entries:
        if (count := len(by_title[title_key(entry.title)])) != 1:
            raise UserError(
                f"{entry.where}: {count} stories of {references.path} have the title "
                f"{entry.title[:60]!r}; keep the references' titles and order, or add their ids."
            )
    return [by_title[title_key(entry.title)][0] for entry in entries]
