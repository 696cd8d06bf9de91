"""Each metric against a library or a plain restatement of its definition."""

import nltk
import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from nltk.metrics import AnnotationTask, binary_distance, interval_distance
from scipy import stats

from storyvae.metrics import latent, overlap, repetition, resampling
from storyvae.metrics.agreement import krippendorff_alpha
from storyvae.metrics.grams import grams_of

STORY = st.lists(st.lists(st.sampled_from("abc"), max_size=7), max_size=4)
# Each story comes with a reference, and with whether a draw keeps it.
DRAW = st.lists(st.tuples(STORY, STORY, st.booleans()), min_size=1, max_size=5)


def unzip(draw):
    """All the stories and references, the draw's row, and the stories that it keeps."""
    stories, references, kept = zip(*draw, strict=True)
    return stories, references, np.array([kept], float), [x[0] for x in draw if x[2]]


def flat(story):
    return [word for sentence in story for word in sentence]


def trigrams(words):
    return list(nltk.ngrams(words, 3))


def mean(values):
    return 100 * np.mean(values) if len(values) else 0


def repeated(grams):
    return 100 * (1 - len(set(grams)) / len(grams)) if grams else 0


@given(DRAW)
def test_bleu_is_sacrebleus(draw):
    stories, references, kept, _ = unzip(draw)
    ours, theirs = ([" ".join(flat(x[side])) for x in draw if x[2]] or [""] for side in (0, 1))
    for n, (score,) in enumerate(overlap.bleu(stories, references, kept), 1):
        metric = sacrebleu.BLEU(max_ngram_order=n, tokenize="none", smooth_method="none")
        assert score == pytest.approx(metric.corpus_score(ours, [theirs]).score, abs=1e-9)


@given(DRAW, st.integers(1, 4))
def test_distinct_counts_nltks_ngrams(draw, n):
    stories, _, kept, chosen = unzip(draw)
    grams = [gram for story in chosen for gram in nltk.ngrams(flat(story), n)]
    expected = len(set(grams)) / (len(grams) or 1)
    assert grams_of(stories)[n].distinct_share(kept) == pytest.approx([expected])


@given(DRAW)
def test_repetition_between_stories(draw):
    stories, _, kept, chosen = unzip(draw)
    scores = repetition.between_stories(grams_of(stories)[3], kept)
    whole = [gram for story in chosen for gram in trigrams(flat(story))]
    assert scores["inter_repetition"] == pytest.approx(repeated(whole))
    for i in range(4):
        grams = [gram for story in chosen if len(story) > i for gram in trigrams(story[i])]
        assert scores.get(f"inter_repetition_{i + 1}", 0) == pytest.approx(repeated(grams))


@given(DRAW)
def test_repetition_inside_stories(draw):
    stories, _, kept, chosen = unzip(draw)
    grams, every = grams_of(stories)[3], []
    scores = repetition.inside_stories(grams, kept)
    for i in range(1, 4):
        shares = [
            np.mean(
                [[gram in trigrams(early) for gram in trigrams(story[i])] for early in story[:i]]
            )
            for story in chosen
            if len(story) > i and trigrams(story[i])
        ]
        assert scores.get(f"intra_repetition_{i + 1}", 0) == pytest.approx(mean(shares))
        every += shares
    assert scores["intra_repetition"] == pytest.approx(mean(every))
    own = [flat(map(trigrams, story)) for story in chosen]
    expected = mean([repeated(x) / 100 for x in own if x])
    assert repetition.repeated_trigrams(grams, kept) == pytest.approx(expected)


@given(*[st.lists(st.lists(st.integers(4, 5), max_size=30), min_size=1, max_size=4)] * 2)
def test_copying(written, training):
    def stream(stories):
        return np.array(flat(stories), int), np.arange(len(stories)).repeat([*map(len, stories)])

    held = {gram for story in training for gram in nltk.ngrams(story, 8)}
    expected = mean([gram in held for story in written for gram in nltk.ngrams(story, 8)])
    pieces = stream(training[:1]), stream(training[1:] or [[]])
    assert overlap.copied(stream(written), pieces, np.ones((1, len(written)))) == pytest.approx(
        expected
    )


def test_the_interval_and_the_paired_test_of_a_mean_are_students():
    rng, kept, ratios = np.random.default_rng(0), resampling.halves(400), []
    for a in rng.normal(size=(30, 400)):
        b = a + rng.normal(0.02, 0.1, 400)
        (mean_a, *draws_a), (mean_b, *draws_b) = (resampling.ratio(kept, x, 1) for x in (a, b))
        z = stats.norm.isf(resampling.p_value(mean_a - mean_b, np.subtract(draws_a, draws_b)) / 2)
        width = resampling.margin(draws_a) / (1.96 * stats.sem(a))
        ratios.append([width, z / abs(stats.ttest_rel(a, b).statistic)])
    np.testing.assert_allclose(np.mean(ratios, 0), 1, atol=0.03)
    assert (np.std(ratios, 0) < 0.07).all()


def test_distincts_interval_covers_its_spread_over_fresh_test_sets():
    rng, kept = np.random.default_rng(0), resampling.halves(100)
    sets = (rng.zipf(1.5, (100, 1, 20)).tolist() for _ in range(60))
    values = np.array([grams_of(stories)[2].distinct_share(kept) for stories in sets])
    margin = np.mean([resampling.margin(draws) for draws in values[:, 1:]])
    assert 0.9 < margin / (1.96 * values[:, 0].std()) < 1.6


def test_mutual_information_and_active_units_of_a_gaussian_channel():
    spread = np.array([0.8, 0.5, 0.05])
    means = np.random.default_rng(1).normal(size=(2000, 3)) * spread
    stds = np.sqrt(1 - spread**2) * np.ones_like(means)
    assert latent.mutual_information(means, stds) == pytest.approx(-np.log(stds[0]).sum(), abs=0.05)
    assert latent.mutual_information(0 * means + 3, stds) == pytest.approx(0, abs=1e-9)
    assert latent.active_units(means) == 2


@pytest.mark.parametrize(("levels", "distance"), [(3, interval_distance), (2, binary_distance)])
def test_agreement_is_nltks_alpha(levels, distance):
    rng = np.random.default_rng(0)
    items = [
        np.minimum(rng.integers(0, levels, rng.integers(1, 5)), i % 3).tolist() for i in range(30)
    ]
    table = [(rater, i, x) for i, item in enumerate(items) for rater, x in enumerate(item)]
    assert krippendorff_alpha(items) == pytest.approx(AnnotationTask(table, distance).alpha())
    assert krippendorff_alpha([[1], [2]]) is krippendorff_alpha([[1, 1]]) is None
