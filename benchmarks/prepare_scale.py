"""Time and memory of `prepare` on a corpus as large as WritingPrompts.

    python -m benchmarks.prepare_scale --sample=valid.wp_source [--fraction=0.03]

It repeats the sample's pairs in the release's six files, with the release's counts of stories, and
fills training to 200M tokens. Each story gains two words of its own, so that the vocabulary grows
as a real one does. Memory is the largest sum of the resident sizes of all the processes.
"""

import contextlib
import itertools
import json
import pathlib
import subprocess
import sys
import tempfile
import time

import psutil
from absl import app, flags

from storyvae.data.limits import MAX_STORY_TOKENS
from storyvae.data.lines import read_lines
from storyvae.data.textfiles import FAIRSEQ_NAME
from storyvae.data.workers import cores

_SAMPLE = flags.DEFINE_string("sample", None, "A .wp_source beside its .wp_target.", required=True)
_FRACTION = flags.DEFINE_float("fraction", 1.0, "The share of the full size.", 0.0001)
_SCRATCH = flags.DEFINE_string("scratch", None, "Where to work; it needs 5 GB. Default: TMPDIR.")
STORIES = {"train": 272_600, "valid": 15_620, "test": 15_138}
TRAINING_TOKENS = 200_000_000


def read_pairs(sample: str) -> list[tuple[str, str]]:
    """The sample's longest pairs: as many as average the release's length, once they are cut."""
    sides = (read_lines(FAIRSEQ_NAME.sub(f".wp_{side}", sample)) for side in ("source", "target"))
    pairs = [(prompt.strip(), story.strip()) for prompt, story in zip(*sides, strict=True)]

    def tokens(pair: tuple[str, str]) -> int:
        return min(len(pair[1].replace("<newline>", "").split()), MAX_STORY_TOKENS)

    pairs.sort(key=tokens, reverse=True)
    mean, totals = TRAINING_TOKENS / STORIES["train"], itertools.accumulate(map(tokens, pairs))
    return pairs[: max(1, sum(total >= mean * n for n, total in enumerate(totals, 1)))]


def replicate(pairs: list[tuple[str, str]], folder: pathlib.Path, fraction: float) -> None:
    numbered = enumerate(itertools.cycle(pairs))
    for split, count in STORIES.items():
        with (
            open(folder / f"{split}.wp_source", "w", encoding="utf-8") as prompts,
            open(folder / f"{split}.wp_target", "w", encoding="utf-8") as stories,
        ):
            for n, (prompt, story) in itertools.islice(numbered, round(count * fraction)):
                print(prompt, file=prompts)
                print(f"Name{n} word'{n}", story, file=stories)  # NLTK itself must see the second.


def watch(command: list[str]) -> tuple[float, int]:
    """Runs `command`, and returns its seconds and its peak bytes."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # One of them has just ended.
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=_SCRATCH.value) as scratch:
        folder = pathlib.Path(scratch)
        replicate(read_pairs(_SAMPLE.value), folder, _FRACTION.value)
        arguments = ["prepare", f"--writingprompts={folder}", f"--out={folder / 'out'}"]
        seconds, peak = watch([sys.executable, "-m", "storyvae", *arguments])
        splits = json.loads((folder / "out" / "corpus.json").read_bytes())["splits"].values()
    stories, tokens = (sum(split[key] for split in splits) for key in ("stories", "tokens"))
    print(
        f"{stories:,} stories and {tokens:,} tokens on {cores()} cores: {seconds:.0f} s, "
        f"peak memory {peak / 1e9:.2f} GB over all processes."
    )


if __name__ == "__main__":
    app.run(main)
