"""Compiles each family's train step and sampler for an H100, on a machine with no GPU.

    python -m benchmarks.compile_check --plugin=DIR [--rocstories=DIR --writingprompts=DIR]

It counts what the programs hold, and times nothing. It fails if one does not compile or outgrows
its device. With no prepared data, it compiles a few of them, for random stories and an empty base.
"""

import concurrent.futures
import itertools
import os
import pathlib
import subprocess
import sys
from typing import Any, NamedTuple

from absl import app, flags

from benchmarks import rounds, synthetic
from benchmarks.gpus import GPUS
from benchmarks.machine import describe_machine
from benchmarks.result_file import recorded

_PLUGIN = flags.DEFINE_string("plugin", None, "The folder of JAX's CUDA plugin.", required=True)
_CORPORA = {
    name: flags.DEFINE_string(name, None, f"Prepared data for the `{name}` configs.")
    for name in ("rocstories", "writingprompts")
}
_OUT = flags.DEFINE_string("out", "runs/compile-check.json", "The result file.")
_OVERWRITE = flags.DEFINE_bool("overwrite", False, "Replace --out if it exists.")
FAMILIES = "cvae_cache", "hierarchical", "transformer_cvae"
_NOTEBOOK = ("train.batch_size=4",)  # The writing desk's fine-tune.


class Case(NamedTuple):
    preset: str
    program: str
    gpu: str = "H100"
    devices: int = 1
    fields: tuple[str, ...] = ()


def cases(corpora: list[str]) -> list[Case]:
    on_colab = [
        Case("rocstories:transformer_cvae,paper", "train", "T4", fields=_NOTEBOOK),
        Case("rocstories:transformer_cvae,paper", "sampler", "T4"),
    ]
    if not corpora:
        return [
            Case("rocstories:cvae_cache,paper", "train", devices=8),
            on_colab[0],
            Case("rocstories:transformer_cvae,paper", "sampler"),
        ]
    each = itertools.product(corpora, FAMILIES, ("train", "sampler"), (1, 8))
    found = [Case(f"{corpus}:{name},paper", x, devices=n) for corpus, name, x, n in each]
    return found + on_colab * ("rocstories" in corpora)


def compiled(case: Case, data: str, base: pathlib.Path | None) -> dict[str, Any]:
    fields = [*case.fields, *[f"model.base={base}"] * bool(base and "transformer" in case.preset)]
    own = f"--preset={case.preset}", f"--program={case.program}", f"--gpu={case.gpu}"
    command = rounds.module(
        "ahead_of_time", f"--data={data}", *own, *(f"--set={x}" for x in fields)
    )
    path = os.pathsep.join(filter(None, [_PLUGIN.value, os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(case.devices)}
    try:
        return case._asdict() | rounds.output_of(" ".join(map(str, case[:4])), command, env)
    except subprocess.CalledProcessError:  # It has said why, and the others go on.
        return case._asdict()


def faults(programs: list[dict[str, Any]]) -> list[str]:
    found = []
    for x in programs:
        name = f"the {x['program']} program of {x['preset']}"
        if "peak_gb" not in x:
            found.append(f"{name} does not compile")
        elif x["peak_gb"] > (room := GPUS[x["gpu"]].usable_gb):
            found.append(f"{name} needs {x['peak_gb']} GB of the {room:.1f} on a {x['gpu']}")
        elif x["program"] == "train" and x["host_waits"]:
            found.append(f"{name} waits for the host")
    return found


def check(folder: pathlib.Path) -> dict[str, Any]:
    data = {name: flag.value for name, flag in _CORPORA.items() if flag.value}
    chosen, base = cases([*data]), None
    arguments = "".join(f" {name.upper()}=DIR" for name in data)
    if not data:
        synthetic.write_stories(stories := folder / "stories.jsonl", 2000)
        synthetic.write_base(base := folder / "base", stories, "1.7B", empty=True)
        data = {"rocstories": str(folder / "data")}
        prepare = "prepare", f"--train={stories}", f"--out={data['rocstories']}"
        subprocess.check_call([sys.executable, "-m", "storyvae", *prepare], stdout=2)
    with concurrent.futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4)) as pool:
        programs = pool.map(lambda x: compiled(x, data[x.preset.partition(":")[0]], base), chosen)
        result = {"command": f"make compile-check{arguments}", "programs": [*programs]}
    notes = ["These are the compiler's counts for each device. Nothing was run or timed."]
    return result | {"machine": {"jax": describe_machine()["jax"]}, "notes": notes}


def main(argv: list[str]) -> None:
    result = recorded(check, _OUT.value, _OVERWRITE.value)
    if found := faults(result["programs"]):
        sys.exit(f"error: {'; '.join(found)}.")


if __name__ == "__main__":
    app.run(main)
