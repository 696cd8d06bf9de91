"""Choosing the next word from logits. It needs no model."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key, UInt8

from storyvae.inference.bans import Bans, letters_of
from storyvae.inference.logit_bias import LogitBias
from storyvae.inference.repetition import as_words, block_repeats, dry_penalties, keeping_word_ends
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
    dry: float | None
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
    letters: UInt8[np.ndarray, "V L"] | None = None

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
            dry=float(d.dry) or None,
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
        return dataclasses.replace(self, **changes, dry=None, bias=bias, allowed=self.is_word)

    def restrict(
        self, logits: Float[Array, "B V"], story: Int[Array, "B W"], may_end: Bool[Array, " B"]
    ) -> Float[Array, "B V"]:
        logits = _words_only(logits, may_end)
        logits = logits if self.allowed is None else jnp.where(self.allowed, logits, -jnp.inf)
        if not self.block_ngrams and self.dry is None:
            return logits
        is_word, lowered = jnp.asarray(self.is_word), logits
        starts = None if self.starts_word is None else jnp.asarray(self.starts_word)
        if self.dry is not None:
            lowered -= dry_penalties(
                story, is_word if starts is None else is_word & starts, self.dry
            )
        if self.block_ngrams:
            words = (story, story) if starts is None else as_words(story, starts)
            lowered = block_repeats(lowered, *words, is_word, self.block_ngrams)
        return lowered if starts is None else keeping_word_ends(logits, lowered, starts)

    def with_letters(self, tokenizer: Tokenizer) -> "TokenSampler":
        """Able to apply `Bans`."""
        return dataclasses.replace(self, letters=letters_of(tokenizer))

    def without(
        self, bans: Bans, logits: Float[Array, "B V"], story: Int[Array, "B W"], is_first: Array
    ) -> Float[Array, "B V"]:
        """A sentence's first token must start a word, as it is shown after a space."""
        lowered = jnp.where(bans.banned(story, jnp.asarray(self.letters)), -jnp.inf, logits)
        if self.starts_word is None:
            return lowered
        lowered = keeping_word_ends(logits, lowered, starts := jnp.asarray(self.starts_word))
        return jnp.where((is_first & bans.tokens.any(1))[:, None] & ~starts, -jnp.inf, lowered)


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
