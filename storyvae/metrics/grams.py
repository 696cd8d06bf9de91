"""Stories as arrays of numbered n-grams, which every score of text counts."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from storyvae.metrics.resampling import Resamples, Values

Sentences: TypeAlias = Sequence[Sequence[str]]  # One story's tokens.
ORDERS = (1, 2, 3, 4)
_AT_ONCE = 2**16


class Grams(NamedTuple):
    """Each place where an n-gram stands. Equal n-grams have equal numbers."""

    number: Int[np.ndarray, " places"]
    story: Int[np.ndarray, " places"]
    sentence: Int[np.ndarray, " places"]  # From 0. It is -1 if the n-gram spans two.

    def only(self, chosen: Bool[np.ndarray, " places"]) -> "Grams":
        return Grams(*(x[chosen] for x in self))

    def per_story(
        self, stories: int, weights: Float[np.ndarray, "..."] | None = None
    ) -> np.ndarray:
        return np.bincount(self.story, weights, stories)

    def counts(self, stories: int) -> sparse.csr_array:
        """How often each n-gram (row) occurs in each story (column)."""
        shape = self.number.max(initial=0) + 1, stories
        return sparse.csr_array((np.ones(len(self.story)), (self.number, self.story)), shape)

    def distinct_share(self, kept: Resamples) -> Values:
        """Different n-grams over all n-grams, pooled over the kept stories."""
        holders, columns = self.counts(kept.shape[1]) > 0, kept.T.astype(np.float32, order="C")
        spread = np.diff(holders.indptr)  # Most n-grams are in one story, and simply add up.
        different, shared = kept @ holders[spread == 1].sum(0), holders[spread > 1]
        for first in range(0, shared.shape[0], _AT_ONCE):
            different += np.count_nonzero(shared[first : first + _AT_ONCE] @ columns, axis=0)
        return different / np.maximum(kept @ self.per_story(kept.shape[1]), 1)


def grams_of(stories: Sequence[Sentences]) -> dict[int, Grams]:
    """The n-grams of each order. None runs from one story into the next."""
    numbers: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    sentences = list(itertools.chain.from_iterable(stories))
    tokens = np.fromiter((numbers[word] for line in sentences for word in line), np.int64)
    places = np.array([(i, j) for i, story in enumerate(stories) for j in range(len(story))], int)
    story, sentence = places.reshape(-1, 2).repeat([len(line) for line in sentences], 0).T

    grams, number = {}, tokens
    for n in ORDERS:
        if n > 1:
            number = np.unique(number[:-1] * len(numbers) + tokens[n - 1 :], return_inverse=True)[1]
        first, last = slice(len(number)), slice(n - 1, None)
        inside = np.where(sentence[first] == sentence[last], sentence[first], -1)
        grams[n] = Grams(number, story[first], inside).only(story[first] == story[last])
    return grams
