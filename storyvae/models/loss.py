"""The objective (eq. 9) with its extra terms, as sums that are divided once, later."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from storyvae.models.build import Model
from storyvae.models.forcing import Dropout, Stories, flatten_rows
from storyvae.nn.softmax import Shortlist, cross_entropy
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
    model: Model,
    params: Params,
    stories: Stories,
    noise: Float[Array, "B S Z"],
    shortlist: Shortlist | None = None,
    dropout: Dropout | None = None,
    free_bits: float = 0.0,
) -> LossSums:
    """Scores stories under teacher forcing. A shortlist makes every softmax a sampled one."""
    bound, lines = model.bind({"params": params}), stories.lines
    forced, scoring = bound(stories, noise, dropout), (model.execution, shortlist)

    kl = charged_kl = bag = plan = jnp.zeros(())
    if forced.posterior and forced.prior and forced.bag_states is not None:
        each, present = forced.posterior.kl(forced.prior).sum(-1), lines[..., 0] != PAD
        kl = jnp.sum(each, where=present)
        charged_kl = jnp.sum(jnp.maximum(each, free_bits), where=present) if free_bits else kl
        bags = flatten_rows(jnp.where(lines == EOS, PAD, lines))
        bag = cross_entropy(bound.bag, flatten_rows(forced.bag_states), bags, *scoring)
    if forced.plan:
        plan = forced.plan.nats(bound.plan_output, stories.plan, *scoring)
    words = forced.words.nats(bound.output, lines, *scoring)
    counts = (lines == EOS).sum(dtype=jnp.float32), (lines != PAD).sum(dtype=jnp.float32)
    return LossSums(words, kl, bag, plan, charged_kl, *counts)
