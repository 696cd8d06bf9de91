"""The compiled train step.

No random key is carried: a story's noise depends on (seed, step, row in the whole
batch), so the update is the same on any number of devices and after any restart.

Shapes follow the corpus's longest line, so no token is dropped. The devices meet once a step, to
sum the gradient together with the metrics.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray

from storyvae.models.batch import StoryBatch
from storyvae.models.interface import Network, NetworkSpec
from storyvae.models.loss import LossSums, loss_sums
from storyvae.models.registry import init_params
from storyvae.nn.dropout import Dropout
from storyvae.nn.softmax import sample_candidates
from storyvae.runtime import devices
from storyvae.spec.training import TrainSpec
from storyvae.training.optimizer import apply_gradient, init_optimizer
from storyvae.training.schedules import Schedules
from storyvae.types import Params, PyTree

_INIT, _NOISE, _CANDIDATES, VALIDATION, _DROPOUT = range(5)


class TrainState(NamedTuple):
    step: Int[Array, ""]  # Steps taken, bad ones included.
    bad_steps: Int[Array, ""]  # Steps that were not finite, and so changed no weight.
    params: Params
    optimizer: PyTree
    frozen: Params | None = None  # Passed through each step, and never saved.
    seed: Array | np.int32 = np.int32(0)  # Likewise. As data, all seeds share a compiled step.

    @property
    def all_params(self) -> Params:
        return self.params | (self.frozen or {})

    def trees(self, optimizer: str) -> dict[str, PyTree]:
        """As a checkpoint holds it: the weights apart, so that they load alone."""
        rest = {"step": self.step, "bad_steps": self.bad_steps, optimizer: self.optimizer._asdict()}
        return {"params": self.params, "optimizer": rest}

    def with_trees(self, trees: dict[str, PyTree], optimizer: str) -> "TrainState":
        rest = trees["optimizer"]
        moments = type(self.optimizer)(**rest[optimizer])
        return TrainState(rest["step"], rest["bad_steps"], trees["params"], moments)


class Batch(NamedTuple):
    """One device's stories for the steps of a dispatch."""

    stories: StoryBatch  # With the step as second axis.
    rows: Int[Array, " B"]  # Indices in the whole batch.
    steps: Int[Array, " B"]  # How many of the steps to take. The same in every row.
    stop: Bool[Array, " B"]  # This host was asked to stop. Every host learns it from the metrics.
    in_batch: Bool[Array, "steps V"] | None = None  # Each whole batch's words, for the candidates.


TrainStep: TypeAlias = Callable[
    [TrainState, Batch], tuple[TrainState, dict[str, Float[Array, " steps"]], Bool[Array, ""]]
]


def _key(seed: ArrayLike, stream: int, step: Array | int = 0) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), step)


def story_keys(
    seed: ArrayLike, stream: int, step: Array | int, rows: Int[Array, " B"]
) -> Key[Array, " B"]:
    return jax.vmap(jax.random.fold_in, (None, 0))(_key(seed, stream, step), rows)


def posterior_noise(
    keys: Key[Array, " B"], stories: StoryBatch, spec: NetworkSpec
) -> Float[Array, "B S Z"]:
    shape = stories.lines.shape[1], spec.traits.latent_size
    return jax.vmap(lambda key: jax.random.normal(key, shape))(keys)


def initial_state(model: NetworkSpec, spec: TrainSpec) -> TrainState:
    params = _with_zipf_biases(init_params(model, _key(spec.seed, _INIT)))
    zero, seed = jnp.zeros((), jnp.int32), np.int32(spec.seed)
    return TrainState(zero, zero.copy(), params, init_optimizer(spec, params), seed=seed)


def _with_zipf_biases(params: Params) -> Params:
    """Each output layer starts at Zipf's law over the ids, which are in order of frequency.

    From zero, a decoder may saturate its state to express those frequencies, and stall there.
    """
    flat = traverse_util.flatten_dict(params)
    for path, bias in flat.items():
        if path[-1] in ("output_bias", "plan_bias", "bag_bias"):
            flat[path] = -jnp.log(jnp.arange(1, len(bias) + 1, dtype=bias.dtype))
    return traverse_util.unflatten_dict(flat)


def _gradient(
    model: Network, schedules: Schedules, state: TrainState, batch: Batch, k: Int[Array, ""]
) -> tuple[Params, LossSums]:
    """The gradient of the summed loss of this device's stories, and the loss's sums."""
    spec, candidates = schedules.spec, None
    stories, rows = jax.tree.map(lambda x: x[:, k], batch.stories), batch.rows
    if batch.in_batch is not None:
        key = _key(state.seed, _CANDIDATES, state.step)
        candidates = sample_candidates(key, batch.in_batch[k], spec.negatives)

    def share(params: Params, stories: StoryBatch, rows: Array) -> tuple[Array, LossSums]:
        noise = posterior_noise(
            story_keys(state.seed, _NOISE, state.step, rows), stories, model.spec
        )
        keys = story_keys(state.seed, _DROPOUT, state.step, rows)
        dropout = Dropout(keys, spec.word_dropout, spec.dropout)
        params = params | (state.frozen or {})
        sums = loss_sums(model, params, stories, noise, candidates, dropout, spec.free_bits)
        return sums.total(schedules.kl_weight(state.step), spec.bag_weight), sums

    def part(some: tuple[StoryBatch, Array]) -> tuple[Params, LossSums]:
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
    return total


def _update(
    model: Network, schedules: Schedules, state: TrainState, batch: Batch, k: Int[Array, ""]
) -> tuple[TrainState, dict[str, Array]]:
    spec, wanted = schedules.spec, k < batch.steps[0]
    totals = *_gradient(model, schedules, state, batch, k), batch.stop.sum(dtype=jnp.float32)
    gradient, sums, stops = lax.psum(totals, devices.AXIS) if jax.device_count() > 1 else totals
    kl_weight, rate = schedules.kl_weight(state.step), schedules.learning_rate(state.step)
    loss = sums.total(kl_weight, spec.bag_weight) / sums.sentences
    params, optimizer, norm = apply_gradient(
        spec, rate, gradient, state.params, state.optimizer, sums.sentences
    )
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    kept = jax.tree.map(
        lambda new, old: jnp.where(finite & wanted, new, old),
        (params, optimizer),
        (state.params, state.optimizer),
    )
    step, bad_steps = state.step + wanted, state.bad_steps + (wanted & ~finite)
    state = state._replace(step=step, bad_steps=bad_steps, params=kept[0], optimizer=kept[1])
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
        "stops": stops,
    }


def make_train_step(model: Network, spec: TrainSpec, planned_steps: int = 0) -> TrainStep:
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
        stops = metrics.pop("stops")
        return state, metrics, stops.any()

    return devices.data_parallel(dispatch, same_result=True, donate=True)
