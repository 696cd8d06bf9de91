"""Batches for the compiled steps. Each host builds only the rows of its own devices."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Int

from storyvae.data.corpus import Split, stories_of_step
from storyvae.errors import UserError
from storyvae.runtime import devices
from storyvae.spec import TrainSpec
from storyvae.training.step import Batch


class Feed:
    """One split, in batches of one shape that holds its longest story."""

    def __init__(self, split: Split, spec: TrainSpec, vocab_size: int) -> None:
        parts = jax.device_count() * spec.accumulate
        if spec.batch_size % parts:
            times = f" x train.accumulate {spec.accumulate}" if spec.accumulate > 1 else ""
            raise UserError(
                f"train.batch_size {spec.batch_size} does not divide over {jax.device_count()} "
                f"devices{times}; use a multiple of {parts}, such as "
                f"{-(-spec.batch_size // parts) * parts}."
            )
        self._split, self._spec, self._shape, self._vocab_size = (
            split,
            spec,
            split.shape,
            vocab_size,
        )

    def training(self, step: int, steps: int = 1, width: int = 1, stop: bool = False) -> Batch:
        """The batch that takes `steps` steps from `step`, in a dispatch with room for `width`."""
        size, seed = self._spec.batch_size, self._spec.seed
        rows = np.arange(size, dtype=np.int32)[devices.host_share(size)]
        stories = (
            stories_of_step(step + k, size, self._split.size, seed)[rows] for k in range(width)
        )
        lines = np.stack([self._lines(indices) for indices in stories], 1)
        fields = lines, rows, np.full_like(rows, steps), np.full(len(rows), stop)
        return Batch(*devices.split(fields))

    def in_order(self) -> Iterator[tuple[Int[np.ndarray, "D B L T"], Int[np.ndarray, "D B"]]]:
        """Every story once, with its index. Absent stories fill the last batch."""
        size = self._spec.batch_size // self._spec.accumulate
        for first in range(0, self._split.size, size):
            rows = np.arange(first, first + size, dtype=np.int32)[devices.host_share(size)]
            yield devices.split((self._lines(rows), rows))

    def _lines(self, stories: Int[np.ndarray, " B"]) -> Int[np.ndarray, "B L T"]:
        return self._split.padded(stories, self._shape, self._vocab_size)
