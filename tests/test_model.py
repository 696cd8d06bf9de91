"""Every recurrent preset against the float64 reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from storyvae.models.batch import decoder_inputs
from storyvae.models.loss import loss_sums
from storyvae.models.parts.cache import push
from storyvae.models.registry import build, init_params
from storyvae.nn.dropout import Dropout
from storyvae.text.keywords import Rake
from tests import reference
from tests.helpers import (
    FAST,
    PLAIN,
    PRESETS,
    TIED,
    WORDS,
    assert_trees_close,
    batch,
    in_float64,
    pad,
    random_params,
    random_stories,
)

STORIES = random_stories(0, [6, 4, 2, 6])
WEIGHTS = np.array([1, 0.7, 0.4, 1])
SPEC = PRESETS["cvae_cache"]
EVERY_CELL = "cvae_cache", "plan_and_write", "s2s"  # The fast path compiles slowly.
CASES = pytest.mark.parametrize(
    ("spec", "execution"),
    [
        *((x, FAST if name in EVERY_CELL else PLAIN) for name, x in PRESETS.items()),
        (SPEC, PLAIN),
        (TIED, PLAIN),
    ],
    ids=[*PRESETS, "plain", "tied-title"],
)


def noise_for(spec):
    shape = len(STORIES), 1 if spec.traits.one_pass else 5, spec.latent_size
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


@functools.cache
def compiled(spec, execution):
    def loss(params, stories, noise):
        sums = loss_sums(build(spec, execution), params, stories, noise)
        return sums.total(*WEIGHTS[1:3]), sums

    return jax.jit(jax.grad(loss, has_aux=True))


def reference_parts(params, spec):
    plans = (Rake(WORDS).of_story(story[0], story[1:]) if spec.planner else () for story in STORIES)
    each = zip(STORIES, noise_for(spec), plans, strict=True)
    return sum(reference.score_story(params, spec, *story)[0] for story in each)


@CASES
def test_loss_and_its_parts_match_the_reference(spec, execution):
    params = random_params(spec)
    _, sums = compiled(spec, execution)(params, batch(STORIES, spec), noise_for(spec))
    expected = reference_parts(in_float64(params), spec)
    np.testing.assert_allclose(sums[:4], expected, rtol=1e-5)
    np.testing.assert_allclose(sums.total(*WEIGHTS[1:3]), WEIGHTS @ expected, rtol=1e-5)
    assert sums.sentences == 14
    assert sums.tokens == sum(len(line) for story in STORIES for line in story[1:])


@CASES
def test_each_weights_gradient_matches_finite_differences_of_the_reference(spec, execution):
    params = random_params(spec)
    gradient, _ = compiled(spec, execution)(params, batch(STORIES, spec), noise_for(spec))
    params, rng, h = in_float64(params), np.random.default_rng(2), 1e-8
    here = WEIGHTS @ reference_parts(params, spec)
    for (path, weight), slope in zip(
        jax.tree.leaves_with_path(params), jax.tree.leaves(gradient), strict=True
    ):
        direction, before = rng.normal(size=weight.shape), weight.copy()
        weight += h * direction
        expected = (WEIGHTS @ reference_parts(params, spec) - here) / h
        weight[...] = before
        size = float(np.linalg.norm(slope))
        assert size > 1e-3, path
        assert np.sum(slope * direction) == pytest.approx(expected, abs=2e-4 * size + 5e-5), path


@CASES
def test_neighbours_change_nothing(spec, execution):
    """The reference knows no padding. Here the other stories are absent, in the same program."""
    params, noise = random_params(spec), noise_for(spec)
    alone = [
        compiled(spec, execution)(
            params, batch([s if s is story else [] for s in STORIES], spec), noise
        )
        for story in STORIES
    ]
    together = compiled(spec, execution)(params, batch(STORIES, spec), noise)
    assert_trees_close(jax.tree.map(lambda *x: sum(x), *alone), together, rtol=2e-4, atol=5e-4)


def test_one_program_serves_any_lengths_and_the_fast_gradient_is_the_plain_one():
    params = random_params(SPEC)
    longest = [[[5] * 6 + [3]] * 6] * 4
    for stories in (STORIES, random_stories(5, [2] * 4, longest=1), longest):
        arguments = params, batch(stories, SPEC), noise_for(SPEC)
        plain, fast = (compiled(SPEC, execution)(*arguments) for execution in (PLAIN, FAST))
        assert_trees_close(fast, plain, rtol=2e-4, atol=5e-4)
    assert compiled(SPEC, FAST)._cache_size() == 1


def test_bfloat16_is_close_to_float32_but_not_equal():
    spec = PRESETS["s2s"]
    arguments = random_params(spec, 0.3), batch(STORIES, spec), noise_for(spec)
    exact, _ = compiled(spec, FAST)(*arguments)
    rounded, _ = compiled(spec, dataclasses.replace(FAST, precision="bfloat16"))(*arguments)
    for a, b in zip(jax.tree.leaves(exact), jax.tree.leaves(rounded), strict=True):
        assert b.dtype == jnp.float32
        assert 0 < np.linalg.norm(a - b) < 0.05 * np.linalg.norm(a)


def test_free_bits_are_a_floor_under_each_sentences_kl():
    spec = PRESETS["cont_cvae"]
    params, noise = random_params(spec), noise_for(spec)
    prefixes = [
        [reference.score_story(in_float64(params), spec, story[:n], z)[0][1] for n in range(1, 7)]
        for story, z in zip(STORIES, noise, strict=True)
    ]
    each = np.diff(prefixes)[np.diff(prefixes) > 0]
    floor = float(np.median(each))
    score = jax.jit(functools.partial(loss_sums, build(spec, PLAIN), free_bits=floor))
    sums = score(params, batch(STORIES, spec), noise)
    assert sums.charged_kl == pytest.approx(np.maximum(each, floor).sum(), rel=1e-5)
    assert sums.charged_kl > sums.kl


def test_word_dropout_hides_its_share_of_words_and_no_sentence_start():
    targets = np.tile([7, 8, 9, 3, 7, 3, 0], (2000, 1))
    keys = jax.random.split(jax.random.key(0), 2000)
    inputs = jax.jit(lambda: decoder_inputs(targets, Dropout(keys, words=0.3, units=0)))()
    assert decoder_inputs(targets)[0].tolist() == [2, 7, 8, 9, 2, 7, 0]
    np.testing.assert_allclose((inputs == 1).mean(0), [0, 0.3, 0.3, 0.3, 0, 0.3, 0], atol=0.03)


def test_weights_start_as_the_paper_says():
    for path, weight in jax.tree.leaves_with_path(init_params(SPEC, jax.random.key(0))):
        if "bias" in path[-1].key:
            assert not weight.any()
        else:
            assert 0.01 < np.abs(weight).max() <= 0.08


_push = jax.jit(push)


@given(st.lists(st.lists(st.integers(4, 99), max_size=8), max_size=6))
def test_the_cache_is_a_queue_of_the_last_words(lines):
    cache, words = np.zeros((1, 5), np.int32), []
    for line in lines:
        cache = _push(cache, pad([[line]], 1, 9)[0])
        words = (words + line)[-5:]
        assert cache[0].tolist() == words + [0] * (5 - len(words))
