"""Each token as a unit vector, in the whitened principal components of the base's output table.

Tokens that the base uses alike lie close together, and adding a vector's image to the last hidden
state raises the logits of its token and of those near it.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from storyvae.nn.linear import look_up
from storyvae.types import EOS, Params

_COMMONEST = 12_000  # The tokens whose components are taken.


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


def token_vectors(base: Params, ids: Int[Array, "..."]) -> Float[Array, "... Z"]:
    """Zero for the special tokens."""
    table = base["output" if "output" in base else "embedding"]
    x = (look_up(table, ids) - base["centre"]) @ base["components"]
    return jnp.where(ids[..., None] > EOS, x / jnp.linalg.norm(x, axis=-1, keepdims=True), 0)
