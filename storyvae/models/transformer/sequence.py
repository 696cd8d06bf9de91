"""A story as the one sequence that the decoder reads.

    Title: Lake fun [EOS ending] EOS keyword BOS sentence EOS keyword BOS sentence ...

The EOS before a sentence carries a learned marker of where in the story that sentence stands. Every
field but the sentences may be absent, and training drops each at random, so one adapter can write
and score with or without it. A model with an outline has no keywords, and so needs no BOS.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from storyvae.models.batch import StoryBatch, decoder_inputs, untitled, without_eos
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.nn.dropout import Dropout
from storyvae.types import BOS, EOS, PAD, PyTree

FIRST, LAST, SECOND_LAST, THIRD_LAST, MIDDLE, ENDING, NO_MARKER = range(7)
# The share of training stories that lose their title or keywords, or are given their ending.
_NO_TITLE, _NO_PLAN, _ENDING_GIVEN = 0.1, 0.35, 0.2


class Fields(NamedTuple):
    stories: StoryBatch
    ending: Int[Array, "B T"]  # The last sentence, where it is known beforehand.
    counts: Int[Array, " B"]  # Of sentences, that one included.

    @classmethod
    def of(cls, stories: StoryBatch) -> "Fields":
        counts = (stories.lines[..., 0] != PAD).sum(1)
        return cls(stories, jnp.zeros_like(stories.lines[:, 0]), counts)

    def dropped(self, dropout: Dropout, takes_ending: bool) -> "Fields":
        """A given ending leaves the body, as the sampler never has to predict it."""
        stories, rates = self.stories, {2: _NO_TITLE, 3: _NO_PLAN, 5: _ENDING_GIVEN}
        no_title, no_plan, given = (dropout.mask(*x, self.counts.shape) for x in rates.items())
        no_title &= self.counts > 0
        given &= (self.counts > 1) & takes_ending
        moved = (given[:, None] & (jnp.arange(stories.lines.shape[1]) == self.counts[:, None] - 1))[
            ..., None
        ]
        rest = stories._replace(
            title=jnp.where(no_title[:, None], untitled(stories.title), stories.title),
            lines=jnp.where(moved, PAD, stories.lines),
            plan=jnp.where(moved | no_plan[:, None, None], PAD, stories.plan),
        )
        return Fields(rest, (stories.lines * moved).sum(1), self.counts)


class Tokens(NamedTuple):
    """What the decoder reads of each story. Padding may stand anywhere."""

    ids: Int[Array, "B W"]
    markers: Int[Array, "B W"]

    def packed(self, total: int) -> tuple[PyTree, Int[Array, " N"], Int[Array, " N"]]:
        """End to end, without the padding; and each token's position and segment id."""
        present = self.ids != PAD
        rows, columns = jnp.nonzero(present, size=total, fill_value=(len(present), 0))
        positions = jnp.where(rows < len(present), jnp.cumsum(present, 1)[rows, columns] - 1, 0)
        return Tokens._make(x[rows, columns] for x in self), positions, rows


def marker_of(index: Array, counts: Array, open_ended: bool) -> Array:
    """A story that ends by itself is not told how many sentences are left."""
    left = jnp.full_like(counts, MIDDLE) if open_ended else jnp.clip(counts - index, LAST, MIDDLE)
    return jnp.where(index == 0, FIRST, left)


def header(prefix: Sequence[int], title: Int[Array, "B T"], ending: Int[Array, "B _"]) -> Tokens:
    marked = jnp.where(ending[:, :1] == PAD, PAD, EOS)
    start = jnp.where(title[:, :1] == PAD, PAD, jnp.array(prefix))
    ids = jnp.concatenate([start, without_eos(title), marked, without_eos(ending)], 1)
    return Tokens(ids, jnp.where(ids == EOS, ENDING, NO_MARKER))


def whole_story(
    spec: TransformerSpec, fields: Fields, dropout: Dropout | None
) -> tuple[Tokens, Int[Array, "B S _"], Int[Array, "B S _"]]:
    """The sequence; and each sentence's EOS, keyword, BOS and words, with their packed places."""
    stories = fields.stories
    rows, count, _ = stories.lines.shape
    index, starts = jnp.arange(count), jnp.where(stories.lines[..., :1] == PAD, PAD, EOS)
    ids = jnp.concatenate(
        [starts, without_eos(stories.plan), decoder_inputs(stories.lines, dropout)], -1
    )
    if spec.outline:
        ids = jnp.where(ids == BOS, PAD, ids)
    markers = marker_of(index, fields.counts[:, None], spec.open_ended)[..., None]
    body = Tokens(ids, jnp.where(ids == EOS, markers, NO_MARKER))
    head = header(spec.prefix, stories.title, fields.ending)
    tokens = Tokens(
        *(jnp.concatenate([a, b.reshape(rows, -1)], 1) for a, b in zip(head, body, strict=True))
    )
    places = jnp.cumsum(tokens.ids != PAD).reshape(rows, -1)[:, head.ids.shape[1] :] - 1
    return tokens, ids, places.reshape(ids.shape)
