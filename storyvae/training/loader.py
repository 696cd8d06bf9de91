"""Batches for the compiled steps. Each host builds only the rows of its own devices.

A batch is a pure function of the seed and the step. Stories with equal counts of sentences share
one shape. Others go by length into at most four, each half as long as the one before.
Where a network packs stories end to end, each batch mixes short and long ones, so that all are
about as full. Absent stories fill a batch that does not divide over the devices.
"""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Int

from storyvae.data.corpus import Split, shuffled, stories_of_step
from storyvae.errors import UserError
from storyvae.models.batch import PackedShape, StoryBatch, arrange, padded
from storyvae.runtime import devices
from storyvae.spec.training import TrainSpec
from storyvae.storage.model_folder import Description
from storyvae.training.step import Batch
from storyvae.types import EOS, PAD

_SHAPES = 4
_STEPS_SORTED_TOGETHER = 32


class DataLoader:
    """One split of a corpus, in the tokens of one model. `ids` maps the split's to the model's."""

    def __init__(
        self, split: Split, ids: Int[np.ndarray, " ids"], model: Description, spec: TrainSpec
    ) -> None:
        self._parts = jax.device_count() * spec.accumulate
        self._split, self._ids, self._spec, self._model = split, ids, spec, model
        traits = model.spec.traits
        starts, ending = np.asarray(split.story_starts), model.spec.open_ended
        sentences = np.diff(starts) - 1 + ending
        tokens = split.line_starts[starts[1:]] - split.line_starts[starts[:-1] + 1] + ending
        titles = split.line_starts[starts[:-1] + 1] - split.line_starts[starts[:-1]]
        self._positions = model.spec.positions_of(
            titles, tokens, sentences, sentences * traits.has_plan
        )
        if self._positions.max() > traits.max_length:
            raise UserError(
                f"the longest story needs {self._positions.max():,} positions, and the model has "
                f"{traits.max_length:,}; prepare shorter stories, or choose a model with more."
            )
        lengths, shapes = (
            tokens if traits.one_pass else sentences,
            _SHAPES if np.ptp(sentences) else 1,
        )
        bounds = np.unique(-(-lengths.max() // 2 ** np.arange(1 if traits.packed else shapes)))
        self._bucket = np.searchsorted(bounds, lengths)
        # For each bucket: its sentences, and the tokens of its whole stories.
        self._shapes = [
            [int(x[self._bucket <= i].max(initial=1)) for x in (sentences, tokens)]
            for i in range(len(bounds))
        ]
        self._line_tokens = split.shape[1]

    def training(self, step: int, steps: int = 1, width: int = 1, stop: bool = False) -> Batch:
        """The batch that takes `steps` steps from `step`, in a dispatch of `width` steps."""
        chosen = np.stack([self.stories_of(step + k) for k in range(width)])
        each = [self._dealt(own, self._bucket[chosen].max(), self._parts) for own in chosen]
        if shapes := [x.packed for x, _ in each if x.packed]:
            shape = PackedShape(max(x.total for x in shapes), max(x.longest for x in shapes))
            each = [(x._replace(packed=shape), rows) for x, rows in each]
        stories, rows = jax.tree.map(lambda *x: np.stack(x, 2), *(x for x, _ in each)), each[0][1]
        return Batch(stories, rows, np.full_like(rows, steps), np.full(rows.shape, stop))  # type: ignore[arg-type]

    def stories_of(self, step: int) -> Int[np.ndarray, " B"]:
        """The stories of one step, over all hosts."""
        size, seed, packed = self._spec.batch_size, self._spec.seed, self._model.spec.traits.packed
        if len(self._shapes) == 1 and not packed:
            return stories_of_step(step, size, self._split.size, seed)
        steps = min(_STEPS_SORTED_TOGETHER, max(1, self._split.size // size))
        window, place = divmod(step, steps)
        pool = stories_of_step(window, steps * size, self._split.size, seed)
        if packed:  # The shortest goes with the longest, and so on inwards.
            pool = pool[np.argsort(self._positions[pool], stable=True)]
            pool = np.stack([pool, pool[::-1]], 1).ravel()[: len(pool)]
        batches = pool[np.argsort(self._bucket[pool], stable=True)].reshape(steps, size)
        return batches[shuffled(steps, seed, window)[place]]

    def in_order(self) -> Iterator[tuple[StoryBatch, Int[np.ndarray, "D B"]]]:
        """Every story once, with its index, shortest first. Absent stories fill the last batch."""
        size, count = -(-self._spec.batch_size // self._spec.accumulate), self._split.size
        order = np.argsort(self._bucket, stable=True)
        order = np.pad(order, (0, -count % size), constant_values=count).astype(np.int32)
        for chosen in order.reshape(-1, size):
            bucket = self._bucket[chosen[chosen < count]].max()
            stories, rows = self._dealt(chosen, bucket, jax.device_count())
            yield stories, chosen.take(rows, mode="clip")

    def _dealt(
        self, stories: Int[np.ndarray, " B"], bucket: int, parts: int
    ) -> tuple[StoryBatch, Int[np.ndarray, "D _"]]:
        """The stories of this host's devices, and their places among `stories`."""
        stories = np.pad(stories, (0, -len(stories) % parts), constant_values=self._split.size)
        spec, rows = self._model.spec, np.arange(len(stories), dtype=np.int32)
        if spec.traits.packed:  # Every host's stories decide the shape.
            return devices.deal((spec.with_shape(self._arranged(stories, bucket), parts), rows))
        rows = rows[devices.host_share(len(rows))]
        return devices.split((self._arranged(stories[rows], bucket), rows))

    def _arranged(self, stories: Int[np.ndarray, " B"], bucket: int) -> StoryBatch:
        (sentences, tokens), (spec, tokenizer, *_) = self._shapes[bucket], self._model
        shape = 1 + sentences, self._line_tokens
        lines = self._ids[self._split.padded(stories, shape, len(self._ids))]
        plans = []
        for story in lines.tolist() if spec.traits.has_plan else ():
            title, *rest = [line[: line.index(EOS) + 1] for line in story if line[0] != PAD] or [[]]
            plans.append(tokenizer.keywords(title, rest))
        plan = padded(plans, len(lines), sentences, tokenizer.keyword_length)
        return arrange(lines, plan, spec.open_ended, tokens * spec.traits.one_pass)
