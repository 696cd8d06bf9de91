"""Checks and times storyvae on whatever device JAX finds, with no network.

    python -m benchmarks.accelerator_check [--out=FILE.json]

It compares each family's train step and decode with the CPU's, times the `execution` settings, and
times training and decoding beside the PyTorch baseline. A CPU gets tiny models.
"""

import concurrent.futures
import dataclasses
import operator
import pathlib
import subprocess
import sys
import time
from typing import Any

from absl import app, flags

from benchmarks import rounds, synthetic
from benchmarks.job import PRETRAINED_TRAIN_BATCH
from benchmarks.machine import describe_machine
from benchmarks.result_file import recorded
from benchmarks.rounds import Case, module
from storyvae.configs.presets import preset_config
from storyvae.spec.execution import Execution

_OUT = flags.DEFINE_string("out", "runs/accelerator-check.json", "The result file.")
_OVERWRITE = flags.DEFINE_bool("overwrite", False, "Replace --out if it exists.")
_DATA = flags.DEFINE_string("data", None, "Prepared ROCStories. Default: random stories.")
_MINUTES = flags.DEFINE_float("minutes", 8, "After so many, no further setting is begun.", 0)

_DEFAULTS = Execution.for_platform("gpu")
SETTINGS = {
    "accelerator defaults": _DEFAULTS,
    "steps_per_dispatch=8": dataclasses.replace(_DEFAULTS, steps_per_dispatch=8),
    "softmax_rows=0": dataclasses.replace(_DEFAULTS, softmax_rows=0),
    "unroll=1": dataclasses.replace(_DEFAULTS, unroll=1),
    "CPU defaults": Execution.for_platform("cpu"),
}


def compared(found: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    """Rounding may break a near tie between two words, so one story in eight may differ."""
    errors = {name: abs(found[name] / expected[name] - 1) for name in ("loss", "gradient_norm")}
    same = sum(map(operator.eq, found["stories"], expected["stories"])) / len(expected["stories"])
    agrees = errors["loss"] < 1e-4 and errors["gradient_norm"] < 1e-3 and same >= 7 / 8
    return errors | {"same_stories": same, "agrees": agrees}


def check_agreement(data: str, base: pathlib.Path) -> dict[str, Any]:
    """The device has an accelerator's settings and the reference a CPU's, even on a CPU."""
    command = module("agreement", f"--data={data}", f"--base={base}")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        plain = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
        reference = pool.submit(rounds.output_of, "the CPU", command, plain)
        found = rounds.output_of("the device", [*command, "--settings=gpu"], {})
    return {name: compared(found[name], x) for name, x in reference.result().items()}


def time_beside_baseline(
    data: str, folder: pathlib.Path, scale: str, machine: dict[str, str], notes: list[str]
) -> dict[str, Any]:
    sizes, is_gpu = preset_config("cvae_cache", scale).model, machine["platform"] == "gpu"
    baseline = module(
        "torch_cvae_cache",
        rounds.write_for_peers(data, str(folder)),
        f"--device={'cuda' if is_gpu else 'cpu'}",
        *(f"--{x}={sizes[f'{x}_size']}" for x in ("embed", "hidden", "latent")),
    )
    precision = "bfloat16" if scale == "paper" else "float32"
    has_device = [
        sys.executable,
        "-c",
        f"import torch; assert torch.cuda.is_available() or {not is_gpu}",
    ]
    peers = {"baseline": [*baseline, *["--bf16"] * (precision == "bfloat16")]}
    if machine["platform"] == "tpu" or subprocess.call(has_device, stderr=subprocess.DEVNULL):
        notes.append("The baseline did not run, as it needs PyTorch for this device.")
        peers = {}
    shared = f"--data={data}", f"--config.precision={precision}"
    # The baseline has no unknown word, so both get the paper's vocabulary.
    cvae = f"--preset=cvae_cache,{scale}", "--config.model.vocab_size=30000"
    pretrained = (
        *("--preset=transformer_cvae,small", f"--config.model.base={folder / scale}"),
        f"--config.train.batch_size={PRETRAINED_TRAIN_BATCH}",
        f"--config.model.latent_size={min(256, synthetic.BASE_SHAPES[scale][0])}",
    )
    cases = {
        f"cvae_cache, {precision}": Case([*shared, *cvae], [*peers]),
        f"transformer_cvae, {precision}": Case([*shared, *pretrained]),
    }
    return rounds.in_turns(cases, peers, 1, 3)


def time_settings(data: str, scale: str, deadline: float, notes: list[str]) -> dict[str, Any]:
    timings: dict[str, Any] = {}
    for name, execution in SETTINGS.items():
        if timings and time.monotonic() > deadline:
            notes.append(f"No time was left for {name}.")
            continue
        fields = preset_config("cvae_cache", scale).execution
        own = [f"--config.execution.{x}={getattr(execution, x)}" for x in fields]
        own += [f"--data={data}", f"--preset=cvae_cache,{scale}", "--nodecode"]
        own += ["--config.precision=bfloat16"] * (scale == "paper")
        timings |= rounds.in_turns({name: Case(own)}, {}, 1, 3)
    fastest = max(timings, key=lambda x: timings[x]["storyvae"][0]["train_stories_per_s"])
    notes.append(f"The fastest setting for training cvae_cache is: {fastest}.")
    return timings


def check(folder: pathlib.Path) -> dict[str, Any]:
    start, machine = time.monotonic(), describe_machine()
    scale = "tiny" if machine["platform"] == "cpu" else "paper"
    stories, data = folder / "stories.jsonl", _DATA.value or str(folder / "data")
    synthetic.write_stories(stories, 1000 if scale == "tiny" else 10_000)
    for shape in {"tiny", scale}:
        synthetic.write_base(folder / shape, stories, shape)
    if not _DATA.value:
        prepare = "prepare", f"--train={stories}", f"--out={data}"
        subprocess.check_call([sys.executable, "-m", "storyvae", *prepare], stdout=2)

    notes = [f"The timed models are at scale `{scale}`, and the base has random weights."]
    agreement = check_agreement(data, folder / "tiny")
    timings = time_beside_baseline(data, folder, scale, machine, notes)
    timings |= time_settings(data, scale, start + 60 * _MINUTES.value, notes)
    notes.append(f"The check took {time.monotonic() - start:.0f} s.")
    result = {"command": "make accelerator-check", "machine": machine, "agreement": agreement}
    return result | {"timings": timings, "notes": notes}


def main(argv: list[str]) -> None:
    result = recorded(check, _OUT.value, _OVERWRITE.value)
    if wrong := [name for name, x in result["agreement"].items() if not x["agrees"]]:
        sys.exit(f"error: {', '.join(wrong)} differs from the CPU's; report it with that file.")


if __name__ == "__main__":
    app.run(main)
