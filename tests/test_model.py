"""The model against the float64 reference, on the plain path and on the fast one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from storyvae.models.cache import Cache
from storyvae.models.loss import loss_sums
from storyvae.models.writer import Writer, init_params
from tests import reference
from tests.helpers import (
    BARE,
    FAST,
    PLAIN,
    SPEC,
    TIED,
    assert_trees_close,
    in_float64,
    pad,
    random_params,
    random_stories,
)

STORIES = random_stories(0, [6, 6, 4, 2, 6])
WEIGHTS = np.array([1, 0.7, 0.4])
CASES = pytest.mark.parametrize(
    ("spec", "execution"),
    [(SPEC, PLAIN), (SPEC, FAST), (TIED, FAST), (BARE, FAST)],
    ids=["plain", "fast", "tied-title", "as2s"],
)


def noise_for(spec):
    return (
        np.random.default_rng(1).normal(size=(len(STORIES), 5, spec.latent_size)).astype(np.float32)
    )


@functools.cache
def compiled(spec, execution):
    def loss(params, lines, noise):
        sums = loss_sums(Writer(spec, execution), params, lines, noise)
        return sums.total(*WEIGHTS[1:]), sums

    return jax.jit(jax.grad(loss, has_aux=True))


def reference_parts(params, spec, stories=STORIES):
    pairs = zip(stories, noise_for(spec), strict=True)
    return sum(reference.score_story(params, spec, story, noise)[0] for story, noise in pairs)


@CASES
def test_loss_and_its_parts_match_the_reference(spec, execution):
    params = random_params(spec)
    _, sums = compiled(spec, execution)(params, pad(STORIES), noise_for(spec))
    expected = reference_parts(in_float64(params), spec)
    np.testing.assert_allclose(sums[:3], expected, rtol=1e-5)
    np.testing.assert_allclose(sums.total(*WEIGHTS[1:]), WEIGHTS @ expected, rtol=1e-5)
    assert sums.sentences == 19
    assert sums.tokens == sum(len(line) for story in STORIES for line in story[1:])


@CASES
def test_each_weights_gradient_matches_finite_differences_of_the_reference(spec, execution):
    params = random_params(spec)
    gradient, _ = compiled(spec, execution)(params, pad(STORIES), noise_for(spec))
    params, rng, h = in_float64(params), np.random.default_rng(2), 1e-6
    for (path, weight), slope in zip(
        jax.tree.leaves_with_path(params), jax.tree.leaves(gradient), strict=True
    ):
        direction, ends = rng.normal(size=weight.shape), []
        for move in (h, -2 * h):
            weight += move * direction
            ends.append(WEIGHTS @ reference_parts(params, spec))
        weight += h * direction
        size = float(np.linalg.norm(slope))
        assert size > 1e-3, path
        assert np.sum(slope * direction) == pytest.approx(
            (ends[0] - ends[1]) / (2 * h), abs=2e-4 * size
        ), path


def test_one_program_serves_any_lengths_and_the_fast_gradient_is_the_plain_one():
    params = random_params(SPEC)
    longest = [[[5] * 6 + [3]] * 6] * 5
    for stories in (STORIES, random_stories(5, [2] * 5, longest=1), longest):
        plain, fast = (
            compiled(SPEC, e)(params, pad(stories), noise_for(SPEC)) for e in (PLAIN, FAST)
        )
        assert_trees_close(fast, plain, rtol=2e-4, atol=5e-4)
    assert compiled(SPEC, FAST)._cache_size() == 1


@pytest.mark.parametrize("execution", [PLAIN, FAST], ids=["plain", "fast"])
def test_padding_and_neighbours_change_nothing(execution):
    model, noise = Writer(SPEC, execution), noise_for(SPEC)
    forced = jax.jit(functools.partial(model.apply, {"params": random_params(SPEC)}))
    together = forced(pad(STORIES), noise)
    alone = forced(
        pad(STORIES[1:2], lines=8, tokens=11), np.pad(noise[1:2], ((0, 0), (0, 2), (0, 0)))
    )
    np.testing.assert_allclose(alone.states[:5, :7], together.states[5:10], atol=1e-5)
    np.testing.assert_allclose(alone.kl[:5], together.kl[5:10], rtol=1e-4, atol=1e-5)
    assert not alone.states[5:].any()


def test_bfloat16_is_close_to_float32_but_not_equal():
    arguments = random_params(SPEC, 0.3), pad(STORIES), noise_for(SPEC)
    exact, _ = compiled(SPEC, FAST)(*arguments)
    rounded, _ = compiled(SPEC, dataclasses.replace(FAST, precision="bfloat16"))(*arguments)
    for a, b in zip(jax.tree.leaves(exact), jax.tree.leaves(rounded), strict=True):
        assert b.dtype == jnp.float32
        assert 0 < np.linalg.norm(a - b) < 0.05 * np.linalg.norm(a)


def test_weights_start_as_the_paper_says():
    for path, weight in jax.tree.leaves_with_path(init_params(SPEC, jax.random.key(0))):
        if "bias" in path[-1].key:
            assert not weight.any()
        else:
            assert 0.01 < np.abs(weight).max() <= 0.08


_push = jax.jit(Cache.push)


@given(st.lists(st.lists(st.integers(4, 99), max_size=8), max_size=6))
def test_the_cache_is_a_queue_of_the_last_words(lines):
    cache, words = Cache.empty(1, 5), []
    for line in lines:
        cache = _push(cache, pad([[[*line, 3]]], 1, 9)[0])
        words = (words + line)[-5:]
        assert cache.words[0].tolist() == words + [0] * (5 - len(words))
