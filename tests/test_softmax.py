import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from storyvae.nn.softmax import OutputLayer, cross_entropy, sample_candidates
from storyvae.spec.execution import Execution
from tests.helpers import FAST, PLAIN, assert_trees_close

RNG = np.random.default_rng(0)
LAYER = OutputLayer(jnp.asarray(RNG.normal(size=(61, 5))), jnp.asarray(RNG.normal(size=61)))
STATES = jnp.asarray(RNG.normal(size=(40, 5)))
TARGETS = jnp.asarray(RNG.integers(0, 9, (40, 1)) ** 2 % 61)
IN_BATCH = jnp.zeros(61, bool).at[TARGETS].set(True)


def value_and_gradients(execution, candidates=None, scale=1):
    def loss(layer, states):
        return cross_entropy(layer, scale * states, TARGETS, execution, candidates)

    return jax.jit(jax.value_and_grad(loss, (0, 1)))(LAYER, STATES)


@pytest.mark.parametrize(("scale", "static"), [(1, False), (100, False), (1, True)])
def test_tiles_match_optax_even_with_huge_logits(scale, static):
    def loss(layer, states):
        logits = scale * states @ layer.table.T + layer.bias
        each = optax.softmax_cross_entropy_with_integer_labels(logits, TARGETS[:, 0])
        return jnp.sum(each * (TARGETS[:, 0] > 0))

    tiled = dataclasses.replace(FAST, static_shapes=static)
    expected = jax.jit(jax.value_and_grad(loss, (0, 1)))(LAYER, STATES)
    assert_trees_close(
        value_and_gradients(tiled, scale=scale), expected, rtol=1e-4, atol=1e-4 * scale**1.5
    )


def test_a_shortlist_of_every_word_is_the_full_softmax():
    everything = sample_candidates(jax.random.key(0), IN_BATCH, 10_000)
    assert everything.size == 61
    assert_trees_close(value_and_gradients(FAST, everything), value_and_gradients(PLAIN), atol=1e-4)


def test_a_short_list_is_the_same_on_both_paths_and_touches_only_its_words():
    candidates = sample_candidates(jax.random.key(0), IN_BATCH, 10)
    fast = value_and_gradients(FAST, candidates)
    assert_trees_close(fast, value_and_gradients(PLAIN, candidates), atol=1e-4)
    touched = np.flatnonzero(fast[1][0].bias)
    assert set(touched) == set(candidates.words[: candidates.size].tolist())
    assert set(np.flatnonzero(IN_BATCH)) < set(touched) < set(range(61))


def test_each_words_expected_weight_in_the_denominator_is_one():
    keys = jax.random.split(jax.random.key(0), 20_000)
    weights = np.exp(
        jax.jit(jax.vmap(lambda key: sample_candidates(key, IN_BATCH, 10)))(keys).log_weights
    )
    np.testing.assert_allclose(weights.mean(0), 1, atol=0.1)
    assert (weights[:, IN_BATCH] == 1).all()


def test_scratch_memory_is_nearly_flat_in_tokens():
    def scratch(tokens):
        layer = OutputLayer(jnp.zeros((30_000, 16)), jnp.zeros(30_000))
        gradient = jax.jit(jax.grad(cross_entropy, (0, 1)), static_argnums=3)
        arguments = (
            layer,
            jnp.zeros((tokens, 16)),
            jnp.ones((tokens, 1), int),
            Execution.for_platform("cpu"),
        )
        return gradient.lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    assert scratch(40_000) < 1.2 * scratch(4000) < 4000 * 30_000 * 4 / 3
