"""One tiny run, from training to scores, and the ways in which it can be misused."""

import json
import re
import shutil
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import storyvae
from storyvae.cli.main import COMMANDS, run
from storyvae.data.readers import read_stories
from storyvae.storage.model_folder import export_model, read_model
from tests.helpers import DEMO, QUICK, ROOT, read_jsonl, snapshot

CONFIG = f"--config={ROOT / 'configs' / 'rocstories.py'}:cvae_cache,tiny"


@pytest.fixture(scope="module")
def workdir(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "model"
    assert (
        run(
            [
                "train",
                CONFIG,
                f"--data={data}",
                f"--workdir={folder}",
                "--config.train.checkpoint_every=50",
                *QUICK,
            ]
        )
        == 0
    )
    return folder


@pytest.fixture(scope="module")
def export(workdir):
    assert run(["export", f"--model={workdir}", f"--out={workdir.parent / 'export'}"]) == 0
    return (workdir.parent / "export").rename(workdir.parent / "moved")


def test_training_learns_and_logs(workdir):
    rows = read_jsonl(workdir / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, *range(20, 301, 20)]
    assert rows[-1]["reconstruction"] < rows[0]["reconstruction"] / 3
    assert (rows[0]["kl_weight"], rows[-1]["kl_weight"], rows[-1]["epoch"]) == (0, 1, 60)
    assert all(row["stories_per_second"] > 0 for row in rows)

    raw, logged = next((workdir / "tensorboard").iterdir()).read_bytes(), {}
    while raw:
        (size,) = struct.unpack("Q", raw[:8])
        event, raw = Event.FromString(raw[12 : 12 + size]), raw[16 + size :]
        logged.update((event.step, v.simple_value) for v in event.summary.value if v.tag == "loss")
    assert logged == {row["step"]: row["loss"] for row in rows}


def test_the_best_and_the_latest_two_checkpoints_are_kept_and_the_best_is_used(workdir):
    validated = [row for row in read_jsonl(workdir / "metrics.jsonl") if "valid_loss" in row]
    best = min(validated, key=lambda row: row["valid_loss"])["step"]
    assert best < 250  # It overfits forty stories.
    assert {int(path.name.split(".")[0]) for path in (workdir / "checkpoints").iterdir()} == {
        best,
        250,
        300,
    }
    assert read_model(workdir).training["step"] == best


def test_a_finished_run_run_again_takes_no_step(cli, data, workdir):
    def records():
        names = "metrics.jsonl", "run.json", "model.json"
        return snapshot(workdir / "checkpoints"), [(workdir / x).read_text() for x in names]

    before, flags = records(), (f"--data={data}", f"--workdir={workdir}", "--config.train.steps=9")
    assert "Resuming from step 300" in cli("train", "--config=cvae_cache,tiny", *flags)
    assert records() == before


def test_generate_writes_in_order_whatever_the_batch_size_or_source(cli, workdir, export, tmp_path):
    a, b = tmp_path / "a.jsonl", tmp_path / "new" / "b.jsonl"
    shared = "generate", f"--titles={DEMO}", "--samples=2", "--seed=3"
    cli(*shared, f"--model={workdir}", f"--out={a}", "--batch_size=3")
    cli(*shared, f"--model={export}", f"--out={b}", "--batch_size=1")
    assert a.read_text() == b.read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "new"]

    stories = read_jsonl(a)
    expected = [(row.id, row.title, sample) for row in read_stories(str(DEMO)) for sample in (0, 1)]
    assert [(s["id"], s["title"], s["sample"]) for s in stories] == expected
    assert stories[0]["story"] != stories[1]["story"]
    for story in stories:
        assert len(story["sentences"]) == 5
        assert story["story"] == " ".join(story["sentences"])
        assert "<unk>" not in story["story"]
    scores = json.loads(cli("evaluate", f"--stories={a}", f"--references={DEMO}", "--json"))
    assert scores["stories"] == 100
    assert scores["bleu_1"] > 10


def test_python_writes_what_the_command_writes(cli, export):
    model = storyvae.load(export)
    story = model.generate("The dog", seed=5)
    assert cli("generate", f"--model={export}", "--title=the DOG", "--seed=5") == f"{story}\n"
    assert model.generate_many(["The dog", "A cat", "The bus"], seed=5)[0] == story
    assert model.generate_many([]) == []


def test_a_story_goes_on_from_an_opening_to_the_length_asked_for(export):
    model, opening = storyvae.load(export), "Dr. Quill had a zeppelin. It was late!"
    story = model.generate("The dog", opening=opening, sentences=7, beam_size=3, ending="Fin!")
    assert story.sentences[:2] == ("Dr. Quill had a zeppelin.", "It was late!")
    assert story.sentences[6:] == ("Fin!",)


def test_fine_tuning_starts_from_another_models_weights_words_and_decoding(
    cli, refused, workdir, export, tmp_path
):
    source = read_model(export)
    decoding = source.description.decoding.changed(temperature=0.3, block_ngrams=3)
    source = source._replace(description=source.description._replace(decoding=decoding))
    export_model(source, str(export := tmp_path / "source"))
    (tmp_path / "own.csv").write_text("title,story\nZeppelin,The dog flew. It was late.\n")
    own, data, run = tmp_path / "own.csv", tmp_path / "data", tmp_path / "run"
    cli("prepare", f"--train={own}", f"--valid={own}", f"--out={data}")
    flags = f"--data={data}", f"--workdir={run}", f"--init_from={export}", "--noshow_samples"
    assert "other data" in refused("train", CONFIG, f"--data={data}", f"--workdir={workdir}")
    flags += "--config.train.steps=1", "--config.decoding.block_ngrams=0", *QUICK
    assert "use its preset and scale" in refused("train", CONFIG, *flags, "--init_from=embedded")
    assert "does not know" in cli("train", CONFIG, *flags)
    before, after = read_model(export), read_model(run)
    known = before.description.tokenizer.tokens
    assert after.description.tokenizer.tokens == (*known, "zeppelin")
    moved = np.abs(after.params["embedding"][:-1] - before.params["embedding"]).max()
    assert moved == pytest.approx(0.01, rel=0.01)  # One step of Adam.
    assert after.description.decoding == decoding.changed(block_ngrams=0)
    assert read_jsonl(run / "metrics.jsonl")[0]["kl_weight"] == 1

    assert "Resuming from step 1" in cli("train", CONFIG, *flags)
    assert "did not start from those" in refused("train", CONFIG, *flags, "--init_from=embedded")
    assert "Resuming from step 1" in cli("train", CONFIG, f"--data={data}", f"--workdir={run}")


def test_flags_name_the_columns_of_titles_and_references(cli, export, tmp_path):
    table, out = tmp_path / "own.csv", tmp_path / "out.jsonl"
    table.write_text("Heading;Body\nThe dog;It ran. It was late.\n")
    cli(
        "generate",
        f"--model={export}",
        f"--titles={table}",
        "--title_column=heading",
        f"--out={out}",
    )
    assert read_jsonl(out)[0]["title"] == "The dog"
    columns = "--title_column=heading", "--story_column=body"
    scores = cli("evaluate", f"--stories={out}", f"--references={table}", *columns, "--json")
    assert json.loads(scores)["reference_length"] == 7


def test_unknown_title_words_are_named(cli, export, caplog):
    cli("generate", f"--model={export}", "--title=The zeppelin")
    assert "does not know 'zeppelin'" in caplog.text
    with pytest.warns(UserWarning, match="does not know 'zeppelin'"):
        storyvae.load(export).generate("The zeppelin")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=cvae_cash,tiny"], "unknown preset 'cvae_cash'"),
        ([CONFIG.replace("tiny", "huge")], "unknown scale 'huge'"),
        (["--config=nowhere.py:cvae_cache,tiny"], "nowhere.py does not exist"),
        (["--config=cvae,tiny"], "model.cache_size=20, not 0"),
        (["--config=transformer_lm,tiny"], "model.family=recurrent, not transformer"),
        ([CONFIG, "--config.model.vocab_size=100"], "model.vocab_size="),
        ([CONFIG, "--config.train.stepz=1"], "stepz"),
        ([CONFIG, "--config.train.steps=many"], "many"),
        ([CONFIG, "--config.train.steps=0"], "train.steps is 0"),
        ([CONFIG, "--config.precision=float16"], "choose float32 or bfloat16"),
        ([CONFIG, "--config.train.batch_size=4"], "train.batch_size=8, not 4"),
        ([CONFIG, "--config.train.learning_rate=1e-7"], "train.learning_rate=0.01, not 1e-07"),
        ([CONFIG, "--config.precision=bfloat16"], "precision=float32, not bfloat16"),
        ([CONFIG, "--config.train.batch_size=1000000"], "from 1 to 65536"),
        ([CONFIG, "--data=nowhere"], "nowhere holds no prepared data"),
        ([CONFIG, "--coordinator=127.0.0.1:1"], "together"),
        ([CONFIG, "--init_from=shipped"], "did not start from those weights"),
        ([CONFIG, "--wrokdir=x"], "wrokdir"),
        ([], "--config is missing"),
    ],
)
def test_train_refuses_and_changes_nothing(refused, data, workdir, flags, message):
    before = snapshot(workdir)
    assert message in refused("train", f"--data={data}", f"--workdir={workdir}", *flags)
    assert snapshot(workdir) == before


def test_nothing_is_written_over(refused, data, workdir, export, tmp_path):
    (tmp_path / "out.jsonl").write_text("mine")
    before = snapshot(export), snapshot(tmp_path)
    for folder in (export, tmp_path):
        assert "not a workdir" in refused("train", CONFIG, f"--data={data}", f"--workdir={folder}")
    assert "already exists" in refused("export", f"--model={workdir}", f"--out={export}")
    assert "--overwrite" in refused("generate", "--title=A dog", f"--out={tmp_path / 'out.jsonl'}")
    assert (snapshot(export), snapshot(tmp_path)) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--title= "], "the title is empty"),
        (["--title=" + "dog " * 129], "over the limit"),
        (["--titles=nowhere.txt"], "nowhere.txt does not exist"),
        ([], "either --title"),
        (["--title=Lake", "fun"], "quote a pattern or spaces"),
        (["--title=A", "--model=nowhere"], "nowhere holds no model"),
        (["--title=A", "--top_k=5"], "set a temperature"),
        (["--title=A", "--temperature=nan"], "temperature is nan"),
        (["--title=A", "--keywords=dog"], "no planner"),
        (["--title=A", "--opening=It ran. It sat.", "--sentences=2"], "set sentences to 3"),
        (["--title=A", "--beam_size=2", "--temperature=1"], "does not sample"),
        (["--title=A", "--seed=-1"], "seed is -1"),
        (["--title=A", "--tittle=B"], "tittle"),
    ],
)
def test_generate_refuses(refused, export, tmp_path, flags, message):
    assert message in refused(
        "generate", f"--model={export}", f"--out={tmp_path / 'out.jsonl'}", *flags
    )
    assert not any(tmp_path.iterdir())


def test_loading_a_model_runs_no_code_from_it(refused, export, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    copy = shutil.copytree(export, tmp_path / "model")
    np.savez(copy / "weights.npz", embedding=np.array([Trap()]))
    assert "more than plain arrays" in refused("generate", f"--model={copy}", "--title=A")
    assert not (tmp_path / "sprung").exists()


def test_a_later_format_is_refused(refused, export, tmp_path):
    copy = shutil.copytree(export, tmp_path / "model")
    (copy / "model.json").write_text(json.dumps({"format": "storyvae-model", "version": 99}))
    assert "upgrade storyvae" in refused("generate", f"--model={copy}", "--title=A")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_each_flag_that_its_usage_names(cli, command):
    usage, _, flags = cli(command, "--help").partition("\nflags:")
    named = [
        word.strip("[(]").split("=")[0][2:]
        for word in usage.splitlines()[0].split()
        if "--" in word
    ]
    assert named
    assert all(re.search(rf"^ *--(\[no\])?{name}\b", flags, re.MULTILINE) for name in named)
    assert command in cli("--help")
