"""From tables of stories to a prepared folder: split, tokenise, count and pack."""

import csv
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from tqdm import tqdm

from storyvae import files
from storyvae.data.corpus import Split, shuffled, write_vocabulary
from storyvae.data.readers import OFFICIAL_COLUMNS, Row, checked_words, read_stories
from storyvae.data.rocstories import load_splits
from storyvae.errors import UserError
from storyvae.text.vocabulary import SPECIALS, Vocabulary
from storyvae.types import UNK

SPLITS = ("train", "valid", "test")


def prepare(
    sources: Mapping[str, Sequence[str]], out: str, seed: int = 0, encoding: str = "utf-8"
) -> dict[str, Any]:
    """Writes the folder `out`, and returns what its corpus.json records."""
    with files.new_folder(out) as folder:
        for paths in sources.values():  # A quick pass, so that a bad file is refused at once.
            for path in paths:
                sum(1 for _ in read_stories(path, encoding))
        given = load_splits(sources, encoding)
        rows = _hold_out({name: _with_unique_ids(split) for name, split in given.items()}, seed)
        words = {name: _tokenize(rows[name], name) for name in SPLITS if name in rows}
        vocabulary = Vocabulary.build(
            (story[0] for story in words["train"]),
            (sentence for story in words["train"] for sentence in story[1:]),
        )
        write_vocabulary(folder, vocabulary)

        splits = {}
        for name, stories in words.items():
            split = Split.pack([[vocabulary.encode(line) for line in story] for story in stories])
            split.save(folder, name)
            splits[name] = _describe(split, stories)
            if name != "train":
                _write_table(folder / f"{name}.csv", rows[name])
        record = {
            "fingerprint": _fingerprint(splits),
            "split_seed": None if "valid" in sources else seed,
            "words": len(vocabulary) - len(SPECIALS),
            "splits": splits,
        }
        files.write_record(folder / "corpus.json", "corpus", **record)
    return record


def _with_unique_ids(rows: list[Row]) -> list[Row]:
    """Ids repeat when several files each number their rows. Then each gains its position."""
    if len({row.id for row in rows}) == len(rows):
        return rows
    return [row._replace(id=f"{row.id}#{i}") for i, row in enumerate(rows, 1)]


def _hold_out(rows: dict[str, list[Row]], seed: int) -> dict[str, list[Row]]:
    """Without a validation file, takes a tenth of training for each missing split."""
    if "valid" in rows:
        return rows
    stories, wanted = rows["train"], [name for name in SPLITS[1:] if name not in rows]
    if len(stories) <= len(wanted):
        raise UserError(
            f"--train holds {len(stories)} stories, too few to split; add more, or give --valid."
        )
    tenth = max(1, round(len(stories) / 10))
    parts = np.split(shuffled(len(stories), seed), tenth * np.arange(1, len(wanted) + 1))
    named = zip([*wanted, "train"], parts, strict=True)
    return rows | {name: [stories[i] for i in sorted(part)] for name, part in named}


def _tokenize(rows: Sequence[Row], name: str) -> list[list[list[str]]]:
    return [
        [
            checked_words(text, f"{row.where}: {column}")
            for column, text in zip(OFFICIAL_COLUMNS[1:], (row.title, *row.sentences), strict=True)
        ]
        for row in tqdm(rows, f"Tokenising {name}", unit=" stories", leave=False, disable=None)
    ]


def _describe(split: Split, stories: list[list[list[str]]]) -> dict[str, Any]:
    return {
        "stories": split.size,
        "tokens": len(split.tokens) - (len(split.line_starts) - 1),
        "unknown_tokens": int((split.tokens == UNK).sum()),
        "longest_line": split.shape[1] - 1,
        "fingerprint": _fingerprint(stories),
    }


def _fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, ensure_ascii=False).lower().encode()).hexdigest()[:16]


def _write_table(path: epath.Path, rows: Sequence[Row]) -> None:
    """Held-out stories in the official layout, for `generate` and `evaluate`."""

    def as_text(cell: str) -> str:  # A space keeps a spreadsheet from running it. Readers trim it.
        return " " + cell if cell.startswith(tuple("=+-@")) else cell

    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(OFFICIAL_COLUMNS)
        writer.writerows(map(as_text, (row.id, row.title, *row.sentences)) for row in rows)
