"""Speed and memory of CVAE-Cache at paper scale, 80 real stories a batch.

    python -m benchmarks.speed --data=PREPARED [--baseline=COMMAND]

Each measurement is a fresh process, and ours and the baseline's take turns. A baseline is any
command that takes --steps=N and --bf16, and prints the JSON keys of `measure` on its last line.
On a GPU or TPU, --cases=accelerator compares the settings whose best value depends on the device.
"""

import json
import os
import shlex
import statistics
import subprocess
import sys

from absl import app, flags

from storyvae.runtime.startup import ALLOCATOR_SETTINGS

_BF16 = "--config.precision=bfloat16"
_SAMPLED = "--config.train.negatives=2000"
CASES = {
    "float32": [],
    "bfloat16": [_BF16],
    "sampled": [_SAMPLED, "--nodecode"],
    "sampled_bfloat16": [_SAMPLED, _BF16, "--nodecode"],
    "unroll_1": [_BF16, "--config.execution.unroll=1", "--nodecode"],
    "unroll_32": [_BF16, "--config.execution.unroll=32", "--nodecode"],
    "dispatch_8": [_BF16, "--config.execution.steps_per_dispatch=8", "--nodecode"],
    "blocked": [_BF16, "--config.execution.block_rows=512"],
    "plain_softmax": [_BF16, "--config.execution.softmax_rows=0", "--nodecode"],
}

_DATA = flags.DEFINE_string("data", None, "A prepared folder.", required=True)
_BASELINE = flags.DEFINE_string("baseline", None, "The baseline's command line.")
_CASES = flags.DEFINE_list(
    "cases", "float32,bfloat16,sampled", f"accelerator, or from {list(CASES)}."
)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns for each side.")
_STEPS = flags.DEFINE_integer("steps", 3, "Timed steps in a turn.")
_PLAIN_ALLOCATOR = flags.DEFINE_bool(
    "plain_allocator", False, "Also run the baseline without our allocator settings."
)
flags.register_validator(
    "cases", lambda cases: set(cases) <= {*CASES, "accelerator"}, "unknown case"
)


def allocator_settings() -> dict[str, str]:
    """What our commands tell glibc, as the environment of another program."""
    return {name: str(value) for name, (_, value) in ALLOCATOR_SETTINGS.items()}


def measure(label: str, command: list[str], allocator: bool) -> dict[str, float]:
    settings = allocator_settings() if allocator else {}
    command = [*command, f"--steps={_STEPS.value}"]
    run = subprocess.run(
        command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=True
    )
    print(label, run.stdout.splitlines()[-1], file=sys.stderr, flush=True)
    return json.loads(run.stdout.splitlines()[-1])


def report(label: str, ours: list[dict[str, float]], theirs: list[dict[str, float]]) -> None:
    """Prints medians. A ratio is taken within each round, and its range follows it."""
    print(f"\n{label:<32}{'ours':>10}{'baseline':>10}  ratio")
    for key in ours[0]:
        line = f"{key:<32}{statistics.median(run[key] for run in ours):>10.1f}"
        if theirs and key in theirs[0]:
            power = -1 if key == "one_story_ms" else 1  # As a speed-up.
            ratios = [(a[key] / b[key]) ** power for a, b in zip(ours, theirs, strict=True)]
            line += f"{statistics.median(run[key] for run in theirs):>10.1f}"
            line += f"  {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line)


def main(argv: list[str]) -> None:
    cases = list(CASES) if "accelerator" in _CASES.value else _CASES.value
    ours: dict[str, list[dict[str, float]]] = {case: [] for case in cases}
    theirs: dict[tuple[bool, bool], list[dict[str, float]]] = {}  # By (bfloat16, our allocator).
    allocators = (True, False) if _PLAIN_ALLOCATOR.value else (True,)
    for turn in range(_ROUNDS.value):
        for case in cases:
            command = [sys.executable, "-m", "benchmarks.measure", f"--data={_DATA.value}"]
            ours[case].append(measure(case, [*command, *CASES[case], *argv[1:]], allocator=False))
            bf16 = _BF16 in CASES[case]
            for allocator in allocators if _BASELINE.value else ():
                runs = theirs.setdefault((bf16, allocator), [])
                if len(runs) == turn:
                    command = [*shlex.split(_BASELINE.value or ""), *["--bf16"] * bf16]
                    runs.append(measure(f"baseline {bf16=} {allocator=}", command, allocator))
    for case in cases:
        for allocator in allocators:
            label = case if allocator else f"{case}, plain allocator"
            report(label, ours[case], theirs.get((_BF16 in CASES[case], allocator), []))


if __name__ == "__main__":
    app.run(main, flags_parser=lambda argv: flags.FLAGS(argv, known_only=True))
