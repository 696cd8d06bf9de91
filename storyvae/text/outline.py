"""A long story's outline: its parts, and a sentence for each."""

import collections
import itertools
import re
from collections.abc import Collection, Sequence

from storyvae.text.keywords import STOP_WORDS

_PART_WORDS, _FEWEST_PARTS, _MOST_PARTS = 85, 3, 8
PART_SLACK = 0.25  # A part may be longer or shorter by this share, to end with a paragraph.
_POINT_WORDS = 20


def count_words(*texts: str) -> int:
    return sum(len(text.split()) for text in texts)


def parts_for(words: int) -> int:
    return min(max(round(words / _PART_WORDS), _FEWEST_PARTS), _MOST_PARTS)


def part_starts(sentences: Sequence[str], paragraphs: Collection[int], parts: int) -> list[int]:
    """The first sentence of each of so many parts of about equal length. None is empty."""
    *before, words = itertools.accumulate(map(count_words, sentences), initial=0)
    starts, parts = [0], min(parts, len(sentences))
    for part in range(1, parts):
        free = range(starts[-1] + 1, len(sentences) - parts + part + 1)
        off = {i: abs(before[i] * parts / words - part) for i in free}
        near = [i for i in free if i in paragraphs and off[i] <= PART_SLACK]
        starts.append(min(near or free, key=off.__getitem__))
    return starts


def topics(text: str) -> set[str]:
    return set(re.findall(r"[^\W\d]{3,}", text.lower())) - STOP_WORDS


def extracted(sentences: Sequence[str], paragraphs: Collection[int]) -> list[str]:
    """For a story that came with no outline: each part's sentence that has most of its topics."""
    mentions = collections.Counter(word for x in sentences for word in topics(x))
    starts = part_starts(sentences, paragraphs, parts_for(count_words(*sentences)))
    points = [" ".join(x.split()[:_POINT_WORDS]) for x in sentences]
    return [
        max(points[a:b], key=lambda x: sum(mentions[word] for word in topics(x)))
        for a, b in itertools.pairwise([*starts, len(sentences)])
    ]
