"""What a workdir keeps of its run, and what leaves it in an export."""

import contextlib
import json
import os
import shutil
import signal

import numpy as np
import pytest
from etils import epath

from storyvae.configs import presets
from storyvae.data.prepare import prepare
from storyvae.errors import UserError
from storyvae.storage import workdir as workdirs
from storyvae.storage.directions import Directions
from storyvae.storage.model_folder import read_model
from tests.helpers import DEMO, QUICK, RELEASED, finish, losses, snapshot, start

OWN_FILE = """
from storyvae.configs import rocstories

def get_config():
    config = rocstories.get_config("clm,tiny")
    config.train.update({})
    return config
"""


def test_a_run_keeps_its_settings_when_its_preset_changes_but_not_its_own_file(
    cli, refused, data, tmp_path, monkeypatch
):
    def command(fields):
        (path := tmp_path / f"config{len(fields)}.py").write_text(OWN_FILE.format(fields))
        where = f"--data={data}", f"--workdir={tmp_path / 'run'}"
        return "train", f"--config={path}", *where, "--noshow_samples", *QUICK

    assert "Compiling" in cli(*command("steps=1"))
    monkeypatch.setitem(presets._TRAIN, "learning_rate", (0.5,) * 3)
    monkeypatch.setitem(presets._RECURRENT, "hidden_size", (7,) * 3)
    assert "Resuming from step 1" in cli(*command("steps=2, log_every=1"))
    assert [row["learning_rate"] for row in losses(tmp_path / "run")] == pytest.approx([0.01] * 2)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["train"]["steps"] == 2
    assert "train.dropout=0.0, not 0.5" in refused(*command("dropout=0.5"))


def test_a_run_that_names_no_preset_is_not_taken_for_another(refused, tmp_path):
    workdir = shutil.copytree(RELEASED / "workdir", tmp_path / "run")
    flags = f"--flagfile={RELEASED / 'train.flags'}", f"--data={RELEASED / 'data'}"
    line = refused("train", *flags, f"--workdir={workdir}", "--config=cvae,tiny")
    assert "model.cache_size=20, not 0" in line


def test_read_only_checkpoints_are_refused_at_the_start(refused, tmp_path, monkeypatch):
    workdir = shutil.copytree(RELEASED / "workdir", tmp_path / "run")
    (workdir / "checkpoints").chmod(0o555)
    if os.geteuid() == 0:  # Root may write anywhere.
        monkeypatch.setattr(os, "access", lambda path, *_: os.stat(path).st_mode & 0o200)
    flags = f"--flagfile={RELEASED / 'train.flags'}", f"--data={RELEASED / 'data'}"
    assert "checkpoints is read-only" in refused("train", *flags, f"--workdir={workdir}")


def test_a_lease_refuses_a_second_job_and_outlives_no_job(tmp_path, monkeypatch):
    monkeypatch.setattr(workdirs, "_LEASE_SECONDS", 1.0)
    (path := epath.Path(tmp_path / "lock")).write_text("a killed job's")
    with contextlib.ExitStack() as stack:
        workdirs.hold_lease(path, "taken", stack)
        with pytest.raises(UserError, match="taken"):
            workdirs.hold_lease(path, "taken", stack)
    assert not path.exists()


@pytest.mark.processes
def test_ctrl_c_does_not_wait_for_the_compiler(data, tmp_path):
    job = start("train", "--config=cvae,tiny", f"--data={data}", f"--workdir={tmp_path}")
    next(line for line in job.stdout if "Compiling" in line)
    job.send_signal(signal.SIGINT)
    finish(job, -signal.SIGINT)
    assert not losses(tmp_path)


def test_a_pretrained_run_knows_its_text_and_its_export_names_no_folder(
    cli, refused, base, data, tmp_path
):
    own, run, out = shutil.copytree(base, tmp_path / "base"), tmp_path / "run", tmp_path / "out"
    flags = "train", "--config=transformer_lm,tiny", f"--workdir={run}", "--noshow_samples", *QUICK
    cli(*flags, f"--data={data}", f"--config.model.base={own}", "--config.train.steps=1")

    header, rows = DEMO.read_text().split("\n", 1)
    (tmp_path / "lower.csv").write_text(f"{header}\n{rows.lower()}")
    lower = prepare({"train": [str(tmp_path / "lower.csv")]}, str(tmp_path / "lower"))
    assert lower["fingerprint"] == json.loads((data / "corpus.json").read_text())["fingerprint"]
    assert "other data" in refused(*flags, f"--data={tmp_path / 'lower'}")

    moved = own.rename(tmp_path / "moved")
    cli("export", f"--model={run}", f"--base={moved}", f"--out={out}")
    assert not any(str(tmp_path.parent).encode() in x for x in snapshot(out).values())
    assert read_model(out, str(moved)).training["step"] == 1
    assert "Resuming" in cli(*flags, f"--data={data}", f"--config.model.base={moved}")
    assert read_model(run).training["step"] == 1


@pytest.mark.parametrize("float16", [False, True])
def test_an_export_keeps_the_models_directions(cli, tmp_path, float16):
    def directions(folder):
        return Directions(epath.Path(folder), read_model(folder).params)

    model, out = shutil.copytree(RELEASED / "workdir", tmp_path / "run"), tmp_path / "out"
    directions(model).write(str(model / "directions" / "glad.json"), np.arange(4.0), False)
    cli("export", f"--model={model}", f"--out={out}", f"--float16={float16}")
    assert directions(out).read("glad") == [0, 1, 2, 3]
