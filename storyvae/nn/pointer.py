"""The next word's distribution: the softmax, and a pointer that may copy instead of it.

The pointer has a sentinel, as in Merity et al. (2017).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from storyvae.nn.softmax import (
    NEVER,
    OutputLayer,
    SampledCandidates,
    cross_entropy,
    log_probabilities,
)
from storyvae.spec.execution import Execution
from storyvae.types import PAD


class PointerScores(NamedTuple):
    """For each of W steps, the odds of copying each of M words rather than using the softmax."""

    words: Int[Array, "... M"]
    log_odds: Float[Array, "... W M"]

    @classmethod
    def at(cls, words: Int[Array, "... M"], scores: Float[Array, "... W M"]) -> "PointerScores":
        return cls(words, jnp.where(words[..., None, :] == PAD, NEVER, scores))

    def log_total(self) -> Float[Array, "... W"]:
        """p(word) = (softmax(word) + its odds) / total."""
        return jax.nn.softplus(jax.nn.logsumexp(self.log_odds, -1))

    def log_odds_of(self, targets: Int[Array, "... W"]) -> Float[Array, "... W"]:
        same = targets[..., None] == self.words[..., None, :]
        return jax.nn.logsumexp(jnp.where(same, self.log_odds, NEVER), -1)


class OutputFeatures(NamedTuple):
    """All that decides the next word, at each of W steps."""

    layer: OutputLayer
    states: Float[Array, "... W H"]
    pointer: PointerScores | None = None
    places: Int[Array, "... W"] | None = None  # Of each step among `states`, if those are packed.

    def logits(self, precision: str) -> Float[Array, "B V"]:
        """Of every word, where W is 1."""
        logits, pointer = self.layer.logits(self.states[:, 0], precision), self.pointer
        if not pointer:
            return logits
        own, at = jax.nn.log_softmax(logits), (jnp.arange(len(logits))[:, None], pointer.words)
        copied = jnp.logaddexp(own[at], pointer.log_odds_of(pointer.words))
        return own.at[at].set(copied) - pointer.log_total()

    def nats(
        self,
        targets: Int[Array, "..."],
        execution: Execution,
        candidates: SampledCandidates | None,
        most: int | None = None,
    ) -> Float[Array, ""]:
        """Minus the summed log-probability of each step's target or targets. PAD is no target."""
        states, targets = self.states.reshape(-1, self.states.shape[-1]), self._packed(targets)
        rows = self.layer, states, targets.reshape(len(states), -1)
        if not self.pointer:
            return cross_entropy(*rows, execution, candidates, most=most)
        targets = targets.reshape(self.states.shape[:-1])
        copies = self.pointer.log_odds_of(targets).ravel()
        totals = jnp.sum(self.pointer.log_total(), where=targets != PAD)
        return cross_entropy(*rows, execution, candidates, copies, most) + totals

    def log_probabilities(self, targets: Int[Array, "..."], precision: str) -> Float[Array, "..."]:
        """Of each step's target, and 0 for PAD. It has no gradient."""
        if self.places is not None:
            each = self._replace(places=None).log_probabilities(self._packed(targets), precision)
            return jnp.where(targets == PAD, 0, each[self.places].reshape(targets.shape))
        states, steps = self.states.reshape(targets.size, -1), self.states.shape[:-1]
        own = log_probabilities(self.layer, states, targets.ravel(), precision).reshape(steps)
        if self.pointer:
            copies = self.pointer.log_odds_of(targets.reshape(steps))
            own = jnp.logaddexp(own, copies) - self.pointer.log_total()
        return jnp.where(targets == PAD, 0, own.reshape(targets.shape))

    def _packed(self, targets: Int[Array, "..."]) -> Int[Array, "..."]:
        """Steps that share a place have at most one target among them."""
        if self.places is None:
            return targets
        return jnp.zeros(len(self.states), int).at[self.places.ravel()].max(targets.ravel())
