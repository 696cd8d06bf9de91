"""The gated cache of earlier words (eqs. 6 to 8). The caller carries its queue of ids."""

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from storyvae.nn.attention import AdditiveAttention, Attention, Memory
from storyvae.nn.gru import BiGru
from storyvae.nn.linear import Product, uniform_init
from storyvae.spec.execution import Execution
from storyvae.types import PAD


def push(queue: Int[Array, "B M"], line: Int[Array, "B T"]) -> Int[Array, "B M"]:
    """Appends a line's tokens, and drops the oldest that no longer fit. Both end in padding."""
    size = queue.shape[1]
    old, new = (queue != PAD).sum(1, keepdims=True), (line != PAD).sum(1, keepdims=True)
    index = jnp.maximum(old + new - size, 0) + jnp.arange(size)
    source = jnp.where(index < old, index, size + index - old)
    joined = jnp.concatenate([queue, line], 1)
    return jnp.take_along_axis(joined, source, 1, mode="fill", fill_value=PAD)


@struct.dataclass
class CacheCell:
    """One read of the cache, and the gate that mixes it into another read."""

    attention: AdditiveAttention
    mix: Product  # The paper's U, V and W, stacked. Eq. 7 has no bias.

    def __call__(
        self, state: Float[Array, "N H"], read: Float[Array, "N C"], memory: Memory
    ) -> tuple[Float[Array, "N C"], Float[Array, "N C"]]:
        """The mixed read, and the gate. An empty cache passes `read` whole."""
        cached = self.attention(state, memory)
        gate = nn.sigmoid(self.mix(jnp.concatenate([state, read, cached], -1)))
        gate = jnp.where(memory.mask[:, :1] > 0, gate, 1)
        return gate * read + (1 - gate) * cached, gate


class Cache(nn.Module):
    """A `size` of 0 switches it off: it then has no memory and no cell."""

    size: int
    hidden_size: int
    attention_size: int
    execution: Execution

    def setup(self) -> None:
        hidden = self.hidden_size
        self.cache_encoder = BiGru(hidden, self.execution)
        self.cache_attention = Attention(hidden, self.attention_size, self.execution)
        if self.size:
            self.gate = self.param("gate", uniform_init, (5 * hidden, 2 * hidden))

    def memory(self, vectors: Float[Array, "N M E"], lengths: Int[Array, " N"]) -> Memory | None:
        if not self.size:
            return None
        return self.cache_attention.memory(self.cache_encoder(vectors, lengths)[0], lengths)

    def cell(self) -> CacheCell | None:
        if not self.size:
            return None
        return CacheCell(
            self.cache_attention.reader(), Product(self.gate, self.execution.precision)
        )
