"""Chooses the best of several drafts of a story.

A pretrained model scores the text alone, and the others their ELBO at the posterior mean.
"""

import functools
import re
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from storyvae.models.batch import StoryBatch
from storyvae.models.interface import Network
from storyvae.runtime import devices
from storyvae.sampling.encoding import EncodedStory
from storyvae.sampling.prompts import forced_batch
from storyvae.storage.model_folder import Description
from storyvae.types import EOS, Params

_STORIES_AT_ONCE = 16


@devices.jit_for_model
def _force(
    model: Network, params: Params, stories: StoryBatch
) -> tuple[Float[Array, "B S W"], Float[Array, "B S"]]:
    """The log-probability of each token, and each sentence's of its keyword, less its KL."""
    targets, words, plan, latent = model.bind({"params": params}).text_output(stories)
    precision, rest = model.execution.precision, 0.0 * stories.plan[..., 0]
    if plan:
        rest += plan.log_probabilities(targets.plan, precision).sum(-1)
    return words.log_probabilities(targets.lines, precision), rest - (latent.kl if latent else 0)


class Reranker:
    def __init__(self, description: Description, model: Network, params: Params) -> None:
        self._description, self._force = description, functools.partial(_force, model, params)

    def log_likelihoods(self, stories: Sequence[EncodedStory]) -> list[Float[np.ndarray, " S"]]:
        """Of each sentence, and of the end of an open-ended story."""
        ending, found = self._description.spec.open_ended, []
        count = max(self._description.sentences, *(len(x.lines) for x in stories)) + ending
        size = min(_STORIES_AT_ONCE, len(stories))
        for first in range(0, len(stories), size):
            batch = forced_batch(
                self._description, some := stories[first : first + size], size, count
            )
            words, rest = jax.device_get(self._force(batch))
            for i, story in enumerate(some):
                tokens = np.array([*map(len, story.lines), *[1] * ending])
                own = np.add.reduceat(words[i][batch.lines[i] > 0], np.cumsum(tokens) - tokens)
                found.append(own.astype(float) + rest[i, : len(tokens)])
        return found

    def best(
        self, given: Sequence[EncodedStory], drafts: Sequence[EncodedStory], each: int
    ) -> list[int]:
        """The index of the best in every run of `each` drafts, which were written from `given`.

        That is the likeliest, less a nat for each token that it repeats, since repeats are likely.
        Where several given sentences follow a gap, it is the one that makes them likeliest. For an
        ending alone, that would pick the draft that says it twice.
        """
        merits = []
        for asked, draft, each_sentence in zip(
            given, drafts, self.log_likelihoods(drafts), strict=True
        ):
            tokens = [token for line in draft.lines for token in line if token != EOS]
            merit = (each_sentence.sum() - len(tokens) + len(set(tokens))) / len(each_sentence)
            if len(later := _after_a_gap(asked)) > 1:
                merit = each_sentence[later].sum()
            merits.append((-self._missing_keywords(asked, draft), merit))
        runs = (range(i, i + each) for i in range(0, len(drafts), each))
        return [max(run, key=merits.__getitem__) for run in runs]

    def _missing_keywords(self, given: EncodedStory, draft: EncodedStory) -> int:
        tokenizer = self._description.tokenizer
        words = (re.escape(tokenizer.decode_keyword(keyword)) for keyword in given.plan)
        return sum(
            not re.search(rf"(?i)(?<!\w){word}(?!\w)", tokenizer.decode(line))
            for word, line in zip(words, draft.lines, strict=False)
            if word
        )


def _after_a_gap(story: EncodedStory) -> list[int]:
    """The given sentences that a draft must lead to."""
    return [i for i, line in enumerate(story.lines) if line and not all(story.lines[:i])]
