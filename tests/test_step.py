"""The compiled train step."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from storyvae.data.corpus import Split
from storyvae.models.writer import Writer
from storyvae.runtime import devices
from storyvae.sampling.choice import Chooser
from storyvae.sampling.sampler import Prompts, make_sampler
from storyvae.spec import Decoding, Execution, TrainSpec
from storyvae.training import schedules
from storyvae.training.feed import Feed
from storyvae.training.step import initial_state, make_train_step
from tests.helpers import PLAIN, SPEC, assert_trees_close, random_params, random_stories

TRAIN = TrainSpec(steps=8, batch_size=4, learning_rate=0.01, clip_norm=2, negatives=3)
SPLIT = Split.pack(random_stories(0, [6, 3, 6, 5, 6, 2, 6], longest=4))


@functools.cache
def compiled(spec=TRAIN):
    return make_train_step(Writer(SPEC, PLAIN), spec)


@functools.cache
def start():
    return jax.device_get(initial_state(SPEC, 0))._replace(params=random_params(SPEC, 0.3))


def take(spec=TRAIN, state=None, steps=1, width=1):
    state = state or start()
    batch = Feed(SPLIT, spec, SPEC.vocab_size).training(int(state.step), steps, width)
    return jax.device_get(compiled(spec)(devices.replicate(state), batch)[:2])


def test_the_update_is_clipping_then_adam():
    state, metrics = take()
    clipped = jax.tree.map(lambda mean: 10 * mean, state.adam.mu)  # Adam's first mean is g / 10.
    assert metrics["gradient_norm"][0] > 2
    assert optax.tree.norm(clipped) == pytest.approx(2, rel=1e-4)
    adam = optax.adam(0.01)
    update, _ = jax.jit(adam.update)(clipped, jax.jit(adam.init)(start().params))
    assert_trees_close(state.params, jax.tree.map(np.add, start().params, update), atol=1e-6)


def test_the_logged_loss_is_the_sum_of_its_parts():
    _, m = take(state=take()[0])
    assert m["kl_weight"] == 0.5
    assert m["loss"] == pytest.approx(m["reconstruction"] + 0.5 * m["kl"] + m["bag_of_words"])


def test_accumulating_gives_the_same_update():
    (whole, a), (parts, b) = take(), take(dataclasses.replace(TRAIN, accumulate=2))
    assert_trees_close((parts.adam.mu, b), (whole.adam.mu, a), rtol=1e-4, atol=1e-7)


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
        np.testing.assert_array_equal, (after.params, after.adam), (before.params, before.adam)
    )
    assert (after.step, after.bad_steps, metrics["bad_steps"][0]) == (2, 1, 1)


def test_schedules():
    spec = TrainSpec(
        10, 1, learning_rate=1, warmup_fraction=0.2, decay_fraction=0.4, kl_anneal_fraction=0.4
    )
    steps = np.arange(10)
    np.testing.assert_allclose(schedules.kl_weight(steps, spec), [0, 0.25, 0.5, 0.75] + [1] * 6)
    np.testing.assert_allclose(
        schedules.learning_rate(steps, spec), [0.5] + [1] * 6 + [0.75, 0.5, 0.25]
    )
    longer = schedules.extended(dataclasses.replace(spec, steps=100), planned_steps=10)
    np.testing.assert_allclose(schedules.kl_weight(steps, longer), schedules.kl_weight(steps, spec))
    assert schedules.kl_weight(0, dataclasses.replace(spec, kl_anneal_fraction=0)) == 1


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_and_the_sampler_lower_for_accelerators_with_no_host_calls(platform):
    writer = Writer(SPEC, Execution.for_platform(platform, "bfloat16"))
    choose = Chooser.of(Decoding(temperature=1, top_k=5, top_p=0.9, block_ngrams=3, max_tokens=6))
    prompts = devices.split(Prompts(np.ones((16, 7), np.int32), np.ones((16, 3), np.int32)))
    for program, arguments in (
        (make_train_step(writer, TRAIN), (start(), Feed(SPLIT, TRAIN, 23).training(0))),
        (make_sampler(writer, 5), ((start().params, choose), prompts)),
    ):
        exported = jax.export.export(jax.jit(program), platforms=[platform])(*arguments)
        assert exported.platforms == (platform,)
        assert "bf16" in exported.mlir_module()
        assert "callback" not in exported.mlir_module()
