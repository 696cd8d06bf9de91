"""What a writer knows of a story so far, with one pure update for training and sampling alike."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from storyvae.models.guide import Cues
from storyvae.spec import ModelSpec
from storyvae.types import EOS, PAD

CUE_KINDS = 4  # The keyword, unused and used words of the title, and written words.


def push(queue: Int[Array, "B M"], line: Int[Array, "B T"]) -> Int[Array, "B M"]:
    """Appends a line's tokens, and drops the oldest that no longer fit. Both end in padding."""
    size = queue.shape[1]
    old, new = (queue != PAD).sum(1, keepdims=True), (line != PAD).sum(1, keepdims=True)
    place = jnp.maximum(old + new - size, 0) + jnp.arange(size)
    source = jnp.where(place < old, place, size + place - old)
    joined = jnp.concatenate([queue, line], 1)
    return jnp.take_along_axis(joined, source, 1, mode="fill", fill_value=PAD)


class Past(NamedTuple):
    """The tokens that the next sentence is conditioned on."""

    source: Int[Array, "B W"]  # What the encoder reads, as `ModelSpec.reads` chooses.
    cache: Int[Array, "B M"]  # The last words before the previous line, oldest first.
    title: Int[Array, "B T"]  # This and the next are for a guide, and empty without one.
    written: Int[Array, "B M"]  # The story's last words.

    @classmethod
    def of_title(cls, title: Int[Array, "B T"], plan: Int[Array, "B S"], spec: ModelSpec) -> "Past":
        def empty(size: int) -> Int[Array, "B _"]:
            return jnp.full((len(title), size), PAD, jnp.int32)

        source = title
        if spec.reads == "history":
            source = push(empty(spec.history_size), title)
        elif spec.reads == "title" and spec.planner:
            source = push(jnp.concatenate([title, empty(plan.shape[1])], 1), plan)
        guided = (title, empty(spec.history_size)) if spec.guide_size else (empty(0), empty(0))
        return cls(source, empty(spec.cache_size), *guided)

    def after(self, line: Int[Array, "B T"], index: Int[Array, ""], spec: ModelSpec) -> "Past":
        """The past once `line`, which is sentence `index` from 0, has been written."""
        if spec.reads == "title":
            return self
        if spec.reads == "history":
            return self._replace(source=push(self.source, line))
        cached = (self.source != EOS) & ((index > 0) | spec.title_in_cache)
        cache = push(self.cache, jnp.where(cached, self.source, PAD))
        return Past(line, cache, self.title, push(self.written, jnp.where(line == EOS, PAD, line)))

    def cues(self, keyword: Int[Array, "... 1"], table: Float[Array, "V E"]) -> Cues:
        """A title's word is of another kind once the story has used it."""
        used = (self.title[..., None] == self.written[..., None, :]).any(-1)
        kinds = jnp.zeros_like(keyword), 1 + used, jnp.full_like(self.written, 3)
        words = jnp.concatenate([keyword, self.title, self.written], -1)
        return Cues.of(words, jax.nn.one_hot(jnp.concatenate(kinds, -1), CUE_KINDS), table)
