"""The learning rate and the KL weight, as pure functions of the number of steps taken."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from storyvae.spec import TrainSpec


def extended(spec: TrainSpec, planned_steps: int) -> TrainSpec:
    """For a run made longer than first planned: its rising ramps keep their length in steps."""
    share = min(1, planned_steps / spec.steps)
    return dataclasses.replace(
        spec,
        warmup_fraction=share * spec.warmup_fraction,
        kl_anneal_fraction=share * spec.kl_anneal_fraction,
    )


def _ramp(done: Int[Array, ""], fraction: float, spec: TrainSpec) -> Float[Array, ""]:
    """Rises linearly from 0 to 1 over a fraction of the run. A fraction of 0 is 1 throughout."""
    return jnp.minimum(done / (fraction * spec.steps), 1.0) if fraction else jnp.ones(())


def kl_weight(step: Int[Array, ""], spec: TrainSpec) -> Float[Array, ""]:
    return _ramp(step, spec.kl_anneal_fraction, spec)


def learning_rate(step: Int[Array, ""], spec: TrainSpec) -> Float[Array, ""]:
    """Linear warm-up, a plateau, then linear decay towards zero."""
    rising = _ramp(step + 1, spec.warmup_fraction, spec)
    falling = _ramp(spec.steps - step, spec.decay_fraction, spec)
    return spec.learning_rate * jnp.minimum(rising, falling)
