"""The guide of `plan_cache_cvae`, which conditions every step of a decoder on a few words.

The words are of four kinds: the keyword, the title's unused words, its used words, and the story's
latest. A planner's guide has the title's alone, so that each keyword sees the whole title.

- Their pooled embeddings and the sentence's position join the condition c, so the prior knows the
  keyword and when to end.
- The pools and z are added to every input of the decoder, which soon forgets an initial state.
- A coverage vector says which kinds the sentence has used, so the keyword is written once.
- A residual ReLU layer before the tied softmax adds depth at little cost.
- A pointer may copy any of the words, so names and rare words of the title come back.

Each layer that writes into the decoder starts at zero, so a trained model can gain a guide.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from storyvae.nn.linear import Dense, look_up
from storyvae.nn.pointer import OutputFeatures, PointerScores
from storyvae.nn.softmax import OutputLayer
from storyvae.types import EOS, PAD

_FIRST_LOG_ODDS = -5.0  # An untrained pointer seldom copies.


class CopySource(NamedTuple):
    words: Int[Array, "... M"]
    kinds: Float[Array, "... M kinds"]  # One-hot, and zero at padding.
    vectors: Float[Array, "... M E"]

    @classmethod
    def of(
        cls, words: Int[Array, "... M"], kinds: Float[Array, "... M kinds"], table: Array
    ) -> "CopySource":
        """Special tokens, UNK too, are never copied."""
        words = jnp.where(words > EOS, words, PAD)
        return cls(words, kinds * (words != PAD)[..., None], look_up(table, words))

    def summary(self) -> Float[Array, "... _"]:
        """The sum of each kind's vectors, over the root of their count."""
        weights = self.kinds * lax.rsqrt(jnp.maximum(self.kinds.sum(-2, keepdims=True), 1))
        sums = jnp.einsum("...mk,...me->...ke", weights, self.vectors)
        return sums.reshape(*sums.shape[:-2], -1)

    def covered(self, inputs: Int[Array, "... W"]) -> Bool[Array, "... W M"]:
        """Whether each word is among the inputs up to each step."""
        steps = jnp.arange(inputs.shape[-1])[:, None]
        first = jnp.where(inputs[..., None] == self.words[..., None, :], steps, len(steps))
        return first.min(-2, keepdims=True) <= steps


class Conditioning(NamedTuple):
    """What a guide holds fixed through one sentence, or one plan."""

    source: CopySource
    steer: Float[Array, "... E"]


def no_coverage(rows: int, conditioning: Conditioning | None) -> Bool[Array, "B 1 M"]:
    return jnp.zeros((rows, 1, conditioning.source.words.shape[1] if conditioning else 0), bool)


class Guide(nn.Module):
    embed_size: int
    hidden_size: int
    size: int
    kinds: int
    pointer: bool
    precision: str

    def setup(self) -> None:
        precision = self.precision
        self.steer = Dense(self.embed_size, precision, nn.zeros)
        self.coverage = Dense(self.embed_size, precision, nn.zeros)
        self.up = Dense(self.size, precision)
        self.down = Dense(self.hidden_size, precision, nn.zeros)
        if self.pointer:
            self.query = Dense(self.embed_size + 2 * self.kinds, precision, nn.zeros)

    def condition(self, source: CopySource, *more: Float[Array, "... _"]) -> Conditioning:
        return Conditioning(source, self.steer(source.summary(), *more))

    def inputs(
        self,
        vectors: Float[Array, "... W E"],
        conditioning: Conditioning,
        covered: Bool[Array, "... W M"],
    ) -> Float[Array, "... W E"]:
        """The decoder's inputs, from its words' vectors."""
        kinds_covered = jnp.minimum(covered.astype(jnp.float32) @ conditioning.source.kinds, 1)
        return vectors + conditioning.steer[..., None, :] + self.coverage(kinds_covered)

    def read(
        self,
        layer: OutputLayer,
        states: Float[Array, "... W H"],
        inputs: Float[Array, "... W E"],
        conditioning: Conditioning,
        covered: Bool[Array, "... W M"],
    ) -> OutputFeatures:
        features = states + self.down(nn.relu(self.up(states, inputs)))
        if not self.pointer:
            return OutputFeatures(layer, features)
        source, size = conditioning.source, self.embed_size
        query, if_covered = jnp.split(self.query(features), [size + self.kinds], -1)
        keys = jnp.concatenate([source.vectors, source.kinds], -1)
        scores = query @ keys.mT + covered * (if_covered @ source.kinds.mT)
        return OutputFeatures(
            layer, features, PointerScores.at(source.words, scores + _FIRST_LOG_ODDS)
        )
