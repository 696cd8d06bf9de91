"""Chooses the best of a story's drafts, by what the sampler returned with them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from storyvae.inference.encoding import EncodedStory
from storyvae.text.tokenizers.interface import Ids, Tokenizer
from storyvae.types import EOS


class Draft(NamedTuple):
    lines: Sequence[Ids]
    plan: Sequence[Ids]
    word_scores: Float[np.ndarray, " S"]  # The log-probability of each line, at temperature 1.
    plan_scores: Float[np.ndarray, " S"]  # And of its keyword.
    is_cut: bool  # A sentence was stopped at `max_tokens`.
    overran: bool  # The model's positions ran out.
    summary: Float[ArrayLike, " C"] | None = None  # Of the decoder's states.

    def statistics(self) -> list[float]:
        """Its log-probability for each token, the share that repeat, and the log of their count."""
        tokens = [token for line in self.lines for token in line if token != EOS]
        count, nats = max(len(tokens), 1), (self.word_scores + self.plan_scores).sum()
        return [nats / count, 1 - len(set(tokens)) / count, np.log(count)]

    def features(self) -> Float[np.ndarray, " F"]:
        return np.append(np.asarray(self.summary), self.statistics())

    def merit(self, reranker: Float[np.ndarray, " F"] | None) -> float:
        """Its predicted rating, if a reranker has been fitted.

        Else its log-probability for each token, less a nat for each repeat, as repeats are likely.
        """
        if reranker is not None and reranker.any():
            return float(self.features() @ reranker)
        likelihood, repeats, _ = self.statistics()
        return likelihood - repeats


def best_draft(
    tokenizer: Tokenizer,
    given: EncodedStory,
    drafts: Sequence[Draft],
    reranker: Float[np.ndarray, " F"] | None = None,
) -> Draft:
    """Whole drafts come first, then those that use more of the given keywords, and then merit.

    Where several given sentences follow a gap, their likelihood takes the place of merit. For an
    ending alone, that would pick the draft that says it twice.
    """
    later = [i for i, line in enumerate(given.lines) if line and not all(given.lines[:i])]
    words = [re.escape(tokenizer.decode_keyword(keyword)) for keyword in given.plan]

    def rank(draft: Draft) -> tuple[bool, bool, int, float]:
        used = sum(
            bool(re.search(rf"(?i)(?<!\w){word}(?!\w)", tokenizer.decode(line)))
            for word, line in zip(words, draft.lines, strict=False)
            if word
        )
        scores = draft.word_scores + draft.plan_scores
        merit = scores[later].sum() if len(later) > 1 else draft.merit(reranker)
        return not draft.overran, not draft.is_cut, used, merit

    return max(drafts, key=rank)
