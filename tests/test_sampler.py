import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from storyvae.models.writer import Writer
from storyvae.sampling.choice import Chooser
from storyvae.sampling.sampler import Prompts, latent_noise, sentence_keys, write_stories
from storyvae.spec import Decoding
from tests import reference
from tests.helpers import (
    BARE,
    FAST,
    PLAIN,
    SPEC,
    TIED,
    in_float64,
    pad,
    random_params,
    random_stories,
)

SEEN = []


@struct.dataclass
class Spy(Chooser):
    """Records the logits that the sampler chooses from."""

    def __call__(self, logits, keys, story, position):
        jax.debug.callback(lambda x: SEEN.append(np.array(x)), logits, ordered=True)
        return super().__call__(logits, keys, story, position)


def prompts(count, seed=0):
    titles = pad(random_stories(3, [1] * 40, longest=3), 1)[:count, 0]
    return Prompts(titles, np.array([[seed, i, 0] for i in range(count)], np.int32))


@functools.cache
def sampler(spec=SPEC, execution=FAST):
    params = random_params(spec)
    params["output_bias"][3] += 4  # So that sentences end at different lengths.
    return params, jax.jit(functools.partial(write_stories, Writer(spec, execution), 5, params))


def unpadded(lines):
    return [[int(word) for word in line if word] for line in lines]


@pytest.mark.parametrize(("spec", "execution"), [(SPEC, FAST), (TIED, PLAIN), (BARE, FAST)])
def test_sampler_logits_equal_teacher_forced_and_reference_logits(spec, execution):
    params, write = sampler(spec, execution)
    SEEN.clear()
    asked = prompts(1)
    lines = np.array(write(Spy.of(Decoding(temperature=1, min_tokens=3, max_tokens=6)), asked)[0])
    jax.effects_barrier()

    story = unpadded([asked.titles[0], *lines])
    noise = np.stack(
        [latent_noise(sentence_keys(asked.addresses, i), spec.latent_size) for i in range(5)], 1
    )
    _, expected = reference.score_story(in_float64(params), spec, story, noise[0], from_prior=True)
    force = jax.jit(functools.partial(Writer(spec).apply, from_prior=True))
    states = force({"params": params}, pad([story]), noise).states
    forced = states @ params.get("output_table", params["embedding"]).T + params["output_bias"]

    chosen = [(i, t) for i, line in enumerate(story[1:]) for t in range(min(len(line), 6))]
    assert len(SEEN) == len(chosen) >= 20
    for logits, (i, t) in zip(SEEN, chosen, strict=True):
        np.testing.assert_allclose(logits[0], expected[i][t], atol=1e-4)
        np.testing.assert_allclose(logits[0], forced[i, t], atol=1e-4)


def test_a_story_depends_on_its_address_and_not_on_its_batch():
    _, write = sampler()
    choose = Chooser.of(Decoding(temperature=1, top_k=12, top_p=0.95, block_ngrams=2, max_tokens=6))
    together = np.array(write(choose, prompts(17)))
    for i in range(17):
        alone = write(choose, jax.tree.map(lambda x, i=i: x[i : i + 1], prompts(17)))
        np.testing.assert_array_equal(alone[0], together[i])
    assert (write(choose, prompts(17, seed=1)) != together).any((1, 2)).all()

    for story in map(unpadded, together):
        assert all(line[-1] == 3 and len(line) > 1 and min(line[:-1]) > 3 for line in story)
        words = [word for line in story for word in line[:-1]]
        assert len(set(itertools.pairwise(words))) == len(words) - 1


def test_work_stops_on_finished_sentences():
    _, write = sampler()
    SEEN.clear()
    lines = write(Spy.of(Decoding(temperature=1, max_tokens=6)), prompts(32))
    jax.effects_barrier()
    running = [int(n) for i in range(5) for n in (lines[:, i, :6] != 0).sum(0) if n]
    sizes = [len(logits) for logits in SEEN]
    assert sizes == [8 if n <= 8 else 16 if n <= 16 else 32 for n in running]
    assert min(sizes) < 32


def test_latent_temperature_zero_makes_greedy_stories_ignore_the_seed():
    _, write = sampler()
    cold = Decoding(latent_temperature=0, max_tokens=6)
    for decoding, same in ((cold, True), (dataclasses.replace(cold, latent_temperature=1), False)):
        a, b = (write(Chooser.of(decoding), prompts(4, seed)) for seed in (0, 1))
        assert np.array_equal(a, b) == same


def frequencies(decoding, probabilities, story=(0,), position=1):
    draws = 4000
    logits = jnp.tile(jnp.log(jnp.array(probabilities)), (draws, 1))
    keys, stories = (
        jax.random.split(jax.random.key(0), draws),
        jnp.tile(jnp.array(story), (draws, 1)),
    )
    words = jax.jit(Chooser.__call__)(Chooser.of(decoding), logits, keys, stories, position)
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
        ({"temperature": 1, "min_tokens": 2}, [0, 3, 10, 4, 2]),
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
    assert frequencies(Decoding(block_ngrams=1), [1] * 5, [4, 0], position=0)[3] == 1
