"""A sweep's runs, its resuming and its table."""

import contextlib
import csv
import dataclasses
import json
import pathlib
import random
import re
import shutil
import signal
import sys
import zlib

import jax
import numpy as np
import pytest
from etils import epath

from launch.reproduce import reproduce
from storyvae.cli import main
from storyvae.cli.experiment import CommandRunner
from storyvae.data.prepare import prepare
from storyvae.errors import UserError
from storyvae.evaluation.results import Result
from storyvae.evaluation.table import Table
from storyvae.storage.checkpoints import Checkpoints
from storyvae.storage.model_folder import Description, export_model, read_model
from storyvae.storage.records import write_record
from storyvae.training.loop import Trainer
from tests.helpers import (
    QUICK,
    RELEASED,
    finish,
    read_jsonl,
    snapshot,
    start,
    wait_for,
)

WHOLE = ["train", "generate", "evaluate"]
CONFIG = """from storyvae.configs import presets


def get_config(choice):
    config = presets.preset_config(*presets.parse(choice))
    config.train.learning_rate, config.decoding.temperature = {}, {}
    return config
"""


def digest(*things):
    return zlib.crc32(repr(things).encode()) % 100_000


def read(*parts):
    path = pathlib.Path(*parts)
    return snapshot(path) if path.is_dir() else path.read_bytes()


class Steps(list):
    """In place of the commands, it lists them. Each output depends on all of its inputs.

    `train` is the real command, with its records and refusals, but for the updates.
    """

    fails = staticmethod(lambda step: False)

    def names(self):
        names = [step[0] for step in self]
        self.clear()
        return names

    def run(self, step):
        self.append(step)
        self.stops = self.fails(step)
        if step[0] == "train":
            return main.run(step) == 0
        given = dict(word[2:].split("=", 1) for word in step[1:])
        model, out = epath.Path(given.pop("model")), pathlib.Path(given.pop("out"))
        assert not out.exists()
        if self.stops:
            return False
        saves = Checkpoints(model)
        weights = saves.notes(saves.latest_first()[0])["valid_loss"]
        if step[0] == "generate":
            own = {k: str(x) for k, x in vars(Description.read(model).decoding).items()}
            titles = read(given.pop("titles"))
            out.write_text(str(digest(weights, titles, sorted((own | given).items()))))
        else:
            texts = read(given.pop("stories")), read(given.pop("references"))
            texts += (read(given.pop("data"), "train.tokens.npy"),)
            scores = {"bleu_2": float(digest(weights, texts, given)), "kl": float(weights)}
            Result("", scores).write(str(out))
        return True

    def train(self, trainer):
        with contextlib.ExitStack() as stack:
            trainer._claim(stack)
        spec, saves = trainer._spec, trainer._folder / "checkpoints"
        source = trainer._source and [x.sum() for x in jax.tree.leaves(trainer._source.params)]
        before = [trainer._checkpoints.notes(x) for x in trainer._checkpoints.latest_first()]
        corpus = [*trainer._corpus.text("train")]
        now = digest(spec, trainer.description.spec, corpus, source, trainer._execution.precision)
        # A checkpoint carries on what earlier steps used.
        weights = before[0]["valid_loss"] if before else now
        saves.mkdir(exist_ok=True)
        notes = {"valid_loss": weights, "train": dataclasses.asdict(spec)}
        write_record(saves / f"{1 if self.stops else spec.steps}.json", "checkpoint", notes=notes)
        return int(self.stops)


@pytest.fixture
def steps(monkeypatch):
    steps = Steps()
    monkeypatch.setattr(CommandRunner, "__call__", lambda _, step: steps.run(step))
    monkeypatch.setattr(Trainer, "run", lambda trainer, _: steps.train(trainer))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return steps


def sweep(data, root, *more):
    vary = "--vary=model.cache_size=5, 50"
    return "sweep", "--presets=cvae_cache", vary, f"--data={data}", f"--root={root}", *more


def tiny(data, root, *more):
    lists = "--presets=clm", "--scale=tiny", "--seeds=0", "--format=csv"
    return "sweep", *lists, f"--data={data}", f"--root={root}", *more


def rows_of(table):
    return {row["system"]: row for row in csv.DictReader(table.splitlines())}


def test_the_table_has_each_settings_mean_and_deviation_over_seeds(cli, data, tmp_path, steps):
    rows = [*csv.reader(cli(*sweep(data, tmp_path, "--format=csv", "--columns=b-2")).splitlines())]
    assert rows[0] == ["system", "bleu_2", "bleu_2_margin", "bleu_2_p", "signature"]
    for row, size in zip(rows[1:], (5, 50), strict=True):
        assert row[0] == f"cvae_cache model.cache_size={size} (3 seeds)"
        paths = tmp_path.glob(f"cvae_cache-small-model.cache_size={size}-[012].scores.json")
        own = [json.loads(path.read_text())["scores"]["bleu_2"] for path in paths]
        assert len(set(own)) == 3
        assert [*map(float, row[1:3])] == pytest.approx([np.mean(own), np.std(own, ddof=1)], 1e-5)
    assert {"--config.model.cache_size=50", "--config.train.seed=2"} < set(steps[-3])
    assert steps.names() == WHOLE * 6


def test_only_steps_that_are_new_or_changed_run_again(cli, data, tmp_path, steps):
    def done_by(*more):
        before = snapshot(tmp_path)
        cli(*sweep(data, tmp_path, "--seeds=0", *more))
        assert before.items() <= snapshot(tmp_path).items()
        return steps.names()

    assert done_by("--task=1") == done_by() == WHOLE
    assert done_by() == []
    assert done_by("--limit=5") == ["evaluate"] * 2
    assert done_by("--config.decoding.temperature=0.8") == WHOLE[1:] * 2
    assert done_by("--config.train.learning_rate=1e-7") == WHOLE * 2
    assert done_by() == done_by("--vary=temperature=0,0.8") == done_by("--limit=5") == []


def test_references_in_a_folder_are_known_by_their_stories(cli, data, tmp_path, steps):
    (shards := tmp_path / "shards").mkdir()
    for story, expected in (("It fell.", WHOLE), ("It fell.", []), ("It rose.", WHOLE[1:])):
        (shards / "0.jsonl").write_text(json.dumps({"title": "Rain", "story": story}))
        cli(*tiny(data, tmp_path / "root", f"--references={shards}"))
        assert steps.names() == expected


def test_one_model_serves_every_decoding(cli, data, tmp_path, steps):
    vary = "--vary=decoding.temperature=0,0.8", "--vary=decoding=paper,fluent"
    rows = rows_of(cli(*tiny(data, tmp_path, *vary, "--samples", "2", "--keywords=a,b")))
    name = "clm samples=2 keywords=a,b decoding.temperature=0.8 decoding=fluent (1 seed)"
    assert [*rows][-1] == name
    assert len({row["bleu_2"] for row in rows.values()}) == 4
    last = "--temperature=0.8", "--block_ngrams=3", "--samples=2", "--keywords=a,b"
    assert set(last) < set(steps[-2])
    assert steps.names() == ["train", *WHOLE[1:] * 4]


def test_presets_of_one_name_get_their_own_rows_and_tasks(cli, data, tmp_path, steps):
    command = tiny(data, tmp_path, "--presets=clm,writingprompts:clm")
    planned = cli(*command, "--dry_run")
    assert [line.rpartition("/")[2] for line in planned.splitlines()] == [
        "clm-tiny-0",
        "clm-tiny-0_2",
    ]
    cli(*command, "--task=1")
    assert cli(*command, "--dry_run") == planned
    assert len({row["kl"] for row in rows_of(cli(*command)).values()}) == 2


def test_a_failure_leaves_the_other_runs_and_their_table(cli, data, tmp_path, steps, capsys):
    command = tiny(data, tmp_path, "--seeds=0,1,2", "--vary=temperature=0,1")
    steps.fails = lambda step: (
        "--config.train.seed=0" in step
        or ({"--temperature=0.0", f"--model={tmp_path / 'clm-tiny-1'}"} < set(step))
    )
    assert main.run([*command]) == 1
    out, err = capsys.readouterr()
    assert [*rows_of(out)] == ["clm temperature=0 (1 seed)", "clm temperature=1 (2 seeds)"]
    assert "error: 2 of 3 runs failed" in err
    assert main.run([*command, "--train_only"]) == 1
    assert "error: 1 of 3 runs failed" in capsys.readouterr().err
    del steps.fails, steps[:]
    assert [*rows_of(cli(*command))] == [f"clm temperature={x} (3 seeds)" for x in (0, 1)]
    assert steps.names() == ["train", *WHOLE[1:] * 3]


def test_a_step_that_fails_is_reported_and_one_that_is_stopped_stops_the_sweep():
    assert CommandRunner(["sh", "-c", "exit 0"])(["train"])
    assert not CommandRunner(["sh", "-c", "exit 1"])(["train"])
    assert not CommandRunner(["sh", "-c", "kill -KILL $$"])(["train"])  # As for lack of memory.
    for stopped in ("exit 143", "kill -TERM $$"):
        with pytest.raises(SystemExit, match="143"):
            CommandRunner(["sh", "-c", stopped])(["train"])


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two corpora, and two models to start from that differ only in their weights."""
    folder = tmp_path_factory.mktemp("versions")
    source = read_model(RELEASED / "export")
    for i in range(2):
        params = jax.tree.map(lambda x, i=i: x + i, source.params)
        export_model(source._replace(params=params), str(folder / f"source-{i}"))
    shutil.copytree(RELEASED / "data", folder / "data-0")
    shutil.copytree(RELEASED / "transformer" / "data", folder / "data-1")
    return folder


@pytest.mark.parametrize("seed", range(2))
def test_after_any_edits_and_reruns_the_table_is_a_fresh_sweeps(
    cli, versions, tmp_path, steps, capsys, seed
):
    rng, root, config = random.Random(seed), tmp_path / "root", tmp_path / "own.py"
    data, source = tmp_path / "data", tmp_path / "source"
    sizes = [x for x in (RELEASED / "train.flags").read_text().split() if ".model." in x]
    chosen = dict.fromkeys(("--config.train.steps", "--init_from", "--limit", "--seed"), 0)
    chosen["--init_from"] = seed  # So that the source's edits matter in one of the two.
    held = {"rate": 0, "temperature": 0, "data": 0, "source": 0, "references": 0}

    def put_files():
        config.write_text(CONFIG.format(0.01 + held["rate"], 0.5 * held["temperature"]))
        for path in (data, source):
            shutil.rmtree(path, ignore_errors=True)
            shutil.copytree(versions / f"{path.name}-{held[path.name]}", path)
        if held["references"]:
            (data / "valid.csv").write_text("title,story\nRain,It fell.\n")

    def command(root):
        given = (f"{k}={source if k == '--init_from' else 7}" for k in chosen if chosen[k])
        return tiny(data, root, f"--presets={config}:cvae_cache", *sizes, *given)

    def damage():
        """Removes or replaces one thing that the sweep has stored."""
        path = rng.choice(sorted(root.iterdir()))
        if path.is_dir():
            shutil.rmtree(path)
        elif path.suffix == ".sweep" or rng.random() < 0.5:
            path.unlink()
        else:
            path.write_text("By hand.")

    edits = [*chosen, *held] * 2
    rng.shuffle(edits)
    fresh = []
    for i, edit in enumerate(edits):
        (chosen if edit in chosen else held)[edit] ^= 1
        put_files()
        if rng.random() < 0.3:  # A step is cut short, and the next edit may come before the rerun.
            steps.fails = lambda step, name=rng.choice(WHOLE): step[0] == name  # noqa: B008
            main.run([*command(root)])
            capsys.readouterr()
            del steps.fails
            if rng.random() < 0.5:
                continue
        fresh.append(cli(*command(tmp_path / f"fresh-{i}")))
        assert cli(*command(root)) == fresh[-1], edits[: i + 1]
        if rng.random() < 0.3:
            damage()
    assert len(set(fresh)) > 9  # So the edits do change the table.


def test_a_pretrained_run_is_known_by_its_base_and_its_cased_text(cli, base, tmp_path, steps):
    own, data = shutil.copytree(base, tmp_path / "base"), tmp_path / "data"
    command = tiny(data, tmp_path / "root", "--presets=transformer_lm", "--train_only")

    def workdir_for(text):
        shutil.rmtree(data, ignore_errors=True)
        (tmp_path / "stories.csv").write_text(f"title,story\nRain,{text}\n")
        prepare({name: [str(tmp_path / "stories.csv")] for name in ("train", "valid")}, str(data))
        cli(*command, f"--config.model.base={own}")
        return steps[-1][-1].rpartition("-")[2]

    texts = "Tom ran. It fell.", "tom ran. it fell.", "Tom ran. It fell."
    assert [*map(workdir_for, texts)] == ["0", "0_2", "0"]
    with (own / "tokenizer.json").open("a") as file:
        file.write("\n")
    assert workdir_for(texts[0]) == "0_3"
    config = json.loads((own / "config.json").read_text())
    (own / "config.json").write_text(json.dumps(config | {"rope_theta": 9.0}))
    assert workdir_for(texts[0]) == "0_4"


@pytest.mark.parametrize(
    ("change", "reused"), [(None, True), ("--init_from", False), ("learning_rate", False)]
)
def test_a_released_sweep_is_kept_and_its_model_reused_if_it_matches(
    cli, tmp_path, steps, change, reused
):
    root = shutil.copytree(RELEASED / "sweep" / "root", tmp_path / "root")
    workdir, more = root / "clm-tiny-0", (RELEASED / "sweep" / "flags").read_text().split()
    if change == "--init_from":
        done = root / "clm-tiny-0.done"
        done.write_text(done.read_text().replace('"train",', '"train", "--init_from=shipped",'))
    elif change:  # As a rerun with this flag left it, without taking a step.
        run = json.loads((workdir / "run.json").read_text())
        run["train"]["learning_rate"] = 1e-7
        (workdir / "run.json").write_text(json.dumps(run))
        more.append("--config.train.learning_rate=1e-7")
    before = snapshot(root)
    cli(*tiny(RELEASED / "data", root, *more))
    assert before.items() <= snapshot(root).items()
    assert (f"--model={workdir}" in steps[-1]) == reused
    assert steps.names() == WHOLE[reused:]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--presets=cvae,typo", "unknown preset 'typo'"),
        ("--vary=model.typo=1,2", "typo"),
        ("--vary=train.steps=5,0", "train.steps"),
        ("--vary=train.steps", "has no values"),
        ("--config.model.cache_size=3", "both varied and set"),
        ("--config.train.seed=3", "--seeds"),
        ("--seeds=0,one", "one"),
        ("--columns=B-9", "unknown 'b-9'"),
        ("--references=nowhere.csv", "nowhere.csv"),
        ("--task=6", "from 0 to 5"),
        ("--typo", "typo"),
        ("--vary=train.accumulate=1,0", "train.accumulate"),
        ("--vary=temperature=0,-1", "temperature"),
        ("--vary=decoding=paper,typo", "typo"),
        ("--config.decoding.typo=1", "typo"),
        ("--out=stories.jsonl", "--out does not apply"),
        ("--init_from=nowhere", "nowhere holds no model"),
        (f"--report={__file__}", "already exists"),
    ],
)
def test_a_mistake_is_refused_before_any_run(refused, data, tmp_path, steps, flag, message):
    assert message in refused(*sweep(data, tmp_path, flag))
    assert steps == []


def test_the_best_contender_is_bold_in_each_scores_own_direction():
    scores = {"a": (1.0, 7.0, 3.0), "b": (2.0, 8.0, 4.0), "human": (9.0, 0.0, 9.0)}
    keys = "bleu_2", "copied", "length"
    results = [Result(name, dict(zip(keys, x, strict=True))) for name, x in scores.items()]
    table = Table(results, contenders=2)
    assert [" ".join(line.split()) for line in table.markdown().splitlines()[2:5]] == [
        "| a | 1.00 | **7.00** | 3.00 |",
        "| b | **2.00** | 8.00 | 4.00 |",
        "| human | 9.00 | 0.00 | 9.00 |",
    ]
    assert r"b & \textbf{2.00} & 8.00" in " ".join(table.latex().split())
    assert table.html().count("<b>") == table.terminal(bold=True).count("\033[1m") == 2
    assert "\033" not in table.terminal()


@pytest.mark.processes
def test_a_real_sweep_that_is_stopped_saves_and_resumes_to_its_table(cli, data, tmp_path):
    flags = "--presets=clm", "--scale=tiny", "--seeds=1", f"--data={data}", f"--root={tmp_path}"
    command = (
        "sweep",
        *flags,
        *QUICK,
        "--noshow_samples",
        "--format=csv",
        "--config.train.steps=120",
    )
    workdir, report = tmp_path / "clm-tiny-1", tmp_path / "report.html"
    job = start(*command)
    wait_for(lambda: (log := workdir / "metrics.jsonl").exists() and log.stat().st_size, job)
    job.terminate()
    assert "and stopped" in finish(job, 128 + signal.SIGTERM)[1]
    out, err = finish(start(*command))
    assert "Resuming from step" in err
    (row,) = csv.DictReader(out.splitlines())
    kept = json.loads((tmp_path / "clm-tiny-1.scores.json").read_text())["scores"]
    assert float(row["perplexity"]) == pytest.approx(kept["perplexity"], rel=1e-5)
    stories = read_jsonl(tmp_path / "clm-tiny-1.jsonl")
    assert len(stories) == int(row["stories"]) == 5

    shown = "--columns=unknown_words,active_units", "--papers=rocstories", f"--report={report}"
    row, *papers = rows_of(cli(*command, *shown)).values()
    assert float(row["unknown_words"]) == pytest.approx(kept["unknown_words"], rel=1e-5)
    assert (row["active_units"], papers[0]["system"]) == ("", "Li 2019: AS2S")
    assert report.read_text().count("<img") == 3
    assert f">{stories[0]['title']}<" in report.read_text()

    reproduce([*command[1:], f"--results={tmp_path}"])
    page = (tmp_path / "tiny" / "README.md").read_text()
    assert re.search(rf"\| clm +\| +{kept['bleu_1']:.2f} ", page)
    with pytest.raises(UserError, match="already exists"):
        reproduce([*command[1:], f"--results={tmp_path}"])
