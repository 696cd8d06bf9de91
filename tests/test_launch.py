"""The launchers, against mocks that pass their command on as the real ones would."""

import os
import subprocess

import pytest

from tests.helpers import ROOT

AWKWARD = '--title=It\'s $(touch sprung) & `more` "text"'
MOCKS = {
    "storyvae": 'printf "%s\\n" "$@" >> calls',
    "srun": 'exec "$@"',
    "sbatch": 'echo "$*" > scheduler; for last; do :; done; exec sh -c "${last#--wrap=}"',
    "gcloud": 'echo "$*" > scheduler; for last; do :; done; exec sh -c "${last#--command=}"',
}


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, body in MOCKS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"

    def run(*argv, **env):
        env = {"PATH": path, "TPU": "pod", "ZONE": "z", "NODES": "2", "GPUS": "4"} | env
        return subprocess.run(
            argv, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )

    return run


@pytest.mark.parametrize(
    ("name", "asks"),
    [
        ("local", None),
        ("slurm", "--nodes=2 --ntasks-per-node=4 --gpus-per-node=4"),
        ("tpu", "ssh pod --zone=z --worker=all"),
    ],
)
def test_arguments_arrive_unchanged_and_a_dry_run_prints_the_same_command(
    shell, tmp_path, name, asks
):
    script = ROOT / "launch" / f"{name}.sh"
    printed = shell(script, "--dry-run", "generate", AWKWARD).stdout
    assert not (tmp_path / "calls").exists()
    assert (
        shell(script, "generate", AWKWARD).returncode == shell("sh", "-c", printed).returncode == 0
    )
    expected = ["generate", AWKWARD] + (["--distributed"] if asks else [])
    assert (tmp_path / "calls").read_text().splitlines() == expected * 2
    assert not asks or asks in (tmp_path / "scheduler").read_text()
    assert not (tmp_path / "sprung").exists()
    assert shell(script).stderr.startswith("usage:")


def test_a_sweep_gives_each_preset_and_seed_its_own_workdir(shell, tmp_path):
    script, env = (
        ROOT / "launch" / "sweep.sh",
        {"PRESETS": "cvae as2s", "SEEDS": "3 4", "VIA": "slurm"},
    )
    assert shell(script, "--dry-run", "data", "gs://b/", **env).stdout.count("sbatch") == 4
    assert not (tmp_path / "calls").exists()
    assert shell(script, "data", "gs://b/", "--config.train.steps=9", **env).returncode == 0
    calls = (tmp_path / "calls").read_text().split("train\n")[1:]
    assert [call.split() for call in calls] == [
        [
            f"--config={p},small",
            f"--config.train.seed={s}",
            "--data=data",
            f"--workdir=gs://b/{p}-small-{s}",
            "--config.train.steps=9",
            "--distributed",
        ]
        for p in ("cvae", "as2s")
        for s in (3, 4)
    ]
