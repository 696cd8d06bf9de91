"""`evaluate --model`, on the shipped model and on one that knows nothing."""

import json

import jax
import numpy as np
import pytest

from storyvae.data.readers import read_stories
from storyvae.storage.model_folder import export_model, read_model
from tests.helpers import DEMO, RELEASED

ROWS = list(read_stories(str(DEMO)))[:12]


@pytest.fixture
def scores(cli, tmp_path):
    """The Story Cloze file's wrong endings are the right ones backwards."""
    lines = [
        "InputStoryid\t"
        + "".join(f"InputSentence{n}\t" for n in (1, 2, 3, 4))
        + "RandomFifthSentenceQuiz1\tRandomFifthSentenceQuiz2\tAnswerRightEnding"
    ]
    for i, row in enumerate(ROWS):
        *start, right = row.sentences
        endings = [right, " ".join(right.split()[::-1])][:: -1 if i % 2 else 1]
        lines.append("\t".join([row.id, *start, *endings, str(1 + i % 2)]))
    (tmp_path / "cloze.tsv").write_text("\n".join(lines))
    flags = f"--references={DEMO}", f"--cloze={tmp_path / 'cloze.tsv'}", "--limit=12", "--draws=5"
    return lambda model: json.loads(cli("evaluate", f"--model={model}", *flags, "--json"))


def test_the_shipped_model_uses_its_latent_its_title_and_grammar(scores):
    found = scores("shipped")
    assert found["recovery_posterior"] > found["recovery_prior"] + 5
    assert found["perplexity"] < found["perplexity_bound"] < 150
    assert found["kl"] == pytest.approx(sum(found["kl_by_dimension"]), abs=0.01)
    assert found["reconstruction_gap"] > found["kl"] > 3
    assert 3 < found["mutual_information"] <= found["mutual_information_limit"]
    assert found["title_ranking"] > 40
    assert found["cloze"] == 100
    assert "scored:12," in found["signature"]


def test_a_model_of_zeros_guesses_uniformly_and_loses_its_ties(scores, tmp_path):
    saved = read_model(str(RELEASED / "export"))
    export_model(
        saved._replace(params=jax.tree.map(np.zeros_like, saved.params)), str(tmp_path / "zeros")
    )
    found = scores(tmp_path / "zeros")
    assert [found["perplexity"], found["perplexity_bound"]] == pytest.approx([300] * 2, rel=1e-4)
    for key in ("kl", "mutual_information", "active_units", "reconstruction_gap", "title_ranking"):
        assert found[key] == pytest.approx(0, abs=1e-9), key
    assert found["recovery_posterior"] == found["recovery_prior"]


def test_a_cloze_file_needs_its_two_endings(refused):
    flags = "evaluate", f"--references={DEMO}", f"--cloze={DEMO}"
    assert "Story Cloze Test file" in refused(*flags, "--model=shipped")
    assert "without --model" in refused(*flags, f"--stories={DEMO}")
