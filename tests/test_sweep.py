"""A sweep's runs, its resuming and its table."""

import csv
import json
import signal

import numpy as np
import pytest

from storyvae.cli.experiment import CommandRunner
from storyvae.evaluation.results import Result
from storyvae.evaluation.table import Table
from tests.helpers import QUICK, finish, read_jsonl, start, wait_for


@pytest.fixture
def steps(monkeypatch):
    """In place of the commands. A run's BLEU is its cache's size plus the square of its seed."""
    done = []

    def pretend(_, step):
        done.append(step)
        if step[0] == "evaluate":
            path = step[-2].removeprefix("--out=")
            size, seed = path.removesuffix(".scores.json").rpartition("=")[2].split("-")
            Result("", {"bleu_2": int(size) + int(seed) ** 2.0, "kl": 1.0}).write(path)

    monkeypatch.setattr(CommandRunner, "__call__", pretend)
    return done


def sweep(data, root, *more):
    vary = "--vary=model.cache_size=5, 50"
    return "sweep", "--presets=cvae_cache", vary, f"--data={data}", f"--root={root}", *more


def test_the_table_has_each_settings_mean_and_deviation_over_seeds(cli, data, tmp_path, steps):
    rows = [*csv.reader(cli(*sweep(data, tmp_path, "--format=csv", "--columns=b-2")).splitlines())]
    assert [row[0] for row in rows[1:]] == [
        f"cvae_cache model.cache_size={size} (3 seeds)" for size in (5, 50)
    ]
    expected = [[size + 5 / 3, np.std([0, 1, 4], ddof=1)] for size in (5, 50)]
    np.testing.assert_allclose(np.array([row[1:3] for row in rows[1:]], float), expected, 1e-5)
    assert rows[0] == ["system", "bleu_2", "bleu_2_margin", "bleu_2_p", "signature"]
    assert [step[0] for step in steps] == ["train", "generate", "evaluate"] * 6
    assert {"--config.model.cache_size=50", "--config.train.seed=2"} < set(steps[-3])


def test_only_steps_that_are_new_or_changed_run_again(cli, data, tmp_path, steps):
    def done_by(*more):
        steps.clear()
        cli(*sweep(data, tmp_path, "--seeds=0", *more))
        return [step[0] for step in steps]

    whole = ["train", "generate", "evaluate"]
    assert done_by("--task=1") == done_by() == whole
    assert done_by() == []
    assert done_by("--limit=5") == ["evaluate"] * 2
    assert done_by("--config.train.steps=9999") == whole * 2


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
def test_a_real_sweep_that_is_stopped_saves_and_resumes_to_its_table(data, tmp_path):
    flags = "--presets=clm", "--scale=tiny", "--seeds=1", f"--data={data}", f"--root={tmp_path}"
    command = "sweep", *flags, *QUICK, "--noshow_samples", "--format=csv"
    workdir = tmp_path / "clm-tiny-1"
    job = start(*command)
    wait_for((workdir / "metrics.jsonl").exists, job)
    job.terminate()
    assert "and stopped" in finish(job, 128 + signal.SIGTERM)[1]
    out, err = finish(start(*command))
    assert "Resuming from step" in err
    (row,) = csv.DictReader(out.splitlines())
    kept = json.loads((tmp_path / "clm-tiny-1.scores.json").read_text())["scores"]
    assert float(row["perplexity"]) == pytest.approx(kept["perplexity"], rel=1e-5)
    assert len(read_jsonl(tmp_path / "clm-tiny-1.jsonl")) == int(row["stories"]) == 5
