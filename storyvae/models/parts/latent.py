"""A latent for each sentence: its posterior, its prior and the bag-of-words head."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from storyvae.models import priors
from storyvae.nn.gaussian import Gaussian, GaussianHead
from storyvae.nn.linear import Dense
from storyvae.nn.pointer import OutputFeatures
from storyvae.nn.softmax import OutputLayer


class LatentInput(NamedTuple):
    """How the sampler draws one sentence's z."""

    noise: Float[Array, "B Z"]  # Normal, scaled by the latent temperature.
    keys: Key[Array, " B"]
    given: Float[Array, "B Z"] | None = None  # Where it is not NaN, z itself.
    shift: Float[Array, "B Z"] | None = None  # Added to z, drawn or given.

    def of(self, prior: Any) -> Float[Array, "B Z"]:
        z = prior.sample(self.noise, self.keys)
        z = z if self.given is None else jnp.where(jnp.isnan(self.given), z, self.given)
        return z if self.shift is None else z + self.shift

    @property
    def is_given(self) -> Bool[Array, " B"] | bool:
        return self.given is not None and ~jnp.isnan(self.given).all(1)

    @property
    def is_the_mean(self) -> Bool[Array, " B"]:
        """Whether a z that is drawn has neither noise nor shift."""
        return ~(self.noise if self.shift is None else self.noise + self.shift).any(1)


class LatentOutput(NamedTuple):
    posterior: Gaussian
    prior: Gaussian  # With the prior's mean and variance.
    kl: Float[Array, "B S"]
    log_ratio: Float[Array, "B S"]  # log p(z) - log q(z), the importance weight.
    bag: OutputFeatures | None = None
    prior_kl: Float[Array, "B S"] | None = None  # The KL, for the prior to learn under free bits.


class Latent(nn.Module):
    """A `size` of 0 switches it off: z then has no dimensions."""

    size: int
    prior_name: str
    prior_size: int
    bag_size: int
    precision: str

    def setup(self) -> None:
        self.recognition = GaussianHead(self.size, 0, self.precision)
        self.prior = priors.find(self.prior_name)(self.size, self.prior_size, self.precision)
        self.bag_hidden = Dense(self.bag_size, self.precision)

    def infer(
        self, noise: Float[Array, "B S Z"], *inputs: Float[Array, "B S _"]
    ) -> tuple[Float[Array, "B S Z"], Gaussian | None]:
        """A sample of the posterior, and the posterior (eq. 3)."""
        posterior = self.recognition(*inputs) if self.size else None
        return posterior.sample(noise) if posterior else noise, posterior

    def output(
        self,
        z: Float[Array, "B S Z"],
        posterior: Gaussian,
        c: Float[Array, "B S C"],
        bag: OutputLayer,
    ) -> LatentOutput:
        prior, features = self.prior(c), OutputFeatures(bag, jnp.tanh(self.bag_hidden(z, c)))
        log_ratio = prior.log_density(z) - posterior.log_density(z)
        return LatentOutput(
            posterior, prior.moments(), prior.kl_from(posterior, z), log_ratio, features
        )

    def sample(self, c: Float[Array, "B C"], draw: LatentInput) -> Float[Array, "B Z"]:
        return draw.of(self.prior(c)) if self.size else draw.noise
