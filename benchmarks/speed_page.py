"""Writes docs/results/speed/README.md from the result files beside it.

python -m benchmarks.speed_page
"""

import json
import pathlib
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.rounds import Runs

FOLDER = pathlib.Path(__file__).parents[1] / "docs" / "results" / "speed"
_WORK = {
    "drafts_per_s": "drafts/s, start to exit",
    "draft_tokens_per_s": "their tokens/s",
    "train_stories_per_s": "training, stories/s",
    "decode_stories_per_s": "batch decoding, stories/s",
    "train_tokens_per_s": "training, tokens/s",
    "decode_tokens_per_s": "decoding, tokens/s",
    "one_story_ms": "one story, warm, ms",
    "peak_rss_mb": "peak memory, MB",
    "peak_device_mb": "peak device memory, MB",
}
_SHARED_COUNTS = {
    "launches": "launches",
    "collectives": "collectives",
    "loops_of_unknown_length": "loops of unknown length",
    "host_waits": "waits for the host",
    "gflops": "GFLOPs",
    "peak_gb": "peak GB",
}
_COUNTS = {
    "train": {"stories": "train step, stories"}
    | _SHARED_COUNTS
    | {"dry_run_gb": "GB by `--dry_run`", "real_tokens": "real tokens"}
    | {"real_tokens_scored": "of those scored", "shapes": "programs"},
    "sampler": {"stories": "sampler, drafts", "sentences": "sentences"} | _SHARED_COUNTS,
}


def median(runs: Runs, key: str) -> str:
    value = statistics.median(run[key] for run in runs)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def timing_rows(timings: Mapping[str, Mapping[str, Runs]]) -> Iterator[str]:
    """Medians. A gain is taken within each round, and above 1 it is in our favour."""
    yield "| case | work | storyvae | peer | its figure | our gain (range) |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for case, sides in timings.items():
        ours = sides["storyvae"]
        for key in (key for key in _WORK if key in ours[0]):
            start = f"| {case} | {_WORK[key]} | {median(ours, key)} |"
            peers = {name: x for name, x in sides.items() if x is not ours and key in x[0]}
            if not peers and "tokens" not in key:
                yield f"{start} | | |"
            for name, theirs in peers.items():
                power = 1 if key.endswith("per_s") else -1
                gains = [(a[key] / b[key]) ** power for a, b in zip(ours, theirs, strict=True)]
                spread = f" ({min(gains):.2f} to {max(gains):.2f})" * (len(gains) > 1)
                gain = f"{statistics.median(gains):.2f}{spread}"
                yield f"{start} {name} | {median(theirs, key)} | {gain} |"


def _notes(timings: Mapping[str, Mapping[str, Runs]]) -> Iterator[str]:
    for case, sides in timings.items():
        ours = sides["storyvae"]
        if "train_gflop_per_s" in ours[0]:
            best = max(run["matrix_gflop_per_s"] for run in ours)
            share = statistics.median(run["train_gflop_per_s"] for run in ours) / best
            yield f"- {case} trains at {share:.0%} of the best matrix rate, {best:,.0f} GFLOP/s."
        for work in ("train", "decode"):
            if profile := ours[0].get(f"{work}_profile"):
                shares = ", ".join(f"`{name}` {x:.0f}%" for name, x in profile.items())
                yield f"- Profile of {case}, {work}: {shares}."


def _agreement_rows(agreement: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    yield "| against the CPU | error of the loss | of the gradient's norm | same stories | agrees |"
    yield "| --- | --- | --- | --- | --- |"
    for name, x in agreement.items():
        figures = f"{x['loss']:.0e} | {x['gradient_norm']:.0e} | {x['same_stories']:.0%}"
        yield f"| `{name}` | {figures} | {'yes' if x['agrees'] else 'NO'} |"


def count_rows(programs: list[Mapping[str, Any]], columns: Mapping[str, str]) -> Iterator[str]:
    yield f"| preset | GPUs | {' | '.join(columns.values())} |"
    yield "| --- " * (2 + len(columns)) + "|"
    for x in programs:
        shown = (
            "" if key not in x else f"{x[key]:.0%}" if key.startswith("real") else f"{x[key]:,}"
            for key in columns
        )
        yield f"| `{x['preset']}` | {x['devices']} {x['gpu']} | {' | '.join(shown)} |"


def section(result: Mapping[str, Any]) -> str:
    tables = [timing_rows(result["timings"])] if "timings" in result else []
    for program, columns in _COUNTS.items():
        if own := [x for x in result.get("programs", ()) if x["program"] == program]:
            tables.append(count_rows(own, columns))
    parts = [
        f"```sh\n{result['command']}\n```",
        "; ".join(f"{name}: {x}" for name, x in result["machine"].items()) + ".",
        "\n".join(_agreement_rows(result["agreement"])) if "agreement" in result else "",
        *map("\n".join, tables),
        "\n".join(
            [*_notes(result.get("timings", {})), *(f"- {x}" for x in result.get("notes", ()))]
        ),
    ]
    return "\n\n".join(filter(None, parts))


def page(folder: pathlib.Path) -> str:
    sections = (
        f"## {path.stem}\n\n{section(json.loads(path.read_text()))}"
        for path in sorted(folder.glob("*.json"))
    )
    opening = (
        "# Speed measurements\n\n`python -m benchmarks.speed_page` writes this page from the files "
        "beside it.\n[Speed](../../speed.md) has the method."
    )
    return "\n\n".join([opening, *sections]) + "\n"


if __name__ == "__main__":
    (FOLDER / "README.md").write_text(page(FOLDER))
