"""The launchers, against mocks that pass their command on as the real ones would."""

import os
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT, wait_for

AWKWARD = '--title=It\'s $(touch sprung) & `more` "text"'
MOCKS = {
    "storyvae": 'printf "%s\\n" "$@" >> calls',
    "real": f'exec {sys.executable} -m storyvae "$@"',
    "lasting": "trap 'echo saved; exit 143' TERM; echo started >> calls\n"
    "for _ in $(seq 600); do sleep 0.1; done",
    "srun": 'shift; [ "$1" = storyvae ] && shift; exec storyvae "$@"',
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

    def run(*argv, wait=True, **env):
        env = {"PATH": path, "TPU": "pod", "ZONE": "z", "NODES": "2", "GPUS": "4"} | env
        options = {"cwd": tmp_path, "env": env | {"HOME": str(tmp_path)}, "text": True}
        if wait:
            return subprocess.run(argv, capture_output=True, check=False, **options)
        return subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True, **options)

    return run


@pytest.mark.parametrize(
    ("name", "asks"),
    [
        ("slurm", "--nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8"),
        ("tpu", "ssh pod --zone=z --worker=all"),
    ],
)
@pytest.mark.parametrize("bash", [{}, {"BASH_COMPAT": "32"}], ids=["installed", "as on macOS"])
def test_arguments_arrive_unchanged_and_a_dry_run_prints_the_same_command(
    shell, tmp_path, name, asks, bash
):
    script = ROOT / "launch" / f"{name}.sh"
    printed = shell(script, "--dry-run", "generate", AWKWARD, **bash).stdout
    assert not (tmp_path / "calls").exists()
    assert shell(script, "generate", AWKWARD, **bash).returncode == 0
    assert shell("sh", "-c", printed).returncode == 0
    expected = ["generate", AWKWARD, "--distributed"]
    assert (tmp_path / "calls").read_text().splitlines() == expected * 2
    assert asks in (tmp_path / "scheduler").read_text()
    assert not (tmp_path / "sprung").exists()
    assert shell(script).stderr.startswith("usage:")


def test_a_sweep_on_slurm_is_an_array_with_a_task_for_each_run(shell, data, tmp_path):
    lists = "--presets=cvae,as2s", "--seeds=3,4", "--train_only", f"--data={data}", "--root=runs"
    command = ROOT / "launch" / "slurm.sh", "sweep", *lists, "--config.train.steps=9"
    env = {"STORYVAE": "real", "PYTHONPATH": str(ROOT), "SLURM_ARRAY_TASK_ID": "2"}
    assert shell(*command, **env).returncode == 0
    assert "--cpus-per-task=8 --array=0-3 " in (tmp_path / "scheduler").read_text()
    assert (tmp_path / "calls").read_text().split()[3:] == [
        "train",
        "--config=as2s,small",
        "--config.train.seed=3",
        "--config.train.steps=9",
        f"--data={data}",
        "--workdir=runs/as2s-small-3",
        "--distributed",
    ]


def test_a_tpu_worker_says_how_to_name_a_program_that_is_not_on_its_path(shell, tmp_path):
    script = ROOT / "launch" / "tpu.sh"
    (tmp_path / "bin" / "storyvae").rename(tmp_path / "hidden")
    lost = shell(script, "train", STORYVAE="hidden")
    assert (lost.returncode, "set STORYVAE to its full path" in lost.stdout) == (127, True)
    assert shell(script, "train", STORYVAE=str(tmp_path / "hidden")).returncode == 0
    assert (tmp_path / "calls").read_text().split() == ["train", "--distributed"]


def test_a_tpu_job_outlives_its_connection_runs_once_and_can_be_stopped(shell, tmp_path):
    script, env = ROOT / "launch" / "tpu.sh", {"STORYVAE": "lasting"}
    connect = shell(script, "--dry-run", "train", **env).stdout
    first = shell("sh", "-c", connect, wait=False)
    wait_for((tmp_path / "calls").exists, first)
    os.killpg(first.pid, signal.SIGKILL)
    first.communicate()

    again = shell("sh", "-c", connect, wait=False)
    other = shell(script, "train", **env)
    assert (other.returncode, "another job holds" in other.stdout) == (1, True)
    assert shell(script, "stop").returncode == 0
    assert (again.communicate()[0], again.returncode) == ("saved\n", 143)
    assert (tmp_path / "calls").read_text() == "started\n"
