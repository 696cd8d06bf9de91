"""The sampler in terms of text: titles in, readable stories out, in order."""

import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jaxtyping import Int

from storyvae.data.readers import Row
from storyvae.data.stories import Story
from storyvae.models.build import build
from storyvae.models.folder import Description
from storyvae.runtime import devices
from storyvae.sampling.choice import Chooser
from storyvae.sampling.prompts import Order, Prompter, title_words
from storyvae.sampling.sampler import Prompts, make_sampler
from storyvae.spec import Execution, ModelSpec, Request
from storyvae.text.display import readable
from storyvae.types import Params


def _rounded(weights: jax.Array, precision: str) -> jax.Array:
    """Rounds a matrix once, where the sampler would round it for every word."""
    return weights.astype(precision) if weights.ndim == 2 else weights


class Narrator:
    """A model, ready to write."""

    def __init__(self, description: Description, params: Params, execution: Execution) -> None:
        self.description = description
        if isinstance(description.spec, ModelSpec):  # Its matrices only ever enter products.
            params = jax.tree.map(lambda x: _rounded(x, execution.precision), params)
        self.model, self.params = build(description.spec, execution), devices.replicate(params)
        self._sampler = make_sampler(self.model)

    def check(self, rows: Iterable[Row], request: Request) -> tuple[int, str | None]:
        """Refuses a bad title or request. Returns the count, and a notice of any unknown words."""
        Prompter(self.description, request)
        count = affected = 0
        examples: dict[str, None] = {}
        for row in rows:
            unknown = [w for w in title_words(row) if w not in self.description.vocabulary]
            count, affected = count + 1, affected + bool(unknown)
            if len(examples) < 5:
                examples.update(dict.fromkeys(unknown))
        words = ", ".join(map(repr, examples))
        if not affected:
            return count, None
        if count == 1:
            return count, f"the model does not know {words}, so the story may miss the title."
        share = f"{affected:,} of {count:,} titles"
        return count, f"{share} have words that the model does not know, such as {words}."

    def batches(
        self, rows: Iterable[Row], count: int, request: Request, skip: int = 0
    ) -> Iterator[list[Story]]:
        """The stories of `count` titles, less the first `skip`. Every host must call it alike.

        Skipping leaves the batches as they would have been, so even rounding is the same.
        """
        prompter = Prompter(self.description, request)
        size = min(request.batch_size, count * request.samples)
        size = max(1, -(-size // jax.device_count())) * jax.device_count()
        every = (
            Order(row, i, sample) for i, row in enumerate(rows) for sample in range(request.samples)
        )
        orders, skip = itertools.islice(every, skip - skip % size, None), skip % size
        shared = self._shared(request)

        pending = None  # One batch is being written while the one before it becomes text.
        while (batch := list(itertools.islice(orders, size))) or pending:
            sent = None
            if batch:
                prompts = prompter.prompts(batch, size)
                own = jax.tree.map(lambda x: x[devices.host_share(size)], prompts)
                sent = batch, self._sampler(shared, devices.split(own))
            if pending:
                written = zip(pending[0], *map(devices.join, pending[1]), strict=False)
                yield [self._story(prompter.opening, *story) for story in written][skip:]
                skip = 0
            pending = sent

    def one(self, row: Row, request: Request) -> tuple[Story, Prompts]:
        """The first story that `batches` would write, and the same in word ids. On one host."""
        prompter, order = Prompter(self.description, request), Order(row, 0, 0)
        prompts = prompter.prompts([order], jax.local_device_count())
        lines, plan = map(
            devices.join, self._sampler(self._shared(request), devices.split(prompts))
        )
        story = self._story(prompter.opening, order, lines[0], plan[0])
        return story, prompts._replace(lines=lines, plan=plan)  # type: ignore[arg-type]

    def _shared(self, request: Request) -> tuple[Params, Chooser]:
        spec, words = self.description.spec, self.description.vocabulary.words
        return self.params, Chooser.of(request.decoding, spec.open_ended, words)

    def _story(
        self,
        opening: list[str],
        order: Order,
        lines: Int[np.ndarray, "S T"],
        plan: Int[np.ndarray, " S"],
    ) -> Story:
        decode = self.description.vocabulary.decode
        written = filter(None, map(decode, lines[len(opening) :].tolist()))
        return Story(
            id=order.row.id,
            title=order.row.title,
            sentences=(*opening, *map(readable, written)),
            sample=order.sample,
            plan=tuple(decode(plan.tolist())),
        )
