"""Batches for the compiled steps. Each host builds only the rows of its own devices.

A batch is a pure function of the seed and the step. Stories with equal counts of sentences share
one shape. Others go by length into at most four, each half as long as the one before.
Where a network packs stories end to end, each batch mixes short and long ones, so that all are
about as full. Absent stories fill a batch that does not divide over the devices.

For a program of static shapes, a batch carries bounds on its lengths, by which the program skips
most of the padding. The rare batch that exceeds them carries none, and runs in a second program.
"""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Bool, Int

from storyvae.data.corpus import Split, shuffled, stories_of_step
from storyvae.errors import UserError
from storyvae.models.batch import PackedShape, StoryBatch, arrange, padded
from storyvae.nn.staged_scan import LengthBounds, stage_starts
from storyvae.runtime import devices
from storyvae.spec.training import TrainSpec
from storyvae.storage.model_folder import Description
from storyvae.training.step import Batch
from storyvae.types import EOS, PAD, UNK

_SHAPES = 4
_STEPS_SORTED_TOGETHER = 32
_SAMPLE, _DEVIATIONS = 4096, 4.5  # The bounds lie so far above the mean of so many stories.


class DataLoader:
    """One split of a corpus, in the tokens of one model. `ids` maps the split's to the model's."""

    def __init__(
        self,
        split: Split,
        ids: Int[np.ndarray, " ids"],
        model: Description,
        spec: TrainSpec,
        static_shapes: bool = False,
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
        self._line_tokens, self._static_shapes = split.shape[1], static_shapes
        self._tokens, self._usual_bounds = tokens, functools.cache(self._bounds_of_bucket)

    def training(self, step: int, steps: int = 1, width: int = 1, stop: bool = False) -> Batch:
        """The batch that takes `steps` steps from `step`, in a dispatch of `width` steps."""
        chosen = np.stack([self.stories_of(step + k) for k in range(width)])
        bucket = self._bucket[chosen].max()
        each = [self._dealt(own, bucket, self._parts) for own in chosen]
        if shapes := [x.packed for x, _ in each if x.packed]:
            shape = PackedShape(max(x.total for x in shapes), max(x.longest for x in shapes))
            each = [(x._replace(packed=shape), rows) for x, rows in each]
        stories, rows = jax.tree.map(lambda *x: np.stack(x, 2), *(x for x, _ in each)), each[0][1]
        if self._static_shapes:
            stories = stories._replace(bounds=self._bounds(chosen, bucket))
        in_batch = None
        if self._spec.negatives:
            in_batch = np.stack([[self._words_of(own, bucket) for own in chosen]] * len(rows))
        counts = np.full_like(rows, steps), np.full(rows.shape, stop)
        return Batch(stories, rows, *counts, in_batch)  # type: ignore[arg-type]

    def longest_step(self) -> int:
        """Among the first that are sorted together, the step with the most positions."""
        steps = range(min(_STEPS_SORTED_TOGETHER, self._spec.steps))
        chosen = [self.stories_of(step) for step in steps]
        return max(
            steps, key=lambda i: (self._bucket[chosen[i]].max(), self._positions[chosen[i]].sum())
        )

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

    def _words_of(self, stories: Int[np.ndarray, " B"], bucket: int) -> Bool[np.ndarray, " V"]:
        """Over all hosts. A keyword that is spelled in subwords may have tokens of its own."""
        found, spec = np.zeros(self._model.spec.vocab_size, bool), self._model.spec
        found[[PAD, UNK]] = found[self._lines(stories, bucket)] = True
        if spec.traits.plan_inline:
            found[self._arranged(stories, bucket).plan] = True
        return found

    def _bounds(self, chosen: Int[np.ndarray, "steps B"], bucket: int) -> LengthBounds | None:
        usual, spare = self._usual_bounds(bucket), -chosen.shape[1] % self._parts
        counts = np.pad([self._counts(x, bucket) for x in chosen], ((0, 0), (0, spare), (0, 0)))
        needed = counts.reshape(len(chosen) * self._parts, -1, len(usual)).sum(1).max(0)
        return LengthBounds(usual[0], tuple(usual[1:])) if (needed <= usual).all() else None

    def _bounds_of_bucket(self, bucket: int) -> list[int]:
        (stories,), size = (
            np.nonzero(self._bucket == bucket),
            -(-self._spec.batch_size // self._parts),
        )
        counts = self._counts(stories[:: -(-len(stories) // _SAMPLE)], bucket)
        bounds = size * counts.mean(0) + _DEVIATIONS * size**0.5 * counts.std(0)
        bounds[1:] = np.minimum.accumulate(bounds[1:])  # No stage has more rows than the last.
        return (8 * np.ceil(np.clip(bounds, 1, None) / 8)).astype(int).tolist()

    def _counts(self, stories: Int[np.ndarray, " B"], bucket: int) -> Int[np.ndarray, "B _"]:
        """Each story's tokens, and then its lines that reach each stage of a scan."""
        spec, tokens = self._model.spec, self._tokens[stories]
        lengths, width = (self._lines(stories, bucket) != PAD).sum(2), self._line_tokens
        if spec.traits.one_pass:
            lengths, width = tokens[:, None], self._shapes[bucket][1]
        longer = (lengths[..., None] > stage_starts(width)).sum(1)
        longer[:, 0] += spec.open_ended  # The empty line that ends it.
        return np.column_stack([tokens, longer])

    def _lines(self, stories: Int[np.ndarray, " B"], bucket: int) -> Int[np.ndarray, "B L T"]:
        shape = 1 + self._shapes[bucket][0], self._line_tokens
        return self._ids[self._split.padded(stories, shape, len(self._ids))]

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
        lines, plans = self._lines(stories, bucket), []
        for story in lines.tolist() if spec.traits.has_plan else ():
            title, *rest = [line[: line.index(EOS) + 1] for line in story if line[0] != PAD] or [[]]
            plans.append(tokenizer.keywords(title, rest))
        plan = padded(plans, len(lines), sentences, tokenizer.keyword_length)
        return arrange(lines, plan, spec.open_ended, tokens * spec.traits.one_pass)
