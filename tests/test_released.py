"""What users stored with a release still opens. Never regenerate tests/released; add to it."""

import csv
import json
import os
import shutil

import numpy as np
import pytest

import storyvae
from storyvae.cli.main import run as run_command
from storyvae.data.corpus import Corpus
from storyvae.data.readers import read_stories
from storyvae.spec.decoding import Decoding
from storyvae.storage.model_folder import NAMED_MODELS, SHIPPED_MODEL, read_model
from tests.helpers import DEMO, QUICK, RELEASED, losses, read_jsonl

TITLES = RELEASED / "data" / "test.csv"


RUNS = "", "hierarchical", "plan_cvae", "plan_and_write"


def written(path):
    """One stored story has half a contraction, which is now spelled out."""
    return [(x["story"].replace(" N't", " Not"), x.get("plan", [])) for x in read_jsonl(path)]


@pytest.mark.parametrize("model", ["export", *(os.path.join(run, "workdir") for run in RUNS)])
def test_stored_models_write_the_stories_that_they_wrote(cli, tmp_path, monkeypatch, model):
    """The stored planners chose "." as a keyword, so the ban on punctuation is lifted."""
    monkeypatch.setattr("storyvae.sampling.token_sampler.is_word", bool)
    flags = f"--model={RELEASED / model}", f"--titles={TITLES}", "--temperature=0.8"
    cli("generate", *flags, f"--out={tmp_path / 'out'}")
    assert written(tmp_path / "out") == written((RELEASED / model).parent / "stories.jsonl")


def test_the_shipped_model_writes_the_stories_that_it_wrote(cli, tmp_path):
    cli("generate", f"--titles={TITLES}", "--decoding=balanced", f"--out={tmp_path / 'out'}")
    assert written(tmp_path / "out") == written(RELEASED / "shipped" / "stories.jsonl")


def test_a_stored_job_is_finished(cli, tmp_path):
    out = shutil.copytree(RELEASED / "job", tmp_path / "job") / "stories.jsonl"
    flags = f"--model={RELEASED / 'export'}", f"--titles={TITLES}", "--temperature=0.8"
    assert "resuming after 2" in cli("generate", *flags, f"--out={out}")
    assert written(out) == written(RELEASED / "stories.jsonl")


def test_stored_stories_get_their_stored_scores(cli):
    flags = f"--stories={RELEASED / 'stories.jsonl'}", f"--references={TITLES}", "--json"
    scores = json.loads(cli("evaluate", *flags, f"--data={RELEASED / 'data'}"))
    stored = json.loads((RELEASED / "scores.json").read_text())["scores"]
    assert {key: scores[key] for key in stored} == pytest.approx(stored, abs=0.01)


class Characters:
    vocabulary, tokens = None, [*map(chr, range(128))]

    def encode(self, text):
        return [*text.encode(), 3]


def test_any_tokenizer_reads_a_corpus_as_typed_and_one_of_format_1_as_its_words_spell_it(data):
    def lines(folder):
        (tokens, starts, _), ids = Corpus.open(str(folder)).tokenized("train", Characters())
        return [bytes(line[:-1].tolist()).decode() for line in np.split(ids[tokens], starts[1:-1])]

    typed = {line for row in read_stories(str(DEMO)) for line in (row.title, *row.sentences)}
    assert len(lines(data)) == len(lines(RELEASED / "data")) == 240
    assert set(lines(data)) < typed
    assert set(map(str.lower, lines(RELEASED / "data"))) < set(map(str.lower, typed))


def test_stored_scores_enter_a_comparison(cli):
    systems = f"--systems=kept={RELEASED / 'scores.json'},anew={RELEASED / 'stories.jsonl'}"
    flags = f"--references={TITLES}", f"--data={RELEASED / 'data'}", "--format=csv"
    kept, anew, *_ = csv.DictReader(cli("compare", systems, *flags).splitlines())
    assert [kept[key] for key in ("bleu_1", "distinct_2")] == ["25", anew["distinct_2"]]


def test_stored_sheets_are_read_back(cli):
    """A rule filled them in: 3 for each reference, and 1 for each stored story."""
    systems = json.loads(cli("ratings", f"--sheets={RELEASED / 'sheets'}", "--json"))["systems"]
    assert {name: x["overall"]["mean"] for name, x in systems.items()} == {"stored": 1, "demo": 3}


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_resumes_on_stored_data(cli, tmp_path, run):
    workdir = shutil.copytree(RELEASED / run / "workdir", tmp_path / "run")
    flags = f"--flagfile={RELEASED / run / 'train.flags'}", f"--data={RELEASED / 'data'}"
    step = losses(workdir)[-1]["step"]
    out = cli("train", *flags, f"--workdir={workdir}", f"--config.train.steps={step + 1}")
    assert f"Resuming from step {step}" in out
    *earlier, before, after = losses(workdir)
    assert [*earlier, before] == losses(RELEASED / run / "workdir")
    assert after["kl_weight"] == 1
    loss = (
        "valid_reconstruction" if after.get("valid_plan") else "valid_loss"
    )  # Plans lost their ".".
    assert after[loss] == pytest.approx(before[loss], rel=0.02)


def test_the_released_command_for_fine_tuning_still_starts_from_the_shipped_model(
    cli, data, tmp_path
):
    flags = "--config=cvae_cache,small", "--config.model.title_in_cache=True", "--init_from=shipped"
    short = "steps=1", "batch_size=8", "negatives=0"
    flags += (*(f"--config.train.{x}" for x in short), *QUICK)
    cli("train", *flags, f"--data={data}", f"--workdir={tmp_path}", "--noshow_samples")
    assert losses(tmp_path)[-1]["valid_perplexity"] < 500  # Fresh weights give about 16,000.


def test_the_embedded_model_writes_readable_stories_and_says_once_that_there_are_better(
    capsys, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    story = storyvae.load().generate("Lake fun")
    assert len(story.sentences) == 5
    assert all(s[0].isupper() and s[-1] in ".!" and s[-2] != " " for s in story.sentences)
    for is_first in (True, False):
        assert run_command(["generate", "--title=Lake fun"]) == 0
        out, err = capsys.readouterr()
        assert (out.splitlines()[1], "smol-360m" in err) == (story.story, is_first)


@pytest.mark.parametrize(
    ("name", "most"), [("shipped", 15e6), ("smol-360m", 12e6), ("smol-1.7b", 12e6)]
)
def test_each_shipped_model_is_small_and_has_its_card(name, most):
    sizes = {x.name: x.stat().st_size for x in NAMED_MODELS[name].iterdir() if x.is_file()}
    assert {"README.md", "model.json", "weights.npz"} <= sizes.keys()
    assert sum(sizes.values()) <= most


def test_the_embedded_model_decodes_as_fluent_unless_told(refused):
    own = read_model(SHIPPED_MODEL).description.decoding
    assert own == own.changed("Fluent") != own.changed("diverse")
    assert own.changed("paper", block_ngrams=2) == Decoding(block_ngrams=2)
    assert "balanced or diverse" in refused("generate", "--title=Lake", "--decoding=wild")
