"""The objective (eq. 9) with its extra terms, as sums that are divided once, later."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from storyvae.models.batch import StoryBatch, without_eos
from storyvae.models.interface import Network
from storyvae.nn.dropout import Dropout
from storyvae.nn.softmax import SampledCandidates
from storyvae.types import EOS, PAD, Params


class LossSums(NamedTuple):
    """Nats and counts, summed over the sentences of some stories."""

    reconstruction: Float[Array, ""]
    kl: Float[Array, ""]
    bag: Float[Array, ""]
    plan: Float[Array, ""]
    charged_kl: Float[Array, ""]  # The KL, with each sentence's raised to the free bits.
    sentences: Float[Array, ""]
    tokens: Float[Array, ""]  # EOS included.

    def total(self, kl_weight: Float[Array, ""] | float, bag_weight: float) -> Float[Array, ""]:
        return self.reconstruction + kl_weight * self.charged_kl + bag_weight * self.bag + self.plan


def loss_sums(
    model: Network,
    params: Params,
    stories: StoryBatch,
    noise: Float[Array, "B S Z"],
    candidates: SampledCandidates | None = None,
    dropout: Dropout | None = None,
    free_bits: float = 0.0,
) -> LossSums:
    """Scores stories under teacher forcing. With `candidates`, every softmax is a sampled one."""
    output = model.bind({"params": params})(stories, noise, dropout)
    lines, scoring = output.targets.lines, (model.execution, candidates)

    kl = charged_kl = bag = jnp.zeros(())
    if latent := output.latent:
        each, present, own = latent.kl, lines[..., 0] != PAD, latent.prior_kl
        kl = jnp.sum(each, where=present)
        floor = free_bits + (0 if own is None else own - lax.stop_gradient(own))
        charged = jnp.where(each < free_bits, floor, each)
        charged_kl = jnp.sum(charged, where=present) if free_bits else kl
        bag = latent.bag.nats(without_eos(lines), *scoring) if latent.bag else bag
    plan = output.plan.nats(output.targets.plan, *scoring) if output.plan else jnp.zeros(())
    words = output.words.nats(lines, *scoring, stories.bounds.tokens if stories.bounds else None)
    counts = (lines == EOS).sum(dtype=jnp.float32), (lines != PAD).sum(dtype=jnp.float32)
    return LossSums(words, kl, bag, plan, charged_kl, *counts)
