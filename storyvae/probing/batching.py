"""The few shapes that hold any story, so that few programs are compiled."""

import itertools
from collections.abc import Iterator, Sequence

from storyvae.storage.model_folder import Description

_FEWEST_SENTENCES = 8


def padded_count(sentences: int, description: Description) -> int:
    """The model's own count of sentences if that will do, and else a power of two."""
    if sentences <= description.sentences and not description.spec.open_ended:
        return description.sentences
    return max(_FEWEST_SENTENCES, 1 << (sentences - 1).bit_length())


def batches(counts: Sequence[int], sentences: int, unit: int = 1) -> Iterator[tuple[slice, int]]:
    """Runs of stories with one padded count, each with a batch size of about `sentences`.

    The size is a multiple of `unit`.
    """
    first = 0
    for count, run in itertools.groupby(counts):
        end, size = (
            first + len(list(run)),
            min(len(counts), max(1, sentences // count // unit) * unit),
        )
        yield from ((slice(i, min(i + size, end)), size) for i in range(first, end, size))
        first = end
