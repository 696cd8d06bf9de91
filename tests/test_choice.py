"""Choosing a word from logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from storyvae.sampling.choice import Chooser
from storyvae.spec import Decoding

_choose = jax.jit(Chooser.__call__)


def frequencies(decoding, probabilities, story=(0,), may_end=True):
    draws = 4000
    logits = jnp.tile(jnp.log(jnp.array(probabilities)), (draws, 1))
    keys, stories = (
        jax.random.split(jax.random.key(0), draws),
        jnp.tile(jnp.array(story), (draws, 1)),
    )
    words = _choose(Chooser.of(decoding), logits, keys, stories, np.full(draws, may_end))
    return np.bincount(words, minlength=len(probabilities)) / draws


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 1, 0, 0]),
        ({"temperature": 1}, [1, 3, 10, 4, 2]),
        ({"temperature": 0.5}, [1, 9, 100, 16, 4]),
        ({"temperature": 1, "top_k": 2}, [0, 0, 10, 4, 0]),
        ({"temperature": 1, "top_k": 99}, [1, 3, 10, 4, 2]),
        ({"temperature": 1, "top_p": 0.71}, [0, 3, 10, 4, 0]),
        ({"temperature": 1, "top_p": 0.69}, [0, 0, 10, 4, 0]),
        ({"temperature": 1, "top_p": 0.01}, [0, 0, 1, 0, 0]),
    ],
)
def test_words_are_drawn_in_the_right_proportions_and_never_unk(options, expected):
    found = frequencies(Decoding(**options), [50, 50, 50, 1, 3, 10, 4, 2])
    expected = np.array([0, 0, 0, *expected]) / sum(expected)
    np.testing.assert_allclose(found, expected, atol=0.025)
    assert not found[expected == 0].any()


@pytest.mark.parametrize(("n", "banned"), [(1, {4, 5, 6, 7}), (2, {6, 7}), (3, {6}), (4, set())])
def test_blocking_bans_just_the_words_that_repeat_an_ngram(n, banned):
    story = [4, 5, 6, 5, 7, 4, 5, 0, 0]
    found = frequencies(Decoding(temperature=1, block_ngrams=n), [1] * 9, story)
    assert set(np.flatnonzero(found)) == {3, 4, 5, 6, 7, 8} - banned


def test_a_sentence_ends_when_every_word_is_blocked():
    assert frequencies(Decoding(block_ngrams=1), [1] * 5, [4, 0], may_end=False)[3] == 1


def test_asking_for_another_method_clears_the_models_own():
    sampled = Decoding(temperature=0.8, top_k=10, min_tokens=7)
    assert sampled.changed(top_k=3) == Decoding(temperature=0.8, top_k=3, min_tokens=7)
    assert sampled.changed(temperature=0, max_tokens=5) == Decoding(min_tokens=5, max_tokens=5)
    assert sampled.changed(beam_size=4) == Decoding(beam_size=4, min_tokens=7)
    assert Decoding(beam_size=4).changed(temperature=1) == Decoding(temperature=1)
