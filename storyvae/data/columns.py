"""Finds the id, title and story among named fields: those of a table, JSON or a TFDS dataset."""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from storyvae.data.entries import FIRST_SENTENCE, Entry, ReadOptions, one_line, untitled
from storyvae.errors import UserError
from storyvae.spec.brief import BRIEF_FIELDS
from storyvae.storage.migrations import migrate

# Plain names, the best first.
_IDS = ("storyid", "id", "inputstoryid", "rowid")
_TITLES = ("storytitle", "title", "prompt", "premise")
_STORIES = ("sentences", "story", "text")
_ROLES = {"user": "prompt", "human": "prompt", "assistant": "story", "gpt": "story"}
_SENTENCE = re.compile(r"(?:input)?sentence(\d{1,4})")
# The Story Cloze Test offers two endings, and says which is right.
_ENDINGS = {"1": "randomfifthsentencequiz1", "2": "randomfifthsentencequiz2"}
_ANSWER = "answerrightending"
# A list in one cell, as Python, NumPy or JSON prints it.
_STRING = r"""(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""
_LIST = re.compile(rf"\s*\[\s*+(?:{_STRING}[,\s]*+)*+\]\s*")


class NoStoryColumn(UserError):
    """The stories are not in the column that was named, or in a usual one if none was."""


def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def known_columns(names: Iterable[str], reading: ReadOptions) -> int:
    """How many of `names` mean something to us, which tells a header from other lines."""
    chosen = [plain(name) for name in (reading.title_column, reading.story_column) if name]
    known = {*_IDS, *_TITLES, *_STORIES, *chosen}
    return sum(name in known or bool(_SENTENCE.fullmatch(name)) for name in set(map(plain, names)))


@dataclasses.dataclass(frozen=True)
class Columns:
    """Where each part of a story stands in a row."""

    names: Sequence[str]
    id: int | None
    title: int | None
    story: int | None  # The whole story. Otherwise it is in `sentences`.
    sentences: Sequence[int]
    endings: Mapping[str, int]
    answer: int | None
    brief: Mapping[str, int]
    unread: Mapping[int, str]  # With their plain names.

    @classmethod
    def find(cls, names: Sequence[str], reading: ReadOptions, where: str) -> "Columns":
        keys = [plain(name) for name in names]

        def place(*choices: str) -> int | None:
            key = next((key for key in choices if key in keys), None)
            if key is not None and keys.count(key) > 1:
                raise UserError(f"{where} has two columns named {key}; remove or rename one.")
            return None if key is None else keys.index(key)

        def needed(name: str, fix: str) -> int:
            if (found := place(plain(name))) is None:
                raise UserError(f"{where} has no column {name}; {fix}.")
            return found

        listing = ", ".join(one_line(name)[:30] for name in names[:12] if name.strip())
        title = story = answer = None
        sentences, endings = [], {}
        if not reading.needs_title:  # The flags are the references', so the usual names go first.
            title = place(*_TITLES, plain(reading.title_column or "title"))
        elif reading.title_column == FIRST_SENTENCE:
            pass
        elif reading.title_column:
            title = needed(reading.title_column, f"give --title_column one of: {listing}")
        elif (title := place(*_TITLES)) is None:
            raise UserError(
                f"{where} has no title or prompt column (it has: {listing}), and a story is "
                "written for a title; name the column with --title_column, or let each story's "
                f"opening stand as its title with --title_column={FIRST_SENTENCE}."
            )

        numbered = {int(match[1]): key for key in keys if (match := _SENTENCE.fullmatch(key))}
        if reading.titles_only and reading.title_column != FIRST_SENTENCE:
            pass
        elif reading.story_column:
            if (story := place(plain(reading.story_column))) is None:
                fix = f"give --story_column one of: {listing}"
                raise NoStoryColumn(f"{where} has no column {reading.story_column}; {fix}.")
        elif numbered:
            sentences = [
                needed(numbered.get(n, f"sentence{n}"), "number the sentences without a gap")
                for n in range(min(1, *numbered), max(numbered) + 1)
            ]
            if _ENDINGS["1"] in keys:
                fix = (
                    "Story Cloze stories need both endings and the answer, so use a file with them"
                )
                endings = {number: needed(key, fix) for number, key in _ENDINGS.items()}
                answer = needed(_ANSWER, fix)
        elif (story := place(*_STORIES)) is None:
            raise NoStoryColumn(
                f"{where} has no story column and no sentence1, sentence2, ... (it has: "
                f"{listing}); name the column with --story_column."
            )
        id_ = place(*_IDS)
        read = {id_, title, story, answer, *sentences, *endings.values()}
        unread = {i: key for i, key in enumerate(keys) if i not in read}
        brief = {x: keys.index(x) for x in BRIEF_FIELDS if x in keys}
        brief.pop(plain(reading.title_column or ""), None)
        # Beside a story that is not ours, such columns describe it, and ask for nothing.
        if reading.titles_only and (numbered or {*_STORIES} & {*keys}) and "writtenby" not in keys:
            brief = {}
        return cls(names, id_, title, story, sentences, endings, answer, brief, unread)

    def entry(self, cells: Sequence[Any], number: int, where: str, reading: ReadOptions) -> Entry:
        """The story in one row. Without an id, it takes the row's `number`."""

        def text(i: int, value: Any) -> str:
            if isinstance(value, list | dict | bytes):
                raise UserError(f"{where}: {self.names[i]} is not text; make it a string.")
            return "" if value is None or value != value else str(value)  # NaN is missing too.

        def cell(i: int | None) -> str:
            return "" if i is None else text(i, cells[i])

        id_ = str(number) if self.id is None else one_line(cell(self.id))
        if not id_:
            raise UserError(f"{where} has no storyid; give it one, or remove the row.")
        unread = {key: cells[i] for i, key in self.unread.items() if cells[i] not in ("", None, [])}
        story: str | list[str] = [cell(i) for i in self.sentences]
        parts: list[str] = []
        if self.answer is not None:
            if (ending := self.endings.get(cell(self.answer).strip())) is None:
                raise UserError(f"{where} has no right ending; make its answer 1 or 2.")
            if reading.wrong_endings:
                (ending,) = set(self.endings.values()) - {ending}
            story = [*story, cell(ending)]
            reading.notes.add("wrong Story Cloze endings left out", where)
        elif self.story is not None:
            listed = _listed(cells[self.story])
            story = cell(self.story) if listed is None else [text(self.story, x) for x in listed]
            if isinstance(story, list) and "sentences" not in plain(self.names[self.story]):
                parts, story = story, "\n\n".join(story)
            # Beside its sentences, a story's text counts, as that is what people edit.
            if not reading.story_column and isinstance(unread.get("story"), str):
                whole = unread.pop("story")
                keeps_paragraphs = "paragraphs" in unread and not reading.count
                if keeps_paragraphs or "".join(whole.split()) != "".join("".join(story).split()):
                    story = whole
        if isinstance(story, list):
            filled = [i for i, sentence in enumerate(story, 1) if sentence.strip()]
            if gaps := max(filled, default=0) - len(filled):  # Those at the end are only padding.
                reading.notes.add("empty sentences skipped", where, gaps)
        entry = Entry.of(id_, cell(self.title), story, where)
        entry = entry._replace(has_id=self.id is not None, parts=tuple(parts))
        entry = entry._replace(brief=_brief({key: cells[i] for key, i in self.brief.items()}))
        unread = {key: x for key, x in unread.items() if key not in ("characters", "outline")}
        if reading.count:
            entry = _as_written(entry, unread)
        for i, key in self.unread.items():
            if key in unread:
                reading.notes.add(f"cells of the column {self.names[i]!r} not read", where)
        return entry


def _listed(cell: Any) -> list[Any] | None:
    """The items of a cell that holds a list."""
    if isinstance(cell, str) and _LIST.fullmatch(cell):
        with contextlib.suppress(SyntaxError, ValueError):
            return [ast.literal_eval(string) for string in re.findall(_STRING, cell)]
    return cell if isinstance(cell, list) else None


def _brief(cells: Mapping[str, Any]) -> str:
    """Those that are not empty. They are checked when they are used."""
    own = {name: x if (items := _listed(x)) is None else items for name, x in cells.items()}
    own = {name: x for name, x in own.items() if x and x == x and str(x).strip()}
    return json.dumps(own, default=str) if own else ""


def _as_written(entry: Entry, fields: dict[str, Any]) -> Entry:
    """Takes out of `fields` those that `generate` writes beside a story."""
    version, sample = (
        int(fields.pop(name)) if re.fullmatch(r"\d{1,9}", str(fields.get(name))) else 0
        for name in ("version", "sample")
    )
    if plan := _listed(fields.get("plan")):
        del fields["plan"]
    if version:  # Our own file, whose other fields say how it was written.
        migrate(fields, "stories", version, entry.where)
        fields.clear()
    return entry._replace(sample=sample, plan=tuple(str(word).strip() for word in plan or ()))


def role_of(turn: Any) -> str:
    """Who speaks, if this is a turn of a chat."""
    return str(turn.get("role", turn.get("from", ""))) if isinstance(turn, dict) else ""


def _from_chat(record: dict[str, Any], where: str, reading: ReadOptions) -> dict[str, Any]:
    """The user's first turn becomes the prompt, and the assistant's the story."""
    fields, said = dict(record), dict[str, Any]()
    for name, turns in record.items():
        for turn in turns if isinstance(turns, list) else ():
            if role := _ROLES.get(role_of(turn)):
                fields.pop(name, None)
                content = turn.get("content", turn.get("value"))
                if isinstance(content, list) and all(isinstance(x, dict) for x in content):
                    content = "\n\n".join(str(part.get("text") or "") for part in content)
                if role in said:
                    reading.notes.add("later turns of a chat not read", where)
                said.setdefault(role, content)
    return {"story": None} | said | fields if said else record


def entries_of(records: Iterable[tuple[str, Any]], reading: ReadOptions) -> Iterator[Entry]:
    """The stories in records that come with their place: named fields, a text, or its parts."""
    columns = None
    for number, (where, record) in enumerate(records, 1):
        if isinstance(record, dict):
            record = _from_chat(record, where, reading)
            if columns is None or columns.names != list(record):
                columns = Columns.find(list(record), reading, where)
            yield columns.entry(list(record.values()), number, where, reading)
        elif isinstance(record, str):
            yield untitled(number, record, where, reading)
        elif isinstance(record, list) and all(isinstance(part, str) for part in record):
            yield untitled(number, "\n\n".join(record), where, reading, may_be_title=False)
        else:
            raise UserError(
                f'{where} is not a story; write an object like {{"title": "...", "story": "..."}}.'
            )
