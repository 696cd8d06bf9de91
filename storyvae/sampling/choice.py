"""Choosing the next word from logits. It needs no model."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from storyvae.spec import Decoding
from storyvae.types import EOS, PAD


@struct.dataclass
class Chooser:
    """`Decoding` for compiled code. The numbers are data, so changing one recompiles nothing."""

    temperature: float | None  # None: greedy.
    top_p: float | None
    latent_temperature: float
    min_tokens: int
    top_k: int = struct.field(pytree_node=False)
    block_ngrams: int = struct.field(pytree_node=False)
    max_tokens: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, d: Decoding) -> "Chooser":
        temperature, top_p = float(d.temperature) or None, float(d.top_p) if d.top_p < 1 else None
        return cls(
            temperature,
            top_p,
            float(d.latent_temperature),
            d.min_tokens,
            d.top_k,
            d.block_ngrams,
            d.max_tokens,
        )

    def __call__(
        self,
        logits: Float[Array, "B V"],
        keys: PRNGKeyArray,
        story: Int[Array, "B W"],
        position: Int[Array, ""],
    ) -> Int[Array, " B"]:
        """The next word of each row. `story` is its words so far; `position` is in the sentence."""
        ids = jnp.arange(logits.shape[1])
        allowed = (ids > EOS) | ((ids == EOS) & (position >= self.min_tokens))
        logits = jnp.where(allowed, logits, -jnp.inf)
        if self.block_ngrams:
            logits = _block_repeats(logits, story, self.block_ngrams)
        best = logits.max(1, keepdims=True)
        if self.temperature is not None:
            logits = (logits - best) / self.temperature
            if 0 < self.top_k < len(ids):
                logits = jnp.where(
                    logits < lax.top_k(logits, self.top_k)[0].min(1, keepdims=True),
                    -jnp.inf,
                    logits,
                )
            if self.top_p is not None:
                logits = _keep_nucleus(logits, self.top_p)
            logits += jax.vmap(lambda key: jax.random.gumbel(key, ids.shape))(keys)
        # Two plain reductions are much faster on a CPU than `argmax`.
        word = jnp.where(logits == logits.max(1, keepdims=True), ids, len(ids)).min(1)
        return jnp.where(jnp.isfinite(best[:, 0]), word, EOS)  # Every word may be blocked.


def _block_repeats(
    logits: Float[Array, "B V"], story: Int[Array, "B W"], n: int
) -> Float[Array, "B V"]:
    """Bans each word that would complete an n-gram that the story already holds."""
    length = (story != PAD).sum(1, keepdims=True)
    repeats = story != PAD
    for back in range(1, n):
        recent = jnp.take_along_axis(story, jnp.maximum(length - back, 0), 1)
        repeats &= jnp.pad(story, ((0, 0), (back, 0)))[:, :-back] == recent
    return logits.at[jnp.arange(len(story))[:, None], jnp.where(repeats, story, PAD)].set(-jnp.inf)


def _keep_nucleus(logits: Float[Array, "B V"], mass: float) -> Float[Array, "B V"]:
    """Keeps the fewest likeliest words whose probability reaches `mass`, and their ties.

    It finds the least probability kept bit by bit, as positive floats order like their bits.
    That is exact, and much faster than sorting the vocabulary.
    """
    probabilities = jax.nn.softmax(logits)
    bits = lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine(i: Array, floor: Int[Array, "B 1"]) -> Int[Array, "B 1"]:
        higher = floor | (1 << (29 - i))
        return jnp.where(
            jnp.sum(probabilities, 1, where=bits >= higher, keepdims=True) >= mass, higher, floor
        )

    floor = lax.fori_loop(0, 30, refine, jnp.zeros((len(logits), 1), jnp.int32))
    return jnp.where(bits >= floor, logits, -jnp.inf)
