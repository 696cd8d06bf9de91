"""A recurrence for an accelerator, where every loop has a fixed length and launches are the cost.

The rows are sorted by length, and time is cut into stages. Each stage steps only as many rows as
can be that long. A weight's gradient is one product for a whole stage, outside its loop.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from storyvae.nn.cells import Cell, Matrices, run_cell, split_cell
from storyvae.nn.linear import Product
from storyvae.types import PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LengthBounds:
    """Upper bounds on some rows of tokens, which are known when their program is compiled."""

    tokens: int
    longer: tuple[int, ...]  # The rows that are longer than each of `stage_starts`.


def stage_starts(width: int) -> list[int]:
    """0, 8, 12, 16, 24, 32, 48 and so on."""
    starts = (x << i for i in itertools.count() for x in (8, 12))
    return [0, *itertools.takewhile(lambda start: start + 4 <= width, starts)]


def staged_scan(
    cell: Cell,
    state: Float[Array, "N *cells H"],
    inputs: Float[Array, "N T *cells E"],
    context: PyTree,
    lengths: Int[Array, " N"],
    bounds: LengthBounds | None,
    unroll: int,
) -> Float[Array, "N T *cells H"]:
    """With no `bounds`, it is one stage of all the rows. The cell may be several, stacked."""
    (count, width), inputs = inputs.shape[:2], inputs.swapaxes(0, 1)
    unrolled = width <= unroll  # A long one would take many minutes to compile.
    if not bounds:
        states = _stage(unrolled, cell, state, inputs, context)
    else:
        order, stages = jnp.argsort(-lengths), []
        state = _take(state, order)
        spans = itertools.pairwise([*stage_starts(width), width])
        for (start, end), rows in zip(spans, bounds.longer, strict=True):
            own = _take(inputs[start:end], order[:rows], 1), _take(context, order[:rows])
            stage = _stage(unrolled, cell, state[:rows], *own)
            stages.append(
                jnp.pad(stage, [(0, 0), (0, count - stage.shape[1]), *[(0, 0)] * (stage.ndim - 2)])
            )
            state = stage[-1]
        states = _take(jnp.concatenate(stages), jnp.argsort(order), 1)
    is_real = jnp.expand_dims(jnp.arange(width) < lengths[:, None], range(2, states.ndim))
    return jnp.where(is_real, states.swapaxes(0, 1), 0)


def _take(tree: PyTree, rows: Int[Array, " R"], axis: int = 0) -> PyTree:
    return jax.tree.map(lambda x: jnp.take(x, rows, axis, mode="clip", unique_indices=True), tree)


def _scan(
    unrolled: bool,
    cell: Cell,
    others: list[Array],
    offsets: Matrices,
    state: Array,
    inputs: Array,
    context: PyTree,
) -> tuple[Float[Array, "T R ..."], Matrices]:
    """Also gives each product's inputs. The `offsets` are zeros, for its outputs' gradients."""
    products = split_cell(cell)[0]

    def times(i: int, x: Array) -> Array:
        return _product("r...i,...io->r...o", x, products[i].kernel, products[i].precision)

    def step(state: Array, own: PyTree) -> tuple[Array, tuple[Array, Matrices]]:
        x, others, offsets = own
        arguments = others, state, x, context
        state, (xs, _) = run_cell(cell, lambda i, x: times(i, x) + offsets[i], *arguments)
        return state, (state, xs)

    return lax.scan(step, state, (inputs, others, offsets), unroll=unrolled)[1]


def _product(pattern: str, a: Array, b: Array, precision: str) -> Array:
    """For bfloat16, the device rounds the operands itself: a TPU to that, and a GPU to TF32.

    Given bfloat16 operands, a GPU would launch a kernel to pad each to a multiple of 8.
    """
    return jnp.einsum(pattern, a, b, precision="default" if precision == "bfloat16" else None)


def _arguments(cell: Cell, state: Array, inputs: Array, context: PyTree) -> tuple[PyTree, ...]:
    """Each step and row gets a copy of the small weights, so their gradient is summed only once."""
    products, others, _ = split_cell(cell)
    others = [jnp.broadcast_to(x, (*inputs.shape[:2], *x.shape)) for x in others]
    offsets = [
        jnp.zeros((*inputs.shape[:2], *x.kernel.shape[:-2], x.kernel.shape[-1])) for x in products
    ]
    return others, offsets, state, inputs, context


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _stage(
    unrolled: bool, cell: Cell, state: Array, inputs: Float[Array, "T R ..."], context: PyTree
) -> Float[Array, "T R ..."]:
    return _scan(unrolled, cell, *_arguments(cell, state, inputs, context))[0]


def _forward(unrolled: bool, cell: Cell, *arguments: PyTree) -> tuple[Array, PyTree]:
    scan = functools.partial(_scan, unrolled, cell)
    states, pull, xs = jax.vjp(scan, *_arguments(cell, *arguments), has_aux=True)
    return states, (cell, pull, xs)


def _backward(unrolled: bool, saved: PyTree, d_states: Array) -> PyTree:
    cell, pull, xs = saved
    (products, _, join), (d_others, dys, *d_arguments) = split_cell(cell), pull(d_states)
    d_products = [
        Product(_product("tr...i,tr...o->...io", x, dy, product.precision), product.precision)
        for x, dy, product in zip(xs, dys, products, strict=True)
    ]
    # Without the barrier, XLA would sum each step's share apart.
    d_others = [x.sum((0, 1)) for x in lax.optimization_barrier(d_others)]
    return join(d_products, d_others), *d_arguments


_stage.defvjp(_forward, _backward)
