"""The residual latent: z stands for a sentence's words, and biases the logits toward them.

Each token is a unit vector in the whitened principal components of the base's output table, and the
posterior's mean starts at their sum. The decoder gets z less its prior's mean, so at that mean it
writes as it would with no latent. No gradient reaches the adapter through z.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from storyvae.nn.linear import look_up
from storyvae.nn.quantization import Quantized
from storyvae.types import EOS, PAD, Params

_COMMONEST = 12_000  # The tokens whose components are taken.
_SENTENCE_TOKENS = 12  # So many give z about as much signal as the posterior's unit noise.


def principal_components(table: Float[np.ndarray, "V H"], size: int) -> Params:
    """Scaled so that a token's coordinates have a mean square norm of 1."""
    common = table[EOS + 1 : _COMMONEST].astype(np.float64)
    common -= (centre := common.mean(0))
    variances, axes = np.linalg.eigh(common.T @ common / len(common))
    variances, axes = variances[::-1][:size], axes[:, ::-1][:, :size]
    axes *= np.sign(axes[np.abs(axes).argmax(0), np.arange(size)])  # LAPACK's sign is arbitrary.
    return {
        "centre": centre.astype(np.float32),
        "components": (axes / np.sqrt(variances * size)).astype(np.float32),
    }


def token_vectors(
    base: Params, table: Float[Array, "V H"] | Quantized, ids: Int[Array, "..."]
) -> Float[Array, "... Z"]:
    """Zero for the special tokens."""
    x = (look_up(table, ids) - base["centre"]) @ base["components"]
    return jnp.where(ids[..., None] > EOS, x / jnp.linalg.norm(x, axis=-1, keepdims=True), 0)


def token_scale(size: int) -> float:
    return (size / _SENTENCE_TOKENS) ** 0.5


def remaining_after(
    remaining: Float[Array, "... Z"],
    offset: Float[Array, "... Z"],
    token: Int[Array, "..."],
    vector: Float[Array, "... Z"],
) -> Float[Array, "... Z"]:
    """A token that has been written loses its bias. A keyword or sentence starts from `offset`."""
    starts = (token != PAD) & (token <= EOS)
    rest = remaining - vector * (remaining * vector).sum(-1, keepdims=True)
    return jnp.where(starts[..., None], offset, rest)


def remaining_at_each(
    offset: Float[Array, "B S Z"], tokens: Int[Array, "B S W"], vectors: Float[Array, "B S W Z"]
) -> Float[Array, "B S W Z"]:
    def step(remaining: Array, x: tuple[Array, Array]) -> tuple[Array, Array]:
        return (remaining_after(remaining, offset, *x),) * 2  # type: ignore[return-value]

    _, each = lax.scan(step, offset, (jnp.moveaxis(tokens, 2, 0), jnp.moveaxis(vectors, 2, 0)))
    return jnp.moveaxis(each, 0, 2)
