"""Kills a training run again and again, and checks that it ends as an unbroken one does.

    python -m benchmarks.soak --data=PREPARED [--kills=50] [--config.FIELD=VALUE ...]

Most kills come at a random moment after the job has logged a new step. With a save every third
step, many fall inside one. Every fifth kill comes at a random moment of start-up instead.
"""

import json
import pathlib
import random
import subprocess
import sys
import tempfile
import time

from absl import app, flags

_DATA = flags.DEFINE_string("data", None, "A prepared folder.", required=True)
_KILLS = flags.DEFINE_integer("kills", 50, "How many times to send SIGKILL.")
_SEED = flags.DEFINE_integer("seed", 0, "The seed of the moments.")


def start(workdir: pathlib.Path, more: list[str]) -> subprocess.Popen[str]:
    settings = {
        "steps": 10 * _KILLS.value,
        "log_every": 1,
        "checkpoint_every": 3,
        "validate_every": 3 * _KILLS.value,
        "kl_anneal_fraction": 0.1,
    }
    command = [
        sys.executable,
        "-m",
        "storyvae",
        "train",
        "--config=cvae_cache,tiny",
        "--noshow_samples",
    ]
    command += [f"--config.train.{name}={value}" for name, value in settings.items()]
    command += [f"--data={_DATA.value}", f"--workdir={workdir}", *more]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def outcome(workdir: pathlib.Path, more: list[str]) -> tuple[list[dict], dict]:
    """Runs to the end. Returns the log without its timings, and the last checkpoint's record."""
    job = start(workdir, more)
    job.communicate()
    if job.returncode:
        sys.exit(f"The run in {workdir} failed.")
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    log = [{name: x for name, x in row.items() if "per_second" not in name} for row in rows]
    return log, json.loads((workdir / "checkpoints" / f"{log[-1]['step']}.json").read_text())


def main(argv: list[str]) -> None:
    moments, in_saves, start_up = random.Random(_SEED.value), 0, 1.0
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = pathlib.Path(scratch, "unbroken"), pathlib.Path(scratch, "broken")
        expected = outcome(unbroken, argv[1:])
        for kill in range(1, _KILLS.value + 1):
            began, job = time.monotonic(), start(broken, argv[1:])
            if kill % 5:
                next((line for line in job.stdout or () if line.startswith("step")), None)
                start_up = time.monotonic() - began
            time.sleep(moments.uniform(0, 1.5 if kill % 5 else start_up))
            if job.poll() is not None:
                sys.exit(f"The job ended by itself before kill {kill}, with {job.returncode}.")
            job.kill()
            job.communicate()
            in_saves += bool(kill % 5) and any(broken.glob("checkpoints/*-tmp*"))
            print(f"kill {kill}; {in_saves} so far inside a save", flush=True)
        if outcome(broken, argv[1:]) != expected:
            sys.exit("The killed run differs from the unbroken one.")
    print(
        f"After {_KILLS.value} kills, all {len(expected[0])} logged steps and the last "
        "checksums are identical."
    )


if __name__ == "__main__":
    app.run(main, flags_parser=lambda argv: flags.FLAGS(argv, known_only=True))
