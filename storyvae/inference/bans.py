"""Banned phrases. They are matched letter by letter, so no other tokenisation gets past them.

A rule bans a token after the letters with which it would complete a phrase.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt8

from storyvae.text.phrases import folded
from storyvae.text.tokenizers.interface import Tokenizer
from storyvae.types import EOS, PAD, UNK

_REACH, _TOKEN_LETTERS, _FEWEST_RULES = 64, 24, 64
_SPACE = ord(" ")


class Bans(NamedTuple):
    """Each row's rules."""

    tokens: Int[Array, "B N"]
    after: UInt8[Array, "B N K"]  # The letters that the story ends with. A 0 matches any.

    @classmethod
    def of(cls, tokenizer: Tokenizer, each: Sequence[Sequence[str]], rows: int) -> "Bans | None":
        if not any(each):
            return None
        rules = [[x for phrase in phrases for x in _rules(tokenizer, phrase)] for phrases in each]
        size = max(_FEWEST_RULES, 1 << max(map(len, rules)).bit_length())
        tokens, after = np.zeros((rows, size), np.int32), np.zeros((rows, size, _REACH), np.uint8)
        for i, own in enumerate(rules):
            for j, (token, letters) in enumerate(own):
                tokens[i, j], after[i, j] = token, _codes(letters, _REACH)
        return cls(tokens, after)  # type: ignore[arg-type]

    def banned(self, story: Int[Array, "B W"], letters: UInt8[Array, "V L"]) -> Bool[Array, "B V"]:
        """The tokens that may not come next. `letters` is `letters_of` the tokenizer."""
        rows, places = jnp.arange(len(story))[:, None], jnp.arange(-2 * _REACH, 0)
        places += (story != PAD).sum(1, keepdims=True)
        text = letters[jnp.where(places < 0, PAD, story[rows, places])].reshape(len(story), -1)
        text = text.at[:, 0].set(_SPACE)
        # Padding goes, and so does a space that follows a space.
        latest = lax.cummax(jnp.where(text > 0, jnp.arange(text.shape[1]), 0), 1)
        before = jnp.pad(text[rows, latest], ((0, 0), (1, 0)))[:, :-1]
        kept = (text > 0) & ((text != _SPACE) | (before != _SPACE))
        to_end = lax.cumsum(kept.astype(int), 1, reverse=True)
        at = jnp.where(kept & (to_end <= _REACH), _REACH - to_end, _REACH)
        end = jnp.zeros((len(story), _REACH), text.dtype).at[rows, at].set(text, mode="drop")
        applies = ((self.after == 0) | (self.after == end[:, None])).all(2)
        none = jnp.zeros((len(story), len(letters)), bool)
        return none.at[rows, jnp.where(applies, self.tokens, PAD)].set(True)


@functools.lru_cache(maxsize=4)
def letters_of(tokenizer: Tokenizer) -> UInt8[np.ndarray, "V L"]:
    return np.array([_codes(x, _TOKEN_LETTERS) for x in _spellings(tokenizer)], np.uint8)


def _codes(text: str, width: int) -> list[int]:
    """Of the last letters. Those beyond ASCII share codes, which can only ban more."""
    codes = [min(ord(x), 128 + ord(x) % 128) for x in text[-width:]]
    return [0] * (width - len(codes)) + codes


@functools.lru_cache(maxsize=4)
def _spellings(tokenizer: Tokenizer) -> list[str]:
    texts = tokenizer.tokens
    if tokenizer.vocabulary:  # As each reads alone, so that "n't" is "not".
        texts = [f" {tokenizer.decode([i])}" for i in range(len(texts))]
    return [folded(x) if i > EOS else "" for i, x in enumerate(texts)]


@functools.lru_cache(maxsize=4096)
def _rules(tokenizer: Tokenizer, phrase: str) -> list[tuple[int, str]]:
    spellings, forms = _spellings(tokenizer), {phrase}
    if tokenizer.vocabulary and UNK not in (ids := tokenizer.encode(phrase)):
        forms.add("".join(spellings[i] for i in ids))
    rules = [x for form in sorted(forms) for x in _completions(spellings, folded(f" {form} "))]
    if not folded(phrase).isascii():  # Its letters could also be written a byte at a time.
        rules += [(i, "") for i, text in enumerate(tokenizer.tokens) if "\ufffd" in text]
    return rules


def _completions(spellings: Sequence[str], phrase: str) -> Iterator[tuple[int, str]]:
    """`phrase` has a space at each end. A token that ends with it counts as ending its word."""
    for token, text in ((i, f"{x} ") for i, x in enumerate(spellings) if phrase[-2] in x):
        if phrase in text:
            yield token, ""
        elif phrase[-2:] in text:
            for at in range(1, len(phrase) - 1):
                if (text.lstrip() if phrase[at - 1] == " " else text).startswith(phrase[at:]):
                    yield token, phrase[:at]
