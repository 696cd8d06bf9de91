"""What every reader takes and gives: the user's choices, stories as found, and notes."""

import dataclasses
import re
from collections.abc import Iterable
from typing import NamedTuple

from storyvae.errors import UserError
from storyvae.text.markup import REDDIT_TAGS, mended
from storyvae.text.sentences import spaced, split_paragraphs

FIRST_SENTENCE = "first_sentence"  # As a title column: the story has no title but its opening.

_VISIBLE = re.compile(r"[^\s\u200b\ufeff]")


class Notes(dict[str, tuple[int, str]]):
    """For each thing that was done to the input: how many times, and where first."""

    def add(self, what: str, where: str, count: int = 1) -> None:
        before, first = self.get(what, (0, where))
        self[what] = before + count, first

    def merge(self, other: "Notes") -> None:
        for what, (count, where) in other.items():
            self.add(what, where, count)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read a file, and the notes that reading it leaves."""

    encoding: str = "utf-8"
    title_column: str | None = None
    story_column: str | None = None
    titles_only: bool = False
    needs_title: bool = True
    count: int = 0  # For a system's stories: how many references there are.
    wrong_endings: bool = False  # Of the Story Cloze Test, in place of the right ones.
    notes: Notes = dataclasses.field(default_factory=Notes)


class Entry(NamedTuple):
    """A story as its file holds it. Splitting it is slow, so that waits until it is asked for."""

    id: str
    title: str
    story: str
    is_split: bool  # Whether each line of `story` is a sentence.
    where: str  # For messages.
    has_id: bool = False  # Otherwise `id` is its number in the file.
    has_title: bool = True  # Otherwise `title` is empty, or the name of its file.
    parts: tuple[str, ...] = ()  # Of a story that came as a list, which may be one of samples.
    sample: int = 0
    plan: tuple[str, ...] = ()
    brief: str = ""  # Its cells that belong to a `Brief`, as a JSON object.

    @classmethod
    def of(cls, id_: str, title: str, story: str | Iterable[str], where: str) -> "Entry":
        """`story` is a whole text, or its sentences."""
        if isinstance(story, str):
            return cls(id_, title, story, False, where)
        return cls(id_, title, "\n".join(map(one_line, story)), True, where)

    def sentences(self) -> list[str]:
        return [sentence for paragraph in self.paragraphs() for sentence in paragraph]

    def paragraphs(self) -> list[list[str]]:
        if self.is_split:
            found = [x.split("\n") for x in self.story.split("\n\n")]
        else:
            found = split_paragraphs(spaced(mended(self.story.replace("<newline>", "\n"))))
        return [kept for paragraph in found if (kept := [*filter(has_words, paragraph)])]

    def has_story(self) -> bool:
        return has_words(self.story if self.is_split else self.story.replace("<newline>", ""))


def untitled(
    number: int, story: str | list[str], where: str, reading: ReadOptions, may_be_title: bool = True
) -> Entry:
    """Text that stands alone: a story, or a title if only those are asked for."""
    if may_be_title and reading.titles_only and not reading.title_column and isinstance(story, str):
        return Entry.of(str(number), story, "", where)
    return Entry.of(str(number), "", story, where)._replace(has_title=False)


def tidied(entry: Entry, reading: ReadOptions) -> Entry:
    """Settles the title: the opening sentence if that was asked for, and without Reddit's tags."""
    if reading.title_column == FIRST_SENTENCE and not entry.has_title:
        title, _, rest = "\n\n".join(map("\n".join, entry.paragraphs())).partition("\n")
        reading.notes.add("first sentences taken as titles", entry.where)
        entry = entry._replace(title=title, story=rest.lstrip("\n"), is_split=True)
    elif reading.needs_title and not (entry.has_title or entry.title):
        raise UserError(
            f"{entry.where} is text with no title; put each story under a title line, give a table "
            f"its header, or let each opening be the title with --title_column={FIRST_SENTENCE}."
        )
    title, tags = REDDIT_TAGS.subn(" ", one_line(entry.title))
    if tags and has_words(title):
        reading.notes.add("titles had a tag such as [ WP ] removed", entry.where)
    return entry._replace(title=mended(one_line(title if has_words(title) else entry.title)))


def title_key(title: str) -> str:
    """Equal for titles that differ only in case, spacing or punctuation."""
    return "".join(filter(str.isalnum, title.lower())) or title


def has_words(text: str) -> bool:
    return _VISIBLE.search(text) is not None


def one_line(text: str) -> str:
    return " ".join(text.split())
