"""Causal attention over whole sequences, in which G query heads share each head of keys.

A long sequence's queries go in blocks, each of which skips the keys after it. As in FlashAttention,
the backward pass computes the scores again, so no square array is kept.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from storyvae.nn.linear import contract
from storyvae.nn.softmax import NEVER

SAVED = "attention"  # The name of what a rematerialised layer should keep.
_BLOCK, _MOST_BLOCKS = 128, 6


def causal_attention(
    queries: Float[Array, "B W heads D"],
    keys: Float[Array, "B W kv_heads D"],
    values: Float[Array, "B W kv_heads D"],
) -> Float[Array, "B W heads D"]:
    rows, length, heads, size = keys.shape
    if length <= 2 * _BLOCK:
        return jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
    grouped = (queries * size**-0.5).reshape(rows, length, heads, -1, size)
    read = _in_blocks(*(x.swapaxes(1, 2) for x in (grouped, keys, values)))
    return read.swapaxes(1, 2).reshape(queries.shape)


def _blocks(length: int) -> Iterator[tuple[int, int]]:
    count = min(length // _BLOCK, _MOST_BLOCKS)
    return itertools.pairwise(length * i // count for i in range(count + 1))


def _rows(x: Float[Array, "B N W G D"], start: int, end: int) -> Float[Array, "B N R D"]:
    return x[:, :, start:end].reshape(*x.shape[:2], -1, x.shape[-1])


def _scores(queries: Array, keys: Array, start: int, end: int) -> Float[Array, "B N R end"]:
    own = _rows(queries, start, end), keys[:, :, :end]
    seen = jnp.arange(end) <= jnp.arange(start, end).repeat(queries.shape[3])[:, None]
    return jnp.where(seen, contract("bnrd,bnkd->bnrk", *own, keys.dtype.name), NEVER)


def _forward(queries: Array, keys: Array, values: Array) -> tuple[Array, tuple[Array, ...]]:
    reads, log_totals = [], []
    for start, end in _blocks(keys.shape[2]):
        scores = _scores(queries, keys, start, end)
        odds = jnp.exp(scores - (peak := scores.max(-1, keepdims=True)))
        total = odds.sum(-1, keepdims=True)
        reads.append(contract("bnrk,bnkd->bnrd", odds, values[:, :, :end], keys.dtype.name) / total)
        log_totals.append(peak + jnp.log(total))
    read, log_total = (
        checkpoint_name(jnp.concatenate(x, 2).reshape(*queries.shape[:-1], -1), SAVED)
        for x in (reads, log_totals)
    )
    return read, (queries, keys, values, read, log_total)


def _backward(saved: tuple[Array, ...], d_read: Array) -> tuple[Array, ...]:
    queries, keys, values, read, log_total = saved
    mean, kind = (d_read * read).sum(-1, keepdims=True), keys.dtype.name

    def summed_over_rows(narrow: Array, wide: Array) -> Float[Array, "B N D W"]:
        """The barrier keeps XLA from transposing the wide operand instead."""
        found = contract("bndr,bnrk->bndk", lax.optimization_barrier(narrow.mT), wide, kind)
        return jnp.pad(found, [(0, 0)] * 3 + [(0, keys.shape[2] - wide.shape[3])])

    d_queries, d_keys, d_values = [], jnp.zeros(keys.mT.shape), jnp.zeros(keys.mT.shape)
    for start, end in _blocks(keys.shape[2]):
        own, d_own = _rows(queries, start, end), _rows(d_read, start, end)
        weights = jnp.exp(_scores(queries, keys, start, end) - _rows(log_total, start, end))
        d_weights = contract("bnrd,bnkd->bnrk", d_own, values[:, :, :end], kind)
        d_scores = weights * (d_weights - _rows(mean, start, end))
        d_queries.append(contract("bnrk,bnkd->bnrd", d_scores, keys[:, :, :end], kind))
        d_keys += summed_over_rows(own, d_scores)
        d_values += summed_over_rows(d_own, weights)
    whole = jnp.concatenate(d_queries, 2).reshape(queries.shape), d_keys.mT, d_values.mT
    return tuple(x.astype(kind) for x in whole)


@jax.custom_vjp
def _in_blocks(
    queries: Float[Array, "B N W G D"],
    keys: Float[Array, "B N W D"],
    values: Float[Array, "B N W D"],
) -> Float[Array, "B N W G D"]:
    return _forward(queries, keys, values)[0]


_in_blocks.defvjp(_forward, _backward)
