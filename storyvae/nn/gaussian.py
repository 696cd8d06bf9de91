"""Diagonal Gaussians and the heads that predict them (eqs. 3 and 4)."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from storyvae.nn.linear import Dense


class Gaussian(NamedTuple):
    mean: Float[Array, "... Z"]
    log_variance: Float[Array, "... Z"]

    def sample(
        self, noise: Float[Array, "... Z"], keys: Key[Array, " B"] | None = None
    ) -> Float[Array, "... Z"]:
        """From standard normal noise. `keys` are for a prior that needs more randomness."""
        return self.mean + noise * jnp.exp(0.5 * self.log_variance)

    def log_density(self, z: Float[Array, "... Z"]) -> Float[Array, "..."]:
        distance = jnp.square(z - self.mean) * jnp.exp(-self.log_variance)
        return -0.5 * (distance + self.log_variance + jnp.log(2 * jnp.pi)).sum(-1)

    def moments(self) -> "Gaussian":
        return self

    def kl_from(self, posterior: "Gaussian", z: Float[Array, "... Z"]) -> Float[Array, "..."]:
        """KL(posterior || self). A prior with no closed form estimates it from the sample `z`."""
        log_ratio = posterior.log_variance - self.log_variance
        distance = jnp.square(posterior.mean - self.mean) * jnp.exp(-self.log_variance)
        return (0.5 * (jnp.expm1(log_ratio) - log_ratio + distance)).sum(-1)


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
