"""Blind, shuffled sheets for human raters, and the key that says whose story each item is."""

import csv
import random
from collections.abc import Sequence
from typing import NamedTuple

from storyvae.data.readers import Row
from storyvae.data.tables import as_text
from storyvae.errors import UserError
from storyvae.evaluation.systems import System
from storyvae.evaluation.uniform import Speller
from storyvae.storage import files
from storyvae.storage.records import write_record
from storyvae.text.tokens import tokenize

CRITERIA = {
    "readability": "is the story grammatical?",
    "consistency": "does it keep to one theme, that of its title?",
    "wording": "is it told in varied, fresh words?",
}
_SENSE = """does the story make sense? A plain or dull one may.
  5: it is grammatical, fits its title, and each sentence follows from the others
  4: it makes sense as a whole, with one small slip, such as an odd word, a gap or a repetition
  3: it can be followed, with one real fault: a contradiction, an impossible event, a muddled
     character, or leaving its title
  2: it has several such faults
  1: it is mostly nonsense"""
_INTEREST = """is the story worth reading?
  5: it leaves you with a surprise, a joke or a feeling that lasts
  4: it has specific details, and takes a turn that you could not tell from the title
  3: it is complete: there is a wish or a problem, then a change, then a result
  2: it goes through the obvious steps, or ends before they lead to anything
  1: it keeps repeating one thing, or is not a story"""
_READING = """Judge sense and interest separately, and give no credit for length itself.
Ignore case and spacing, and where the title is (none), judge the story alone.
"""
MAKES_SENSE, INTERESTS = 4, 3  # The least scores that count. A good story has both.
RATED, RATED_STORIES = "(rated)", 60  # Stories that people have rated, mixed in to check a reader.
KEY = "key.json"


class Protocol(NamedTuple):
    columns: tuple[str, ...]  # Of stories.
    answers: tuple[str, ...]
    task: str
    criteria: dict[str, str] = CRITERIA
    notes: str = ""


PROTOCOLS = {
    "scores": Protocol(("story",), ("1", "2", "3"), "write 1 (poor), 2 or 3 (good)"),
    "pairs": Protocol(
        ("story_a", "story_b"), ("A", "B"), "write A or B for the better story, even in a tie"
    ),
    "sense": Protocol(
        ("story",),
        tuple("12345"),
        "write a score from 1 to 5",
        {"sense": _SENSE, "interest": _INTEREST},
        _READING,
    ),
}


class Study(NamedTuple):
    protocol: str
    raters: int
    titles: int
    words: int  # A story is cut after this many.
    seed: int


def write_sheets(
    systems: Sequence[System], study: Study, out: str, rated: Sequence[tuple[str, float]] = ()
) -> tuple[int, int]:
    """Returns the items on a sheet, and how many stories were cut."""
    protocol, references = PROTOCOLS[study.protocol], systems[0].references
    if study.protocol == "pairs" and len(systems) < 2:
        raise UserError(
            "pairs need two or more --systems; the first is set against each other one."
        )
    rows = random.Random(study.seed).sample(references, min(study.titles, len(references)))
    if study.protocol == "sense":
        rows = list(references[: study.titles])
    spell = Speller(references).as_prose
    stories = {system.name: system.first_samples() for system in systems}
    words = {
        (name, row.id): spell(own[row.id].sentences).split()
        for name, own in stories.items()
        for row in rows
    }
    first, *others = stories
    groups = (
        [[first, name] for name in others] if study.protocol == "pairs" else [[n] for n in stories]
    )
    items = [(row, group) for row in rows for group in groups]
    human = {}
    for i, (text, rating) in enumerate(
        random.Random(study.seed).sample(rated, min(RATED_STORIES, len(rated)))
    ):
        items.append((Row(str(i), "(none)", (), ""), [RATED]))
        words[RATED, str(i)], human[str(i)] = spell([text]).split(), rating
    shown = {item: " ".join(story[: study.words]) for item, story in words.items()}
    lengths = {
        name: {row.id: len(tokenize(shown[name, row.id])) for row in rows} for name in stories
    }
    case = str.lower if study.protocol == "sense" else str
    # No two sheets share a code, nor do two studies, so a sheet under the wrong name is noticed.
    rng = random.Random(repr((study, words)))
    codes = (f"S{n}" for n in rng.sample(range(10**8, 10**9), study.raters * len(items)))

    with files.new_folder(out) as folder:
        key: dict[
            str, dict[str, list[str]]
        ] = {}  # For each code: the title's id, then its systems.
        for rater in range(1, study.raters + 1):
            sheet = key[f"rater{rater}.csv"] = {}
            # With its mark, Excel reads the file as UTF-8.
            with open(folder / f"rater{rater}.csv", "w", encoding="utf-8-sig", newline="") as file:
                writer = csv.writer(file, quoting=csv.QUOTE_ALL)
                writer.writerow(["item", "title", *protocol.columns, *protocol.criteria])
                for (row, group), code in zip(rng.sample(items, len(items)), codes, strict=False):
                    sides = rng.sample(group, len(group))
                    sheet[code] = [row.id, *sides]
                    texts = (shown[name, row.id] for name in sides)
                    cells = code, *map(case, (row.title, *texts)), *[""] * len(protocol.criteria)
                    writer.writerow(map(as_text, cells))
        write_record(
            folder / KEY,
            "sheets",
            **study._asdict(),
            criteria=[*protocol.criteria],
            systems=[*stories],
            sheets=key,
            human=human,
            lengths=lengths,
        )
        questions = "".join(
            f"- {name}: {question}\n" for name, question in protocol.criteria.items()
        )
        files.write_text(
            folder / "instructions.txt",
            f"Read each row. In each empty column, {protocol.task}.\n{protocol.notes}\n"
            f"{questions}\nLeave the item column as it is, and save the sheet as CSV "
            "under the same name.\n",
        )
    return len(items), sum(len(story) > study.words for story in words.values())
