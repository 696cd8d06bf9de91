"""The layers of a gated convolutional stack (Gehring et al. 2017). W is words a story."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from storyvae.nn.linear import Product

SQRT_HALF = math.sqrt(0.5)  # Keeps the variance of a sum of two.
GLU_GAIN = 4.0  # A half-open gate passes a quarter of the variance.


def scaled_init(gain: float, inputs: int) -> nn.initializers.Initializer:
    """Weights that multiply the variance of what passes through them by `gain`."""
    return nn.initializers.normal(math.sqrt(gain / inputs))


class Linear(nn.Module):
    """A linear layer that starts by keeping the variance, as a deep stack needs."""

    size: int
    precision: str
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: Float[Array, "... I"]) -> Float[Array, "... O"]:
        inputs = x.shape[-1]
        kernel = self.param("kernel", scaled_init(self.gain, inputs), (inputs, self.size))
        return Product(kernel, self.precision)(x) + self.param("bias", nn.zeros, (self.size,))


class GatedConvolution(nn.Module):
    """A convolution and its GLU, and the residual that goes round them. The caller pads."""

    size: int
    precision: str

    @nn.compact
    def __call__(
        self, x: Float[Array, "B W I"], padded: Float[Array, "B _ I"]
    ) -> tuple[Float[Array, "B W O"], Float[Array, "B W O"]]:
        """`padded` is `x` with one position fewer than the kernel's width added around it."""
        length = x.shape[1]
        shifted = [padded[:, i : i + length] for i in range(padded.shape[1] - length + 1)]
        convolve = Linear(2 * self.size, self.precision, GLU_GAIN, name="window")
        if x.shape[-1] != self.size:
            x = Linear(self.size, self.precision, name="residual")(x)
        return nn.glu(convolve(jnp.concatenate(shifted, -1))), x
