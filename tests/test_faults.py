"""Real processes, real signals, and disks that fail."""

import shutil
import signal

import pytest

from storyvae.cli.main import run
from tests.helpers import (
    QUICK,
    RELEASED,
    finish,
    last_checksums,
    losses,
    read_jsonl,
    snapshot,
    start,
    wait_for,
)

# An epoch is five steps, and the KL ramp ends at step 30.
FLAGS = (
    "--config=cvae_cache,tiny",
    "--config.train.steps=40",
    "--config.train.kl_anneal_fraction=0.75",
    "--config.train.negatives=50",
    "--config.train.log_every=1",
    "--config.train.checkpoint_every=6",
    "--config.train.validate_every=20",
    "--noshow_samples",
    *QUICK,
)


def command(data, workdir, *more):
    return "train", *FLAGS, f"--data={data}", f"--workdir={workdir}", *more


def logged(workdir):
    path = workdir / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def unfinished_saves(workdir):
    return list((workdir / "checkpoints").glob("*orbax-checkpoint-tmp*"))


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    assert run(list(command(data, workdir))) == 0
    return workdir


@pytest.mark.processes
def test_a_run_that_is_stopped_killed_and_short_of_disk_ends_as_an_unbroken_one(
    data, unbroken, tmp_path, refused
):
    job = start(*command(data, tmp_path))
    wait_for(lambda: logged(tmp_path) >= 2, job)
    job.send_signal(signal.SIGSTOP)
    assert "another job is training" in refused(*command(data, tmp_path))
    job.send_signal(signal.SIGTERM)
    job.send_signal(signal.SIGCONT)
    out, _ = finish(job, 128 + signal.SIGTERM)
    assert f"Saved step {logged(tmp_path)} and stopped" in out
    saved = last_checksums(tmp_path)

    # Logs fit in this limit, and weights do not.
    small_files = "bash", "-c", 'ulimit -f 40; exec "$@"', "limited"
    _, err = finish(start(*command(data, tmp_path), prefix=small_files), 1)
    assert "error: could not save step" in err
    assert "(File too large)" in err
    assert "Traceback" not in err
    assert last_checksums(tmp_path) == saved

    job = start(*command(data, tmp_path))
    wait_for(lambda: logged(tmp_path) > 20 and unfinished_saves(tmp_path), job)
    job.kill()
    finish(job, -signal.SIGKILL)

    finish(start(*command(data, tmp_path)))
    assert losses(tmp_path) == losses(unbroken)
    assert [row["step"] for row in losses(tmp_path)] == list(range(1, 41))
    assert last_checksums(tmp_path) == last_checksums(unbroken)
    assert not unfinished_saves(tmp_path)


@pytest.mark.processes
def test_a_killed_transformer_run_ends_as_an_unbroken_one(base, tmp_path, cli):
    stored, killed, whole = RELEASED / "transformer", tmp_path / "killed", tmp_path / "whole"
    fields = f"model.base={base}", "train.steps=60", "train.checkpoint_every=10"
    own = [x for x in (stored / "train.flags").read_text().split() if "bag_size" not in x]
    flags = "train", *own, f"--data={stored / 'data'}"
    flags += (*(f"--config.{x}" for x in fields),)
    cli(*flags, f"--workdir={whole}")
    job = start(*flags, f"--workdir={killed}")
    wait_for(lambda: any(killed.glob("checkpoints/*.json")), job)
    job.kill()
    finish(job, -signal.SIGKILL)
    assert int(last_checksums(killed)[0]) < 60
    assert "Resuming from step" in cli(*flags, f"--workdir={killed}")
    assert losses(killed) == losses(whole)
    assert last_checksums(killed) == last_checksums(whole)


def damage(folder):
    largest = max(
        (path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    content = bytearray(largest.read_bytes())
    for i in range(len(content) // 4, len(content), 997):
        content[i] ^= 1
    largest.write_bytes(content)


def test_a_damaged_latest_checkpoint_gives_way_to_the_one_before(
    data, unbroken, tmp_path, cli, caplog
):
    workdir = shutil.copytree(unbroken, tmp_path / "rate[0.01]")
    with open(workdir / "metrics.jsonl", "a") as log:
        log.write("\n\0\0")
    damage(workdir / "checkpoints" / "40" / "params")
    cli(*command(data, workdir))
    assert "40 is damaged" in caplog.text
    assert "using step 36 instead" in caplog.text
    assert losses(workdir) == losses(unbroken)
    assert last_checksums(workdir) == last_checksums(unbroken)
    assert len(list(workdir.glob("checkpoints/40.unused-*/params"))) == 1


def test_a_run_with_no_good_checkpoint_is_not_started_over(data, unbroken, tmp_path, refused):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    for record in (workdir / "checkpoints").glob("*.json"):
        record.write_text("{")
    before = snapshot(workdir)
    assert "no other opens" in refused(*command(data, workdir))
    assert snapshot(workdir) == before


def test_too_many_non_finite_steps_stop_the_run_before_it_saves(data, tmp_path, refused):
    flags = "--config.train.learning_rate=1e30", "--config.train.max_bad_steps=2"
    line = refused(*command(data, tmp_path, *flags))
    assert "3 steps up to step 4 had a non-finite loss" in line
    assert "Lower train.learning_rate" in line
    assert [row["bad_steps"] for row in losses(tmp_path)] == [0, 1, 2]
    assert not (tmp_path / "checkpoints").exists()


def test_weights_that_are_finite_but_beyond_repair_are_not_saved(data, tmp_path, refused):
    line = refused(*command(data, tmp_path, "--config.train.learning_rate=1e30"))
    assert "step 6 has a non-finite validation loss, and was not saved" in line
    assert not (tmp_path / "checkpoints").exists()


def test_collapse_is_warned_of_and_samples_are_shown(data, tmp_path, cli, caplog):
    flags = "--config.train.bag_weight=0", "--config.train.kl_anneal_fraction=0", "--show_samples"
    out = cli(
        *command(
            data,
            tmp_path,
            *flags,
            "--config.train.steps=5",
            "--config.execution.steps_per_dispatch=2",
        )
    )
    assert "the latent has collapsed" in caplog.text
    assert [row["step"] for row in losses(tmp_path)] == [1, 2, 3, 4, 5]
    assert " left\nvalidation: " in out
    assert sum(line.startswith("  ") for line in out.splitlines()) == 3


@pytest.mark.processes
def test_killed_decoding_resumes_and_writes_each_story_once(tmp_path, cli, refused):
    (tmp_path / "titles.txt").write_text("".join(f"The dog {i}\n" for i in range(1500)))
    out, partial = tmp_path / "out.jsonl", tmp_path / "out.jsonl.partial"
    flags = (
        "generate",
        f"--model={RELEASED / 'export'}",
        f"--titles={tmp_path / 'titles.txt'}",
        "--batch_size=7",
    )
    job = start(*flags, f"--out={out}")
    wait_for(lambda: partial.exists() and partial.stat().st_size > 20_000, job)
    job.send_signal(signal.SIGSTOP)
    assert "another job is writing" in refused(*flags, f"--out={out}")
    job.kill()
    finish(job, -signal.SIGKILL)
    assert not out.exists()

    partial.write_bytes(partial.read_bytes()[:-30])  # As a kill in the middle of a write leaves it.
    whole = partial.read_text().count("\n")
    assert "other titles, settings or weights" in refused(*flags, f"--out={out}", "--seed=1")
    assert f"resuming after {whole:,}" in cli(*flags, f"--out={out}")
    cli(*flags, f"--out={tmp_path / 'unbroken.jsonl'}")
    assert out.read_text() == (tmp_path / "unbroken.jsonl").read_text()
    assert [story["id"] for story in read_jsonl(out)] == [str(i) for i in range(1, 1501)]


def test_patience_ends_a_run_that_many_validations_after_its_best(cli, data, tmp_path):
    fields = "steps=300", "validate_every=10", "patience=2"
    flags = *(f"--config.train.{x}" for x in fields), f"--data={data}", f"--workdir={tmp_path}"
    for _ in range(2):  # The same command does not take it further.
        cli("train", "--config=clm,tiny", "--noshow_samples", *flags, *QUICK)
        lines = [x for x in read_jsonl(tmp_path / "metrics.jsonl") if "valid_loss" in x]
        assert len(lines) < 30
        assert min(lines, key=lambda x: x["valid_loss"]) is lines[-3]
