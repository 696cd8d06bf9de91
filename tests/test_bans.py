"""Bans and DRY, against plain Python."""

import re

import jax
import numpy as np
import pytest
from scipy.special import softmax

from storyvae import StoryModel
from storyvae.inference.bans import Bans, letters_of
from storyvae.inference.repetition import dry_penalties
from storyvae.inference.token_sampler import TokenSampler
from storyvae.models.batch import padded
from storyvae.models.transformer.base import open_base
from storyvae.spec.decoding import Decoding
from tests.test_transformer import control_of


def holds(text, phrase):
    words = map(re.escape, re.findall(r"[^\W_]+", phrase))
    return bool(re.search(rf"(?i)(?<![^\W_]){'[^a-z0-9]+'.join(words)}(?![^\W_])", text))


@pytest.mark.parametrize("phrase", ["the", "Old dog", "didn't"])
def test_a_token_is_banned_exactly_if_it_would_complete_the_phrase(base, phrase):
    tokenizer, rng = open_base(base).tokenizer, np.random.default_rng(0)
    tokens, stories = tokenizer.tokens, []
    for form in phrase, phrase.upper(), phrase.replace(" ", '," -- '):
        for start in "", "It was ", "ba", '"':
            for text in (start + form[:cut] for cut in range(len(form))):
                stories.append([])
                while text:  # Any tokenisation.
                    ids = [i for i, x in enumerate(tokens) if i > 3 and x and text.startswith(x)]
                    stories[-1].append(int(rng.choice(ids)))
                    text = text[len(tokens[stories[-1][-1]]) :]
    bans = Bans.of(tokenizer, [[phrase]] * len(stories), len(stories))
    found = jax.jit(Bans.banned)(
        bans, padded([stories], 1, len(stories), 30)[0], letters_of(tokenizer)
    )
    for story, banned in zip(stories, np.asarray(found), strict=True):
        text = "".join(tokens[i] for i in story)
        assert banned[4:].tolist() == [holds(text + x, phrase) for x in tokens[4:]], text
    assert found[:, 4:].any()


def test_each_story_keeps_to_its_ban(base):
    model = StoryModel(control_of(base))
    free = model.generate_many(["A dog"], samples=8)
    words = [word for x in free for word in re.findall(r"\b[a-z]{2,}\b", x.story)][:30]
    banned = model.generate_many(["A dog"], samples=8, ban=[word.upper() for word in words])
    assert len(words) == 30 and not any(holds(x.story, word) for x in banned for word in words)


def test_dry_grows_with_the_words_of_the_longest_repeated_run():
    rng, begins_word = np.random.default_rng(0), np.array([0, 0, 0, 0, 1, 1, 0], bool)
    stories = [rng.integers(4, 7, size).tolist() for size in range(60)]
    found = dry_penalties(
        jax.numpy.array(padded([stories], 1, 60, 64)[0]), jax.numpy.array(begins_word), 0.8
    )
    expected = np.zeros((60, 7))
    for row, story in zip(expected, stories, strict=True):
        for i, token in enumerate(story):
            run = max(
                n for n in range(min(i, 16) + 1) if story[i - n : i] == story[len(story) - n :]
            )
            if (words := begins_word[story[i - run : i]].sum()) >= 2 and begins_word[token]:
                row[token] = max(row[token], 0.8 * 1.75 ** (words - 2))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert expected.max() > 2


def test_dry_makes_no_word_likelier_to_grow(base):
    tokenizer = open_base(base).tokenizer
    sampler = TokenSampler.of(Decoding(1, dry=5), tokenizer)
    story = tokenizer.encode("He was in the house. He was in")[:-1]
    logits = np.random.default_rng(0).normal(size=(1, len(tokenizer.tokens))).astype("f4")
    logits[0, :3], logits[0, the := tokenizer.encode("the")[0]] = -np.inf, 8
    after = softmax(sampler.restrict(logits, jax.numpy.array([[*story, 0]]), np.array([True]))[0])
    before, inside = softmax(logits[0]), ~sampler.starts_word
    assert after[the] < before[the] / 100
    np.testing.assert_allclose(after[inside], before[inside], rtol=1e-4)


def test_a_short_model_gets_dry_past_the_length_that_it_learned(base):
    asked = {"sentences": 3}, {"sentences": 30}, {"sentences": 30, "dry": 0}
    assert [control_of(base).description.decoding_with(**x).dry > 0 for x in asked] == [
        False,
        True,
        False,
    ]
