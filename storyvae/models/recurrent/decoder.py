"""The recurrent decoder, one token at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from storyvae.models.parts.cache import CacheCell
from storyvae.nn.attention import AdditiveAttention, Memory
from storyvae.nn.gru import GruCell


class Memories(NamedTuple):
    """What the decoder attends to while it writes one sentence."""

    source: Memory | None
    cache: Memory | None


@struct.dataclass
class DecoderCell:
    """The one-token step (eqs. 6 to 8). Teacher forcing and the sampler both call it."""

    gru: GruCell
    read_source: AdditiveAttention | None
    read_cache: CacheCell | None

    def __call__(
        self, state: Float[Array, "N H"], word: Float[Array, "N E"], memories: Memories
    ) -> Float[Array, "N H"]:
        if not (self.read_source and memories.source):
            return self.gru(state, word)
        read = self.read_source(state, memories.source)
        if self.read_cache and memories.cache:
            read, _ = self.read_cache(state, read, memories.cache)
        return self.gru(state, jnp.concatenate([word, read], -1))

    def weights(self, state: Float[Array, "N H"], memories: Memories) -> list[Float[Array, "N _"]]:
        """The two attentions' weights and the gate, or as many of them as the model has."""
        (source, cache), found = memories, []
        if self.read_source and source:
            found.append(self.read_source.weights(state, source))
            if self.read_cache and cache:
                _, gate = self.read_cache(state, self.read_source(state, source), cache)
                found += [self.read_cache.attention.weights(state, cache), gate]
        return found
