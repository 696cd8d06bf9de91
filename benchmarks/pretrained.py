"""What a user of `smol-360m` waits for, beside CTranslate2, transformers and another checkout.

    python -m benchmarks.pretrained --data=PREPARED --out=FILE.json [--checkout=FOLDER]

All take turns, each time in a fresh process. The peers need the `benchmarks` extra. The stories of
the last round are kept beside --out.
"""

import itertools
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from absl import app, flags

from benchmarks import speed_page
from benchmarks.job import PRETRAINED_TRAIN_BATCH
from benchmarks.machine import describe_machine
from benchmarks.rounds import allocator_settings, module, output_of
from storyvae.data.readers import read_stories

_DATA = flags.DEFINE_string("data", None, "Prepared ROCStories.", required=True)
_OUT = flags.DEFINE_string("out", None, "A file for `benchmarks.speed_page`.", required=True)
_CHECKOUT = flags.DEFINE_string("checkout", None, "A folder with another version of storyvae.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns for each side.", 1)
_TITLES = flags.DEFINE_integer("titles", 100, "Of the batch job.", 25)
_DRAFTS, _SINGLE_STORIES, _TRAIN_STEPS = 4, 5, 4
_GENERATE = sys.executable, "-m", "storyvae", "generate"


def start_to_exit(command: Sequence[str], folder: str = ".", **env: str) -> dict[str, float]:
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=2)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    found = {"seconds": time.perf_counter() - start, "peak_rss_mb": usage.ru_maxrss // 1024}
    print(command[2:4], found, file=sys.stderr, flush=True)
    return found


def measure(scratch: pathlib.Path, out: pathlib.Path) -> dict[str, Any]:
    rows = [*itertools.islice(read_stories(f"{_DATA.value}/test.csv"), _TITLES.value)]
    stories = itertools.islice(
        read_stories(f"{_DATA.value}/valid.csv"), _TRAIN_STEPS * PRETRAINED_TRAIN_BATCH
    )
    job: dict[str, Any] = {
        "base": "HuggingFaceTB/SmolLM2-360M",
        "converted": str(scratch / "ctranslate2"),
        "data": _DATA.value,
        "titles": [row.title for row in rows],
        "stories": ["\n: ".join([f"Title: {x.title}", *x.sentences]) for x in stories],
        "drafts": _DRAFTS,
        "single_stories": _SINGLE_STORIES,
        "precision": "bfloat16",
    }
    (titles := scratch / "titles.txt").write_text("\n".join(job["titles"]))

    def command(program: str, work: str, **changes: Any) -> list[str]:
        (path := scratch / "job.json").write_text(json.dumps(job | changes))
        return module(f"pretrained_{program}", work, str(path))

    def ours(work: str, **changes: Any) -> dict[str, Any]:
        return output_of(work, command("jobs", work, **changes), {})

    def theirs(work: str, **changes: Any) -> dict[str, Any]:
        return output_of(work, command("peers", work, **changes), allocator_settings())

    def rates(found: dict[str, float]) -> dict[str, float]:
        drafts = len(rows) * _DRAFTS / found["seconds"]
        return found | {"drafts_per_s": drafts, "draft_tokens_per_s": drafts * length}

    def generate(name: str, folder: str = ".") -> dict[str, float]:
        own = f"--titles={titles}", f"--out={out.with_suffix(f'.{name}.jsonl')}", "--overwrite"
        model = "--model=smol-360m", f"--best_of={_DRAFTS}"  # So that every version writes as many.
        return rates(start_to_exit([*_GENERATE, *model, *own], folder, PYTHONPATH="."))

    job |= ours("lengths") | theirs("convert")
    length = round(statistics.mean(job["lengths"]))
    timings: dict[str, Any] = {}
    batch = f"{len(rows)} titles"
    profile = {"decode_profile": job["decode_profile"]}

    def note(case: str, side: str, found: dict[str, Any]) -> dict[str, Any]:
        timings.setdefault(case, {}).setdefault(side, []).append(found)
        return found

    for turn in range(_ROUNDS.value):
        note(batch, "storyvae", generate("storyvae") | profile)
        peer = start_to_exit(command("peers", "many_drafts"), **allocator_settings())
        note(batch, "ctranslate2 int8", rates(peer))
        if _CHECKOUT.value:
            other = generate("other", _CHECKOUT.value)
            del other["draft_tokens_per_s"]  # Its drafts have another length.
            note(batch, pathlib.Path(_CHECKOUT.value).name, other)
        own = note("one draft", "storyvae", ours("one_story"))
        note("one draft", "ctranslate2 int8", theirs("one_story", lengths=own["lengths"]))
        note("LoRA in bfloat16", "storyvae", ours("train", profile=not turn))
        note("LoRA in bfloat16", "transformers with peft", theirs("train"))
    for _ in range(2):
        note(
            "smol-1.7b, one title",
            "storyvae",
            start_to_exit([*_GENERATE, "--model=smol-1.7b", "--title=Lake fun"]),
        )
    notes = [f"A draft has {length} tokens. CTranslate2 wrote {job['batch_size']} drafts at once."]
    return {"timings": timings, "notes": notes}


def main(argv: list[str]) -> None:
    if (out := pathlib.Path(_OUT.value).absolute()).exists():
        sys.exit(f"error: {_OUT.value} already exists; name a new file.")
    result = {"command": " ".join(["python -m benchmarks.pretrained", *sys.argv[1:]])}
    with tempfile.TemporaryDirectory() as folder:
        whole = result | {"machine": describe_machine()} | measure(pathlib.Path(folder), out)
    out.write_text(json.dumps(whole, indent=1) + "\n")
    print(speed_page.section(whole))


if __name__ == "__main__":
    app.run(main)
