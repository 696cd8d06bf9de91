"""The page of results: our rows beside the papers', and a verdict on each of their claims."""

import pathlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from storyvae.configs.presets import PAPER_PRESETS
from storyvae.errors import UserError
from storyvae.evaluation.baselines import LOOK_UP, UNRELATED, paper_rows
from storyvae.evaluation.results import Result
from storyvae.evaluation.table import HEADINGS, Table
from storyvae.metrics import resampling

# Each run's row in a sweep's table.
RUNS = {preset: preset for preset in PAPER_PRESETS}
RUNS["cvae_cache_50"] = "cvae_cache model.cache_size=50"
PUBLISHED = {
    "Li 2019: CVAE-Cache": "cvae_cache",
    "Li 2019: CVAE": "cvae",
    "Li 2019: AS2S-Cache": "as2s_cache",
    "Li 2019: AS2S": "as2s",
    "Li 2019: Cont-AS2S": "cont_as2s",
    "Li 2019: C-LM": "clm",
    "Wang 2020: Plan-CVAE": "plan_cvae",
    "Wang 2020: Plan-CVAE*": "plan_cvae_direct",
    "Wang 2020: Plan-and-Write": "plan_and_write",
    "Wang 2020: CVAE": "cont_cvae",
    "Wang 2020: AS2S": "cont_as2s",
    "Wang 2020: S2S": "s2s",
}
BASELINES = {UNRELATED: "unrelated", LOOK_UP: "look_up"}


class Claim(NamedTuple):
    words: str
    pairs: tuple[tuple[str, str], ...]  # A run with the part, and the same without.
    expected: Mapping[str, str]  # For each score: "up", "down" or "no loss".


_BETTER = {"bleu_2": "up", "bleu_4": "up", "stand_in_on_title": "up", "distinct_2": "no loss"}
CLAIMS = (
    Claim(
        "The latent raises distinct scores and lowers repetition",
        (("cvae", "as2s"), ("cvae_cache", "as2s_cache"), ("cont_cvae", "s2s")),
        {"distinct_2": "up", "inter_repetition": "down", "intra_repetition": "down"},
    ),
    Claim(
        "The cache raises BLEU and consistency without costing diversity",
        (("cvae_cache", "cvae"), ("as2s_cache", "as2s")),
        _BETTER,
    ),
    Claim("Planning does too", (("plan_cvae", "cont_cvae"),), _BETTER),
    Claim(
        "Extract-and-expand beats direct planning",
        (("plan_cvae", "plan_cvae_direct"),),
        {"bleu_2": "up", "bleu_4": "up", "distinct_2": "up"},
    ),
    Claim("A cache of 20 beats one of 50", (("cvae_cache", "cvae_cache_50"),), {"bleu_2": "up"}),
)
_ABOUT_CLAIMS = """## The papers' claims

Each difference has its paired 95% interval. Consistency is the model-made score "on title"."""


def verdict(expected: str, difference: float, margin: float) -> str:
    gain = -difference if expected == "down" else difference
    if abs(gain) <= margin:
        return "no loss shown" if expected == "no loss" else "not shown"
    return "holds" if gain > 0 else "fails"


def page(folder: pathlib.Path) -> str:
    paths = {name: folder / f"{BASELINES.get(name, name)}.json" for name in (*RUNS, *BASELINES)}
    results = {name: Result.read(str(path), name) for name, path in paths.items() if path.exists()}
    if UNRELATED not in results:
        raise UserError(f"{folder} has no results yet; give the flags of a finished sweep.")
    for name, result in results.items():
        result.check_comparable(results[UNRELATED], str(paths[name]))
    missing = ", ".join(f"`{name}`" for name in RUNS if name not in results)
    claims = [x for x in CLAIMS if any(set(pair) <= results.keys() for pair in x.pairs)]
    parts = [
        f"# ROCStories at scale `{folder.name}`",
        f"`python -m launch.reproduce --scale={folder.name}` writes this page from the files "
        "beside it.\nEach preset has one seed, and decodes with its own defaults. "
        "[Evaluating](../../evaluating.md) defines\nthe scores. Both papers trained on 78,527 "
        "stories, at scale `paper`.",
        f"Not run: {missing}." if missing else "",
        Table([*results.values(), *paper_rows("rocstories")]).markdown(),
        "## As a percentage of the published figure",
        "\n".join(_percentages(results)),
        _ABOUT_CLAIMS if claims else "",
        *("\n".join(_claim(claim, results)) for claim in claims),
        "## Runs",
        "\n".join(_runs(results)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _percentages(results: Mapping[str, Result]) -> Iterator[str]:
    published = {row.name: row.scores for row in paper_rows("rocstories")}
    keys = [*published[next(iter(PUBLISHED))]]
    yield f"| run | of | {' | '.join(HEADINGS[key] for key in keys)} |"
    yield "| --- " * (2 + len(keys)) + "|"
    for row, name in PUBLISHED.items():
        if ours := results.get(name):
            shares = {x: ours.scores[x] / published[row][x] for x in keys if x in ours.scores}
            cells = (f"{100 * shares[key]:.0f}" if key in shares else "" for key in keys)
            yield f"| `{name}` | {row} | {' | '.join(cells)} |"


def _claim(claim: Claim, results: Mapping[str, Result]) -> Iterator[str]:
    yield f"### {claim.words}\n"
    yield "| runs | score | expected | difference | verdict |\n| --- | --- | --- | --- | --- |"
    for one, other in claim.pairs:
        a, b = (results.get(name, Result(name)) for name in (one, other))
        for key, expected in claim.expected.items():
            found = "| not measured"
            if key in a.draws and key in b.draws:
                difference = a.scores[key] - b.scores[key]
                margin = resampling.margin(a.draws[key] - b.draws[key])
                found = f"{difference:+.2f} ±{margin:.2f} | {verdict(expected, difference, margin)}"
            yield f"| `{one}` less `{other}` | {HEADINGS[key]} | {expected} | {found} |"


def _runs(results: Mapping[str, Result]) -> Iterator[str]:
    yield "| run | flags | seed | stories seen | output biases start at | hardware |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for name, result in results.items():
        if run := result.training:
            flags, seen = " ".join(run["flags"]), f"{run['stories_seen']:,}"
            start = "Zipf's law" if run["train"].get("zipf_bias", True) else "0"
            cells = f"`{name}`", f"`{flags}`", str(run["train"]["seed"]), seen, start
            yield f"| {' | '.join(cells)} | {run['hardware']} |"
