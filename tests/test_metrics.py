import json

import nltk
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from storyvae.data.readers import read_stories
from storyvae.metrics import overlap
from storyvae.text.tokens import tokenize
from tests.helpers import DEMO, ROOT

STORY = st.lists(st.sampled_from("abc"), max_size=12)
ROC_TEST = ROOT.parent / "shared" / "data" / "roc" / "test.csv.gz"
ROWS = list(read_stories(str(DEMO)))


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"--stories={path}"


@given(st.lists(st.tuples(STORY, STORY), min_size=1, max_size=5))
def test_bleu_is_sacrebleus(pairs):
    stories, references = zip(*pairs, strict=True)
    for n, score in enumerate(overlap.bleu(stories, references), 1):
        metric = sacrebleu.BLEU(max_ngram_order=n, tokenize="none", smooth_method="none")
        expected = metric.corpus_score([*map(" ".join, stories)], [[*map(" ".join, references)]])
        assert score == pytest.approx(expected.score, abs=1e-9)


@given(st.lists(STORY, max_size=5), st.integers(1, 4))
def test_distinct_counts_nltks_ngrams(stories, n):
    grams = [gram for story in stories for gram in nltk.ngrams(story, n)]
    assert overlap.distinct(stories, n) == pytest.approx(100 * len(set(grams)) / (len(grams) or 1))


@pytest.mark.skipif(not ROC_TEST.exists(), reason="ROCStories may not be redistributed")
def test_unrelated_human_stories_score_the_known_values():
    stories = [tokenize(" ".join(row.sentences)) for row in read_stories(str(ROC_TEST))]
    scores = list(overlap.score(stories[1:] + stories[:1], stories).values())
    assert scores[:8] == pytest.approx(
        [24.99, 7.14, 1.96, 0.61, 3.05, 27.01, 62.64, 86.17], abs=0.01
    )


def test_evaluate_matches_by_id_and_not_by_order(cli, tmp_path):
    records = [{"id": row.id, "story": " ".join(row.sentences).upper()} for row in ROWS[::-1]]
    arguments = "evaluate", write(tmp_path / "s.jsonl", records), f"--references={DEMO}"
    scores = json.loads(cli(*arguments, "--json"))
    assert scores["bleu_4"] == 100
    assert scores["stories"] == 50
    assert scores["length"] == scores["reference_length"]
    assert f"{scores['distinct_2']:.2f}" in cli(*arguments)


def test_evaluate_says_when_references_are_left_out(cli, tmp_path, caplog):
    records = [{"id": "demo-02", "sentences": ROWS[1].sentences}]
    assert "100.00" in cli("evaluate", write(tmp_path / "s.jsonl", records), f"--references={DEMO}")
    assert "49 of 50 references have no story" in caplog.text


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "holds no stories"),
        ([{"id": "other", "story": "Hi."}], "line 1: the id 'other' is not in"),
        ([{"id": "demo-01", "story": "Hi."}] * 2, "line 2 repeats the id"),
        ([{"id": "demo-01"}], "line 1 is not a story"),
        ([{"id": "demo-01", "story": None}], "line 1 is not a story"),
        (["text"], "line 1 is not a story"),
        ([{"id": "demo-01", "story": "Hi.", "version": 2}], "upgrade storyvae"),
    ],
)
def test_evaluate_refuses(refused, tmp_path, records, message):
    assert message in refused(
        "evaluate", write(tmp_path / "s.jsonl", records), f"--references={DEMO}"
    )
