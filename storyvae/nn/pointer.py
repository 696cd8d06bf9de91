"""The next word's distribution: the softmax, and a pointer that may copy instead of it.

The pointer has a sentinel, as in Merity et al. (2017).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from storyvae.nn.softmax import NEVER, OutputLayer, Shortlist, cross_entropy, log_probabilities
from storyvae.spec import Execution
from storyvae.types import PAD


class Pointing(NamedTuple):
    """For each of W steps, the odds of copying each of M words rather than using the softmax."""

    words: Int[Array, "... M"]
    log_odds: Float[Array, "... W M"]

    @classmethod
    def at(cls, words: Int[Array, "... M"], scores: Float[Array, "... W M"]) -> "Pointing":
        return cls(words, jnp.where(words[..., None, :] == PAD, NEVER, scores))

    def log_total(self) -> Float[Array, "... W"]:
        """p(word) = (softmax(word) + its odds) / total."""
        return jax.nn.softplus(jax.nn.logsumexp(self.log_odds, -1))

    def log_odds_of(self, targets: Int[Array, "... W"]) -> Float[Array, "... W"]:
        same = targets[..., None] == self.words[..., None, :]
        return jax.nn.logsumexp(jnp.where(same, self.log_odds, NEVER), -1)


class Reading(NamedTuple):
    """All that decides the next word, at each of W steps."""

    states: Float[Array, "... W H"]  # What the output layer reads.
    pointing: Pointing | None = None

    def logits(self, layer: OutputLayer, precision: str) -> Float[Array, "B V"]:
        """Of every word, where W is 1."""
        logits, pointing = layer.logits(self.states[:, 0], precision), self.pointing
        if not pointing:
            return logits
        own, cues = jax.nn.log_softmax(logits), (jnp.arange(len(logits))[:, None], pointing.words)
        copied = jnp.logaddexp(own[cues], pointing.log_odds_of(pointing.words))
        return own.at[cues].set(copied) - pointing.log_total()

    def nats(
        self,
        layer: OutputLayer,
        targets: Int[Array, "... W"],
        execution: Execution,
        shortlist: Shortlist | None,
    ) -> Float[Array, ""]:
        """Minus the targets' summed log-probability. PAD is no target."""
        rows = self.states.reshape(targets.size, -1), targets.reshape(-1, 1)
        if not self.pointing:
            return cross_entropy(layer, *rows, execution, shortlist)
        copies = self.pointing.log_odds_of(targets).ravel()
        totals = jnp.sum(self.pointing.log_total(), where=targets != PAD)
        return cross_entropy(layer, *rows, execution, shortlist, copies) + totals

    def log_probabilities(
        self, layer: OutputLayer, targets: Int[Array, "... W"], precision: str
    ) -> Float[Array, "... W"]:
        """Of each target, and 0 for PAD. It has no gradient."""
        rows = self.states.reshape(targets.size, -1), targets.ravel()
        own = log_probabilities(layer, *rows, precision).reshape(targets.shape)
        if not self.pointing:
            return own
        mixed = jnp.logaddexp(own, self.pointing.log_odds_of(targets)) - self.pointing.log_total()
        return jnp.where(targets == PAD, 0, mixed)
