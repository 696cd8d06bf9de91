"""The guide of `plan_cache_cvae`, which keeps the title and the plan before a decoder.

Its cues are single words of a few kinds. Their means steer every step, the decoder is told which
kinds it has already said, and a pointer may copy any cue. Each layer that writes into the decoder
starts at zero, so a guide can be added to a trained model.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from storyvae.nn.linear import Dense, look_up
from storyvae.nn.pointer import Pointing, Reading
from storyvae.spec import ModelSpec
from storyvae.types import EOS, PAD

_FIRST_LOG_ODDS = -5.0  # An untrained pointer seldom copies.


class Cues(NamedTuple):
    words: Int[Array, "... M"]
    kinds: Float[Array, "... M kinds"]  # One-hot, and zero at padding.
    vectors: Float[Array, "... M E"]

    @classmethod
    def of(
        cls, words: Int[Array, "... M"], kinds: Float[Array, "... M kinds"], table: Array
    ) -> "Cues":
        """Special tokens, UNK too, are no cues."""
        words = jnp.where(words > EOS, words, PAD)
        return cls(words, kinds * (words != PAD)[..., None], look_up(table, words))

    def summary(self) -> Float[Array, "... kinds*E"]:
        """The sum of each kind's vectors, over the root of their count."""
        weights = self.kinds * lax.rsqrt(jnp.maximum(self.kinds.sum(-2, keepdims=True), 1))
        sums = jnp.einsum("...mk,...me->...ke", weights, self.vectors)
        return sums.reshape(*sums.shape[:-2], -1)

    def said(self, inputs: Int[Array, "... W"]) -> Bool[Array, "... W M"]:
        """Whether each cue is among the inputs up to each step."""
        steps = jnp.arange(inputs.shape[-1])[:, None]
        first = jnp.where(inputs[..., None] == self.words[..., None, :], steps, len(steps))
        return first.min(-2, keepdims=True) <= steps


class Lead(NamedTuple):
    """What a guide holds fixed through one sentence, or one plan."""

    cues: Cues
    steer: Float[Array, "... E"]


def none_said(rows: int, lead: Lead | None) -> Bool[Array, "B 1 M"]:
    return jnp.zeros((rows, 1, lead.cues.words.shape[1] if lead else 0), bool)


class Guide(nn.Module):
    spec: ModelSpec
    kinds: int
    precision: str

    def setup(self) -> None:
        spec, precision = self.spec, self.precision
        self.steer = Dense(spec.embed_size, precision, nn.zeros)
        self.coverage = Dense(spec.embed_size, precision, nn.zeros)
        self.up = Dense(spec.guide_size, precision)
        self.down = Dense(spec.hidden_size, precision, nn.zeros)
        if spec.pointer:
            self.query = Dense(spec.embed_size + 2 * self.kinds, precision, nn.zeros)

    def lead(self, cues: Cues, *more: Float[Array, "... _"]) -> Lead:
        return Lead(cues, self.steer(cues.summary(), *more))

    def feed(
        self, vectors: Float[Array, "... W E"], lead: Lead, said: Bool[Array, "... W M"]
    ) -> Float[Array, "... W E"]:
        """The decoder's inputs, from its words' vectors."""
        kinds_said = jnp.minimum(said.astype(jnp.float32) @ lead.cues.kinds, 1)
        return vectors + lead.steer[..., None, :] + self.coverage(kinds_said)

    def read(
        self,
        states: Float[Array, "... W H"],
        inputs: Float[Array, "... W E"],
        lead: Lead,
        said: Bool[Array, "... W M"],
    ) -> Reading:
        features = states + self.down(nn.relu(self.up(states, inputs)))
        if not self.spec.pointer:
            return Reading(features)
        cues, size = lead.cues, self.spec.embed_size
        query, if_said = jnp.split(self.query(features), [size + self.kinds], -1)
        keys = jnp.concatenate([cues.vectors, cues.kinds], -1)
        scores = query @ keys.mT + said * (if_said @ cues.kinds.mT)
        return Reading(features, Pointing.at(cues.words, scores + _FIRST_LOG_ODDS))
