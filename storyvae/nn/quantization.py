"""8-bit matrices, whose products round their inputs to 8 bits too.

A few channels of a transformer's activations are far larger than the rest, and would leave those
no levels. So blocks of channels are first mixed by a Hadamard rotation, as in QuaRot (Ashkboos et
al. 2024). Rotating the matrix's inputs alike leaves the product as it was.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Int8

_BLOCK = 32


class Quantized(NamedTuple):
    values: Int8[Array | np.ndarray, "O I"]
    scales: Float[Array | np.ndarray, "O 1"]

    @classmethod
    def of(cls, x: Float[Array, "O I"]) -> "Quantized":
        x = _rotated(x)
        peaks = jnp.abs(x).reshape(len(x), -1, math.gcd(x.shape[1], _BLOCK)).max(1)  # For speed.
        scales = jnp.maximum(peaks.max(1, keepdims=True), 1e-30) / 127
        return cls(jnp.round(x * (1 / scales)).astype(jnp.int8), scales)

    def rows(self, ids: Int[Array, "..."]) -> Float[Array, "... I"]:
        values, scales = (jnp.take(x, ids, axis=0, mode="clip") for x in self)
        return _rotated(values * scales)

    def times(self, x: "Quantized") -> Float[Array, "N O"]:
        """`x @ self.T`. A CPU's fast kernel needs two signed operands, and two rows."""
        values = x.values if len(x.values) > 1 else jnp.tile(x.values, (2, 1))
        axes: Any = ((1,), (1,)), ((), ())
        sums = lax.dot_general(values, self.values, axes, preferred_element_type=jnp.int32)
        return sums[: len(x.values)] * x.scales * self.scales.T


def _rotated(x: Float[Array, "... I"]) -> Float[Array, "... I"]:
    """The rotation is its own inverse."""
    index = np.arange(size := math.gcd(x.shape[-1], _BLOCK))
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index) / size**0.5
    return (x.reshape(-1, size) @ hadamard.astype(np.float32)).reshape(x.shape)
