"""The one rule for batches: few shapes that hold any story, so that few programs are compiled."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jaxtyping import Int

from storyvae.inference.encoding import EncodedStory
from storyvae.models.batch import padded
from storyvae.storage.model_folder import Description

_FEWEST_SENTENCES, _WIDTH_STEP, _MOST_ROWS = 8, 32, 256


def padded_count(sentences: int, description: Description) -> int:
    """The model's own count of sentences if that is small and will do, and else a power of two."""
    if sentences <= description.sentences <= _FEWEST_SENTENCES:
        return description.sentences
    return max(_FEWEST_SENTENCES, 1 << (sentences - 1).bit_length())


def line_width(stories: Iterable[EncodedStory], least: int = _WIDTH_STEP) -> int:
    longest = max(len(line) for story in stories for line in (story.title, *story.lines))
    return least if longest <= least else -(-longest // _WIDTH_STEP) * _WIDTH_STEP


def room() -> int:
    """How many of a CPU's batches the devices take. A T4 then holds every shipped model."""
    return 1 if jax.default_backend() == "cpu" else 3 * jax.device_count()


def rows_that_fit(tokens: int, sentences: int, width: int = _WIDTH_STEP) -> int:
    return min(_MOST_ROWS, tokens // (sentences * width))


def batch_size(rows: int, stories: int, drafts: int = 1) -> int:
    """In stories, for about so many rows. Each device gets as many, with all of their drafts."""
    return max(1, -(-min(rows // drafts, stories) // jax.device_count())) * jax.device_count()


def as_arrays(
    description: Description, stories: Sequence[EncodedStory], size: int, count: int, width: int
) -> tuple[Int[np.ndarray, "B L T"], Int[np.ndarray, "B S K"]]:
    """The titles with their sentences, and the plans. Rows past the last story are absent."""
    lines = padded([(s.title, *s.lines) for s in stories], size, 1 + count, width)
    plans = [s.plan[: len(s.lines)] for s in stories]
    return lines, padded(plans, size, count, description.tokenizer.keyword_length)
