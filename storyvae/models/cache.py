"""The cache of earlier words: a queue with one pure update, shared by training and sampling."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from storyvae.spec import ModelSpec
from storyvae.types import EOS, PAD


class Cache(NamedTuple):
    """The last words pushed, oldest first, then PAD."""

    words: Int[Array, "B M"]

    @classmethod
    def empty(cls, stories: int, size: int) -> "Cache":
        return cls(jnp.full((stories, size), PAD, jnp.int32))

    def push(self, line: Int[Array, "B T"]) -> "Cache":
        """Appends a line's words, without its EOS, and drops the oldest that no longer fit."""
        size = self.words.shape[1]
        line = jnp.where(line == EOS, PAD, line)
        old, new = (self.words != PAD).sum(1, keepdims=True), (line != PAD).sum(1, keepdims=True)
        place = jnp.maximum(old + new - size, 0) + jnp.arange(size)
        source = jnp.where(place < old, place, size + place - old)
        joined = jnp.concatenate([self.words, line], 1)
        return Cache(jnp.take_along_axis(joined, source, 1, mode="fill", fill_value=PAD))


def advance(cache: Cache, line: Int[Array, "B T"], index: Int[Array, ""], spec: ModelSpec) -> Cache:
    """The cache once line `index` stops being the previous line. Line 0 is the title."""
    return cache.push(jnp.where((index > 0) | spec.title_in_cache, line, PAD))
