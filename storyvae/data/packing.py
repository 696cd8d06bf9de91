"""Writes a split's files a chunk at a time, so that its tokens are never all in memory."""

import collections
import hashlib
import itertools
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Int

from storyvae.data.chunks import Tokenized
from storyvae.data.tables import TableWriter
from storyvae.text.vocabulary import Vocabulary
from storyvae.types import EOS, UNK


class Numbering:
    """Ids in order of appearance, which serve until the counts are in."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = collections.defaultdict(itertools.count().__next__)

    def ids(self, words: list[str]) -> Int[np.ndarray, " words"]:
        return np.fromiter(map(self._ids.__getitem__, words), np.int32, len(words))

    def final_ids(self, vocabulary: Vocabulary) -> Int[np.ndarray, " ids"]:
        return np.array(vocabulary.encode(self._ids)[:-1], np.int32)


class SplitWriter:
    """Gathers the chunks of one split in `scratch`, and then saves it in `folder`."""

    def __init__(self, name: str, folder: epath.Path, scratch: epath.Path) -> None:
        self._name, self._folder = name, folder
        self._tokens = scratch / f"{name}.tokens"
        self._table = TableWriter(scratch / f"{name}.rows")
        self._line_lengths: list[Int[np.ndarray, " lines"]] = []  # One array a chunk.
        self._story_lengths: list[int] = []
        self._hash = hashlib.sha256()  # Of the JSON list of all the stories.
        self.digests: list[bytes] = []

    def add(self, chunk: Tokenized, numbering: Numbering) -> None:
        self._hash.update((b", " if self.digests else b"[") + chunk.as_json)
        with open(self._tokens, "ab") as draft:
            draft.write(numbering.ids(chunk.words)[chunk.tokens].tobytes())
        for name, content in ("text.txt", chunk.text), ("briefs.jsonl", chunk.briefs):
            with open(self._path(name), "ab") as file:
                file.write(content)
        self._line_lengths.append(chunk.line_lengths)
        self._story_lengths += chunk.story_lengths
        self._table.add(chunk.rows)
        self.digests += chunk.digests

    @property
    def most_sentences(self) -> int:
        return max(self._story_lengths) - 1

    def save(self, final_ids: Int[np.ndarray, " ids"]) -> dict[str, Any]:
        """Writes what `Corpus` opens, and describes it."""
        lengths = np.concatenate([[0], *(part + 1 for part in self._line_lengths)])
        longest, line_starts = int(lengths.max()) - 1, np.cumsum(lengths, out=lengths)
        np.save(self._path("line_starts.npy"), line_starts)
        np.save(self._path("story_starts.npy"), np.cumsum([0, *self._story_lengths]))
        unknown = self._save_tokens(final_ids, int(line_starts[-1]))
        if self._name != "train":
            self._table.save(self._path("csv"))
        self._hash.update(b"]")
        return {
            "stories": len(self._story_lengths),
            "tokens": int(line_starts[-1]) - (len(line_starts) - 1),
            "unknown_tokens": unknown,
            "longest_line": longest,
            "fingerprint": self._hash.hexdigest()[:16],
        }

    def _save_tokens(self, final_ids: Int[np.ndarray, " ids"], total: int) -> int:
        """Renumbers the tokens and ends each line with EOS. Returns how many are unknown."""
        unknown = 0
        with open(self._tokens, "rb") as draft, open(self._path("tokens.npy"), "wb") as file:
            header = {"descr": final_ids.dtype.str, "fortran_order": False, "shape": (total,)}
            np.lib.format.write_array_header_1_0(file, header)
            for ends in map(np.cumsum, self._line_lengths):
                ids = final_ids[np.frombuffer(draft.read(4 * ends[-1]), np.int32)]
                unknown += int((ids == UNK).sum())
                file.write(np.insert(ids, ends, EOS).tobytes())
        return unknown

    def _path(self, suffix: str) -> epath.Path:
        return self._folder / f"{self._name}.{suffix}"
