"""Additive attention (eq. 6)."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from storyvae.nn.linear import Product, uniform_init
from storyvae.nn.recurrence import scan_rows
from storyvae.spec.execution import Execution

_MASKED = -1e30


class Memory(NamedTuple):
    """What an attention reads. Values are zero at padding, so an empty memory reads as zero."""

    keys: Float[Array, "N M A"]
    values: Float[Array, "N M C"]
    mask: Float[Array, "N M"]  # 1 at a token, 0 at padding.


@struct.dataclass
class AdditiveAttention:
    """One attention read, queried by the decoder's previous state."""

    query: Product
    score: Float[Array, "*N A"]

    def weights(self, state: Float[Array, "N H"], memory: Memory) -> Float[Array, "N M"]:
        hidden = jnp.tanh(memory.keys + self.query(state)[:, None])
        scores = jnp.einsum(
            "nma,na->nm" if self.score.ndim > 1 else "nma,a->nm", hidden, self.score
        )
        return nn.softmax(scores + jnp.where(memory.mask > 0, 0, _MASKED))

    def __call__(self, state: Float[Array, "N H"], memory: Memory) -> Float[Array, "N C"]:
        return jnp.einsum("nm,nmc->nc", self.weights(state, memory), memory.values)


@struct.dataclass
class _Keys:
    """A cell that ignores its state, so that `scan_rows` spares the padding this product too."""

    project: Product
    bias: Float[Array, " A"]

    def __call__(self, state: Array, values: Float[Array, "... C"], context: None) -> Array:
        return self.project(values) + self.bias


class Attention(nn.Module):
    """Holds the weights that build a `Memory` and those of its `AdditiveAttention`."""

    state_size: int
    size: int
    execution: Execution

    def setup(self) -> None:
        self.key = self.param("key", uniform_init, (2 * self.state_size, self.size))
        self.bias = self.param("bias", nn.zeros, (self.size,))
        self.query = self.param("query", uniform_init, (self.state_size, self.size))
        self.score = self.param("score", uniform_init, (self.size,))

    def memory(self, values: Float[Array, "N M C"], lengths: Int[Array, " N"]) -> Memory:
        cell = _Keys(Product(self.key, self.execution.precision), self.bias)
        unused = jnp.zeros((len(values), self.size))
        if self.execution.block_rows:
            keys = scan_rows(cell, unused, values, None, lengths, self.execution)
        else:
            keys = cell(unused, values, None)
        mask = jnp.arange(values.shape[1]) < lengths[:, None]
        return Memory(keys, values, mask.astype(jnp.float32))

    def reader(self) -> AdditiveAttention:
        return AdditiveAttention(Product(self.query, self.execution.precision), self.score)
