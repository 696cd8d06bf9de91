"""What users stored with a release still opens. Never regenerate tests/released; add to it."""

import csv
import json
import os
import shutil

import numpy as np
import pytest

import storyvae
from storyvae import Story
from storyvae.data.corpus import Corpus
from storyvae.data.readers import read_stories
from storyvae.errors import UserError
from storyvae.evaluation.results import Result
from storyvae.inference.output import ResumableOutput
from storyvae.spec.decoding import Decoding
from storyvae.storage.model_folder import NAMED_MODELS, SHIPPED_MODEL, read_model
from tests.helpers import DEMO, QUICK, RELEASED, losses, read_jsonl

TITLES = RELEASED / "data" / "test.csv"
RUNS = "", "hierarchical", "plan_cvae", "plan_and_write"
TRANSFORMERS = "residual", "additive", "open_ended", "workdir", "format_3"

# What the release gave in float32 for each model, from the stories and options below.
ANSWERS = json.loads((RELEASED / "answers.json").read_text())
CAT = Story(
    title="The Old Cat",
    sentences=(
        "Tom had a cat.",
        "It was old.",
        "He went to the store.",
        "He found a blanket.",
        "The cat was happy.",
    ),
)
STORIES = [
    Story(title="The dog", sentences=("Tom had a dog.", "It ran to the park.", "He was sad!")),
    Story(title="", sentences=("Ann made a cake.", "She ate it.", "Then she went to bed.")),
]
GREEDY = {
    "temperature": 0,
    "plan_temperature": 0,
    "latent_temperature": 0,
    "name_temperature": 0,
    "first_temperature": 0,
    "best_of": 1,
    "max_tokens": 6,
}


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    """A copy of the stored transformers, which name their base's folder in full as a run does."""
    folder = shutil.copytree(RELEASED / "transformer", tmp_path_factory.mktemp("stored") / "copy")
    for path in folder.glob("*/model.json"):
        record = json.loads(path.read_text())
        record["model"]["base"] = str(RELEASED / "transformer" / "base")
        path.write_text(json.dumps(record))
    return folder


def assert_scores(model, stories, answers):
    scores = model.score(stories, draws=2)
    for name in answers.keys() & {"log_likelihood", "kl", "bound"}:
        found = [getattr(score, name) for score in scores]
        np.testing.assert_allclose(found, answers[name], rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", ["export", *(os.path.join(run, "workdir") for run in RUNS)])
def test_stored_models_give_their_stored_likelihoods(name):
    assert_scores(storyvae.load(RELEASED / name), [CAT], ANSWERS[name])


def test_the_embedded_model_gives_its_stored_likelihoods():
    assert_scores(storyvae.load("shipped"), [CAT], ANSWERS["shipped"])


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_stored_transformers_give_their_stored_likelihoods_and_latents(transformer, name):
    """The exports have random weights. `additive` has residual_latent=False and a gated cache."""
    model, answers = storyvae.load(transformer / name), ANSWERS[f"transformer/{name}"]
    assert_scores(model, STORIES, answers)
    for kind, method in (("posterior", model.encode), ("prior", model.prior)):
        if kind in answers:
            found = [latents.mean for latents in method(STORIES)]
            np.testing.assert_allclose(found, answers[kind], rtol=1e-4, atol=1e-4, err_msg=kind)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_stored_transformers_write_their_stored_greedy_story(transformer, name):
    answers = ANSWERS[f"transformer/{name}"]
    model = storyvae.load(transformer / name, precision="float32")
    story = model.generate("The lake", **GREEDY, sentences=3, plan=False)
    assert [[*story.sentences], [*story.plan]] == [answers["sentences"], answers["plan"]]


def test_a_stored_direction_steers_its_own_model_and_no_other(transformer):
    path, model = transformer / "direction.json", storyvae.load(transformer / "residual")
    numbers = json.loads(path.read_text())["direction"]
    story = model.generate("The lake", **GREEDY, mood=path, mood_amount=20)
    assert story == model.generate("The lake", **GREEDY, mood=numbers, mood_amount=20)
    assert story != model.generate("The lake", **GREEDY)
    with pytest.raises(UserError, match="another model"):
        storyvae.load(transformer / "workdir").generate("The lake", mood=path)


def test_a_stored_transformer_run_resumes_on_stored_data(cli, transformer, tmp_path):
    """The step is tiny, so that the weights must validate as they did."""
    workdir = shutil.copytree(transformer / "workdir", tmp_path / "run")
    record = json.loads((workdir / "run.json").read_text())
    record["train"]["learning_rate"] = 1e-9
    (workdir / "run.json").write_text(json.dumps(record))
    fields = f"model.base={RELEASED / 'transformer' / 'base'}", "train.steps=21"
    stored = [x for x in (transformer / "train.flags").read_text().split() if "bag_size" not in x]
    flags = *stored, f"--data={transformer / 'data'}"
    flags += (*(f"--config.{x}" for x in fields), "--config.train.learning_rate=1e-9")
    assert "Resuming from step 20" in cli("train", *flags, f"--workdir={workdir}")
    *earlier, before, after = losses(workdir)
    assert [*earlier, before] == losses(transformer / "workdir")
    for name in ("valid_reconstruction", "valid_plan", "valid_kl"):
        assert after[name] == pytest.approx(before[name], rel=1e-3), name


def test_a_stored_job_keeps_its_stories_and_is_finished(cli, tmp_path):
    out = shutil.copytree(RELEASED / "job", tmp_path / "job") / "stories.jsonl"
    flags = f"--model={RELEASED / 'export'}", f"--titles={TITLES}", "--temperature=0.8"
    assert "resuming after 2" in cli("generate", *flags, f"--out={out}")
    assert out.read_text().startswith((RELEASED / "job" / "stories.jsonl.partial").read_text())
    assert [story["id"] for story in read_jsonl(out)] == [x.id for x in read_stories(str(TITLES))]


def test_a_stored_job_of_format_1_is_finished_but_not_with_a_ban(cli, refused, tmp_path):
    out = shutil.copytree(RELEASED / "job_1", tmp_path / "job") / "stories.jsonl"
    flags = f"--model={RELEASED / 'export'}", "--title=The lake", f"--out={out}"
    assert "from other titles, settings" in refused("generate", *flags, "--ban=the")
    assert "resuming after 1" in cli("generate", *flags)


def test_stored_data_with_no_paragraphs_is_refused_for_an_outline(refused, transformer, tmp_path):
    flags = f"--config.model.base={transformer / 'base'}", f"--data={transformer / 'data'}"
    flags += "--config=transformer_outline,tiny", "--config.model.latent_size=3"
    assert "`storyvae prepare` again" in refused("train", *flags, f"--workdir={tmp_path}")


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


def test_a_stored_plain_likelihood_is_no_longer_called_a_bound():
    path = RELEASED / "transformer" / "scores.json"
    stored, result = json.loads(path.read_text())["scores"], Result.read(str(path), "old")
    assert result.scores.pop("text_perplexity") == stored.pop("perplexity")
    assert result.scores == {key: x for key, x in stored.items() if key != "perplexity_bound"}


def test_a_job_is_not_resumed_on_a_base_whose_config_has_changed(
    cli, refused, transformer, tmp_path, monkeypatch
):
    """The stored model has no checksum of its config, so only the job's record can tell."""
    base = shutil.copytree(RELEASED / "transformer" / "base", tmp_path / "base")
    flags = f"--model={transformer / 'residual'}", f"--base={base}", f"--out={tmp_path / 'out'}"
    flags += "--title=The lake", *(f"--{name}={x}" for name, x in GREEDY.items())
    monkeypatch.setattr(ResumableOutput, "finish", lambda _: None)
    cli("generate", *flags)
    assert "resuming after 1" in cli("generate", *flags)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": 9.0}))
    assert "from other titles, settings or weights" in refused("generate", *flags)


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


def test_the_embedded_model_writes_readable_stories(cli):
    story = storyvae.load("embedded").generate("Lake fun")
    assert len(story.sentences) == 5
    assert all(s[0].isupper() and s[-1] in ".!" and s[-2] != " " for s in story.sentences)
    assert cli("generate", "--model=embedded", "--title=Lake fun").splitlines()[1] == story.story


def test_the_default_model_is_smol_360m_and_with_no_network_the_embedded_one_is_named(
    refused, monkeypatch
):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(UserError, match=r'SmolLM2-360M .* "embedded" needs no download'):
        storyvae.load()
    assert '"embedded" needs no download' in refused("generate", "--title=Lake fun")


@pytest.mark.parametrize(
    ("name", "most"),
    [("shipped", 15e6), ("smol-360m", 12e6), ("smol-1.7b", 15e6), ("smol-360m-long", 12e6)],
)
def test_each_shipped_model_is_small_and_has_its_card(name, most):
    sizes = {x.name: x.stat().st_size for x in NAMED_MODELS[name].iterdir() if x.is_file()}
    assert {"README.md", "model.json", "weights.npz"} <= sizes.keys()
    assert sum(sizes.values()) <= most


def test_the_embedded_model_decodes_as_fluent_unless_told(refused):
    own = read_model(SHIPPED_MODEL).description.decoding
    assert own == own.changed("Fluent") != own.changed("diverse")
    assert own.changed("paper", block_ngrams=2) == Decoding(block_ngrams=2)
    assert "balanced or diverse" in refused(
        "generate", "--model=embedded", "--title=Lake", "--decoding=wild"
    )
