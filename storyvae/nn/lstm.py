"""The LSTM, for the planners."""

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from storyvae.nn.linear import Product, uniform_init


@struct.dataclass
class LstmCell:
    """One LSTM step in one product. The state is the output joined with the memory."""

    gates: Product
    bias: Float[Array, "*N gates"]

    def __call__(
        self, state: Float[Array, "N C"], x: Float[Array, "N I"], context: None = None
    ) -> Float[Array, "N C"]:
        output, memory = jnp.split(state, 2, -1)
        gates = self.gates(jnp.concatenate([x, output], -1)) + self.bias
        input_gate, forget_gate, output_gate, candidate = jnp.split(gates, 4, -1)
        memory = nn.sigmoid(forget_gate) * memory + nn.sigmoid(input_gate) * jnp.tanh(candidate)
        return jnp.concatenate([nn.sigmoid(output_gate) * jnp.tanh(memory), memory], -1)


class Lstm(nn.Module):
    """Holds the weights of an `LstmCell`."""

    input_size: int
    size: int
    precision: str

    @nn.compact
    def __call__(self) -> LstmCell:
        kernel = self.param("gates", uniform_init, (self.input_size + self.size, 4 * self.size))
        return LstmCell(
            Product(kernel, self.precision), self.param("bias", nn.zeros, (4 * self.size,))
        )
