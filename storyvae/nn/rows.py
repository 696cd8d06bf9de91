"""Working on some of a batch's rows, and putting the result back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from storyvae.types import PyTree


class InPlace(NamedTuple):
    """Arrays that are too large to copy. They stay whole, and are told which rows are meant."""

    arrays: PyTree
    rows: Int[Array, " R"] | None = None  # None: all, in order.


def take_rows(tree: PyTree, rows: Int[Array, " R"]) -> PyTree:
    def take(x: PyTree) -> PyTree:
        return x._replace(rows=rows) if _is_in_place(x) else x[rows]

    return jax.tree.map(take, tree, is_leaf=_is_in_place)


def put_rows(tree: PyTree, rows: Int[Array, " R"], part: PyTree) -> PyTree:
    def put(x: PyTree, new: PyTree) -> PyTree:
        return InPlace(new.arrays) if _is_in_place(x) else x.at[rows].set(new)

    return jax.tree.map(put, tree, part, is_leaf=_is_in_place)


def without_arrays(tree: PyTree) -> PyTree:
    """All of it that is cheap to keep a copy of."""
    return jax.tree.map(
        lambda x: InPlace(None) if _is_in_place(x) else x, tree, is_leaf=_is_in_place
    )


def either(flags: Bool[Array, " B"], flagged: PyTree, others: PyTree) -> PyTree:
    """Each row from one of two trees. Arrays that stay in place are the second's."""

    def choose(a: PyTree, b: PyTree) -> PyTree:
        return b if _is_in_place(b) else jnp.where(flags, a.T, b.T).T

    return jax.tree.map(choose, flagged, others, is_leaf=_is_in_place)


def _is_in_place(x: PyTree) -> bool:
    return isinstance(x, InPlace)
