"""Choosing the next word from logits. It needs no model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from storyvae.sampling.logit_bias import LogitBias
from storyvae.spec.decoding import Decoding
from storyvae.text.keywords import is_word
from storyvae.text.tokenizers.interface import Tokenizer
from storyvae.types import EOS, PAD


@struct.dataclass
class TokenSampler:
    """`Decoding` for compiled code. The numbers are data, so changing one recompiles nothing."""

    temperature: float | None  # None: greedy.
    plan_temperature: float | None
    first_temperature: float | None  # None: as `temperature`.
    top_p: float | None
    latent_temperature: float
    min_tokens: int
    max_tokens: int
    ends_by_itself: bool
    bias: LogitBias | None
    may_be_keyword: Bool[np.ndarray, " V"]
    top_k: int = struct.field(pytree_node=False)
    block_ngrams: int = struct.field(pytree_node=False)
    beam_size: int = struct.field(pytree_node=False)
    plan: bool = struct.field(pytree_node=False, default=True)
    coupled: bool = struct.field(pytree_node=False, default=False)  # See `counterfactual`.
    guidance: float = 1.0  # As in `LatentInput`.

    @classmethod
    def of(cls, d: Decoding, tokenizer: Tokenizer, open_ended: bool = False) -> "TokenSampler":
        return cls(
            temperature=float(d.temperature) or None,
            plan_temperature=float(d.plan_temperature) or None,
            first_temperature=float(d.first_temperature) or None,
            top_p=float(d.top_p) if d.top_p < 1 else None,
            latent_temperature=float(d.latent_temperature),
            min_tokens=d.min_tokens,
            max_tokens=d.max_tokens,
            ends_by_itself=open_ended and not d.sentences,
            bias=LogitBias.of(d, tokenizer),
            may_be_keyword=np.array([*map(is_word, tokenizer.tokens)]),
            top_k=d.top_k,
            block_ngrams=d.block_ngrams,
            beam_size=d.beam_size,
        )

    def __call__(
        self,
        logits: Float[Array, "B V"],
        keys: Key[Array, " B"],
        story: Int[Array, "B W"],
        may_end: Bool[Array, " B"],
    ) -> Int[Array, " B"]:
        """The next word of each row. `story` is its words so far."""
        logits = self.restrict(logits, story, may_end)
        biased = self.bias.apply(logits, story) if self.bias else logits
        temperature: Any = self.temperature
        if temperature is not None and self.first_temperature is not None:
            temperature = jnp.where(story[:, :1] == PAD, self.first_temperature, temperature)
        word = _pick(biased, keys, temperature, self.top_k, self.top_p)
        return self.bias.resample_names(word, logits, keys, story) if self.bias else word

    def counterfactual(
        self,
        logits: Float[Array, "B V"],
        keys: Key[Array, " B"],
        forced: Int[Array, " B"],
        may_end: Bool[Array, " B"],
    ) -> Int[Array, " B"]:
        """Each odd row samples with Gumbel noise under which the row before it writes its word.

        The noise is drawn from its posterior, as in Oberst and Sontag (2019). So the closer the two
        rows' logits are, the likelier they are to write the same word.
        """
        assert self.temperature is not None
        logits = jax.nn.log_softmax(_words_only(logits, may_end) / self.temperature)
        own, is_written = logits[::2], jnp.arange(logits.shape[1]) == forced[::2, None]
        free = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:]))(keys[::2])
        top = jnp.sum(free, 1, where=is_written, keepdims=True)
        noise = jnp.where(is_written, top - own, -jnp.logaddexp(own - top, -free))
        possible = (is_written & jnp.isfinite(own)).any(1, keepdims=True)
        return _pick(logits[1::2] + jnp.where(possible, noise, free), keys, None).repeat(2)

    def for_keywords(self) -> "TokenSampler":
        """For keywords that are written token by token. None has a token that was used."""
        bias = self.bias and self.bias.for_keywords()
        changes = {"temperature": self.plan_temperature, "top_p": None, "top_k": 0, "bias": bias}
        changes |= {"first_temperature": None}
        return dataclasses.replace(self, **changes, min_tokens=1, block_ngrams=1, beam_size=1)  # type: ignore[arg-type]

    def restrict(
        self, logits: Float[Array, "B V"], story: Int[Array, "B W"], may_end: Bool[Array, " B"]
    ) -> Float[Array, "B V"]:
        logits = _words_only(logits, may_end)
        return _block_repeats(logits, story, self.block_ngrams) if self.block_ngrams else logits

    def keyword(
        self,
        logits: Float[Array, "B V"],
        keys: Key[Array, " B"],
        plan: Int[Array, "B S"],
        may_end: Bool[Array, " B"],
    ) -> Int[Array, " B"]:
        """A keyword that `plan` does not hold yet, and that is not punctuation."""
        logits = jnp.where(self.may_be_keyword, logits, -jnp.inf)
        logits = _block_repeats(_words_only(logits, may_end), plan, 1)
        if self.bias:
            logits += self.bias.keyword_bonus
        return _pick(logits, keys, self.plan_temperature)


def _words_only(logits: Float[Array, "B V"], may_end: Bool[Array, " B"]) -> Float[Array, "B V"]:
    """Bans UNK and the other special tokens, except EOS where it may stand."""
    ids = jnp.arange(logits.shape[1])
    return jnp.where((ids > EOS) | ((ids == EOS) & may_end[:, None]), logits, -jnp.inf)


def _pick(
    logits: Float[Array, "B V"],
    keys: Key[Array, " B"],
    temperature: float | None,
    top_k: int = 0,
    top_p: float | None = None,
) -> Int[Array, " B"]:
    ids, best = jnp.arange(logits.shape[1]), logits.max(1, keepdims=True)
    if temperature is not None:
        logits = (logits - best) / temperature
        if 0 < top_k < len(ids):
            least = lax.top_k(logits, top_k)[0].min(1, keepdims=True)
            logits = jnp.where(logits < least, -jnp.inf, logits)
        if top_p is not None:
            logits = _keep_nucleus(logits, top_p)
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
