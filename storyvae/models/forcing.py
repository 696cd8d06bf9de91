"""What every model takes and gives under teacher forcing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from storyvae.types import BOS, EOS, PAD, UNK


class Stories(NamedTuple):
    """A batch. For a model that writes in one pass, the whole story is one line."""

    title: Int[Array, "B T"]
    lines: Int[Array, "B S W"]  # In an open-ended story, the last sentence is EOS alone.
    plan: Int[Array, "B K"]  # A keyword for each sentence. No columns without a planner.


class Dropout(NamedTuple):
    """Training's noise. A story's masks come from its own key."""

    keys: PRNGKeyArray  # One for each story.
    words: float  # The share of the decoder's input words that become UNK.
    units: float

    def stream(self, number: int) -> PRNGKeyArray:
        return jax.vmap(jax.random.fold_in, (0, None))(self.keys, number)

    def mask(self, stream: int, rate: float, shape: tuple[int, ...]) -> Array:
        """True with chance `rate`. The first axis of `shape` is the story."""
        return jax.vmap(lambda key: jax.random.bernoulli(key, rate, shape[1:]))(self.stream(stream))


class Forced(NamedTuple):
    """What the output layers read, and the KL. A part that a model lacks is None."""

    states: Float[Array, "B S W H"]
    kl: Float[Array, "B S Z"] | None = None
    bag_states: Float[Array, "B S H"] | None = None
    plan_states: Float[Array, "B K H"] | None = None


def decoder_inputs(targets: Int[Array, "B ... W"], dropout: Dropout | None = None) -> Array:
    """The word before each target. Every sentence starts with BOS."""
    before = jnp.concatenate([jnp.full_like(targets[..., :1], EOS), targets[..., :-1]], -1)
    words = before
    if dropout and dropout.words:
        words = jnp.where(dropout.mask(0, dropout.words, words.shape), UNK, words)
    return jnp.where(targets == PAD, PAD, jnp.where(before == EOS, BOS, words))


def flatten_rows(x: Array) -> Array:
    """Joins the story axis and the line axis."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
