"""Batches for the compiled steps. Each host builds only the rows of its own devices.

A batch is a pure function of the seed and the step. Stories with equal counts of sentences share
one shape. Open-ended ones go by length into at most four, each half as long as the one before.
Where a network packs a story into one sequence, the four lengths are quantiles.
"""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Int

from storyvae.data.corpus import Split, shuffled, stories_of_step
from storyvae.errors import UserError
from storyvae.models.batch import SequenceLength, StoryBatch, arrange, padded
from storyvae.runtime import devices
from storyvae.spec.training import TrainSpec
from storyvae.storage.model_folder import Description
from storyvae.training.step import Batch
from storyvae.types import EOS, PAD

_SHAPES = 4
_PACKED_QUANTILES = 0.35, 0.7, 0.95, 1
_STEPS_SORTED_TOGETHER = 32


class DataLoader:
    """One split of a corpus, in the tokens of one model. `ids` maps the split's to the model's."""

    def __init__(
        self, split: Split, ids: Int[np.ndarray, " ids"], model: Description, spec: TrainSpec
    ) -> None:
        parts = jax.device_count() * spec.accumulate
        if spec.batch_size % parts:
            times = f" x train.accumulate {spec.accumulate}" if spec.accumulate > 1 else ""
            raise UserError(
                f"train.batch_size {spec.batch_size} does not divide over {jax.device_count()} "
                f"devices{times}; use a multiple of {parts}, such as "
                f"{-(-spec.batch_size // parts) * parts}."
            )
        self._split, self._ids, self._spec, self._model = split, ids, spec, model
        traits = model.spec.traits
        starts, ending = np.asarray(split.story_starts), model.spec.open_ended
        sentences = np.diff(starts) - 1 + ending
        tokens = split.line_starts[starts[1:]] - split.line_starts[starts[:-1] + 1] + ending
        if tokens.max() > traits.max_length:
            raise UserError(
                f"the longest story has {tokens.max()} tokens and model.positions is "
                f"{traits.max_length}; raise it, or prepare shorter stories."
            )
        lengths = tokens if traits.one_pass else sentences
        bounds = np.unique(-(-lengths.max() // 2 ** np.arange(_SHAPES if ending else 1)))
        if traits.sentence_overhead:
            lengths = (
                np.diff(split.line_starts[starts]) + ending + traits.sentence_overhead * sentences
            )
            bounds = np.unique(np.quantile(lengths, _PACKED_QUANTILES, method="higher"))
        self._bounds = bounds
        self._bucket = np.searchsorted(bounds, lengths)
        # For each bucket: its sentences, and the tokens of its whole stories.
        self._shapes = [
            [int(x[self._bucket <= i].max(initial=1)) for x in (sentences, tokens)]
            for i in range(len(bounds))
        ]
        self._line_tokens = split.shape[1]

    def training(self, step: int, steps: int = 1, width: int = 1, stop: bool = False) -> Batch:
        """The batch that takes `steps` steps from `step`, in a dispatch of `width` steps."""
        size = self._spec.batch_size
        rows = np.arange(size, dtype=np.int32)[devices.host_share(size)]
        chosen = np.stack([self.stories_of(step + k) for k in range(width)])
        each = (self._arranged(own, self._bucket[chosen].max()) for own in chosen[:, rows])
        stories = jax.tree.map(lambda *x: np.stack(x, 1), *each)
        fields = stories, rows, np.full_like(rows, steps), np.full(len(rows), stop)
        return Batch(*devices.split(fields))

    def stories_of(self, step: int) -> Int[np.ndarray, " B"]:
        """The stories of one step, over all hosts."""
        size, seed = self._spec.batch_size, self._spec.seed
        if len(self._shapes) == 1:
            return stories_of_step(step, size, self._split.size, seed)
        steps = min(_STEPS_SORTED_TOGETHER, max(1, self._split.size // size))
        window, place = divmod(step, steps)
        pool = stories_of_step(window, steps * size, self._split.size, seed)
        batches = pool[np.argsort(self._bucket[pool], stable=True)].reshape(steps, size)
        return batches[shuffled(steps, seed, window)[place]]

    def in_order(self) -> Iterator[tuple[StoryBatch, Int[np.ndarray, "D B"]]]:
        """Every story once, with its index, shortest first. Absent stories fill the last batch."""
        size, count = self._spec.batch_size // self._spec.accumulate, self._split.size
        order = np.argsort(self._bucket, stable=True)
        order = np.pad(order, (0, -count % size), constant_values=count).astype(np.int32)
        for chosen in order.reshape(-1, size):
            rows, bucket = chosen[devices.host_share(size)], self._bucket[chosen[chosen < count]]
            yield devices.split((self._arranged(rows, bucket.max()), rows))

    def _arranged(self, stories: Int[np.ndarray, " B"], bucket: int) -> StoryBatch:
        (sentences, tokens), (spec, tokenizer, *_) = self._shapes[bucket], self._model
        shape = 1 + sentences, self._line_tokens
        lines = self._ids[self._split.padded(stories, shape, len(self._ids))]
        plans = []
        for story in lines.tolist() if spec.traits.has_plan else ():
            title, *rest = [line[: line.index(EOS) + 1] for line in story if line[0] != PAD] or [[]]
            plans.append(tokenizer.keywords(title, rest))
        plan = padded(plans, len(lines), sentences, tokenizer.keyword_length)
        batch = arrange(lines, plan, spec.open_ended, tokens * spec.traits.one_pass)
        length = SequenceLength(int(self._bounds[bucket]))
        return batch._replace(length=length) if spec.traits.sentence_overhead else batch
