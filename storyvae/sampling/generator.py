"""The sampler in terms of text: titles in, readable stories out, in order."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from storyvae.data.readers import Row
from storyvae.data.stories import GAP, Story
from storyvae.errors import UserError
from storyvae.models.registry import build
from storyvae.runtime import devices
from storyvae.sampling.encoding import EncodedStory, StoryEncoder
from storyvae.sampling.prompts import Example, Prompter
from storyvae.sampling.rerank import Reranker
from storyvae.sampling.sampler import Prompts, Samples, make_sampler
from storyvae.sampling.token_sampler import TokenSampler
from storyvae.spec.decoding import Request
from storyvae.spec.execution import Execution
from storyvae.storage.model_folder import Description
from storyvae.types import EOS, PAD, Params


class Generator:
    """A model, ready to write."""

    def __init__(self, description: Description, params: Params, execution: Execution) -> None:
        self.description, self.model = description, build(description.spec, execution)
        self.params = devices.replicate(description.spec.for_inference(params, execution.precision))
        self.reranker = Reranker(description, self.model, self.params)
        self._sampler = make_sampler(self.model)

    def check(self, rows: Iterable[Row], request: Request) -> tuple[int, str | None]:
        """Refuses a bad title or request. Returns the count, and a notice of any unknown words."""
        texts, encoder = Prompter(self.description, request).texts, StoryEncoder(self.description)
        unknown_in, count, affected = self.description.tokenizer.unknown, 0, 0
        examples: dict[str, None] = {}
        for row in rows:
            encoder.line(row.title, f"{row.where}: the title" if row.where else "the title")
            unknown = unknown_in(row.title)
            count, affected = count + 1, affected + bool(unknown)
            if len(examples) < 5:
                examples.update(dict.fromkeys(unknown))
        words, notices = ", ".join(map(repr, examples)), []
        if affected and count == 1:
            notices.append(f"the model does not know {words}, so the story may miss the title")
        elif affected:
            share = f"{affected:,} of {count:,} titles"
            notices.append(f"{share} have words that the model does not know, such as {words}")
        if given := dict.fromkeys(word for x in texts if x != GAP for word in unknown_in(x)):
            words = ", ".join(map(repr, [*given][:5]))
            notices.append(f"the model cannot write {words} again, as it does not know the word")
        return count, "; ".join(notices) + "." if notices else None

    def batches(
        self, rows: Iterable[Row], count: int, request: Request, skip: int = 0
    ) -> Iterator[list[Story]]:
        """The stories of `count` titles, less the first `skip`. Every host must call it alike.

        Skipping leaves the batches as they would have been, so even rounding is the same.
        """
        prompter = Prompter(self.description, request)
        drafts, most = request.decoding.best_of, prompter.batch_size
        unit = math.lcm(drafts, jax.device_count())  # A story's drafts share a batch.
        size = max(1, -(-min(most, count * request.samples * drafts) // unit)) * unit
        every = (
            Example(row, i, sample)
            for i, row in enumerate(rows)
            for sample in range(request.samples * drafts)
        )
        first, skip = skip * drafts // size * size, skip % (size // drafts)
        examples = itertools.islice(every, first, None)
        shared = self._shared(request)

        def dispatches() -> Iterator[tuple[list[Example], Samples]]:
            while batch := list(itertools.islice(examples, size)):
                own = jax.tree.map(
                    lambda x: x[devices.host_share(size)], prompter.prompts(batch, size)
                )
                yield batch, self._sampler(shared, devices.split(own))

        for batch, samples in devices.one_ahead(dispatches()):
            lines, plans = map(devices.join, samples)
            kept = (
                range(len(batch))
                if drafts == 1
                else self._best(prompter, batch, lines, plans, drafts)
            )
            yield [prompter.story(batch[i], lines[i], plans[i]) for i in kept][skip:]
            skip = 0

    def one(self, row: Row, request: Request) -> tuple[Story, Prompts]:
        """The first story that `batches` would write, and the same in ids. On one host."""
        if request.decoding.best_of > 1:
            raise UserError("a trace follows one draft; pass best_of=1.")
        prompter, example = Prompter(self.description, request), Example(row, 0, 0)
        prompts = prompter.prompts([example], jax.local_device_count())
        lines, plan = map(
            devices.join, self._sampler(self._shared(request), devices.split(prompts))
        )
        return prompter.story(example, lines[0], plan[0]), prompts._replace(lines=lines, plan=plan)  # type: ignore[arg-type]

    def _best(
        self,
        prompter: Prompter,
        batch: list[Example],
        lines: np.ndarray,
        plans: np.ndarray,
        drafts: int,
    ) -> list[int]:
        given, stories = [prompter.given(example.row.title) for example in batch], []
        for asked, own, plan in zip(given, lines, plans, strict=False):
            present = (own[:, 0] != PAD) & (own[:, 0] != EOS)
            parts = ([x[x != PAD].tolist() for x in part[present]] for part in (own, plan))
            stories.append(EncodedStory(asked.title, *parts))
        return self.reranker.best(given, stories, drafts)

    def _shared(self, request: Request) -> tuple[Params, TokenSampler]:
        spec, tokenizer, *_ = self.description
        sampler = TokenSampler.of(request.decoding, tokenizer, spec.open_ended and not request.fill)
        return self.params, dataclasses.replace(sampler, plan=request.plan)
