"""The compiled train step.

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

from storyvae.models.build import Model, init_params, with_zipf_biases
from storyvae.models.forcing import Dropout, Stories
from storyvae.models.loss import LossSums, loss_sums
from storyvae.nn.softmax import Shortlist, draw_shortlist
from storyvae.runtime import devices
from storyvae.spec import AnySpec, TrainSpec
from storyvae.training.schedules import Schedules
from storyvae.types import EOS, Params, PyTree

_INIT, _NOISE, _SHORTLIST, VALIDATION, _DROPOUT = range(5)
_OPTIMIZERS = {"adam": optax.scale_by_adam(), "nesterov": optax.trace(0.99, nesterov=True)}


class TrainState(NamedTuple):
    step: Int[Array, ""]  # Steps taken, bad ones included.
    bad_steps: Int[Array, ""]  # Steps that were not finite, and so changed no weight.
    params: Params
    optimizer: PyTree


class Batch(NamedTuple):
    """One device's stories for the steps of a dispatch."""

    stories: Stories  # With the step as second axis.
    rows: Int[Array, " B"]  # Places in the whole batch.
    steps: Int[Array, " B"]  # How many of the steps to take. The same in every row.
    stop: Bool[Array, " B"]  # This host was asked to stop. Every host learns it from the metrics.


TrainStep: TypeAlias = Callable[
    [TrainState, Batch], tuple[TrainState, dict[str, Float[Array, " steps"]], Bool[Array, ""]]
]


def _key(seed: int, stream: int, step: Array | int = 0) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), step)


def story_keys(seed: int, stream: int, step: Array | int, rows: Int[Array, " B"]) -> PRNGKeyArray:
    return jax.vmap(jax.random.fold_in, (None, 0))(_key(seed, stream, step), rows)


def latent_noise(keys: PRNGKeyArray, stories: Stories, spec: AnySpec) -> Float[Array, "B S Z"]:
    shape = stories.lines.shape[1], spec.latent_size
    return jax.vmap(lambda key: jax.random.normal(key, shape))(keys)


def initial_state(model: AnySpec, spec: TrainSpec) -> TrainState:
    params, zero = init_params(model, _key(spec.seed, _INIT)), jnp.zeros((), jnp.int32)
    if spec.zipf_bias:
        params = with_zipf_biases(params)
    return TrainState(zero, zero.copy(), params, jax.jit(_OPTIMIZERS[spec.optimizer].init)(params))


def _shortlist(stories: Stories, step: Array, words: int, spec: TrainSpec) -> Shortlist:
    """One shortlist for the whole batch, however it is split."""
    seen = jnp.zeros(words, jnp.int32).at[stories.title].set(1).at[stories.lines].set(1)
    seen = lax.pmax(seen, devices.AXIS)
    return draw_shortlist(_key(spec.seed, _SHORTLIST, step), seen > 0, spec.negatives)


def _gradient(
    model: Model, schedules: Schedules, state: TrainState, stories: Stories, rows: Array
) -> tuple[Params, LossSums]:
    """The gradient of the loss per sentence, and the loss's sums, over every device."""
    spec, words = schedules.spec, model.spec.vocab_size
    shortlist = _shortlist(stories, state.step, words, spec) if spec.negatives else None
    sentences = lax.psum((stories.lines == EOS).sum(), devices.AXIS)

    def share(params: Params, stories: Stories, rows: Array) -> tuple[Array, LossSums]:
        noise = latent_noise(story_keys(spec.seed, _NOISE, state.step, rows), stories, model.spec)
        keys = story_keys(spec.seed, _DROPOUT, state.step, rows)
        dropout = Dropout(keys, spec.word_dropout, spec.dropout)
        sums = loss_sums(model, params, stories, noise, shortlist, dropout, spec.free_bits)
        return sums.total(schedules.kl_weight(state.step), spec.bag_weight) / sentences, sums

    def part(some: tuple[Stories, Array]) -> tuple[Params, LossSums]:
        return jax.grad(share, has_aux=True)(state.params, *some)

    if spec.accumulate == 1:
        total = part((stories, rows))
    else:
        parts = jax.tree.map(lambda x: jnp.stack(jnp.split(x, spec.accumulate)), (stories, rows))
        nothing = LossSums(*jnp.zeros(len(LossSums._fields)))
        zeros = jax.tree.map(jnp.zeros_like, state.params), nothing
        total, _ = lax.scan(
            lambda sum_, x: (jax.tree.map(jnp.add, sum_, part(x)), None), zeros, parts
        )
    return lax.psum(total, devices.AXIS) if jax.device_count() > 1 else total


def _update(
    model: Model, schedules: Schedules, state: TrainState, batch: Batch, k: Int[Array, ""]
) -> tuple[TrainState, dict[str, Array]]:
    spec, wanted = schedules.spec, k < batch.steps[0]
    stories = jax.tree.map(lambda x: x[:, k], batch.stories)
    gradient, sums = _gradient(model, schedules, state, stories, batch.rows)
    kl_weight, rate = schedules.kl_weight(state.step), schedules.learning_rate(state.step)
    loss = sums.total(kl_weight, spec.bag_weight) / sums.sentences
    norm = jnp.sqrt(sum(jnp.vdot(g, g) for g in jax.tree.leaves(gradient)))
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)

    clipped = jax.tree.map(lambda g: g * jnp.minimum(1, spec.clip_norm / norm), gradient)
    direction, optimizer = _OPTIMIZERS[spec.optimizer].update(clipped, state.optimizer)
    params = jax.tree.map(lambda p, d: p - rate * d, state.params, direction)
    kept = jax.tree.map(
        lambda new, old: jnp.where(finite & wanted, new, old),
        (params, optimizer),
        (state.params, state.optimizer),
    )
    state = TrainState(state.step + wanted, state.bad_steps + (wanted & ~finite), *kept)
    return state, {
        "loss": loss,
        "reconstruction": sums.reconstruction / sums.sentences,
        "kl": sums.kl / sums.sentences,
        "bag_of_words": sums.bag / sums.sentences,
        "plan": sums.plan / sums.sentences,
        "kl_weight": kl_weight,
        "learning_rate": rate,
        "gradient_norm": norm,
        "bad_steps": state.bad_steps,
    }


def make_train_step(model: Model, spec: TrainSpec, planned_steps: int = 0) -> TrainStep:
    """Compiles (state, batch) -> (state, each step's metrics, whether any host wants to stop)."""
    schedules = Schedules(spec, planned_steps or spec.steps)

    def dispatch(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array], Array]:
        def step(state: TrainState, k: Array) -> tuple[TrainState, dict[str, Array]]:
            return _update(model, schedules, state, batch, k)

        if (steps := batch.stories.title.shape[1]) == 1:
            state, metrics = step(state, jnp.asarray(0))
            metrics = jax.tree.map(lambda x: x[None], metrics)
        else:
            state, metrics = lax.scan(step, state, jnp.arange(steps))
        return state, metrics, lax.psum(batch.stop.sum(), devices.AXIS) > 0

    return devices.data_parallel(dispatch, same_result=True, donate=True)
