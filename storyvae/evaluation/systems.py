"""A system's stories, each matched to its reference. Whatever does not match is refused."""

import collections
import dataclasses
import hashlib
import itertools
import logging
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from storyvae.data.columns import NoStoryColumn
from storyvae.data.entries import FIRST_SENTENCE, Entry, ReadOptions, tidied, title_key
from storyvae.data.limits import CUT_LINE_TOKENS
from storyvae.data.readers import MAX_SCORED_CHARACTERS, Row, read_entries, read_stories
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.text.sentences import split_sentences
from storyvae.text.tokens import tokenize

_LOG = logging.getLogger(__name__)


class References:
    """The human stories of a test set, by id and in order."""

    def __init__(self, path: str, **reading: Any) -> None:
        self.path, self.reading = path, ReadOptions(**reading)
        self.rows: dict[str, Row] = {}
        # --story_column serves the references if they have that column, and else the systems.
        self.system_columns = [None, self.reading.story_column]
        try:
            rows = list(read_stories(path, **reading))
        except NoStoryColumn as error:
            title_column = self.reading.title_column
            try:
                rows = list(read_stories(path, self.reading.encoding, title_column=title_column))
            except NoStoryColumn:
                raise error from None
            self.system_columns.reverse()
            _LOG.warning(
                "%s has no column %s, so its usual one is read.", path, self.reading.story_column
            )
        for row in rows:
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
    try:
        entries = _entries(path, references, references.system_columns[0])
    except NoStoryColumn:
        entries = _entries(path, references, references.system_columns[1])
    samples = _samples(entries, references)
    if references.reading.title_column == FIRST_SENTENCE:
        samples = [_without_openings(sample, references) for sample in samples]
    matched = [x for s in samples for x in zip(s, _ids(s, path, references), strict=True)]

    stories: dict[tuple[str, int], Story] = {}
    fix = f"generate with --titles={references.path}"
    for entry, id_ in _without_prompts(matched, references):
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


def _entries(path: str, references: References, story_column: str | None) -> list[Entry]:
    title_column = references.reading.title_column
    reading = ReadOptions(
        references.reading.encoding,
        None if title_column == FIRST_SENTENCE else title_column,
        story_column,
        needs_title=False,
        count=len(references.rows),
    )
    entries = list(read_entries(path, reading, MAX_SCORED_CHARACTERS))
    for what, (_, where) in reading.notes.items():
        if what.endswith("not read"):
            _LOG.warning("%s (first: %s).", what, where)
    return entries


def _samples(entries: list[Entry], references: References) -> list[list[Entry]]:
    """The stories, by sample if each is a list of as many whole stories.

    They are samples if one item is nearer to a reference in length than the whole list is.
    """
    count, parts = len(entries[0].parts), [part for entry in entries for part in entry.parts]
    if count < 2 or any(len(entry.parts) != count for entry in entries):
        return [entries]
    if 2 * sum(len(split_sentences(part)) > 1 for part in parts) <= len(parts):
        return [entries]
    usual = statistics.mean(len(" ".join(row.sentences)) for row in references.rows.values())
    are_samples = statistics.mean(map(len, parts)) * count**0.5 > usual
    _LOG.warning(
        "%s: each list is read as %s; if that is wrong, give each story a row, as one text.",
        entries[0].where,
        f"{count} samples" if are_samples else "the paragraphs of one story",
    )
    if not are_samples:
        return [entries]
    return [[x._replace(story=x.parts[i], sample=i) for x in entries] for i in range(count)]


def _without_prompts(
    matched: list[tuple[Entry, str]], references: References
) -> list[tuple[Entry, str]]:
    """Takes the title off the front of stories, if most repeat it and their references do not."""
    rows = references.rows
    bare = [(_after_title(x, rows[id_]) if id_ in rows else x, id_) for x, id_ in matched]
    changed = sum(new != old for new, old in zip(bare, matched, strict=True))
    return bare if 2 * changed > len(matched) else matched


def _after_title(entry: Entry, row: Row) -> Entry:
    """The title must end its line, or stand before a capital."""
    key, opening = title_key(row.title), title_key(entry.story[: 2 * len(row.title) + 20])
    if entry.is_split or not key.isalnum() or key not in opening:  # Patterns are slow to compile.
        return entry
    words = r"\W++".join(re.findall(r"\w+", row.title))
    prompt = rf"(?i:(?:\W*title:)?[\W\d]{{0,9}}?{words})[^\w\s]*+(?: *\n|\s++(?![a-z]))"
    if (found := re.match(prompt, entry.story)) and not re.match(prompt, " ".join(row.sentences)):
        return entry._replace(story=entry.story[found.end() :])
    return entry


def _without_openings(entries: Sequence[Entry], references: References) -> list[Entry]:
    """Where an opening stands as the title, an untitled story that starts with it loses it too."""
    titles = {title_key(row.title) for row in references.rows.values()}
    opened = ((x, tidied(x._replace(has_title=False), references.reading)) for x in entries)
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
