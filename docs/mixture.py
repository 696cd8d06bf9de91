"""A prior that is a mixture of diagonal Gaussians. docs/extending.md says how to use it.

The loss uses `kl_from`, the importance-weighted perplexity `log_density`, and the sampler `sample`.
`model.prior(story)` and the scores of each latent dimension use `moments`, so they see the mixture
as the Gaussian with its mean and variance.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from storyvae.nn.gaussian import Gaussian, GaussianHead
from storyvae.nn.linear import Dense

COMPONENTS = 4


class Mixture(NamedTuple):
    log_weights: Float[Array, "... K"]
    components: Gaussian  # Of shape [..., K, Z].

    def sample(self, noise: Float[Array, "B Z"], keys: PRNGKeyArray) -> Float[Array, "B Z"]:
        chosen = jax.vmap(jax.random.categorical)(keys, self.log_weights)
        return self.components.sample(noise[:, None])[jnp.arange(len(noise)), chosen]

    def log_density(self, z: Float[Array, "... Z"]) -> Float[Array, "..."]:
        each = self.components.log_density(z[..., None, :])
        return jax.nn.logsumexp(self.log_weights + each, -1)

    def kl_from(self, posterior: Gaussian, z: Float[Array, "... Z"]) -> Float[Array, "..."]:
        """There is no closed form, so it is estimated from the posterior's sample."""
        return posterior.log_density(z) - self.log_density(z)

    def moments(self) -> Gaussian:
        weights, (means, log_variances) = jnp.exp(self.log_weights)[..., None], self.components
        mean = (weights * means).sum(-2)
        spread = jnp.exp(log_variances) + jnp.square(means - mean[..., None, :])
        return Gaussian(mean, jnp.log((weights * spread).sum(-2)))


class Prior(nn.Module):
    size: int
    hidden_size: int
    precision: str

    @nn.compact
    def __call__(self, c: Float[Array, "... C"]) -> Mixture:
        flat = GaussianHead(COMPONENTS * self.size, self.hidden_size, self.precision)(c)
        components = Gaussian(*(x.reshape(*c.shape[:-1], COMPONENTS, -1) for x in flat))
        return Mixture(nn.log_softmax(Dense(COMPONENTS, self.precision)(c)), components)
