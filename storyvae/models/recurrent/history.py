"""What the model knows of a story so far, with one pure update for training and sampling alike."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from storyvae.models.batch import without_eos
from storyvae.models.parts.cache import push
from storyvae.models.parts.guide import CopySource
from storyvae.models.recurrent.spec import RecurrentSpec
from storyvae.types import EOS, PAD

WORD_KINDS = 4  # The keyword, unused and used words of the title, and written words.


class History(NamedTuple):
    """The tokens that the next sentence is conditioned on."""

    source: Int[Array, "B W"]  # What the encoder reads, as `RecurrentSpec.reads` chooses.
    cache: Int[Array, "B M"]  # The last words before the previous line, oldest first.
    title: Int[Array, "B T"]  # This and the next are for a guide, and empty without one.
    written: Int[Array, "B M"]  # The story's last words.

    @classmethod
    def of_title(
        cls, title: Int[Array, "B T"], plan: Int[Array, "B S"], spec: RecurrentSpec
    ) -> "History":
        def empty(size: int) -> Int[Array, "B _"]:
            return jnp.full((len(title), size), PAD, jnp.int32)

        source = title
        if spec.reads == "history":
            source = push(empty(spec.history_size), title)
        elif spec.reads == "title" and spec.traits.has_plan:
            source = push(jnp.concatenate([title, empty(plan.shape[1])], 1), plan)
        guided = (title, empty(spec.history_size)) if spec.guide_size else (empty(0), empty(0))
        return cls(source, empty(spec.cache_size), *guided)

    def after(
        self, line: Int[Array, "B T"], index: Int[Array, ""], spec: RecurrentSpec
    ) -> "History":
        """The history once `line`, which is sentence `index` from 0, has been written."""
        if spec.reads == "title":
            return self
        if spec.reads == "history":
            return self._replace(source=push(self.source, line))
        cached = (self.source != EOS) & ((index > 0) | spec.title_in_cache)
        cache = push(self.cache, jnp.where(cached, self.source, PAD))
        return History(line, cache, self.title, push(self.written, without_eos(line)))

    def copy_source(self, keyword: Int[Array, "... 1"], table: Float[Array, "V E"]) -> CopySource:
        """A title's word is of another kind once the story has used it."""
        used = (self.title[..., None] == self.written[..., None, :]).any(-1)
        kinds = jnp.zeros_like(keyword), 1 + used, jnp.full_like(self.written, 3)
        words = jnp.concatenate([keyword, self.title, self.written], -1)
        return CopySource.of(words, jax.nn.one_hot(jnp.concatenate(kinds, -1), WORD_KINDS), table)
