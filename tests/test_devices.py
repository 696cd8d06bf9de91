"""One device, four devices, and two processes on loopback."""

import json
import os
import re
import signal
import socket

import pytest

from storyvae.data.prepare import prepare
from storyvae.data.readers import read_stories
from storyvae.storage.model_folder import read_model
from tests.helpers import DEMO, QUICK, RELEASED, assert_trees_close, finish, losses, start, wait_for

pytestmark = pytest.mark.processes
FLAGS = (
    "--config=cvae_cache,tiny",
    "--config.train.steps=4",
    "--config.train.negatives=50",
    "--config.train.accumulate=2",
    "--config.train.log_every=1",
    "--config.train.checkpoint_every=2",
    "--noshow_samples",
)


def command(data, workdir, *more):
    return "train", *FLAGS, f"--data={data}", f"--workdir={workdir}", *more


def two_processes(*argv, second=()):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"
    return [start(*argv, *flags, f"--process_id={i}", *more) for i, more in enumerate([(), second])]


def assert_same_run(a, b):
    for row, expected in zip(losses(a), losses(b), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)
    assert_trees_close(read_model(a).params, read_model(b).params, atol=3e-4)  # A step is 1e-2.


def forget_last_checkpoint(workdir):
    (workdir / "checkpoints" / "4.json").unlink()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Stories of 1 to 5 sentences, so that a mean of the devices' means would be wrong."""
    folder, rows = tmp_path_factory.mktemp("uneven"), enumerate(read_stories(str(DEMO)))
    stories = ({"title": row.title, "sentences": row.sentences[: 1 + i % 5]} for i, row in rows)
    (folder / "stories.jsonl").write_text("\n".join(map(json.dumps, stories)))
    prepare({"train": [str(folder / "stories.jsonl")]}, str(folder / "data"))
    return folder / "data"


@pytest.fixture(scope="module")
def one(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("one")
    finish(start(*command(data, workdir, *QUICK)))
    return workdir


def test_four_devices_agree_with_one_and_resume_on_one(data, one, tmp_path, monkeypatch, cli):
    workdir, dump = tmp_path / "run", tmp_path / "dump"
    with monkeypatch.context() as patch:
        patch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")
        patch.setenv(
            "XLA_FLAGS",
            f"{os.environ['XLA_FLAGS']} --xla_dump_to={dump} --xla_dump_hlo_as_text",
        )
        out, _ = finish(start(*command(data, workdir), devices=4))
    assert "4 x cpu" in out
    assert_same_run(workdir, one)

    # Loop bodies are computations of their own, so collectives may be in the entry one alone.
    step = max(dump.glob("*after_optimizations.txt"), key=lambda path: path.stat().st_size)
    called, _, entry = step.read_text().partition("\nENTRY ")
    collective = re.compile(r" (all-\w+|reduce-scatter|collective-\w+)(-start)?\(")
    assert " while(" in entry
    assert collective.search(entry)
    assert not collective.search(called)

    forget_last_checkpoint(workdir)
    assert "Resuming from step 2" in finish(start(*command(data, workdir, *QUICK)))[0]
    assert_same_run(workdir, one)


def test_two_processes_agree_with_one_and_resume_on_one(data, one, tmp_path):
    first, second = (
        finish(job)[0] for job in two_processes(*command(data, tmp_path, *QUICK, "--show_samples"))
    )
    assert "2 x cpu" in first
    assert first.count("\n  ") == 3
    assert "step" not in second
    assert_same_run(tmp_path, one)

    forget_last_checkpoint(tmp_path)
    assert "Resuming from step 2" in finish(start(*command(data, tmp_path, *QUICK)))[0]
    assert_same_run(tmp_path, one)


def test_a_signal_to_one_process_saves_and_stops_both(data, tmp_path):
    flags = "--config.train.steps=100000", "--config.train.checkpoint_every=100000"
    jobs = two_processes(*command(data, tmp_path, *flags, *QUICK))
    log = tmp_path / "metrics.jsonl"
    wait_for(lambda: log.exists() and log.stat().st_size, jobs[0])
    jobs[1].terminate()
    out = [finish(job, 128 + signal.SIGTERM)[0] for job in jobs]
    assert f"Saved step {read_model(tmp_path).training['step']} and stopped" in out[0]


def test_hosts_with_different_workdirs_are_refused(data, tmp_path):
    for job in two_processes(
        *command(data, tmp_path / "first"), second=[f"--workdir={tmp_path / 'second'}"]
    ):
        assert "the hosts see different workdirs" in finish(job, 1)[1]


def test_decoding_is_the_same_on_any_devices(tmp_path, cli):
    flags = (
        "generate",
        f"--model={RELEASED / 'export'}",
        f"--titles={DEMO}",
        "--batch_size=7",
        "--temperature=1",
    )
    cli(*flags, f"--out={tmp_path / 'one'}")
    finish(start(*flags, f"--out={tmp_path / 'four'}", devices=4))
    for job in two_processes(*flags, f"--out={tmp_path / 'two'}"):
        finish(job)
    assert (
        (tmp_path / "one").read_text()
        == (tmp_path / "four").read_text()
        == (tmp_path / "two").read_text()
    )


def test_a_batch_that_does_not_divide_over_the_devices_agrees_with_one(data, one, tmp_path):
    finish(start(*command(data, tmp_path / "run"), devices=3))
    assert_same_run(tmp_path / "run", one)


def test_a_sweep_on_two_hosts_decodes_and_scores_as_on_one(data, tmp_path):
    lists = "--presets=cvae", "--scale=tiny", "--seeds=0", "--format=csv", f"--data={data}"
    flags = "sweep", *lists, "--config.train.steps=2", "--noshow_samples", *QUICK
    tables = [finish(job)[0] for job in two_processes(*flags, f"--root={tmp_path}")]
    assert tables[0] == tables[1]
    assert len([*tmp_path.glob("*.jsonl")]) == len([*tmp_path.glob("*.scores.json")]) == 1

    stories = next(tmp_path.glob("*.jsonl"))
    inputs = f"--stories={stories}", f"--references={data}/valid.csv"
    alone = finish(start("evaluate", f"--model={stories.with_suffix('')}", *inputs, "--json"))[0]
    together = json.loads(next(tmp_path.glob("*.scores.json")).read_text())["scores"]
    for name in ("bleu_1", "kl", "perplexity"):
        assert together[name] == pytest.approx(json.loads(alone)[name], rel=1e-4)
