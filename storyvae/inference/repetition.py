"""Keeping a story from repeating itself: a ban on repeated n-grams, and the DRY penalty."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from storyvae.nn.softmax import NEVER
from storyvae.types import PAD

# DRY starts after so many repeated words, grows by this factor, and looks back so many tokens.
_DRY_WORDS, _DRY_BASE, _DRY_REACH = 2, 1.75, 16


def dry_penalties(
    story: Int[Array, "B W"], begins_word: Bool[Array, " V"], multiplier: float
) -> Float[Array, "B V"]:
    """For each word that would lengthen a repeated run. It grows with the run's length."""
    rows, length = jnp.arange(len(story))[:, None], (story != PAD).sum(1, keepdims=True)
    backs = jnp.arange(1, _DRY_REACH + 1)
    recent = jnp.where(length >= backs, story[rows, length - backs], -1)[:, None]
    places = jnp.arange(story.shape[1])[:, None] - backs
    differs = (story[:, places] != recent) | (places < 0)
    matched = jnp.where(differs, backs, _DRY_REACH + 1).min(2, keepdims=True) > backs
    words = (matched & begins_word[recent]).sum(2) - _DRY_WORDS
    each = jnp.where((words >= 0) & begins_word[story], multiplier * _DRY_BASE**words, 0)
    return jnp.zeros((len(story), len(begins_word))).at[rows, story].max(each)


def keeping_word_ends(
    logits: Float[Array, "B V"], lowered: Float[Array, "B V"], starts_word: Bool[Array, " V"]
) -> Float[Array, "B V"]:
    """Gives what a word has lost to the other words, so that the last one is no likelier to grow.

    Otherwise a penalty is dodged by a misspelling.
    """
    before, after = (
        jax.nn.logsumexp(x, 1, keepdims=True, where=starts_word) for x in (logits, lowered)
    )
    return jnp.where(starts_word & (after > NEVER / 2), lowered + (before - after), lowered)


def block_repeats(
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


def as_words(
    story: Int[Array, "B W"], starts_word: Bool[Array, " V"]
) -> tuple[Int[Array, "B W"], Int[Array, "B W"]]:
    """Where a word may have several tokens: a hash of each word, and its first token."""
    starts, empty = starts_word[story] & (story != PAD), jnp.zeros_like(story)
    at = jnp.arange(len(story))[:, None], jnp.maximum(starts.cumsum(1) - 1, 0)
    hashes = empty.at[at].add(jnp.where(starts, story, story * 1_000_003))
    return hashes, empty.at[at].add(story * starts)
