"""The GRU and the bidirectional encoder."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from storyvae.nn.linear import Product, uniform_init
from storyvae.nn.recurrence import scan_rows
from storyvae.nn.staged_scan import LengthBounds, staged_scan
from storyvae.spec.execution import Execution


@struct.dataclass
class GruCell:
    """One GRU step in two products. The reset gate acts after the state's product, as in cuDNN."""

    from_input: Product
    from_state: Product
    bias: Float[Array, "*N gates"]
    candidate_bias: Float[Array, "*N H"]

    def __call__(self, state: Float[Array, "N H"], x: Float[Array, "N I"]) -> Float[Array, "N H"]:
        return _advance(state, self.from_input(x) + self.bias, self.from_state, self.candidate_bias)


def _advance(
    state: Array, from_input: Array, from_state: Callable[[Array], Array], candidate_bias: Array
) -> Array:
    x_reset, x_update, x_candidate = jnp.split(from_input, 3, -1)
    h_reset, h_update, h_candidate = jnp.split(from_state(state), 3, -1)
    reset, update = nn.sigmoid(x_reset + h_reset), nn.sigmoid(x_update + h_update)
    candidate = jnp.tanh(x_candidate + reset * (h_candidate + candidate_bias))
    return update * state + (1 - update) * candidate


class Gru(nn.Module):
    """Holds the weights of a `GruCell`."""

    input_size: int
    size: int
    precision: str

    @nn.compact
    def __call__(self) -> GruCell:
        gates = 3 * self.size
        return GruCell(
            Product(self.param("input", uniform_init, (self.input_size, gates)), self.precision),
            Product(self.param("state", uniform_init, (self.size, gates)), self.precision),
            self.param("bias", nn.zeros, (gates,)),
            self.param("candidate_bias", nn.zeros, (self.size,)),
        )


@struct.dataclass
class _BothWays:
    """Two cells side by side, so that one loop runs both directions."""

    forward: GruCell
    backward: GruCell

    def __call__(
        self, state: Float[Array, "N C"], x: Float[Array, "N I"], context: None
    ) -> Float[Array, "N C"]:
        states, xs = jnp.split(state, 2, -1), jnp.split(x, 2, -1)
        return jnp.concatenate(
            [self.forward(states[0], xs[0]), self.backward(states[1], xs[1])], -1
        )


@struct.dataclass
class _Stacked:
    """Both directions in one product. Their inputs are projected beforehand, outside the loop."""

    from_state: Product
    candidate_bias: Float[Array, "*N 2 H"]

    def __call__(
        self, state: Float[Array, "N 2 H"], gates: Float[Array, "N 2 gates"], context: None
    ) -> Float[Array, "N 2 H"]:
        return _advance(state, gates, self.from_state, self.candidate_bias)


@jax.custom_vjp
def _reverse(x: Float[Array, "N T D"], lengths: Int[Array, " N"]) -> Float[Array, "N T D"]:
    """Reverses each row's real part. It is its own transpose, so the gradient needs no scatter."""
    t = jnp.arange(x.shape[1])
    source = jnp.where(t < lengths[:, None], lengths[:, None] - 1 - t, t)
    return x.at[jnp.arange(len(x))[:, None], source].get(mode="promise_in_bounds")


_reverse.defvjp(
    lambda x, lengths: (_reverse(x, lengths), lengths),
    lambda lengths, dy: (_reverse(dy, lengths), None),
)


class BiGru(nn.Module):
    """The bidirectional encoder."""

    size: int
    execution: Execution

    @nn.compact
    def __call__(
        self,
        vectors: Float[Array, "N T E"],
        lengths: Int[Array, " N"],
        bounds: LengthBounds | None = None,
    ) -> tuple[Float[Array, "N T C"], Float[Array, "N C"]]:
        """Each token's state and each row's summary: both directions' last states, or zero."""
        shape = vectors.shape[-1], self.size, self.execution.precision
        cells = Gru(*shape, name="forward")(), Gru(*shape, name="backward")()
        inputs, start = (
            (vectors, _reverse(vectors, lengths)),
            jnp.zeros((len(vectors), 2, self.size)),
        )
        if self.execution.block_rows:  # It would be no gain to project the padding too.
            sides = _BothWays(*cells), start.reshape(len(start), -1), jnp.concatenate(inputs, -1)
            states = scan_rows(*sides, None, lengths, self.execution)
        else:
            gates = [cell.from_input(x) + cell.bias for cell, x in zip(cells, inputs, strict=True)]
            both = jax.tree.map(lambda *x: jnp.stack(x), *cells)
            stacked = _Stacked(both.from_state, both.candidate_bias), start, jnp.stack(gates, 2)
            states = lax.collapse(
                staged_scan(*stacked, None, lengths, bounds, self.execution.unroll), 2
            )
        summary = states[jnp.arange(len(states)), jnp.maximum(lengths - 1, 0)]
        forward, backward = jnp.split(states, 2, -1)
        return jnp.concatenate([forward, _reverse(backward, lengths)], -1), summary
