"""Runs a recurrent cell over rows of different lengths, in the way that suits the device."""

from jaxtyping import Array, Float, Int

from storyvae.nn.blocked_scan import blocked_scan
from storyvae.nn.cells import Cell
from storyvae.nn.staged_scan import LengthBounds, staged_scan
from storyvae.spec.execution import Execution
from storyvae.types import PyTree


def scan_rows(
    cell: Cell,
    state: Float[Array, "N H"],
    inputs: Float[Array, "N T E"],
    context: PyTree,
    lengths: Int[Array, " N"],
    execution: Execution,
    bounds: LengthBounds | None = None,
) -> Float[Array, "N T H"]:
    """The state after each input, and zero past a row's length. `context` has one entry a row."""
    if execution.block_rows:
        groups = -(-len(lengths) // execution.block_rows)
        return blocked_scan(groups, cell, state, inputs, context, lengths)
    return staged_scan(cell, state, inputs, context, lengths, bounds, execution.unroll)
