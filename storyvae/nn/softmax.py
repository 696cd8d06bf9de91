"""The output layer and its cross-entropy, in memory that does not grow with tokens x words.

The tiled path scores only real rows, a chunk of rows by a tile of words at a time, and forms the
gradient in the same pass, so the logits of a batch never exist at once.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from storyvae.nn.linear import contract, matmul, storage_type, stored
from storyvae.nn.quantization import Quantized
from storyvae.spec.execution import Execution
from storyvae.types import PAD, PyTree

NEVER = -1e30  # Stands for the log of 0.
_SCORED_ROWS = 128

OutputRows: TypeAlias = tuple[Float[Array, "N H"], Float[Array, " N"] | None]  # States and copies.


class OutputLayer(NamedTuple):
    table: Float[Array, "V H"] | Any  # A frozen one may be `Quantized`.
    bias: Float[Array, " V"]

    def logits(self, states: Float[Array, "N H"], precision: str) -> Float[Array, "N V"]:
        return matmul(states, self.table, precision, "oi") + self.bias


class FrozenOutputLayer(OutputLayer):
    """One whose own gradient is not wanted, which spares a third of the products."""

    def logits(self, states: Float[Array, "N H"], precision: str) -> Float[Array, "N V"]:
        if isinstance(self.table, Quantized):
            return self.table.times(Quantized.of(states)) + self.bias
        return super().logits(states, precision)


class SampledCandidates(NamedTuple):
    """The words that a sampled softmax scores: the first `size` of `words`."""

    words: Int[Array, " V"]  # A permutation of the vocabulary.
    places: Int[Array, " V"]  # Its inverse.
    log_weights: Float[Array, " V"]  # Minus the log of the chance of being listed.
    size: Int[Array, ""]


def sample_candidates(
    key: PRNGKeyArray, in_batch: Bool[Array, " V"], negatives: int
) -> SampledCandidates:
    """The batch's words, and up to about `negatives` others, drawn by Zipf's law over the ids.

    Weighting each by its inverse chance makes the softmax's denominator an unbiased estimate.
    """
    zipf = jnp.where(in_batch, 0, 1 / (jnp.arange(len(in_batch)) + 1.0))
    chance = jnp.where(in_batch, 1, jnp.minimum(1, negatives * zipf / zipf.sum()))
    listed = jax.random.uniform(key, chance.shape) < chance
    words, places = _true_first(listed)
    return SampledCandidates(
        words, places, jnp.where(listed, -jnp.log(chance), NEVER), listed.sum()
    )


def cross_entropy(
    layer: OutputLayer,
    states: Float[Array, "N H"],
    targets: Int[Array, "N K"],
    execution: Execution,
    candidates: SampledCandidates | None = None,
    copies: Float[Array, " N"] | None = None,
    most: int | None = None,
) -> Float[Array, ""]:
    """Minus the summed log-probability that each row gives its targets. PAD is no target.

    `copies` is the log of what a pointer adds to the probability of each row's one target.
    At `most` so many rows have a target.
    """
    words = None
    if candidates is not None:
        layer = layer._replace(bias=layer.bias + candidates.log_weights)
        layer = _permute(layer, candidates.words, candidates.places)
        targets, words = jnp.where(targets == PAD, -1, candidates.places[targets]), candidates.size
    else:
        targets = jnp.where(targets == PAD, -1, targets)
    if not execution.softmax_rows:
        scores = jax.nn.log_softmax(layer.logits(states, execution.precision))
        scores = jnp.take_along_axis(scores, targets, 1)
        scores = scores if copies is None else jnp.logaddexp(scores, copies[:, None])
        return -jnp.sum(scores, where=targets >= 0)
    rows = states, copies
    if execution.static_shapes:
        order, words = _true_first((targets >= 0).any(1))[0][:most], None
        rows, targets = jax.tree.map(
            lambda x: x.at[order].get(unique_indices=True), (rows, targets)
        )
    return _tiled(execution, layer, rows, targets, words)


def log_probabilities(
    layer: OutputLayer, states: Float[Array, "N H"], targets: Int[Array, " N"], precision: str
) -> Float[Array, " N"]:
    """Of each target, under the full softmax, and 0 for PAD. It has no gradient."""
    order, _ = _true_first(targets != PAD)
    size = min(_SCORED_ROWS, max(len(states) // 2, 1))

    def score(i: Array, scores: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(order, i * size, size)
        logits = layer.logits(states[rows], precision)
        own = logits[jnp.arange(size), targets[rows]]
        return scores.at[rows].set(own - jax.nn.logsumexp(logits, 1))

    scores = lax.fori_loop(0, -(-(targets != PAD).sum() // size), score, jnp.zeros(len(states)))
    return jnp.where(targets == PAD, 0, scores)


def _true_first(flags: Bool[Array, " N"]) -> tuple[Int[Array, " N"], Int[Array, " N"]]:
    """The stable order that puts true flags first, and its inverse."""
    trues, index = jnp.cumsum(flags), jnp.arange(len(flags))
    places = jnp.where(flags, trues - 1, trues[-1] + index - trues)
    return jnp.zeros_like(places).at[places].set(index, unique_indices=True), places


@jax.custom_vjp
def _permute(tree: PyTree, order: Int[Array, " N"], inverse: Int[Array, " N"]) -> PyTree:
    """Reorders rows. Knowing the inverse spares the gradient a scatter."""
    return jax.tree.map(lambda x: x.at[order].get(mode="promise_in_bounds"), tree)


_permute.defvjp(
    lambda tree, order, inverse: (_permute(tree, order, inverse), (inverse, order)),
    lambda saved, d_tree: (_permute(d_tree, *saved), None, None),
)


def _score_chunk(
    execution: Execution,
    layer: OutputLayer,  # Already rounded.
    words: Int[Array, ""] | None,  # How many to score, if not all.
    rows: OutputRows,
    targets: Int[Array, "R K"],
    d_layer: OutputLayer | None,
) -> tuple[Float[Array, ""], OutputRows, OutputLayer | None]:
    """The loss of some rows, their gradient, and `d_layer` with their share added."""
    (states, copies), precision = rows, execution.precision
    product = functools.partial(contract, precision=precision)
    vocab_size = len(layer.bias)
    most_tiles = -(-vocab_size // execution.softmax_words)
    width = -(-vocab_size // most_tiles)
    tiles = most_tiles if words is None else -(-words // width)

    def tile_of(whole: OutputLayer, i: Array) -> OutputLayer:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i * width, width), whole)

    def exponentiate(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        exps, peaks, sums = carry
        tile = tile_of(layer, i)
        # The last tile is shifted back to fit, and must not count its first words again.
        fresh = jnp.minimum(i * width, vocab_size - width) + jnp.arange(width) >= i * width
        logits = product("rh,vh->rv", states, tile.table) + jnp.where(fresh, tile.bias, NEVER)
        peak = logits.max(1)
        exp = jnp.exp(logits - peak[:, None])
        exps = lax.dynamic_update_index_in_dim(exps, stored(exp, precision), i, 0)
        return exps, peaks.at[i].set(peak), sums.at[i].set(exp.sum(1))

    shape = most_tiles, len(states)
    exps = lax.empty((*shape, width), jnp.dtype(storage_type(precision)))
    start = exps, jnp.full(shape, NEVER), jnp.zeros(shape)
    exps, peaks, sums = lax.fori_loop(0, tiles, exponentiate, start)
    log_normalisers = jax.nn.logsumexp(peaks, 0, b=sums)

    mask = (targets >= 0).astype(jnp.float32)
    counts = mask.sum(1)
    pull = jnp.einsum("rk,rkh->rh", mask, layer.table[targets])
    nats = counts * log_normalisers - (pull * states).sum(1) - (mask * layer.bias[targets]).sum(1)
    d_copies = None
    if copies is not None:  # The softmax's gradient shrinks to its share of the probability.
        copied = counts * jax.nn.sigmoid(nats + copies)
        nats, d_copies = -counts * jnp.logaddexp(-nats, copies), -copied
        counts -= copied
        mask, pull = counts[:, None], counts[:, None] * pull

    def differentiate(i: Array, carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        d_states, d_layer = carry
        # The softmax is `scale * exp`. Scaling the narrow operands spares a pass over the wide one.
        exp = exps[i].view(precision)
        scale = (counts * jnp.exp(peaks[i] - log_normalisers))[:, None]
        d_states += scale * product("rv,vh->rh", exp, tile_of(layer, i).table)
        if d_layer is None:
            return d_states, None
        share = OutputLayer(product("rv,rh->vh", exp, scale * states), scale[:, 0] @ exp)
        return d_states, jax.tree.map(
            lambda whole, old, new: lax.dynamic_update_slice_in_dim(whole, old + new, i * width, 0),
            *(d_layer, tile_of(d_layer, i), share),
        )

    d_states, d_layer = lax.fori_loop(0, tiles, differentiate, (-pull, d_layer))
    if d_layer is None:
        return nats.sum(), (d_states, d_copies), None
    d_table = d_layer.table.at[targets].add(-mask[..., None] * states[:, None])
    d_layer = OutputLayer(d_table, d_layer.bias.at[targets].add(-mask))
    return nats.sum(), (d_states, d_copies), d_layer


def _tiled_forward(
    execution: Execution, layer: OutputLayer, rows: OutputRows, targets: Array, words: Array | None
) -> tuple[Array, tuple[OutputLayer | None, OutputRows]]:
    used = (targets >= 0).any(1)
    order, _ = _true_first(used)
    rounded = layer._replace(table=layer.table.astype(execution.precision))

    def run_chunk(size: int, first: Array | int, i: Array, carry: PyTree) -> PyTree:
        loss, d_layer, d_rows = carry
        at = order.at[first + i * size + jnp.arange(size)].get(mode="fill", fill_value=len(order))
        chunk = jax.tree.map(lambda x: x.at[at].get(mode="clip"), rows)
        own = targets.at[at].get(mode="fill", fill_value=-1)
        share, d_chunk, d_layer = _score_chunk(execution, rounded, words, chunk, own, d_layer)
        d_rows = jax.tree.map(lambda x, d: x.at[at].set(d, mode="drop"), d_rows, d_chunk)
        return loss + share, d_layer, d_rows

    trained = None if isinstance(layer, FrozenOutputLayer) else layer
    carry = jnp.zeros(()), *jax.tree.map(jnp.zeros_like, (trained, rows))
    size = min(execution.softmax_rows, len(targets))
    count: Array | int = used.sum()
    done: Array | int = 0
    if execution.static_shapes:  # Equal chunks, so that the last is not mostly padding.
        count = len(targets)
        size = -(-len(targets) // -(-len(targets) // size))
    elif size < len(targets):
        # Whole chunks first, then smaller ones, so that little is padding.
        chunks = count // size
        carry = lax.fori_loop(0, chunks, functools.partial(run_chunk, size, done), carry)
        size, done = max(size // 4, 1), chunks * size
    chunks = -((done - count) // size)
    loss, d_layer, d_rows = lax.fori_loop(
        0, chunks, functools.partial(run_chunk, size, done), carry
    )
    return loss, (d_layer, d_rows)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled(
    execution: Execution, layer: OutputLayer, rows: OutputRows, targets: Array, words: Array | None
) -> Array:
    return _tiled_forward(execution, layer, rows, targets, words)[0]


_tiled.defvjp(
    _tiled_forward,
    lambda execution, gradients, dy: (*jax.tree.map(lambda d: dy * d, gradients), None, None),
)
