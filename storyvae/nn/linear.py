"""Matrix products at a chosen precision, and the linear layers built on them."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from storyvae.nn.quantization import Quantized

INIT_RANGE = 0.08
_FEW_ROWS = 128


def uniform_init(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Both papers' initialiser."""
    return jax.random.uniform(key, shape, jnp.float32, -INIT_RANGE, INIT_RANGE)


def look_up(
    table: Float[Array, "V E"] | Quantized, ids: Int[Array, "..."]
) -> Float[Array, "... E"]:
    if isinstance(table, Quantized):
        return table.rows(ids)
    return jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)


def contract(
    pattern: str, a: Float[Array, "..."], b: Float[Array, "..."], precision: str
) -> Float[Array, "..."]:
    """An einsum whose operands are rounded to `precision` and whose result is float32."""
    a, b = a.astype(precision), b.astype(precision)
    return jnp.einsum(pattern, a, b, preferred_element_type=jnp.float32)


def storage_type(precision: str) -> str:
    """For an array that a loop slices or updates. XLA would widen a whole bfloat16 one on a CPU."""
    return "uint16" if precision == "bfloat16" else precision


def stored(x: Float[Array, "..."], precision: str) -> Array:
    """Rounded, as `storage_type`. `.view(precision)` gives the numbers back."""
    return x.astype(precision).view(storage_type(precision))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def matmul(
    x: Float[Array, "N I"], kernel: Float[Array, "_ _"], precision: str, axes: str = "io"
) -> Float[Array, "N O"]:
    """`x @ kernel`, or with axes "oi" `x @ kernel.T`.

    Unlike plain autodiff, it keeps `precision` in the backward products too.
    """
    rows = len(x)
    if rows > _FEW_ROWS or jax.default_backend() != "cpu":
        return contract(f"ni,{axes}->no", x, kernel, precision)
    if rows == 1 and precision == "bfloat16":  # A CPU's fast kernel needs two rows.
        x = jnp.tile(x, (2, 1))
    if axes == "io":
        return contract("ni,io->no", x, kernel, precision)[:rows]
    # A CPU repacks the right operand at every call, so the smaller one goes there. Without the
    # barrier, XLA would swap them back.
    operands = kernel.astype(precision), x.astype(precision)
    y = lax.dot_general(*operands, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
    return lax.optimization_barrier(y).T[:rows]


matmul.defvjp(
    lambda x, kernel, precision, axes: (matmul(x, kernel, precision, axes), (x, kernel)),
    lambda precision, axes, saved, dy: (
        contract(f"no,{axes}->ni", dy, saved[1], precision),
        contract(f"ni,no->{axes}", saved[0], dy, precision),
    ),
)


@struct.dataclass
class Product:
    """Multiplication by one weight matrix, as a value that can be carried into a loop."""

    kernel: Float[Array, "I O"]
    precision: str = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "... I"]) -> Float[Array, "... O"]:
        y = matmul(x.reshape(-1, x.shape[-1]), self.kernel, self.precision)
        return y.reshape(*x.shape[:-1], -1)

    def rounded(self) -> "Product":
        """The same product, which no longer rounds its kernel at each turn of a loop."""
        return Product(self.kernel.astype(self.precision), self.precision)


class Dense(nn.Module):
    """A linear layer over its inputs, joined."""

    size: int
    precision: str
    kernel_init: Callable[..., Array] = uniform_init

    @nn.compact
    def __call__(self, *inputs: Float[Array, "... _"]) -> Float[Array, "... O"]:
        x = jnp.concatenate(inputs, -1)
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.size))
        return Product(kernel, self.precision)(x) + self.param("bias", nn.zeros, (self.size,))
