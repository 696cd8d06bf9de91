"""Outputs that two jobs want or that a stop interrupts, and stored files that have changed."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys

import aiohttp
import gcsfs.retry
import google.auth.exceptions
import jax
import numpy as np
import pytest
from etils import epath

from storyvae.cli import train
from storyvae.data.corpus import Corpus
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.evaluation import text
from storyvae.inference.output import ResumableOutput
from storyvae.storage import files
from storyvae.storage.checkpoints import Checkpoints
from storyvae.storage.model_folder import export_model, read_model
from tests.helpers import DEMO, RELEASED, finish, read_jsonl, start, wait_for

TITLES = RELEASED / "data" / "test.csv"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def write_story(output, stack, title):
    output.open({"title": title}, lambda _: False, stack)
    output.append([Story(title=title, sentences=("Hi.",))])


def test_a_second_generate_does_not_replace_one_that_ended_while_it_was_starting(tmp_path):
    first, second = (ResumableOutput(str(tmp_path / "out"), overwrite=False) for _ in range(2))
    with contextlib.ExitStack() as stack:
        write_story(first, stack, "First")
        first.finish()
    with contextlib.ExitStack() as stack, pytest.raises(UserError, match="--overwrite"):
        write_story(second, stack, "Second")
    assert names(tmp_path) == ["out"]
    assert read_jsonl(tmp_path / "out")[0]["title"] == "First"


def test_generate_keeps_both_when_its_name_is_taken_before_it_ends(tmp_path):
    output = ResumableOutput(str(tmp_path / "out"), overwrite=False)
    with contextlib.ExitStack() as stack, pytest.raises(UserError, match="--overwrite"):
        write_story(output, stack, "First")
        (tmp_path / "out").write_text("mine")
        output.finish()
    assert (tmp_path / "out").read_text() == "mine"
    assert read_jsonl(tmp_path / "out.partial")[0]["title"] == "First"


def test_a_lock_on_a_file_that_has_just_been_renamed_is_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: (tmp_path / "a").rename(tmp_path / "b"))
    with contextlib.ExitStack() as stack, pytest.raises(UserError, match="taken"):
        files.hold_lock(tmp_path / "a", "taken", stack)


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def no_flock(monkeypatch):
    """As Lustre answers when it is mounted with noflock."""
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setattr(files, "_LEASE_SECONDS", 1.0)


def test_without_flock_a_job_writes_and_a_second_is_refused(no_flock, refused, tmp_path):
    out = tmp_path / "out"
    with files.new_folder(str(out)) as draft:
        (draft / "first").touch()
        assert "another job" in refused("export", f"--model={RELEASED / 'export'}", f"--out={out}")
    assert (names(tmp_path), names(out)) == (["out"], ["first"])


ON_ANOTHER_HOST = """
import contextlib, errno, fcntl, socket, sys
from storyvae.storage import files
def flock(*_):
    raise OSError(errno.ENOSYS, "no flock")
fcntl.flock, socket.gethostname, files._LEASE_SECONDS = flock, lambda: "another-host", 1.0
with contextlib.ExitStack() as stack:
    files.hold_lock(sys.argv[1], "taken", stack)
    print(flush=True)
    input()
"""


@pytest.mark.processes
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_without_flock_a_job_that_died_or_froze_on_another_host_gives_way(
    no_flock, tmp_path, number
):
    path = tmp_path / "out.partial"
    path.write_text("A story.")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", ON_ANOTHER_HOST, path], text=True, **pipes)
        )
        stack.callback(job.kill)
        assert job.stdout.readline()
        job.send_signal(number)
        files.hold_lock(path, "taken", stack)
        if number == signal.SIGSTOP:  # Once woken, it must not write beside its successor.
            job.send_signal(signal.SIGCONT)
            assert job.wait(60) == 1
            assert "error: lost the lock" in job.stderr.read()
    assert (names(tmp_path), path.read_text()) == (["out.partial"], "A story.")


@pytest.mark.parametrize(
    "error",
    [
        gcsfs.retry.HttpError({"code": 503, "message": "Backend Error"}),
        aiohttp.ServerDisconnectedError(),
        google.auth.exceptions.RefreshError("The token has expired."),
        OSError(errno.EIO, "Input/output error"),
    ],
    ids=lambda error: type(error).__name__,
)
@pytest.mark.parametrize("part", ["200.json", "200/"])
def test_storage_that_does_not_answer_is_not_a_damaged_checkpoint(monkeypatch, error, part):
    path_class = type(epath.Path(RELEASED))
    open_file = path_class.open

    def flaky(path, *args, **options):
        if f"checkpoints/{part}" in str(path):
            raise error
        return open_file(path, *args, **options)

    shapes = {"params": read_model(RELEASED / "export").params}
    monkeypatch.setattr(path_class, "open", flaky)
    with pytest.raises(UserError, match=r"could not read .* Nothing was changed"):
        Checkpoints(epath.Path(RELEASED / "workdir")).restore_first([200], shapes)


@pytest.mark.parametrize(("call", "number"), [("mkdir", errno.EROFS), ("fsync", errno.EDQUOT)])
def test_a_failed_save_names_its_cause(tmp_path, monkeypatch, call, number):
    checkpoints = Checkpoints(epath.Path(tmp_path))
    monkeypatch.setattr(os, call, failing(number))
    with pytest.raises(UserError, match=rf"save step 1 .*\({os.strerror(number)}\)") as caught:
        checkpoints.save(1, {"params": {"w": np.ones(2)}}, {})
        checkpoints.wait()
    assert "free" not in str(caught.value).replace(str(tmp_path), "")
    assert not checkpoints.latest_first()


@pytest.mark.parametrize(
    "command", ["evaluate --stories={} --out={}", "compare --systems={} --report={}"]
)
def test_scores_replace_nothing_that_appears_meanwhile(refused, tmp_path, monkeypatch, command):
    out, score = tmp_path / "out", text.score_text
    command = *command.format(RELEASED / "stories.jsonl", out).split(), f"--references={TITLES}"
    with files.new_file("--out", str(out), overwrite=False) as draft:
        assert "another job is writing" in refused(*command)
        draft.write_text("first")
    assert out.read_text() == "first"
    out.unlink()
    monkeypatch.setattr(text, "score_text", lambda *x: out.write_text("mine") and score(*x))
    assert "already exists" in refused(*command)
    assert (names(tmp_path), out.read_text()) == (["out"], "mine")


@pytest.mark.parametrize(
    "command",
    [
        ["prepare", f"--train={DEMO}"],
        ["export", f"--model={RELEASED / 'export'}"],
        ["sheets", f"--systems={TITLES}", f"--references={TITLES}"],
    ],
    ids=lambda command: command[0],
)
def test_one_job_at_a_time_writes_a_folder(refused, tmp_path, command):
    out = tmp_path / "out"
    with files.new_folder(str(out)) as draft:
        (draft / "first").touch()
        assert "another job is writing" in refused(*command, f"--out={out}")
    assert (names(tmp_path), names(out)) == (["out"], ["first"])


@pytest.mark.processes
def test_a_prepare_that_is_stopped_killed_or_short_of_disk_leaves_no_draft(cli, tmp_path):
    command = "prepare", f"--train={DEMO}", f"--out={tmp_path / 'out'}"
    for number, status, left in ((signal.SIGTERM, 143, 0), (signal.SIGKILL, -9, 1)):
        job = start(*command)
        wait_for(lambda: list(tmp_path.glob("*/work/draft/*")), job)
        job.send_signal(number)
        finish(job, status)
        assert names(tmp_path) == ["out.storyvae-draft"] * left
    small_files = "bash", "-c", 'ulimit -f 4; exec "$@"', "limited"
    (line,) = finish(start(*command, prefix=small_files), 1)[1].splitlines()
    assert "free space" in line
    assert names(tmp_path) == []


@pytest.mark.processes
def test_a_truncated_checkpoint_gives_one_line(tmp_path):
    workdir = shutil.copytree(RELEASED / "workdir", tmp_path / "run")
    for path in workdir.glob("checkpoints/200/params/ocdbt.process_0/d/*"):
        os.truncate(path, path.stat().st_size // 4)
    _, err = finish(start("export", f"--model={workdir}", f"--out={tmp_path / 'out'}"), 1)
    (line,) = err.splitlines()
    assert "200 is damaged" in line


def zero(path):
    content = path.read_bytes()
    path.write_bytes(content[:-40] + bytes(16) + content[-24:])


def swap_two_words(path):
    record = json.loads(path.read_text())
    record["words"][5:7] = record["words"][6:4:-1]
    path.write_text(json.dumps(record))


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("train.tokens.npy", zero),
        ("train.line_starts.npy", zero),
        ("train.story_starts.npy", zero),
        ("valid.tokens.npy", zero),
        ("vocabulary.json", swap_two_words),
    ],
)
def test_prepared_data_that_has_changed_is_refused(data, tmp_path, has_checksums, name, spoil):
    folder = shutil.copytree(data if has_checksums else RELEASED / "data", tmp_path / "data")
    assert Corpus.open(str(folder)).train.size == 40
    spoil(folder / name)
    with pytest.raises(UserError, match=f"{name} is damaged" if has_checksums else "damaged"):
        Corpus.open(str(folder))


def double_the_weights(path):
    with np.load(path) as archive:
        weights = {name: 2 * archive[name] for name in archive.files}
    np.savez(path, **weights)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("vocabulary.json", swap_two_words, "checksum"),
        ("weights.npz", double_the_weights, "checksum"),
        ("model.json", lambda path: path.write_text("[" * 100_000), "damaged"),
    ],
)
def test_a_model_with_a_file_of_another_is_refused(refused, tmp_path, name, spoil, message):
    export_model(read_model(RELEASED / "export"), str(tmp_path / "model"))
    spoil(tmp_path / "model" / name)
    line = refused("generate", f"--model={tmp_path / 'model'}", "--title=A")
    assert name in line
    assert message in line


def test_running_out_of_device_memory_names_the_setting(refused, monkeypatch):
    monkeypatch.setattr(train, "run", lambda *_: jax.numpy.zeros(2**50).block_until_ready())
    assert "out of memory; raise train.accumulate" in refused("train")
