"""The objective (eq. 9) with the bag-of-words term, as sums that are divided once, later."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from storyvae.models.writer import Writer, flatten_rows
from storyvae.nn.softmax import Shortlist, cross_entropy
from storyvae.types import EOS, PAD, Params


class LossSums(NamedTuple):
    """Nats and counts, summed over the sentences of some stories."""

    reconstruction: Float[Array, ""]
    kl: Float[Array, ""]
    bag: Float[Array, ""]
    sentences: Float[Array, ""]
    tokens: Float[Array, ""]  # EOS included.

    def total(self, kl_weight: Float[Array, ""] | float, bag_weight: float) -> Float[Array, ""]:
        return self.reconstruction + kl_weight * self.kl + bag_weight * self.bag


def loss_sums(
    writer: Writer,
    params: Params,
    lines: Int[Array, "B L T"],
    noise: Float[Array, "B S Z"],
    shortlist: Shortlist | None = None,
) -> LossSums:
    """Scores stories under teacher forcing. A shortlist makes both softmaxes sampled ones."""
    model, execution = writer.bind({"params": params}), writer.execution
    forced = model(lines, noise)
    targets = flatten_rows(lines[:, 1:])
    present = targets[:, 0] != PAD

    states = flatten_rows(forced.states)
    reconstruction = cross_entropy(
        model.output, states, targets.reshape(-1, 1), execution, shortlist
    )
    bag = jnp.zeros(())
    if forced.bag_state is not None:
        words = jnp.where(targets == EOS, PAD, targets)
        bag = cross_entropy(model.bag, forced.bag_state, words, execution, shortlist)
    kl = jnp.sum(forced.kl.sum(1), where=present)
    counts = present.sum(dtype=jnp.float32), (targets != PAD).sum(dtype=jnp.float32)
    return LossSums(reconstruction, kl, bag, *counts)
