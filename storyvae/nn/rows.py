"""Working on some of a batch's rows, and putting the result back."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Int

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


def _is_in_place(x: PyTree) -> bool:
    return isinstance(x, InPlace)
