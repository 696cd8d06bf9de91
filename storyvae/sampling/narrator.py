"""The sampler in terms of text: titles in, readable stories out, in order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from storyvae.data.readers import Row, checked_words
from storyvae.data.stories import Story
from storyvae.models.folder import Description
from storyvae.models.writer import Writer
from storyvae.runtime import devices
from storyvae.sampling.choice import Chooser
from storyvae.sampling.sampler import Prompts, make_sampler
from storyvae.spec import MAX_LINE_TOKENS, Execution, Request
from storyvae.text.display import readable
from storyvae.types import Params


class _Order(NamedTuple):
    """One story to write."""

    row: Row
    example: int
    sample: int


class Narrator:
    """A model, ready to write."""

    def __init__(self, description: Description, params: Params, execution: Execution) -> None:
        self.vocabulary = description.vocabulary
        self._params = devices.replicate(params)
        self._sampler = make_sampler(Writer(description.spec, execution), description.sentences)

    def unknown_words(self, row: Row) -> list[str]:
        """The title's words that the model cannot read. Refuses an empty or overlong title."""
        return [word for word in _title_words(row) if word not in self.vocabulary]

    def batches(
        self, rows: Iterable[Row], count: int, request: Request, skip: int = 0
    ) -> Iterator[list[Story]]:
        """The stories of `count` titles, less the first `skip`. Every host must call it alike.

        Skipping leaves the batches as they would have been, so even rounding is the same.
        """
        size = min(request.batch_size, count * request.samples)
        size = max(1, -(-size // jax.device_count())) * jax.device_count()
        every = (
            _Order(row, i, sample)
            for i, row in enumerate(rows)
            for sample in range(request.samples)
        )
        orders = itertools.islice(every, skip - skip % size, None)
        shared, skip = (self._params, Chooser.of(request.decoding)), skip % size

        pending = None  # One batch is being written while the one before it becomes text.
        while (batch := list(itertools.islice(orders, size))) or pending:
            sent = (
                (batch, self._sampler(shared, self._prompts(batch, size, request)))
                if batch
                else None
            )
            if pending:
                yield list(map(self._story, pending[0], devices.join(pending[1])))[skip:]
                skip = 0
            pending = sent

    def _prompts(self, batch: Sequence[_Order], size: int, request: Request) -> Prompts:
        share = devices.host_share(size)
        lines = [self.vocabulary.encode(_title_words(order.row)) for order in batch]
        width = request.decoding.max_tokens + 1
        if max(map(len, lines)) > width:  # One more shape serves all longer titles.
            width = MAX_LINE_TOKENS + 1
        titles, addresses = np.zeros((size, width), np.int32), np.zeros((size, 3), np.int32)
        for i, (order, line) in enumerate(zip(batch, lines, strict=True)):
            titles[i, : len(line)] = line
            addresses[i] = request.seed, order.example, order.sample
        return Prompts(*devices.split((titles[share], addresses[share])))

    def _story(self, order: _Order, lines: Int[np.ndarray, "S T"]) -> Story:
        sentences = tuple(readable(self.vocabulary.decode(line)) for line in lines.tolist())
        return Story(
            id=order.row.id, title=order.row.title, sentences=sentences, sample=order.sample
        )


def _title_words(row: Row) -> list[str]:
    return checked_words(row.title, f"{row.where}: the title" if row.where else "the title")


def rows_of(titles: Sequence[str]) -> list[Row]:
    """Titles that came from no file, numbered from 1."""
    several = len(titles) > 1
    return [
        Row(str(i), title.strip(), (), f"title {i}" if several else "")
        for i, title in enumerate(titles, 1)
    ]


def unknown_words_notice(narrator: Narrator, rows: Iterable[Row]) -> tuple[int, str | None]:
    """Checks every title. Returns their count, and what to say if some words are unknown."""
    count = affected = 0
    examples: dict[str, None] = {}
    for row in rows:
        unknown = narrator.unknown_words(row)
        count, affected = count + 1, affected + bool(unknown)
        if len(examples) < 5:
            examples.update(dict.fromkeys(unknown))
    if not affected:
        return count, None
    words = ", ".join(map(repr, examples))
    if count == 1:
        return count, f"the model does not know {words}, so the story may miss the title."
    return (
        count,
        f"{affected:,} of {count:,} titles have words that the model does not know, such as "
        f"{words}.",
    )
