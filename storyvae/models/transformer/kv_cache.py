"""One layer's key-value cache, and attention to it. G query heads share each of its heads."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from storyvae.nn.linear import storage_type, stored
from storyvae.nn.softmax import NEVER
from storyvae.spec.execution import Execution


class KeysAndValues(NamedTuple):
    keys: Shaped[Array, "B kv_heads M D"]
    values: Shaped[Array, "B kv_heads M D"]

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int], execution: Execution) -> "KeysAndValues":
        (rows, heads, length, size), block = shape, execution.kv_block or 1
        kind = storage_type(execution.precision)
        return cls(*[jnp.zeros((rows, heads, -(-length // block) * block, size), kind)] * 2)

    def with_token(
        self,
        position: Int[Array, " B"],
        new: tuple[Float[Array, "B kv_heads D"], ...],
        precision: str,
    ) -> "KeysAndValues":
        at = jnp.arange(len(position)), slice(None), position
        pairs = zip(self, new, strict=True)
        return KeysAndValues(*(old.at[at].set(stored(x, precision)) for old, x in pairs))

    def attend(
        self,
        queries: Float[Array, "B kv_heads G D"],
        position: Int[Array, " B"],
        execution: Execution,
    ) -> Float[Array, "B kv_heads G D"]:
        """To the tokens up to `position`, a block at a time, so unused blocks are never read."""
        block = execution.kv_block or self.keys.shape[2]

        def add_block(
            i: Array | int, sums: tuple[Array, Array, Array]
        ) -> tuple[Array, Array, Array]:
            keys, values = (
                lax.dynamic_slice_in_dim(x, i * block, block, 2)
                .view(execution.precision)
                .astype("float32")
                for x in self
            )
            seen = i * block + jnp.arange(block) <= position[:, None, None, None]
            scores = jnp.where(seen, jnp.einsum("bhgd,bhmd->bhgm", queries, keys), NEVER)
            old_peak, total, read = sums
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            odds, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            read = decay * read + jnp.einsum("bhgm,bhmd->bhgd", odds, values)
            return peak, decay * total + odds.sum(-1, keepdims=True), read

        zeros = jnp.zeros_like(queries)
        start = zeros[..., :1] + NEVER, zeros[..., :1], zeros
        blocks = position.max() // block + 1 if execution.kv_block else 1
        _, total, read = lax.fori_loop(0, blocks, add_block, start)
        return read / total
