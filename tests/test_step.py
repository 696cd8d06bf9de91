"""The compiled train step."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from storyvae.data.corpus import Split
from storyvae.models.registry import build, init_params
from storyvae.runtime import devices
from storyvae.spec.training import TrainSpec
from storyvae.training.schedules import Schedules
from storyvae.training.step import initial_state, make_train_step
from tests.helpers import (
    CONV,
    PLAIN,
    PRESETS,
    assert_trees_close,
    loader_of,
    random_params,
    random_stories,
    state_of,
)

TRAIN = TrainSpec(
    steps=8,
    batch_size=4,
    learning_rate=0.01,
    clip_norm=2,
    negatives=3,
    word_dropout=0.2,
    dropout=0.1,
)
SMALL = PRESETS["cont_cvae"]  # The step does not depend on the model, and this compiles quickly.
SPLIT = Split.pack(random_stories(0, [6, 3, 6, 5, 6, 2, 6], longest=4))


@functools.cache
def compiled(spec=TRAIN):
    return make_train_step(build(SMALL, PLAIN), spec)


@functools.cache
def start(spec=TRAIN):
    return state_of(random_params(SMALL, 0.3), spec)


def loader(model=SMALL, spec=TRAIN):
    return loader_of(SPLIT, model, spec)


def take(spec=TRAIN, state=None, steps=1, width=1):
    state = state or start(spec)
    batch = loader(spec=spec).training(int(state.step), steps, width)
    return jax.device_get(compiled(spec)(devices.replicate(state), batch)[:2])


def test_the_update_is_clipping_then_adam():
    state, metrics = take()
    clipped = jax.tree.map(
        lambda mean: 10 * mean, state.optimizer.mu
    )  # Adam's first mean is g / 10.
    assert metrics["gradient_norm"][0] > 2
    assert optax.tree.norm(clipped) == pytest.approx(2, rel=1e-4)
    adam = optax.adam(0.01)
    update, _ = jax.jit(adam.update)(clipped, jax.jit(adam.init)(start().params))
    assert_trees_close(state.params, jax.tree.map(np.add, start().params, update), atol=1e-6)


def test_the_logged_loss_is_the_sum_of_its_parts():
    _, m = take(state=take()[0])
    assert m["kl_weight"] == 0.5
    assert m["loss"] == pytest.approx(m["reconstruction"] + 0.5 * m["kl"] + m["bag_of_words"])


def test_the_states_seed_draws_the_noise_so_that_all_seeds_share_one_program():
    def program(seed):
        step = make_train_step(build(SMALL, PLAIN), dataclasses.replace(TRAIN, seed=seed))
        state = start()._replace(seed=np.int32(seed))
        return jax.jit(step).lower(state, loader().training(0)).as_text()

    assert program(0) == program(1)
    assert take(state=start()._replace(seed=np.int32(1)))[1]["loss"] != take()[1]["loss"]


def test_accumulating_gives_the_same_update():
    (whole, a), (parts, b) = take(), take(dataclasses.replace(TRAIN, accumulate=2))
    assert_trees_close((parts.optimizer.mu, b), (whole.optimizer.mu, a), rtol=1e-4, atol=1e-7)


def test_several_steps_a_dispatch_are_the_same_steps():
    one_by_one, last = take(state=take()[0])
    together, metrics = take(steps=2, width=3)
    assert_trees_close(together, one_by_one, atol=1e-5)
    assert metrics["loss"][1] == pytest.approx(last["loss"][0], rel=1e-5)


@pytest.mark.parametrize("poison", [np.nan, 1e30])
def test_a_non_finite_step_changes_nothing_and_is_counted(poison):
    before = jax.tree.map(np.array, take()[0])
    before.params["recognition"]["out"]["bias"][:] = poison
    after, metrics = take(state=before)
    jax.tree.map(
        np.testing.assert_array_equal,
        (after.params, after.optimizer),
        (before.params, before.optimizer),
    )
    assert (after.step, after.bad_steps, metrics["bad_steps"][0]) == (2, 1, 1)


def test_nesterovs_first_update_looks_one_step_ahead():
    spec = dataclasses.replace(TRAIN, optimizer="nesterov")
    clipped = jax.tree.map(lambda mean: 10 * mean, take()[0].optimizer.mu)
    expected = jax.tree.map(lambda p, g: p - 0.01 * 1.99 * g, start().params, clipped)
    assert_trees_close(take(spec)[0].params, expected, atol=1e-6)


def test_schedules():
    spec = TrainSpec(
        10, 1, learning_rate=1, warmup_fraction=0.2, decay_fraction=0.4, kl_anneal_fraction=0.4
    )

    def kl_weights(**changes):
        return Schedules(dataclasses.replace(spec, **changes), 10).kl_weight(np.arange(10))

    rates = Schedules(spec, 10).learning_rate(np.arange(10))
    np.testing.assert_allclose(rates, [0.5] + [1] * 6 + [0.75, 0.5, 0.25])
    np.testing.assert_allclose(kl_weights(), [0, 0.25, 0.5, 0.75] + [1] * 6)
    np.testing.assert_allclose(kl_weights(steps=100), kl_weights())
    np.testing.assert_allclose(kl_weights(kl_cycles=2), [0, 0.5, 1, 1, 1] * 2)
    np.testing.assert_allclose(kl_weights(kl_anneal_fraction=0), 1)


@pytest.mark.parametrize(("spec", "layers"), [(PRESETS["plan_cvae"], 3), (CONV, 1)])
def test_zipf_biases_start_each_output_layer_at_one_over_rank_and_change_nothing_else(spec, layers):
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(TRAIN.seed), 0), 0)
    plain, zipf = map(jax.tree.leaves, (init_params(spec, key), initial_state(spec, TRAIN).params))
    assert not any(x.weak_type for x in zipf)  # Or else the second step would compile again.
    changed = [new for old, new in zip(plain, zipf, strict=True) if (old != new).any()]
    ranks = np.tile(np.arange(1, spec.vocab_size + 1), (layers, 1))
    np.testing.assert_allclose(np.exp(changed), 1 / ranks, rtol=1e-5)
