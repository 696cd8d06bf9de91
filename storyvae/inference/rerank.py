"""Chooses the best of a story's drafts, by the log-probabilities that the sampler returned."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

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


def best_draft(tokenizer: Tokenizer, given: EncodedStory, drafts: Sequence[Draft]) -> Draft:
    """Whole drafts come first, and then those that use more of the given keywords.

    Among those it is the likeliest, less a nat for each token that it repeats, since repeats are
    likely. Where several given sentences follow a gap, it is the one that makes them likeliest. For
    an ending alone, that would pick the draft that says it twice.
    """
    later = [i for i, line in enumerate(given.lines) if line and not all(given.lines[:i])]
    words = [re.escape(tokenizer.decode_keyword(keyword)) for keyword in given.plan]

    def rank(draft: Draft) -> tuple[bool, bool, int, float]:
        scores = draft.word_scores + draft.plan_scores
        tokens = [token for line in draft.lines for token in line if token != EOS]
        merit = (scores.sum() - len(tokens) + len(set(tokens))) / max(len(draft.lines), 1)
        used = sum(
            bool(re.search(rf"(?i)(?<!\w){word}(?!\w)", tokenizer.decode(line)))
            for word, line in zip(words, draft.lines, strict=False)
            if word
        )
        merit = scores[later].sum() if len(later) > 1 else merit
        return not draft.overran, not draft.is_cut, used, merit

    return max(drafts, key=rank)
