"""A batch of stories, as every network takes it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from storyvae.nn.dropout import Dropout
from storyvae.nn.staged_scan import LengthBounds
from storyvae.types import BOS, EOS, PAD, UNK


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PackedShape:
    """Bounds on the positions that the stories of one device take."""

    total: int
    longest: int

    @classmethod
    def holding(cls, positions: Int[np.ndarray, "parts B"]) -> "PackedShape":
        """Rounded up, so that few programs are compiled. A sum of many varies less."""
        needed = int(positions.sum(1).max())
        total = _rounded_up(needed, min(max(positions.shape[1], 4 * (needed > 256)), 16))
        return cls(total, min(total, _rounded_up(max(int(positions.max()), 96), 2)))


def _rounded_up(count: int, steps_to_double: int) -> int:
    step = max(32, 1 << (count // steps_to_double).bit_length() >> 1)
    return -(-count // step) * step


class StoryBatch(NamedTuple):
    """A batch. For a model that writes in one pass, the whole story is one line."""

    title: Int[Array, "B T"]
    lines: Int[Array, "B S W"]  # In an open-ended story, the last sentence is EOS alone.
    plan: Int[Array, "B S K"]  # A keyword for each sentence, if the model plans.
    packed: PackedShape | None = None  # For a network that lays stories end to end.
    bounds: LengthBounds | None = None  # On the lines of one device, its titles included.


def arrange(
    lines: Int[np.ndarray, "B L T"], plan: Int[np.ndarray, "B S K"], open_ended: bool, width: int
) -> StoryBatch:
    """Adds the end of open-ended stories. With a `width`, it joins each story into one line."""
    title, lines, plan = lines[:, 0], lines[:, 1:].copy(), plan.copy()
    if open_ended:
        counts = (lines[..., 0] != PAD).sum(1)
        (present,) = np.nonzero(counts)
        lines[present, counts[present], 0] = plan[present, counts[present], 0] = EOS
    if width:
        mask = lines != PAD
        joined = np.zeros((len(lines), width), np.int32)
        joined[np.arange(width) < mask.sum((1, 2))[:, None]] = lines[mask]
        lines = joined[:, None]
    return StoryBatch(title, lines, plan)  # type: ignore[arg-type]


def padded(stories: Sequence[Sequence[Sequence[int]]], *shape: int) -> Int[np.ndarray, "B S T"]:
    array = np.zeros(shape, np.int32)
    for i, story in enumerate(stories):
        for j, line in enumerate(story):
            array[i, j, : len(line)] = line
    return array


def lengths_of(lines: Int[Array, "... T"]) -> Int[Array, "..."]:
    return (lines != PAD).sum(-1)


def decoder_inputs(targets: Int[Array, "B ... W"], dropout: Dropout | None = None) -> Array:
    """The word before each target. Every sentence starts with BOS."""
    before = jnp.concatenate([jnp.full_like(targets[..., :1], EOS), targets[..., :-1]], -1)
    words = before
    if dropout and dropout.words:
        words = jnp.where(dropout.mask(0, dropout.words, words.shape), UNK, words)
    return jnp.where(targets == PAD, PAD, jnp.where(before == EOS, BOS, words))


def without_eos(lines: Int[Array, "... T"]) -> Int[Array, "... T"]:
    return jnp.where(lines == EOS, PAD, lines)


def with_eos(keywords: Int[Array, "... K"]) -> Int[Array, "... K+1"]:
    """Ends each keyword that is not absent."""
    ends = jnp.arange(keywords.shape[-1] + 1) == lengths_of(without_eos(keywords))[..., None]
    wider = jnp.concatenate([keywords, jnp.zeros_like(keywords[..., :1])], -1)
    return jnp.where(ends & (keywords[..., :1] != PAD), EOS, wider)


def untitled(title: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """A missing title reads as one unknown word."""
    return jnp.pad(jnp.array([[UNK, EOS]] * len(title)), ((0, 0), (0, title.shape[1])))[
        :, : title.shape[1]
    ]


def flatten_rows(x: Array) -> Array:
    """Joins the story axis and the line axis."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
