"""What the scorer finds: Gaussians over z, and likelihoods."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int


@dataclasses.dataclass(frozen=True, eq=False)
class Latents:
    """A diagonal Gaussian over z for each sentence of a story."""

    mean: Float[np.ndarray, "S Z"]
    std: Float[np.ndarray, "S Z"]

    def __array__(self, dtype: None = None, copy: None = None) -> Float[np.ndarray, "S Z"]:
        """Where an array is wanted, the mean stands for the Gaussian."""
        return np.array(self.mean, dtype)

    def sample(self, seed: int = 0) -> Float[np.ndarray, "S Z"]:
        return self.mean + self.std * np.random.RandomState(seed).normal(size=self.mean.shape)

    def kl(self, other: "Latents") -> Float[np.ndarray, "S Z"]:
        """KL(self || other) in nats, for each sentence and dimension."""
        mean, std = in_units_of(self, other)
        return (mean**2 + std**2 - 1) / 2 - np.log(std)


def in_units_of(one: Latents, other: Latents) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of `one`, where `other` is the standard normal."""
    return (one.mean - other.mean) / other.std, one.std / other.std


@dataclasses.dataclass(frozen=True, eq=False)
class Score:
    """How likely a story is, in nats for each sentence.

    If the model's stories end by themselves, one more entry scores the end.
    """

    # Of the text alone and exact, if the model can write with no z and no plan. Otherwise it is
    # importance-weighted, and includes the plan's cost.
    log_likelihood: Float[np.ndarray, " S"]
    bound: Float[np.ndarray, " S"]  # The ELBO, with the plan's cost.
    kl: Float[np.ndarray, " S"]
    tokens: Int[np.ndarray, " S"]  # With the end token.

    @property
    def perplexity(self) -> float:
        return float(np.exp(-self.log_likelihood.sum() / self.tokens.sum()))


class StoryScores(NamedTuple):
    """One story, in nats. In an open-ended story, the last sentence is the end token alone."""

    tokens: Int[np.ndarray, " S"]  # EOS included.
    plan: Float[np.ndarray, " S"]  # The log-probability of the keyword.
    words: Float[np.ndarray, "draws S"]  # log p(sentence | z, context), with z from the posterior.
    noise: Float[np.ndarray, "draws S Z"]  # Which made each z.
    log_ratio: Float[np.ndarray, "draws S"]  # log p(z) - log q(z).
    kl: Float[np.ndarray, " S"]
    posterior: Latents
    prior: Latents

    @property
    def bound(self) -> Float[np.ndarray, " S"]:
        """The ELBO. Without a latent or a plan, it is the exact log-likelihood."""
        return self.words.mean(0) - self.kl + self.plan

    @property
    def weighted(self) -> Float[np.ndarray, " S"]:
        """The importance-weighted estimate. Sentences are weighted apart: a z affects one."""
        return (
            np.logaddexp.reduce(self.words + self.log_ratio) - np.log(len(self.words)) + self.plan
        )
