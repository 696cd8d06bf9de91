"""The compiled sampler, on random weights."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
from flax import struct

from storyvae.inference.sampler import Prompts, latent_input, write_stories
from storyvae.inference.token_sampler import TokenSampler
from storyvae.models.registry import build
from tests import reference
from tests.helpers import (
    CONV,
    FAST,
    PLAIN,
    PRESETS,
    TIED,
    batch,
    in_float64,
    pad,
    random_params,
    random_stories,
    token_sampler,
)

SEEN, SEEN_PLANS = [], []


@struct.dataclass
class Spy(TokenSampler):
    """Records the logits that the sampler chooses from."""

    def __call__(self, logits, *rest):
        seen = SEEN if self.allowed is None else SEEN_PLANS
        jax.debug.callback(lambda x: seen.append(np.array(x)), logits, ordered=True)
        return super().__call__(logits, *rest)


def prompts(count, seed=0, sentences=5):
    titles = pad(random_stories(3, [1] * 40, longest=3), 1)[:count, 0]
    rng_indices = np.array([[seed, i, 0] for i in range(count)], np.int32)
    lines = np.zeros((count, sentences, 7), np.int32)
    return Prompts(titles, rng_indices, lines, lines[..., :1].copy())


@functools.cache
def sampler(spec=PRESETS["cvae_cache"], execution=PLAIN):
    params = random_params(spec)
    params.get("first", params)["output_bias"][3] += 3  # So that sentences end at any length.
    write = jax.jit(functools.partial(write_stories, build(spec, execution)))

    def run(choose, asked):
        SEEN.clear(), SEEN_PLANS.clear()
        written = jax.device_get(write(params, choose, asked))
        jax.effects_barrier()
        return written

    return params, run


def unpadded(lines):
    return [[int(word) for word in line if word] for line in lines]


def spied(spec, execution=PLAIN):
    """One story whose first sentence is given, and the logits of each token that it chose."""
    asked = prompts(1)
    asked.lines[0, 0, :4] = 9, 1, 7, 3
    choose = token_sampler(Spy, temperature=1, min_tokens=3, max_tokens=5)
    written = jax.tree.map(lambda x: x[0], sampler(spec, execution)[1](choose, asked))
    story = unpadded([asked.titles[0], *written.lines])
    assert story[1] == [9, 1, 7, 3]
    assert all(4 <= len(line) <= 6 for line in story[1:])
    places = [(i, t) for i, line in enumerate(story[1:]) for t in range(len(line))]
    return story, written, dict(zip(places, SEEN, strict=True))


@pytest.mark.parametrize(
    ("spec", "execution"),
    [*((spec, PLAIN) for spec in PRESETS.values()), (TIED, FAST)],
    ids=[*PRESETS, "tied-title"],
)
def test_sampler_logits_equal_the_references_teacher_forced_ones(spec, execution):
    story, written, seen = spied(spec, execution)
    params = in_float64(sampler(spec, execution)[0])
    noise = np.concatenate(
        [latent_input(prompts(1), i, spec.latent_size, 1).noise for i in range(5)]
    )
    plan = written.plan[:, 0].tolist() if spec.planner else []
    _, expected = reference.score_story(params, spec, story, noise, plan, from_prior=True)
    for (i, t), logits in seen.items():
        np.testing.assert_allclose(logits[0], expected[i][t], atol=1e-4)
    scores = [
        sum(reference.log_softmax(x)[word] for x, word in zip(own, line, strict=True))
        for own, line in zip(expected, story[1:], strict=True)
    ]
    np.testing.assert_allclose(written.word_scores, scores, rtol=1e-4)
    if spec.planner:
        assert len(set(plan)) == 5
        _, expected = reference.score_plan(params, spec, story[0], plan)
        np.testing.assert_allclose(np.concatenate(SEEN_PLANS[:5]), expected, atol=1e-4)
        scores = [reference.log_softmax(x)[word] for x, word in zip(expected, plan, strict=True)]
        np.testing.assert_allclose(written.plan_scores, scores, rtol=1e-4)


def test_hierarchical_sampler_logits_equal_teacher_forced_ones():
    story, _, seen = spied(CONV)
    params = sampler(CONV, PLAIN)[0]
    states = jax.jit(build(CONV, PLAIN).apply)(
        {"params": params}, batch([story], CONV), None
    ).words.states
    forced = states[0, 0] @ params["first"]["output_table"].T + params["first"]["output_bias"]
    np.testing.assert_allclose(np.concatenate([*seen.values()]), forced[: len(seen)], atol=2e-4)


def test_a_hierarchical_story_keeps_the_whole_sentences_that_its_positions_hold():
    choose = token_sampler(min_tokens=6, max_tokens=6)
    written = sampler(dataclasses.replace(CONV, positions=18))[1](choose, prompts(1))
    assert (written.lines[0] != 0).sum(1).tolist() == [7, 7, 0, 0, 0]
    assert written.overran[0]


@pytest.mark.parametrize("preset", ["cvae_cache", "plan_and_write"])
def test_a_story_depends_on_its_rng_index_and_not_on_its_batch(preset):
    _, write = sampler(PRESETS[preset])
    options = {"temperature": 1, "plan_temperature": 1, "top_k": 12, "top_p": 0.95}
    choose = token_sampler(**options, block_ngrams=2, max_tokens=6)
    together = write(choose, prompts(17)).lines
    for i in range(17):
        alone = write(choose, jax.tree.map(lambda x, i=i: x[i : i + 1], prompts(17)))
        np.testing.assert_array_equal(alone.lines[0], together[i])
    assert (write(choose, prompts(17, seed=1)).lines != together).any((1, 2)).all()

    for story in map(unpadded, together):
        assert all(line[-1] == 3 and len(line) > 1 and min(line[:-1]) > 3 for line in story)
        words = [word for line in story for word in line[:-1]]
        assert len(set(itertools.pairwise(words))) == len(words) - 1


def test_work_stops_on_finished_sentences():
    choose = token_sampler(Spy, temperature=1, max_tokens=6)
    lines = sampler(PRESETS["s2s"])[1](choose, prompts(32)).lines
    running = [int(n) for i in range(5) for n in (lines[:, i] != 0).sum(0) if n]
    sizes = [len(logits) for logits in SEEN]
    assert sizes == [8 if n <= 8 else 16 if n <= 16 else 32 for n in running]
    assert min(sizes) < 32


def test_latent_temperature_zero_makes_greedy_stories_ignore_the_seed():
    _, write = sampler()
    for temperature in (0, 1):
        choose = token_sampler(latent_temperature=temperature, max_tokens=6)
        a, b = (write(choose, prompts(4, seed)).lines for seed in (0, 1))
        assert np.array_equal(a, b) == (not temperature)


def test_a_wide_beam_finds_the_likeliest_sentence_that_greedy_choice_misses():
    spec = PRESETS["clm"]
    (params, write), asked = sampler(spec), prompts(6, sentences=1)
    found, greedy = (
        write(token_sampler(beam_size=size, min_tokens=2, max_tokens=2), asked).lines
        for size in (19, 1)
    )
    params = in_float64(params)
    for title, (line,) in zip(unpadded(asked.titles), found, strict=True):
        scores = {}
        for a in range(4, 23):
            logits = reference.score_story(params, spec, [title, [a, 4]], None)[1][0]
            first, second = map(reference.log_softmax, logits)
            scores |= {(a, b, 3): first[a] + second[b] for b in range(4, 23)}
        assert tuple(line[:3]) == max(scores, key=scores.get)
    assert (found != greedy).any()
