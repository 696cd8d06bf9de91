"""What `prepare` records of its files, so that later damage is noticed."""

import hashlib
import itertools
import json

import numpy as np
from etils import epath
from jaxtyping import Int

from storyvae.storage import files
from storyvae.storage.records import VOCABULARY
from storyvae.text.vocabulary import Vocabulary

_STORIES_AT_ONCE = 2000


def checksums(folder: epath.Path, vocabulary: Vocabulary, has_briefs: bool) -> dict[str, int]:
    """Of each file that `Corpus` reads."""
    ends = ["tokens.npy", "line_starts.npy", "story_starts.npy", "text.txt"]
    ends += ["briefs.jsonl"] * has_briefs
    names = (f"{split}.{end}" for split in ("train", "valid") for end in ends)
    return {name: files.file_checksum(folder / name) for name in names} | {
        VOCABULARY: vocabulary.checksum
    }


def fingerprint(
    vocabulary: Vocabulary,
    tokens: Int[np.ndarray, " tokens"],
    lines: Int[np.ndarray, " lines+1"],
    stories: Int[np.ndarray, " stories+1"],
) -> str:
    """That of a split with no unknown word, computed again from its arrays."""
    words, digest = np.array([word.lower() for word in vocabulary.words], object), hashlib.sha256()
    for first in range(0, len(stories) - 1, _STORIES_AT_ONCE):
        some = [
            [words[tokens[a : b - 1]].tolist() for a, b in itertools.pairwise(lines[i : j + 1])]
            for i, j in itertools.pairwise(stories[first : first + _STORIES_AT_ONCE + 1])
        ]
        text = json.dumps(some, ensure_ascii=False)[1:-1]
        digest.update(((", " if first else "[") + text).encode())
    digest.update(b"]")
    return digest.hexdigest()[:16]
