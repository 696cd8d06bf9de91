"""The optimiser: clipping, an Optax transformation, then the learning rate."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from storyvae.spec.training import TrainSpec
from storyvae.types import Params, PyTree

_TRANSFORMS = {"adam": optax.scale_by_adam(), "nesterov": optax.trace(0.99, nesterov=True)}


def init_optimizer(spec: TrainSpec, params: Params) -> PyTree:
    return jax.jit(_TRANSFORMS[spec.optimizer].init)(params)


def apply_gradient(
    spec: TrainSpec,
    rate: Float[Array, ""],
    gradient: Params,
    params: Params,
    state: PyTree,
    sentences: Float[Array, ""],
) -> tuple[Params, PyTree, Float[Array, ""]]:
    """The new weights and state, and the gradient's norm before clipping.

    The gradient is that of a sum over so many sentences, and the loss is their mean.
    """
    leaves = [g.ravel() for g in jax.tree.leaves(gradient)]
    if jax.default_backend() != "cpu":  # One kernel, in place of two for each weight.
        leaves = [jnp.concatenate(leaves)]
    norm = jnp.sqrt(sum(jnp.vdot(g, g) for g in leaves)) / sentences
    scale = jnp.minimum(1, spec.clip_norm / norm) / sentences
    clipped = jax.tree.map(lambda g: g * scale, gradient)
    direction, state = _TRANSFORMS[spec.optimizer].update(clipped, state)
    return jax.tree.map(lambda p, d: p - rate * d, params, direction), state, norm
