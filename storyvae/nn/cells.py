"""A recurrent cell as the scans see it: a pytree whose matrix products they may take over."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
from jaxtyping import Array, Float

from storyvae.nn.linear import Product
from storyvae.types import PyTree

# A pytree of weights, called as cell(state, input, context) -> state. It uses each `Product` once.
# Its other weights may be given with a leading axis of rows.
Cell: TypeAlias = PyTree
Matrices: TypeAlias = list[Float[Array, "..."]]  # One for each `Product` of a cell.


def split_cell(cell: Cell) -> tuple[list[Product], list[Array], Callable[[list, list], Cell]]:
    """A cell's products, its other weights, and the function that rebuilds it from new ones."""
    leaves, structure = jax.tree.flatten(cell, is_leaf=lambda x: isinstance(x, Product))
    is_product = [isinstance(leaf, Product) for leaf in leaves]

    def join(products: list, others: list) -> Cell:
        sources = iter(others), iter(products)
        return jax.tree.unflatten(structure, [next(sources[flag]) for flag in is_product])

    products = [leaf for leaf in leaves if isinstance(leaf, Product)]
    return products, [leaf for leaf in leaves if not isinstance(leaf, Product)], join


def run_cell(
    cell: Cell,
    apply_product: Callable[[int, Array], Array],
    others: list[Array],
    *arguments: PyTree,
) -> tuple[Array, tuple[Matrices, Matrices]]:
    """One step, with `apply_product(i, x)` for product i. Also returns their inputs and outputs."""
    products, _, join = split_cell(cell)
    seen: dict[int, tuple[Array, Array]] = {}

    def watched(i: int, x: Array) -> Array:
        assert i not in seen, "A cell may use each Product once a step."
        seen[i] = x, apply_product(i, x)
        return seen[i][1]

    indices = range(len(products))
    state = join([functools.partial(watched, i) for i in indices], others)(*arguments)
    return state, ([seen[i][0] for i in indices], [seen[i][1] for i in indices])
