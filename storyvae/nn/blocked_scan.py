"""A recurrence for a CPU, which skips the padding without changing a shape.

It sorts the rows by length, cuts them into groups, and steps each group only as far as its longest
row. One group at one time step is a block.

JAX cannot differentiate a loop whose length is data, so this has its own backward pass, which
knows nothing of the cell. It keeps only each block's state and the result of each `Product`,
replays the cheap arithmetic between them, and forms the weight gradients from several blocks at
once, where a matrix product is efficient.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from storyvae.nn.cells import Cell, Matrices, run_cell, split_cell
from storyvae.nn.linear import Product, contract, storage_type, stored
from storyvae.types import PyTree

_ROWS_PER_WEIGHT_GRADIENT = 512


class _Schedule(NamedTuple):
    rows: Int[Array, "G R"]  # Longest first. The last group is filled with an index out of range.
    lengths: Int[Array, "G R"]
    first_block: Int[Array, " G"]


def _schedule(lengths: Int[Array, " N"], groups: int) -> _Schedule:
    lengths = jnp.pad(lengths, (0, -len(lengths) % groups))
    rows = jnp.argsort(-lengths, stable=True).reshape(groups, -1)
    steps = lengths[rows[:, 0]]
    return _Schedule(rows, lengths[rows], jnp.cumsum(steps) - steps)


def _take(tree: PyTree, *index: Array) -> PyTree:
    return jax.tree.map(lambda x: x.at[index].get(mode="clip"), tree)


def _put(tree: PyTree, values: PyTree, *index: Array) -> PyTree:
    def put(x: Array, value: Array) -> Array:
        if jnp.ndim(index[0]) == 0:
            return lax.dynamic_update_index_in_dim(x, value.astype(x.dtype), index[0], 0)
        return x.at[index].set(value, mode="drop", unique_indices=True)

    return jax.tree.map(put, tree, values)


@jax.custom_vjp
def _replay(x: Array, product: Product, result: Array) -> Array:
    """`product(x)`, already known. The gradient of `result` is that of the product's output."""
    return result


_replay.defvjp(
    lambda x, product, result: (result, product),
    lambda product, dy: (contract("no,io->ni", dy, product.kernel, product.precision), None, dy),
)


def _forward(
    groups: int, cell: Cell, state: Array, inputs: Array, context: PyTree, lengths: Array
) -> tuple[Array, PyTree]:
    schedule = _schedule(lengths, groups)
    products, others, _ = split_cell(cell)
    products = [product.rounded() for product in products]
    shape = groups * inputs.shape[1], schedule.rows.shape[1]

    def run_group(carry: PyTree, group: _Schedule) -> tuple[PyTree, None]:
        group_context = _take(context, group.rows)

        def run_block(t: Array, carry: PyTree) -> PyTree:
            before, states, tape = carry
            x = _take(inputs, group.rows, t)
            after, (_, results) = run_cell(
                cell, lambda i, x: products[i](x), others, before, x, group_context
            )
            states = _put(states, jnp.where(t < group.lengths[:, None], after, 0), group.rows, t)
            results = [stored(y, p.precision) for y, p in zip(results, products, strict=True)]
            return after, states, _put(tape, results, group.first_block + t)

        start = _take(state, group.rows), *carry
        return lax.fori_loop(0, group.lengths[0], run_block, start)[1:], None

    tape = [
        lax.empty((*shape, p.kernel.shape[1]), jnp.dtype(storage_type(p.precision)))
        for p in products
    ]
    states = jnp.zeros((*inputs.shape[:2], state.shape[1]))
    (states, tape), _ = lax.scan(run_group, (states, tape), schedule)
    return states, (cell, state, inputs, context, schedule, states, tape)


class _Pending(NamedTuple):
    """Some blocks' inputs and output gradients of one product, not yet in its kernel's gradient."""

    inputs: Shaped[Array, "I slots R"]  # Transposed, as a CPU's bfloat16 kernel needs them.
    gradients: Shaped[Array, "slots R O"]

    @classmethod
    def empty(cls, product: Product, slots: int, rows: int) -> "_Pending":
        (inputs, outputs), kind = product.kernel.shape, storage_type(product.precision)
        return cls(jnp.zeros((inputs, slots, rows), kind), jnp.zeros((slots, rows, outputs), kind))

    def with_block(self, slot: Array, x: Array, dy: Array, precision: str) -> "_Pending":
        return _Pending(
            lax.dynamic_update_index_in_dim(self.inputs, stored(x, precision).T, slot, 1),
            lax.dynamic_update_index_in_dim(self.gradients, stored(dy, precision), slot, 0),
        )

    def kernel_gradient(self, precision: str) -> Float[Array, "I O"]:
        x, dy = lax.collapse(self.inputs, 1), lax.collapse(self.gradients, 0, 2)
        return contract("in,no->io", x.view(precision), dy.view(precision), precision)


class _Gradients(NamedTuple):
    kernels: Matrices
    others: list[Array]
    inputs: Array
    pending: list[_Pending]


def _backward(groups: int, saved: PyTree, d_states: Array) -> PyTree:
    cell, state, inputs, context, schedule, states, tape = saved
    products, others, join = split_cell(cell)
    kernels, products = [p.kernel for p in products], [p.rounded() for p in products]
    rows = schedule.rows.shape[1]
    slots = max(1, min(_ROWS_PER_WEIGHT_GRADIENT // rows, inputs.shape[1]))

    def rerun(others: list[Array], results: Matrices, *arguments: PyTree) -> PyTree:
        return run_cell(cell, lambda i, x: _replay(x, products[i], results[i]), others, *arguments)

    def accumulate(kernels: Matrices, pending: list[_Pending]) -> Matrices:
        pairs = zip(pending, products, strict=True)
        return _add(kernels, [some.kernel_gradient(product.precision) for some, product in pairs])

    def run_group(carry: PyTree, group: _Schedule) -> tuple[PyTree, None]:
        first, group_context = _take((state, context), group.rows)

        def run_block(steps_done: Array, carry: PyTree) -> PyTree:
            d_after, d_context, total = carry
            t = group.lengths[0] - 1 - steps_done
            block = group.first_block + t
            before = jnp.where(t == 0, first, _take(states, group.rows, t - 1))
            d_after += jnp.where(t < group.lengths[:, None], _take(d_states, group.rows, t), 0)
            results = [
                y.view(product.precision).astype(jnp.float32)
                for y, product in zip(_take(tape, block), products, strict=True)
            ]
            arguments = others, results, before, _take(inputs, group.rows, t), group_context
            _, pull, (xs, _) = jax.vjp(rerun, *arguments, has_aux=True)
            d_others, dys, d_before, d_x, d_block_context = pull(d_after)

            # Buffer this block's inputs and output gradients. Blocks count down, so the buffer is
            # complete at slot 0, and is then added to the kernels' gradients. The while loop is an
            # "if": it runs at most once, and updates in place where `lax.cond` would copy.
            pending = [
                some.with_block(block % slots, x, dy, product.precision)
                for some, x, dy, product in zip(total.pending, xs, dys, products, strict=True)
            ]
            _, kernels = lax.while_loop(
                lambda loop: loop[0],
                lambda loop: (~loop[0], accumulate(loop[1], _after(pending, loop[1]))),
                (block % slots == 0, total.kernels),
            )
            d_inputs = _put(total.inputs, d_x, group.rows, t)
            total = _Gradients(kernels, _add(total.others, d_others), d_inputs, pending)
            return d_before, _add(d_context, d_block_context), total

        d_rows, total = carry
        start = *_zeros((first, group_context)), total
        d_first, d_context, total = lax.fori_loop(0, group.lengths[0], run_block, start)
        return (_put(d_rows, (d_first, d_context), group.rows), total), None

    pending = [_Pending.empty(product, slots, rows) for product in products]
    start = (
        _zeros((state, context)),
        _Gradients(_zeros(kernels), _zeros(others), _zeros(inputs), pending),
    )
    ((d_state, d_context), total), _ = lax.scan(run_group, start, schedule, reverse=True)
    d_products = [Product(d, p.precision) for d, p in zip(total.kernels, products, strict=True)]
    return join(d_products, total.others), d_state, total.inputs, d_context, None


def _after(value: PyTree, to: PyTree) -> PyTree:
    """Stops the compiler from moving work on `value` out of the loop that carries `to`."""
    return lax.optimization_barrier((value, to))[0]


def _zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)


def _add(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, a, b)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def blocked_scan(
    groups: int, cell: Cell, state: Array, inputs: Array, context: PyTree, lengths: Array
) -> Array:
    return _forward(groups, cell, state, inputs, context, lengths)[0]


blocked_scan.defvjp(_forward, _backward)
