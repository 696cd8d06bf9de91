"""What a writer asks of a story."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from storyvae.errors import UserError

FEWEST_WORDS, MOST_WORDS = 100, 2000
_MOST_ITEMS = {"characters": 8, "outline": 20, "ban": 100}
_MOST_LETTERS = {"characters": 100, "outline": 400, "ban": 60}
# What divides the items of one text. A comma inside a character's brackets does not.
_BETWEEN = {"characters": r"[\n;|,](?![^()]*\))", "outline": r"[\n|]", "ban": r"[\n;|]|,(?!\d{3})"}
_NUMBERING = re.compile(r"^(?:\d{1,2}[.)]|[-*\u2022])\s+")


@dataclasses.dataclass(frozen=True)
class Brief:
    premise: str = ""
    characters: tuple[str, ...] = ()  # Each is a name, perhaps with a description in brackets.
    words: int = 0  # 0: not given.
    outline: tuple[str, ...] = ()  # A sentence for each part of the story.
    ban: tuple[str, ...] = ()

    @classmethod
    def of(cls, given: Mapping[str, Any], where: str = "") -> "Brief":
        """From flags, keywords or cells, in which a list may be one text."""
        where = f"{where}: " if where else ""
        if not isinstance(premise := given.get("premise") or "", str):
            raise UserError(f"{where}premise is {premise!r:.40}; give text.")
        lists = {name: _items(name, given.get(name), where) for name in _MOST_ITEMS}
        return cls(" ".join(premise.split()), words=_words(given.get("words"), where), **lists)

    @classmethod
    def from_cells(cls, cells: str, where: str, only: tuple[str, ...] | None = None) -> "Brief":
        """`cells` is a JSON object, or empty."""
        given = json.loads(cells or "{}")
        return cls.of({name: given.get(name) for name in only or given}, where)

    def over(self, other: "Brief") -> "Brief":
        """With the other's fields where this has none, and the bans of both."""
        own = {name: x for name, x in dataclasses.asdict(self).items() if x}
        own["ban"] = *other.ban, *self.ban
        return dataclasses.replace(other, **own)

    @property
    def names(self) -> list[str]:
        return [name_of(character) for character in self.characters]

    @property
    def is_for_a_long_story(self) -> bool:
        return bool(self.premise or self.characters or self.words or self.outline)


BRIEF_FIELDS = tuple(field.name for field in dataclasses.fields(Brief))


def name_of(character: str) -> str:
    return re.split(r"[(,:]", character)[0].strip()


def _items(name: str, given: Any, where: str) -> tuple[str, ...]:
    given = re.split(_BETWEEN[name], given[:100_000]) if isinstance(given, str) else given
    items = [] if given is None else [*given] if isinstance(given, Iterable) else [given]
    if not all(isinstance(x, str) for x in items):
        raise UserError(f"{where}{name} is {given!r:.40}; give a list of texts.")
    items = [_NUMBERING.sub("", " ".join(x.split())) for x in items if x.strip()]
    if len(items) > _MOST_ITEMS[name] or any(len(x) > _MOST_LETTERS[name] for x in items):
        raise UserError(
            f"{where}{name} takes up to {_MOST_ITEMS[name]} items of {_MOST_LETTERS[name]} "
            "characters each; shorten it."
        )
    for item in items:
        if re.search("[\ud800-\udfff]", item):
            raise UserError(f"{where}{name} is not UTF-8 text; set the terminal to UTF-8.")
        if not re.search(r"^[^(,:]*[^\W\d_]" if name == "characters" else r"[^\W_]", item):
            raise UserError(f"{where}{name} has {item!r}, which is no word; remove it.")
    return tuple(items)


def _words(given: Any, where: str) -> int:
    if given is None or not (text := " ".join(str(given).split())):
        return 0
    found = re.fullmatch(r"(?i)(\d[, ]?\d{0,3})(?:\.0*)?(?: words)?", text)
    if not (found and FEWEST_WORDS <= (words := int(re.sub("[, ]", "", found[1]))) <= MOST_WORDS):
        raise UserError(
            f"{where}words is {text[:40]!r}; give a whole number from {FEWEST_WORDS} to "
            f"{MOST_WORDS:,}."
        )
    return words
