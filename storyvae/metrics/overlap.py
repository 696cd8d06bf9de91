"""What stories share with their references, the training set and their plans, from 0 to 100."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int, UInt64

from storyvae.metrics.grams import Sentences, grams_of
from storyvae.metrics.resampling import Resamples, Values, ratio

COPIED_TOKENS = 8
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def bleu(
    stories: Sequence[Sentences], references: Sequence[Sentences], kept: Resamples
) -> list[Values]:
    """BLEU-1 to BLEU-4: cumulative, corpus-level, unsmoothed, with one reference a story."""
    count, grams = len(stories), grams_of([*stories, *references])
    written, expected = grams[1].per_story(2 * count).reshape(2, count)
    brevity = np.exp(np.minimum(0, 1 - ratio(kept, expected, written)))
    product, scores = np.ones(len(kept)), []
    for n, of_order in grams.items():
        counts = of_order.counts(2 * count)
        ours, theirs = counts[:, :count], counts[:, count:]
        product *= ratio(kept, ours.minimum(theirs).sum(0), ours.sum(0))
        scores.append(100 * brevity * product ** (1 / n))
    return scores


Stream = tuple[Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"]]  # Word ids; their stories.


def copied(written: Stream, training: Iterable[Stream], kept: Resamples) -> Values:
    """The share of written 8-grams that a training story holds. Training may come in pieces."""
    hashes, story = _long_grams(*written)
    wanted, places = np.unique(hashes, return_inverse=True)
    found = np.zeros(len(wanted), bool)
    for piece in training:
        if len(held := np.sort(_long_grams(*piece)[0])):
            found |= held.take(np.searchsorted(held, wanted), mode="clip") == wanted
    count = kept.shape[1]
    return 100 * ratio(
        kept, np.bincount(story, found[places], count), np.bincount(story, None, count)
    )


def _long_grams(
    words: Int[np.ndarray, " tokens"], story: Int[np.ndarray, " tokens"]
) -> tuple[UInt64[np.ndarray, " places"], Int[np.ndarray, " places"]]:
    """A 64-bit hash of each 8-gram, and its story."""
    count = max(len(words) - COPIED_TOKENS + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for i in range(COPIED_TOKENS):
        hashes = (hashes + words[i : i + count].astype(np.uint64)) * _MULTIPLIER
    whole = story[:count] == story[COPIED_TOKENS - 1 :]
    return hashes[whole], story[:count][whole]


def keyword_use(
    stories: Sequence[Sentences], plans: Sequence[Sentences], kept: Resamples
) -> dict[str, Values]:
    """The share of keywords, each a run of tokens, in their own sentence and anywhere."""

    def holds(line: Sequence[str], keyword: Sequence[str]) -> bool:
        return f" {' '.join(keyword)} " in f" {' '.join(line)} "

    pairs, planned = list(zip(stories, plans, strict=True)), np.array([*map(len, plans)])
    own = [sum(map(holds, story, plan)) for story, plan in pairs]
    anywhere = [sum(any(holds(line, word) for line in s) for word in plan) for s, plan in pairs]
    return {
        "keyword_use": 100 * ratio(kept, np.array(own), planned),
        "keyword_use_anywhere": 100 * ratio(kept, np.array(anywhere), planned),
    }
