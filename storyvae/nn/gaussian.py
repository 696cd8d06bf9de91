"""Diagonal Gaussians and the heads that predict them (eqs. 3 and 4)."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from storyvae.nn.linear import Dense


class Gaussian(NamedTuple):
    mean: Float[Array, "... Z"]
    log_variance: Float[Array, "... Z"]

    def sample(self, noise: Float[Array, "... Z"]) -> Float[Array, "... Z"]:
        return self.mean + noise * jnp.exp(0.5 * self.log_variance)

    def kl(self, other: "Gaussian") -> Float[Array, "... Z"]:
        """KL(self || other) in each dimension."""
        log_ratio = self.log_variance - other.log_variance
        distance = jnp.square(self.mean - other.mean) * jnp.exp(-other.log_variance)
        return 0.5 * (jnp.expm1(log_ratio) - log_ratio + distance)


class GaussianHead(nn.Module):
    """Linear in its inputs, after one tanh layer if `hidden_size` is set."""

    size: int
    hidden_size: int
    precision: str

    @nn.compact
    def __call__(self, *inputs: Float[Array, "... _"]) -> Gaussian:
        if self.hidden_size:
            inputs = (jnp.tanh(Dense(self.hidden_size, self.precision, name="hidden")(*inputs)),)
        return Gaussian(
            *jnp.split(Dense(2 * self.size, self.precision, name="out")(*inputs), 2, -1)
        )
