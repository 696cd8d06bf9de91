"""The sampler in terms of text: titles in, readable stories out, in order."""

import itertools
from collections.abc import Iterable, Iterator

import jax

from storyvae.data.limits import checked_words
from storyvae.data.readers import Row
from storyvae.data.stories import Story
from storyvae.models.registry import build
from storyvae.runtime import devices
from storyvae.sampling.prompts import Example, Prompter
from storyvae.sampling.sampler import Prompts, Samples, make_sampler
from storyvae.sampling.token_sampler import TokenSampler
from storyvae.spec.decoding import Request
from storyvae.spec.execution import Execution
from storyvae.storage.model_folder import Description
from storyvae.types import Params


class Generator:
    """A model, ready to write."""

    def __init__(self, description: Description, params: Params, execution: Execution) -> None:
        self.description, self.model = description, build(description.spec, execution)
        self.params = devices.replicate(description.spec.for_inference(params, execution.precision))
        self._sampler = make_sampler(self.model)

    def check(self, rows: Iterable[Row], request: Request) -> tuple[int, str | None]:
        """Refuses a bad title or request. Returns the count, and a notice of any unknown words."""
        Prompter(self.description, request)
        count = affected = 0
        examples: dict[str, None] = {}
        for row in rows:
            checked_words(row.title, f"{row.where}: the title" if row.where else "the title")
            unknown = self.description.tokenizer.unknown(row.title)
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
            Example(row, i, sample)
            for i, row in enumerate(rows)
            for sample in range(request.samples)
        )
        examples, skip = itertools.islice(every, skip - skip % size, None), skip % size
        shared = self._shared(request)

        def dispatches() -> Iterator[tuple[list[Example], Samples]]:
            while batch := list(itertools.islice(examples, size)):
                own = jax.tree.map(
                    lambda x: x[devices.host_share(size)], prompter.prompts(batch, size)
                )
                yield batch, self._sampler(shared, devices.split(own))

        for batch, samples in devices.one_ahead(dispatches()):
            written = zip(batch, *map(devices.join, samples), strict=False)
            yield [prompter.story(*story) for story in written][skip:]
            skip = 0

    def one(self, row: Row, request: Request) -> tuple[Story, Prompts]:
        """The first story that `batches` would write, and the same in ids. On one host."""
        prompter, example = Prompter(self.description, request), Example(row, 0, 0)
        prompts = prompter.prompts([example], jax.local_device_count())
        lines, plan = map(
            devices.join, self._sampler(self._shared(request), devices.split(prompts))
        )
        return prompter.story(example, lines[0], plan[0]), prompts._replace(lines=lines, plan=plan)  # type: ignore[arg-type]

    def _shared(self, request: Request) -> tuple[Params, TokenSampler]:
        spec, tokenizer, *_ = self.description
        return self.params, TokenSampler.of(request.decoding, tokenizer, spec.open_ended)
