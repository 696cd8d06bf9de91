"""Choosing the next word from logits. It needs no model."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from storyvae.inference.logit_bias import LogitBias
from storyvae.nn.softmax import NEVER
from storyvae.spec.decoding import Decoding
from storyvae.text.keywords import is_word
from storyvae.text.tokenizers.interface import Tokenizer
from storyvae.types import EOS, PAD

_BLOCK = 256  # Words.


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
    is_word: Bool[np.ndarray, " V"]
    starts_word: Bool[np.ndarray, " V"] | None  # None: every token is a word.
    top_k: int = struct.field(pytree_node=False)
    block_ngrams: int = struct.field(pytree_node=False)
    beam_size: int = struct.field(pytree_node=False)
    drafts: int = struct.field(pytree_node=False)
    plan: bool = struct.field(pytree_node=False)
    coupled: bool = struct.field(pytree_node=False, default=False)  # See `counterfactual`.
    allowed: Bool[np.ndarray, " V"] | None = None

    @classmethod
    @functools.lru_cache(maxsize=16)
    def of(
        cls, d: Decoding, tokenizer: Tokenizer, ends_by_itself: bool = False, plan: bool = True
    ) -> "TokenSampler":
        goes_on = (x[:1].isalnum() or x[:1] == "\ufffd" for x in tokenizer.tokens)
        return cls(
            temperature=float(d.temperature) or None,
            plan_temperature=float(d.plan_temperature) or None,
            first_temperature=float(d.first_temperature) or None,
            top_p=float(d.top_p) if d.top_p < 1 else None,
            latent_temperature=float(d.latent_temperature),
            min_tokens=d.min_tokens,
            max_tokens=d.max_tokens,
            ends_by_itself=ends_by_itself,
            bias=LogitBias.of(d, tokenizer),
            is_word=np.array([*map(is_word, tokenizer.tokens)]),
            starts_word=None if tokenizer.vocabulary else ~np.fromiter(goes_on, bool),
            top_k=d.top_k,
            block_ngrams=d.block_ngrams,
            beam_size=d.beam_size,
            drafts=d.best_of,
            plan=plan,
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
        """A keyword is no punctuation, and no word that the plan or the story holds."""
        changes: dict[str, Any] = {"temperature": self.plan_temperature, "first_temperature": None}
        changes |= {"top_p": None, "top_k": 0, "beam_size": 1, "coupled": False, "block_ngrams": 1}
        bias = self.bias and self.bias.for_keywords()
        return dataclasses.replace(self, **changes, bias=bias, allowed=self.is_word)

    def restrict(
        self, logits: Float[Array, "B V"], story: Int[Array, "B W"], may_end: Bool[Array, " B"]
    ) -> Float[Array, "B V"]:
        logits = _words_only(logits, may_end)
        logits = logits if self.allowed is None else jnp.where(self.allowed, logits, -jnp.inf)
        if not self.block_ngrams:
            return logits
        is_word = jnp.asarray(self.is_word)
        if self.starts_word is None:
            return _block_repeats(logits, story, story, is_word, self.block_ngrams)
        return _block_repeated_words(
            logits, story, jnp.asarray(self.starts_word), is_word, self.block_ngrams
        )


def fold_in(keys: Key[Array, " B"], numbers: Int[Array, " B"] | int) -> Key[Array, " B"]:
    return jax.vmap(jax.random.fold_in)(keys, jnp.broadcast_to(numbers, keys.shape))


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
    best = logits.max(1, keepdims=True)
    if temperature is None:  # Two plain reductions are much faster on a CPU than `argmax`.
        word = jnp.where(logits == best, jnp.arange(logits.shape[1]), logits.shape[1]).min(1)
    else:
        logits = (logits - best) / temperature
        if 0 < top_k < logits.shape[1]:
            least = lax.top_k(logits, top_k)[0].min(1, keepdims=True)
            logits = jnp.where(logits < least, -jnp.inf, logits)
        word = _draw(logits if top_p is None else _keep_nucleus(logits, top_p), keys)
    return jnp.where(jnp.isfinite(best[:, 0]), word, EOS)  # Every word may be blocked.


def _draw(logits: Float[Array, "B V"], keys: Key[Array, " B"]) -> Int[Array, " B"]:
    """A block of words and then one of its words, which needs far less noise than one draw does."""
    logits = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _BLOCK)), constant_values=-jnp.inf)
    blocks, draw = logits.reshape(len(logits), -1, _BLOCK), jax.vmap(jax.random.categorical)
    block = draw(keys, jnp.log(jnp.exp(blocks).sum(2)))
    return block * _BLOCK + draw(fold_in(keys, 2), blocks[jnp.arange(len(blocks)), block])


def _block_repeats(
    logits: Float[Array, "B V"],
    words: Int[Array, "B W"],
    firsts: Int[Array, "B W"],
    is_word: Bool[Array, " V"],
    n: int,
) -> Float[Array, "B V"]:
    """Bans the first token of each word that would complete an n-gram that `words` holds.

    Punctuation is never banned, or a sentence would lose its stop.
    """
    repeats, length = is_word[firsts], (firsts != PAD).sum(1, keepdims=True)
    for back in range(1, n):
        recent = jnp.take_along_axis(words, jnp.maximum(length - back, 0), 1)
        repeats &= jnp.pad(words, ((0, 0), (back, 0)))[:, :-back] == recent
    return logits.at[jnp.arange(len(words))[:, None], jnp.where(repeats, firsts, PAD)].set(-jnp.inf)


def _block_repeated_words(
    logits: Float[Array, "B V"],
    story: Int[Array, "B W"],
    starts_word: Bool[Array, " V"],
    is_word: Bool[Array, " V"],
    n: int,
) -> Float[Array, "B V"]:
    """The same where a word may have several tokens, and with no misspelling as the price.

    No later token of a word is banned, and what a banned word loses goes to other words, so it is
    no likelier that the last word grows.
    """
    starts, empty = starts_word[story] & (story != PAD), jnp.zeros_like(story)
    at = jnp.arange(len(story))[:, None], jnp.maximum(starts.cumsum(1) - 1, 0)
    hashes = empty.at[at].add(jnp.where(starts, story, story * 1_000_003))
    left = _block_repeats(logits, hashes, empty.at[at].add(story * starts), is_word, n)
    before, after = (
        jax.nn.logsumexp(x, 1, keepdims=True, where=starts_word) for x in (logits, left)
    )
    return jnp.where(starts_word & (after > NEVER / 2), left + (before - after), left)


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
