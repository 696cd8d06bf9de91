"""BLEU and distinct scores over whole stories, on a scale of 0 to 100."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

Tokens: TypeAlias = Sequence[str]
ORDERS = (1, 2, 3, 4)


def ngrams(tokens: Tokens, n: int) -> Iterator[tuple[str, ...]]:
    return zip(*(tokens[i:] for i in range(n)), strict=False)


def bleu(stories: Sequence[Tokens], references: Sequence[Tokens]) -> list[float]:
    """BLEU-1 to BLEU-4: cumulative, corpus-level, unsmoothed, with one reference a story."""
    written, expected = sum(map(len, stories)), sum(map(len, references))
    brevity = math.exp(min(0, 1 - expected / written)) if written else 0
    product, scores = 1.0, []
    for n in ORDERS:
        matched = total = 0
        for story, reference in zip(stories, references, strict=True):
            counts = collections.Counter(ngrams(story, n))
            matched += (counts & collections.Counter(ngrams(reference, n))).total()
            total += counts.total()
        product *= matched / max(total, 1)
        scores.append(100 * brevity * product ** (1 / n))
    return scores


def distinct(stories: Sequence[Tokens], n: int) -> float:
    """Distinct n-grams over all n-grams, pooled. It falls as the count of stories grows."""
    counts = collections.Counter(gram for story in stories for gram in ngrams(story, n))
    return 100 * len(counts) / max(counts.total(), 1)


def score(stories: Sequence[Tokens], references: Sequence[Tokens]) -> dict[str, float]:
    """Every score, with the count of stories and their mean length in tokens."""
    return {
        **{f"bleu_{n}": value for n, value in zip(ORDERS, bleu(stories, references), strict=True)},
        **{f"distinct_{n}": distinct(stories, n) for n in ORDERS},
        "length": sum(map(len, stories)) / len(stories),
        "reference_length": sum(map(len, references)) / len(references),
        "stories": len(stories),
    }
