"""Corrections for what a low temperature does to stories.

It starves rare words, ends sentences early, and gives every hero the same few names. It also
drops a keyword that is not the likeliest word anywhere.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from storyvae.spec.decoding import Decoding
from storyvae.text.tokenizers.interface import Tokenizer
from storyvae.types import EOS, PAD

_COMMON_WORDS = 100  # These hold the grammar together, and get no bonus.
_KEYWORD_BONUS, _FOR_EACH_TOKEN, _TO_FINISH_IT = 1.0, 0.4, 10.0  # Nats.


@struct.dataclass
class LogitBias:
    """Words are numbered commonest first, so by Zipf's law log(id) measures how rare one is."""

    fresh_bonus: Float[np.ndarray, " V"]  # For a word that the story does not hold yet.
    keyword_bonus: Float[np.ndarray, " V"]
    stop_penalty: Float[np.ndarray, " V"]
    names: Int[np.ndarray, " N"]  # The words that are written with a capital.
    name_temperature: float  # 0: names are chosen like any other word.

    @classmethod
    def of(cls, d: Decoding, tokenizer: Tokenizer) -> "LogitBias | None":
        if not (d.rarity or d.plan_rarity or d.stop_penalty or d.name_temperature):
            return None
        words = tokenizer.tokens
        ids = np.arange(len(words), dtype=np.float32)
        rareness = np.log(np.maximum(ids / _COMMON_WORDS, 1))
        # SentencePiece numbers single characters last, however common.
        if not tokenizer.vocabulary:
            rareness *= [sum(map(str.isalpha, word)) > 1 for word in words]
        stops = np.isin(words, [".", "!", "?"]) | (ids == EOS)
        return cls(
            d.rarity * rareness,
            d.plan_rarity * rareness,
            d.stop_penalty * stops.astype(np.float32),
            np.array(tokenizer.names, np.int32),
            float(d.name_temperature),
        )

    def for_keywords(self) -> "LogitBias":
        return LogitBias(
            self.keyword_bonus, self.keyword_bonus, 0 * self.stop_penalty, self.names[:0], 0.0
        )

    def apply(self, logits: Float[Array, "B V"], story: Int[Array, "B W"]) -> Float[Array, "B V"]:
        written = jnp.arange(len(story))[:, None], story
        return (logits + self.fresh_bonus).at[written].set(logits[written]) - self.stop_penalty

    def resample_names(
        self,
        word: Int[Array, " B"],
        logits: Float[Array, "B V"],
        keys: Key[Array, " B"],
        story: Int[Array, "B W"],
    ) -> Int[Array, " B"]:
        """Where `word` brings in a new name, draws again among the names."""
        if not len(self.names):
            return word
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 1)
        odds = logits[:, self.names] / jnp.maximum(self.name_temperature, 1e-6)
        name = jnp.asarray(self.names)[jax.vmap(jax.random.categorical)(keys, odds)]
        is_new = _holds(self.names, word) & ~_holds(story, word)
        return jnp.where(is_new & (self.name_temperature > 0), name, word)


def toward_keyword(
    logits: Float[Array, "B V"], keyword: Int[Array, "B K"], line: Int[Array, "B T"]
) -> Float[Array, "B V"]:
    """Favours the keyword's next token, the more the longer `line` has gone without it."""
    t = (line != PAD).sum(1)
    (rows, size), starts = keyword.shape, jnp.arange(line.shape[1])
    windows = jnp.pad(line, ((0, 0), (0, size)))[:, starts[:, None] + jnp.arange(size)]
    matched = jnp.cumprod((windows == keyword[:, None]) & (windows != PAD), 2).sum(2)
    is_written = matched.max(1) == (keyword != PAD).sum(1)
    begun = jnp.where(starts + matched == t[:, None], matched, 0).max(1)
    bonus = jnp.where(begun > 0, _TO_FINISH_IT, _KEYWORD_BONUS + _FOR_EACH_TOKEN * t)
    token = keyword[jnp.arange(rows), jnp.minimum(begun, size - 1)]
    return logits.at[jnp.arange(rows), token].add(jnp.where(is_written | (t == 0), 0, bonus))


def _holds(words: Int[Array | np.ndarray, "*B N"], word: Int[Array, " B"]) -> Bool[Array, " B"]:
    return (word[:, None] == words).any(1)
