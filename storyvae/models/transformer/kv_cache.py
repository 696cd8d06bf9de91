"""The key-value cache, and attention to it. G query heads share each of its heads."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from storyvae.nn.linear import storage_type, stored
from storyvae.nn.softmax import NEVER
from storyvae.spec.execution import Execution


class KeysAndValues(NamedTuple):
    """A row for each story. Where `rows` is None, token i belongs to story i."""

    keys: Shaped[Array, "B layers blocks kv_heads D block"]  # Both lie as products read them.
    values: Shaped[Array, "B layers blocks kv_heads block D"]

    @classmethod
    def empty(cls, shape: tuple[int, ...], execution: Execution) -> "KeysAndValues":
        rows, layers, heads, length, size = shape
        block, kind = execution.kv_block or length, storage_type(execution.kv_precision)
        start = rows, layers, -(-length // block), heads
        return cls(jnp.zeros((*start, size, block), kind), jnp.zeros((*start, block, size), kind))

    @property
    def length(self) -> int:
        return self.keys.shape[2] * self.keys.shape[5]

    def with_tokens(
        self,
        layer: Int[Array, ""],
        new: tuple[Float[Array, "N kv_heads D"], ...],
        positions: Int[Array, " N"],
        rows: Int[Array, " N"] | None,
        execution: Execution,
    ) -> "KeysAndValues":
        keys, values = (stored(x, execution.kv_precision) for x in new)
        rows = jnp.arange(len(positions)) if rows is None else rows
        block, place = jnp.divmod(positions, self.keys.shape[5])
        return KeysAndValues(
            self.keys.at[rows, layer, block, :, :, place].set(keys, mode="drop"),
            self.values.at[rows, layer, block, :, place].set(values, mode="drop"),
        )

    def attend(
        self,
        layer: Int[Array, ""],
        queries: Float[Array, "N heads D"],
        positions: Int[Array, " N"],
        rows: Int[Array, " N"] | None,
    ) -> Float[Array, "N heads D"]:
        """To each story's tokens so far, a block at a time, so unused blocks are never read."""
        blocks, heads, size, block = self.keys.shape[2:]
        grouped = queries.reshape(len(queries), heads, -1, size) * size**-0.5

        def block_of(x: Array, i: Array | int) -> Float[Array, "N kv_heads _ _"]:
            x = x[:, layer, i] if rows is None else x.at[rows, layer, i].get(mode="clip")
            return (x.astype("uint32") << 16).view("float32") if x.dtype == "uint16" else x

        def add_block(i: Array | int, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            seen = i * block + jnp.arange(block) <= positions[:, None, None, None]
            scores = jnp.einsum("nhgd,nhdm->nhgm", grouped, block_of(self.keys, i))
            scores, (old_peak, total, read) = jnp.where(seen, scores, NEVER), sums
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            odds, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            read = decay * read + jnp.einsum("nhgm,nhmd->nhgd", odds, block_of(self.values, i))
            return peak, decay * total + odds.sum(-1, keepdims=True), read

        zeros = jnp.zeros_like(grouped)
        start: tuple[Array, ...] = zeros[..., :1] + NEVER, zeros[..., :1], zeros
        used = jnp.minimum(positions.max() // block + 1, blocks) if blocks > 1 else 1
        _, total, read = lax.fori_loop(0, used, add_block, start)
        return (read / total).reshape(queries.shape)
