"""The compiled train and validation steps.

Randomness is addressed, not threaded: a story's noise depends on (seed, step, row in the whole
batch), so the update is the same on any number of devices and after any restart.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from storyvae.models.loss import LossSums, loss_sums
from storyvae.models.writer import Writer, init_params
from storyvae.nn.softmax import Shortlist, draw_shortlist
from storyvae.runtime import devices
from storyvae.spec import ModelSpec, TrainSpec
from storyvae.training import schedules
from storyvae.types import PAD, Params, PyTree

_INIT, _NOISE, _SHORTLIST, _VALIDATION = range(4)
_ADAM = optax.scale_by_adam()


class TrainState(NamedTuple):
    step: Int[Array, ""]  # Steps taken, bad ones included.
    bad_steps: Int[Array, ""]  # Steps that were not finite, and so changed no weight.
    params: Params
    adam: PyTree


class Batch(NamedTuple):
    """One device's stories for the K steps of a dispatch."""

    lines: Int[Array, "B K L T"]
    rows: Int[Array, " B"]  # Places in the whole batch.
    steps: Int[Array, " B"]  # How many of the K to take. The same in every row.
    stop: Bool[Array, " B"]  # This host was asked to stop. Every host learns it from the metrics.


TrainStep: TypeAlias = Callable[
    [TrainState, Batch], tuple[TrainState, dict[str, Float[Array, " K"]], Bool[Array, ""]]
]


def _key(seed: int, stream: int, step: Array | int = 0) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), step)


def _noise(
    key: PRNGKeyArray, rows: Int[Array, " B"], sentences: int, size: int
) -> Float[Array, "B S Z"]:
    return jax.vmap(lambda row: jax.random.normal(jax.random.fold_in(key, row), (sentences, size)))(
        rows
    )


def initial_state(model: ModelSpec, seed: int) -> TrainState:
    params = init_params(model, _key(seed, _INIT))
    zero = jnp.zeros((), jnp.int32)
    return TrainState(zero, zero.copy(), params, jax.jit(_ADAM.init)(params))


def _shortlist(lines: Int[Array, "B L T"], step: Array, words: int, spec: TrainSpec) -> Shortlist:
    """One shortlist for the whole batch, however it is split."""
    seen = lax.pmax(jnp.zeros(words, jnp.int32).at[lines].set(1), devices.AXIS)
    return draw_shortlist(_key(spec.seed, _SHORTLIST, step), seen > 0, spec.negatives)


def _gradient(
    writer: Writer, spec: TrainSpec, state: TrainState, lines: Array, rows: Array
) -> tuple[Params, LossSums]:
    """The gradient of the loss per sentence, and the loss's sums, over every device."""
    noise = _noise(
        _key(spec.seed, _NOISE, state.step), rows, lines.shape[1] - 1, writer.spec.latent_size
    )
    shortlist = (
        _shortlist(lines, state.step, writer.spec.vocab_size, spec) if spec.negatives else None
    )
    sentences = lax.psum((lines[:, 1:, 0] != PAD).sum(), devices.AXIS)

    def share(params: Params, lines: Array, noise: Array) -> tuple[Array, LossSums]:
        sums = loss_sums(writer, params, lines, noise, shortlist)
        return sums.total(schedules.kl_weight(state.step, spec), spec.bag_weight) / sentences, sums

    def part(stories: tuple[Array, Array]) -> tuple[Params, LossSums]:
        return jax.grad(share, has_aux=True)(state.params, *stories)

    if spec.accumulate == 1:
        total = part((lines, noise))
    else:
        parts = jax.tree.map(lambda x: jnp.stack(jnp.split(x, spec.accumulate)), (lines, noise))
        zeros = (
            jax.tree.map(jnp.zeros_like, state.params),
            LossSums(*jnp.zeros(len(LossSums._fields))),
        )
        total, _ = lax.scan(
            lambda sum_, x: (jax.tree.map(jnp.add, sum_, part(x)), None), zeros, parts
        )
    return lax.psum(total, devices.AXIS) if jax.device_count() > 1 else total


def _update(
    writer: Writer, spec: TrainSpec, state: TrainState, lines: Array, rows: Array, wanted: Array
) -> tuple[TrainState, dict[str, Array]]:
    gradient, sums = _gradient(writer, spec, state, lines, rows)
    kl_weight, rate = (
        schedules.kl_weight(state.step, spec),
        schedules.learning_rate(state.step, spec),
    )
    loss = sums.total(kl_weight, spec.bag_weight) / sums.sentences
    norm = jnp.sqrt(sum(jnp.vdot(g, g) for g in jax.tree.leaves(gradient)))
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)

    clipped = jax.tree.map(lambda g: g * jnp.minimum(1, spec.clip_norm / norm), gradient)
    direction, adam = _ADAM.update(clipped, state.adam)
    params = jax.tree.map(lambda p, d: p - rate * d, state.params, direction)
    params, adam = jax.tree.map(
        lambda new, old: jnp.where(finite & wanted, new, old),
        (params, adam),
        (state.params, state.adam),
    )
    state = TrainState(state.step + wanted, state.bad_steps + (wanted & ~finite), params, adam)
    return state, {
        "loss": loss,
        "reconstruction": sums.reconstruction / sums.sentences,
        "kl": sums.kl / sums.sentences,
        "bag_of_words": sums.bag / sums.sentences,
        "kl_weight": kl_weight,
        "learning_rate": rate,
        "gradient_norm": norm,
        "bad_steps": state.bad_steps,
    }


def make_train_step(writer: Writer, spec: TrainSpec) -> TrainStep:
    """Compiles (state, batch) -> (state, each step's metrics, whether any host wants to stop)."""

    def dispatch(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array], Array]:
        def step(state: TrainState, k: Array) -> tuple[TrainState, dict[str, Array]]:
            return _update(writer, spec, state, batch.lines[:, k], batch.rows, k < batch.steps[0])

        if batch.lines.shape[1] == 1:
            state, metrics = step(state, jnp.asarray(0))
            metrics = jax.tree.map(lambda x: x[None], metrics)
        else:
            state, metrics = lax.scan(step, state, jnp.arange(batch.lines.shape[1]))
        return state, metrics, lax.psum(batch.stop.sum(), devices.AXIS) > 0

    return devices.data_parallel(dispatch, same_result=True, donate=True)


def make_validation_step(writer: Writer) -> Callable[[Params, PyTree], LossSums]:
    """Compiles (params, (lines, rows)) -> sums, with the full softmax and fixed noise."""

    def step(params: Params, batch: tuple[Int[Array, "B L T"], Int[Array, " B"]]) -> LossSums:
        lines, rows = batch
        noise = _noise(_key(0, _VALIDATION), rows, lines.shape[1] - 1, writer.spec.latent_size)
        return lax.psum(loss_sums(writer, params, lines, noise), devices.AXIS)

    return devices.data_parallel(step, same_result=True)
