"""The recurrent writer's decoder, one token at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from storyvae.nn.attention import Gate, Memory, Reader
from storyvae.nn.gru import GruCell


class Context(NamedTuple):
    """What the decoder attends to while it writes one sentence."""

    source: Memory | None
    cache: Memory | None


class Glance(NamedTuple):
    """Where one step looks. A part that the model lacks is None."""

    source: Float[Array, "N W"] | None = None
    cache: Float[Array, "N M"] | None = None
    gate: Float[Array, "N C"] | None = None  # 1 passes the source's read, and 0 the cache's.


@struct.dataclass
class DecoderCell:
    """The one-token step (eqs. 6 to 8). Teacher forcing and the sampler both call it."""

    gru: GruCell
    read_source: Reader | None
    read_cache: Reader | None
    gate: Gate | None

    def __call__(
        self, state: Float[Array, "N H"], word: Float[Array, "N E"], context: Context
    ) -> Float[Array, "N H"]:
        if not (self.read_source and context.source):
            return self.gru(state, word)
        read = self.read_source(state, context.source)
        if self.read_cache and self.gate and context.cache:
            cached = self.read_cache(state, context.cache)
            gate = self.gate(state, read, cached, context.cache)
            read = gate * read + (1 - gate) * cached
        return self.gru(state, jnp.concatenate([word, read], -1))

    def glance(self, state: Float[Array, "N H"], context: Context) -> Glance:
        """The attention weights and the gate of the step from `state`."""
        if not (self.read_source and context.source):
            return Glance()
        source = self.read_source.weights(state, context.source)
        if not (self.read_cache and self.gate and context.cache):
            return Glance(source)
        reads = self.read_source(state, context.source), self.read_cache(state, context.cache)
        gate = self.gate(state, *reads, context.cache)
        return Glance(source, self.read_cache.weights(state, context.cache), gate)
