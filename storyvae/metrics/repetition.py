"""Repeated trigrams between stories and inside them (Yao et al. 2019), from 0 to 100."""

import numpy as np

from storyvae.metrics.grams import Grams
from storyvae.metrics.resampling import Resamples, Values, ratio

POSITIONS = 10  # Later sentences count in the overall scores alone.


def between_stories(trigrams: Grams, kept: Resamples) -> dict[str, Values]:
    """1 - different trigrams over all trigrams: for whole stories, and at each position."""

    def repeated(some: Grams) -> Values:
        any_at_all = kept @ some.per_story(kept.shape[1]) > 0
        return 100 * (1 - some.distinct_share(kept)) * any_at_all

    return {"inter_repetition": repeated(trigrams)} | {
        f"inter_repetition_{i + 1}": repeated(trigrams.only(trigrams.sentence == i))
        for i in np.unique(trigrams.sentence)
        if 0 <= i < POSITIONS
    }


def inside_stories(trigrams: Grams, kept: Resamples) -> dict[str, Values]:
    """The share of a sentence's trigrams that an earlier sentence holds, averaged over those.

    A first sentence has no score, nor has one too short for a trigram.
    """
    count, inside = kept.shape[1], trigrams.only(trigrams.sentence >= 0)
    width = inside.sentence.max(initial=0) + 1
    held, places = np.unique(
        (inside.number * count + inside.story) * width + inside.sentence, return_inverse=True
    )
    earlier = np.arange(len(held)) - np.searchsorted(held, held - held % width)

    cells = inside.story * width + inside.sentence
    shared, totals = (
        np.bincount(cells, weights, count * width).reshape(count, width)[:, 1:]
        for weights in (earlier[places], None)
    )
    shares, scored = 100 * shared / np.maximum(totals, 1) / np.arange(1, width), totals > 0
    return {"intra_repetition": ratio(kept, shares.sum(1), scored.sum(1))} | {
        f"intra_repetition_{i + 2}": ratio(kept, shares[:, i], scored[:, i])
        for i in np.flatnonzero(scored[:, : POSITIONS - 1].any(0))
    }


def repeated_trigrams(trigrams: Grams, kept: Resamples) -> Values:
    """Plan-and-Write's script: 1 - different over all trigrams of a story's sentences, averaged."""
    counts = trigrams.only(trigrams.sentence >= 0).counts(kept.shape[1])
    different, totals = (counts > 0).sum(0), counts.sum(0)
    return 100 * ratio(kept, (totals - different) / np.maximum(totals, 1), totals > 0)
