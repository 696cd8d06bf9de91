"""What users stored with a release still opens. Never regenerate tests/released; add to it."""

import csv
import json
import shutil

import pytest

import storyvae
from storyvae.models.folder import SHIPPED_MODEL, read_model
from storyvae.spec import Decoding
from tests.helpers import RELEASED, losses, read_jsonl

TITLES = RELEASED / "data" / "test.csv"


@pytest.mark.parametrize("model", ["export", "workdir"])
def test_stored_models_write_the_stories_that_they_wrote(cli, tmp_path, model):
    cli(
        "generate",
        f"--model={RELEASED / model}",
        f"--titles={TITLES}",
        f"--out={tmp_path / 'out'}",
        "--temperature=0.8",
    )
    stored = read_jsonl(RELEASED / "stories.jsonl")
    assert [s["story"] for s in read_jsonl(tmp_path / "out")] == [s["story"] for s in stored]


def test_stored_stories_are_scored(cli):
    scores = json.loads(
        cli(
            "evaluate",
            f"--stories={RELEASED / 'stories.jsonl'}",
            f"--references={TITLES}",
            "--json",
        )
    )
    assert scores["stories"] == 5
    assert scores["bleu_1"] > 0


def test_stored_scores_enter_a_comparison(cli):
    systems = f"--systems=kept={RELEASED / 'scores.json'},anew={RELEASED / 'stories.jsonl'}"
    flags = f"--references={TITLES}", f"--data={RELEASED / 'data'}", "--format=csv"
    kept, anew, *_ = csv.DictReader(cli("compare", systems, *flags).splitlines())
    assert [kept[key] for key in ("bleu_1", "distinct_2")] == ["25", anew["distinct_2"]]


def test_stored_sheets_are_read_back(cli):
    """A rule filled them in: 3 for each reference, and 1 for each stored story."""
    systems = json.loads(cli("ratings", f"--sheets={RELEASED / 'sheets'}", "--json"))["systems"]
    assert {name: x["overall"]["mean"] for name, x in systems.items()} == {"stored": 1, "demo": 3}


def test_a_stored_run_resumes_on_stored_data(cli, tmp_path):
    workdir = shutil.copytree(RELEASED / "workdir", tmp_path / "run")
    flags = (
        f"--flagfile={RELEASED / 'train.flags'}",
        f"--data={RELEASED / 'data'}",
        f"--workdir={workdir}",
    )
    assert "Resuming from step 200" in cli("train", *flags, "--config.train.steps=201")
    *earlier, before, after = losses(workdir)
    assert [*earlier, before] == losses(RELEASED / "workdir")
    assert after["kl_weight"] == 1
    assert after["valid_loss"] == pytest.approx(before["valid_loss"], rel=0.02)


def test_the_released_command_for_fine_tuning_still_starts_from_the_shipped_model(
    cli, data, tmp_path
):
    flags = "--config=cvae_cache,small", "--config.model.title_in_cache=True", "--init_from=shipped"
    short = "steps=1", "batch_size=8", "negatives=0"
    flags += (*(f"--config.train.{x}" for x in short), "--config.execution.block_rows=0")
    cli("train", *flags, f"--data={data}", f"--workdir={tmp_path}", "--noshow_samples")
    assert losses(tmp_path)[-1]["valid_perplexity"] < 500  # Fresh weights give about 16,000.


def test_the_shipped_model_writes_readable_stories():
    story = storyvae.load().generate("Lake fun")
    assert len(story.sentences) == 5
    assert all(s[0].isupper() and s[-1] in ".!" and s[-2] != " " for s in story.sentences)
    assert sum(path.stat().st_size for path in SHIPPED_MODEL.iterdir()) <= 15e6


def test_the_shipped_model_decodes_as_balanced_unless_told(refused):
    own = read_model(SHIPPED_MODEL).description.decoding
    assert own == own.changed("Balanced") != own.changed("diverse")
    assert own.changed("paper", block_ngrams=2) == Decoding(block_ngrams=2)
    assert "balanced or diverse" in refused("generate", "--title=Lake", "--decoding=wild")
