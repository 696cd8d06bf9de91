"""A worker's job: from a run of stories to their tokens, counts and digests."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from storyvae.data.entries import Entry, Notes
from storyvae.data.limits import Line, checked_lines, cut_lines
from storyvae.errors import UserError
from storyvae.spec.brief import Brief
from storyvae.text.vocabulary import WordCounts

CHUNK_CHARACTERS = 1_500_000


class Chunk(NamedTuple):
    """Stories of one split, as they were read."""

    split: str
    entries: list[Entry]


class Tokenized(NamedTuple):
    """The same stories, numbered with a vocabulary of their own. Lines have no EOS yet."""

    split: str
    words: list[str]
    tokens: Int[np.ndarray, " tokens"]  # Into `words`.
    line_lengths: Int[np.ndarray, " lines"]
    story_lengths: list[int]  # In lines.
    text: bytes  # Each title and sentence as it was typed, on a line of its own.
    briefs: bytes  # A line of JSON for each story: see `_brief`.
    as_json: bytes  # The lower-cased tokens of the stories, joined by commas.
    digests: list[bytes]  # Of each story's sentences.
    counts: WordCounts  # For training stories only.
    rows: list[list[str]]  # For held-out stories only: the id, the title and the sentences.
    notes: Notes


def chunks_of(split: str, entries: Iterable[Entry]) -> Iterator[Chunk]:
    held, size = [], 0
    for entry in entries:
        held.append(entry)
        size += len(entry.title) + len(entry.story)
        if size >= CHUNK_CHARACTERS:
            yield Chunk(split, held)
            held, size = [], 0
    if held:
        yield Chunk(split, held)


def tokenize_chunk(chunk: Chunk, cut: bool) -> Tokenized:
    notes, counts, rows = Notes(), WordCounts.of(), []
    each = (cut_lines(x, notes) if cut else (checked_lines(x), True) for x in chunk.entries)
    fitted, are_whole = zip(*each, strict=True)
    stories = [[line.words for line in story] for story in fitted]
    lines = list(itertools.chain.from_iterable(stories))
    if chunk.split == "train":
        counts = WordCounts.of((s[0] for s in stories), (line for s in stories for line in s[1:]))
    else:
        rows = [
            [entry.id, *(line.text for line in story)]
            for entry, story in zip(chunk.entries, fitted, strict=True)
        ]
    tokens = list(itertools.chain.from_iterable(lines))
    numbers = dict(zip(dict.fromkeys(tokens), itertools.count()))
    return Tokenized(
        split=chunk.split,
        words=[word.lower() for word in numbers],
        tokens=np.fromiter(map(numbers.__getitem__, tokens), np.int32, len(tokens)),
        line_lengths=np.fromiter(map(len, lines), np.int16, len(lines)),
        story_lengths=[len(story) for story in stories],
        text="".join(line.text + "\n" for story in fitted for line in story).encode(),
        briefs="".join(
            _brief(*x, notes) for x in zip(chunk.entries, fitted, are_whole, strict=True)
        ).encode(),
        as_json=json.dumps(stories, ensure_ascii=False, check_circular=False)[1:-1]
        .lower()
        .encode(),
        digests=[_digest(story[1:]) for story in stories],
        counts=counts,
        rows=rows,
        notes=notes,
    )


def _brief(entry: Entry, story: list[Line], is_whole: bool, notes: Notes) -> str:
    """What a model with an outline learns from. Other tables have columns of these names too."""
    record: dict[str, Any] = {"characters": (), "outline": (), "is_whole": is_whole}
    for name in ("characters", "outline") if entry.brief else ():
        try:
            record[name] = getattr(Brief.from_cells(entry.brief, "", (name,)), name)
        except UserError:
            notes.add(f"cells not read, as {name} takes a short list of texts", entry.where)
    record["paragraphs"] = [i for i, line in enumerate(story[1:]) if line.starts_paragraph]
    return json.dumps(record) + "\n"


def _digest(sentences: list[list[str]]) -> bytes:
    return hashlib.sha256(" ".join(map(" ".join, sentences)).lower().encode()).digest()[:12]
