"""Choosing a word from logits."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from storyvae.errors import UserError
from storyvae.inference.logit_bias import LogitBias
from storyvae.inference.token_sampler import TokenSampler
from storyvae.spec.decoding import Decoding
from storyvae.text.tokenizers.words import WordTokenizer
from storyvae.text.vocabulary import SPECIALS, Vocabulary

_choose = jax.jit(TokenSampler.__call__)


def tokenizer_of(words):
    return WordTokenizer(Vocabulary(words))


def frequencies(decoding, probabilities, story=(0,), may_end=True, words=SPECIALS):
    draws = 4000
    logits = jnp.tile(jnp.log(jnp.array(probabilities)), (draws, 1))
    keys, stories = (
        jax.random.split(jax.random.key(0), draws),
        jnp.tile(jnp.array(story), (draws, 1)),
    )
    choose = TokenSampler.of(decoding, tokenizer_of(words))
    chosen = _choose(choose, logits, keys, stories, np.full(draws, may_end))
    return np.bincount(chosen, minlength=len(probabilities)) / draws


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


class Subwords:
    vocabulary, names = None, ()
    tokens = (*SPECIALS, " a", " cat", "nip", " dog", "gy", ".")


@pytest.mark.parametrize(
    ("n", "story", "expected"),
    [
        (1, " a| cat|nip", {" dog": 2, ".": 2, "nip": 1, "gy": 1}),
        (2, " a|.| a", dict.fromkeys(Subwords.tokens[4:], 1)),
        (
            2,
            " cat|nip| dog| a| cat|nip",
            {" a": 4 / 3, " cat": 4 / 3, ".": 4 / 3, "nip": 1, "gy": 1},
        ),
        (2, " cat|nip| dog| a| cat", dict.fromkeys(Subwords.tokens[4:], 1)),
    ],
)
def test_blocking_bans_whole_words_and_leaves_the_odds_of_a_words_next_piece(n, story, expected):
    ids = np.array([[*map(Subwords.tokens.index, story.split("|")), 0]])
    sampler = TokenSampler.of(Decoding(block_ngrams=n), Subwords())
    (odds,) = np.exp(sampler.restrict(jnp.zeros((1, 10)), ids, np.array([False])))
    found = {token: x for token, x in zip(Subwords.tokens, odds, strict=True) if x}
    assert found == pytest.approx(expected)


def test_a_sentence_ends_when_every_word_is_blocked():
    assert frequencies(Decoding(block_ngrams=1), [1] * 5, [4, 0], may_end=False)[3] == 1


def test_asking_for_another_method_clears_the_models_own():
    sampled = Decoding(temperature=0.8, top_k=10, min_tokens=7)
    assert sampled.changed(top_k=3) == Decoding(temperature=0.8, top_k=3, min_tokens=7)
    assert sampled.changed(temperature=0, max_tokens=5) == Decoding(min_tokens=5, max_tokens=5)
    assert sampled.changed(beam_size=4) == Decoding(beam_size=4, min_tokens=7)
    assert Decoding(beam_size=4).changed(temperature=1) == Decoding(temperature=1)


WORDS = ("<pad>", "<unk>", "<s>", "</s>", ".", "I", "Tom", "Ann", *(f"w{i}" for i in range(8, 401)))


def biased(decoding, odds, story=(0,)):
    """How often each word of `odds` is drawn, when no other word can be."""
    probabilities = np.zeros(len(WORDS))
    probabilities[list(odds)] = list(odds.values())
    return frequencies(decoding, probabilities, story, words=WORDS)[list(odds)]


@pytest.mark.parametrize(
    ("options", "story", "expected"),
    [
        ({"rarity": 1}, [0], [1, 1, 1, 2, 4]),
        ({"rarity": 1}, [400], [1, 1, 1, 2, 1]),
        ({"rarity": 1, "temperature": 0.5}, [0], [1, 1, 1, 4, 16]),
        ({"stop_penalty": np.log(4)}, [0], [1, 1, 4, 4, 4]),
    ],
)
def test_a_logit_bias_favours_fresh_rare_words_and_longer_sentences(options, story, expected):
    decoding = Decoding(**{"temperature": 1} | options)
    found = biased(decoding, dict.fromkeys([3, 4, 50, 200, 400], 1), story)
    np.testing.assert_allclose(found, np.divide(expected, sum(expected)), atol=0.025)


def test_a_new_name_is_drawn_again_and_a_known_one_is_kept():
    decoding, odds = Decoding(name_temperature=1), {6: 6, 7: 2, 5: 3, 9: 3}
    np.testing.assert_allclose(biased(decoding, odds), [0.75, 0.25, 0, 0], atol=0.025)
    assert biased(decoding, odds, story=[6]).tolist() == [1, 0, 0, 0]
    assert biased(decoding, odds | {5: 7}).tolist() == [0, 0, 1, 0]
    assert biased(Decoding(rarity=1), odds).tolist() == [1, 0, 0, 0]


def test_rarity_gives_a_subword_of_one_letter_or_none_no_bonus():
    tokens = [*map(str, range(1000)), " the", "ing", ".", " a", " 42"]
    subwords = mock.Mock(tokens=tokens, vocabulary=None, names=[])
    bonus = LogitBias.of(Decoding(rarity=1), subwords).fresh_bonus
    assert np.flatnonzero(bonus).tolist() == [1000, 1001]


def test_plan_rarity_tips_the_choice_of_a_keyword():
    logits = jnp.zeros((1, len(WORDS))).at[0, 50].set(1)
    keys, plan = jax.random.split(jax.random.key(0), 1), np.zeros((1, 5), int)
    choosers = [TokenSampler.of(Decoding(plan_rarity=x), tokenizer_of(WORDS)) for x in (0.7, 0.75)]
    found = [int(x.for_keywords()(logits, keys, plan, np.array([False]))[0]) for x in choosers]
    assert found == [50, 400]  # The bonus passes 1 at 1 / log(4), which is 0.72.


def test_a_named_setting_keeps_the_models_limits_and_takes_other_options():
    own = Decoding(temperature=0.8, top_k=10, max_tokens=90)
    assert own.changed(" Paper") == Decoding(max_tokens=90)
    assert own.changed("paper", top_k=1) == Decoding(max_tokens=90, top_k=1)
    searched = own.changed("balanced", beam_size=2)
    assert (searched.temperature, searched.rarity, searched.beam_size) == (0, 0, 2)
    with pytest.raises(UserError, match="paper or fluent or balanced or diverse"):
        own.changed("wild")
    with pytest.raises(UserError, match="beam search takes none"):
        own.changed(beam_size=2, rarity=1)
