"""The learning rate and the KL weight, as pure functions of the number of steps taken."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from storyvae.spec.training import TrainSpec


class Schedules(NamedTuple):
    """A run made longer than first planned keeps its rising ramps, and moves only its decay."""

    spec: TrainSpec
    planned_steps: int

    def kl_weight(self, step: Int[Array, ""]) -> Float[Array, ""]:
        """Rises from 0 to 1 at the start of each cycle (Fu et al. 2019). One cycle is linear."""
        period = self._span / self.spec.kl_cycles
        cycle = jnp.minimum(step * self.spec.kl_cycles // self._span, self.spec.kl_cycles - 1)
        return _ramp(step - cycle * period, self.spec.kl_anneal_fraction * period)

    def learning_rate(self, step: Int[Array, ""]) -> Float[Array, ""]:
        """Linear warm-up, a plateau, then linear decay towards zero."""
        rising = _ramp(step + 1, self.spec.warmup_fraction * self._span)
        falling = _ramp(self.spec.steps - step, self.spec.decay_fraction * self.spec.steps)
        return self.spec.learning_rate * jnp.minimum(rising, falling)

    @property
    def _span(self) -> int:
        return min(self.planned_steps, self.spec.steps)


def _ramp(done: Array, length: float) -> Float[Array, ""]:
    """Rises linearly from 0 to 1. With no length it is 1 throughout."""
    return jnp.clip(done / length, 0.0, 1.0) if length else jnp.ones(())
