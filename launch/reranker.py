"""Fits a pretrained model's reranker to a reader's ratings of its drafts.

    python -m launch.reranker drafts --model=MODEL --titles=FILE --folder=DIR
    python -m launch.reranker fit --model=MODEL --folder=DIR --out=DIR

The first writes a draft of each title under each of several decodings, and the sheets to rate them
on. Once those are filled in, the second exports the model with its reranker. Use no test titles.
"""

import itertools
import pathlib
import sys
from typing import Any

import numpy as np
from absl import app, flags
from jaxtyping import Float

from storyvae.cli.main import run
from storyvae.data.readers import read_stories
from storyvae.data.stories import to_line
from storyvae.evaluation.ratings import story_scores
from storyvae.evaluation.sheets import INTERESTS, MAKES_SENSE
from storyvae.inference import writer
from storyvae.inference.generation import Generation
from storyvae.inference.loaded import LoadedModel
from storyvae.models.interface import DRAFT_STATISTICS
from storyvae.runtime import startup
from storyvae.spec.decoding import Request
from storyvae.storage.model_folder import export_model, read_model

_MODEL = flags.DEFINE_string("model", None, "A workdir or an export.", required=True)
_FOLDER = flags.DEFINE_string("folder", None, "For the drafts and their sheets.", required=True)
_TITLES = flags.DEFINE_string("titles", "", "Stories, of which the first titles are used.")
_COUNT = flags.DEFINE_integer("count", 200, "How many titles.", 10)
_OUT = flags.DEFINE_string("out", "", "A new folder for the export.")

DECODINGS: dict[str, dict[str, Any]] = {
    "cool": {"temperature": 0.4, "plan_temperature": 0.7},
    "cool_long": {"temperature": 0.5, "plan_temperature": 0.5, "stop_penalty": 1.5},
    "hot_plan": {"temperature": 0.5, "plan_temperature": 0.9},
    "warm": {"temperature": 0.7, "plan_temperature": 0.6},
    "no_plan": {"temperature": 0.5, "plan": False},
    "no_plan_long": {"temperature": 0.5, "stop_penalty": 1.5, "plan": False},
    "no_plan_warm": {"temperature": 0.7, "plan": False},
    "drawn_z": {"temperature": 0.4, "plan_temperature": 0.35, "latent_temperature": 1.0},
}
_ONLY = flags.DEFINE_list("only", [*DECODINGS], "The decodings that write drafts.")
_FOLDS, _PENALTIES = 10, 10 ** np.arange(2, 5.1, 0.5)
_STATISTIC_SCALE = 10  # So that the ridge shrinks these few features less than the many states.


def write_drafts(folder: pathlib.Path) -> None:
    model = LoadedModel.of(read_model(_MODEL.value))
    rows = [*itertools.islice(read_stories(_TITLES.value), _COUNT.value)]
    folder.mkdir(parents=True)
    for seed, (name, options) in enumerate(DECODINGS.items()):
        if name not in _ONLY.value:
            continue
        options = {"best_of": 1, "stop_penalty": 0.0, "always_plan": True} | options
        plan = options.pop("plan", True)
        request = Request(model.description.decoding.changed(**options), seed, plan=plan)
        asked = Generation(model, request)
        prompts = [asked.prompt(row, i, 0) for i, row in enumerate(rows)]
        size = writer.stories_at_once(model.description, asked.sampler, len(rows), 5)
        batches = writer.drafts_of(model, prompts, asked.sampler, size)
        lines, features = [], {}
        for i, (prompt, (draft,)) in enumerate(itertools.chain.from_iterable(batches)):
            written = prompt.story._replace(lines=draft.lines, plan=draft.plan)
            lines.append(to_line(asked.story(written, rows[i], i, 0)))
            features[rows[i].id] = draft.features()
        (folder / f"{name}.jsonl").write_text("".join(lines))
        np.savez(folder / f"{name}.npz", **features)  # type: ignore[arg-type]
    systems = ",".join(f"{name}={folder / name}.jsonl" for name in _ONLY.value)
    study = f"--titles={len(rows)}", "--protocol=sense", "--raters=2", f"--out={folder / 'sheets'}"
    sys.exit(run(["sheets", f"--systems={systems}", f"--references={_TITLES.value}", *study]))


def worth(sense: Float[np.ndarray, " N"], interest: Float[np.ndarray, " N"]) -> np.ndarray:
    """Both count, and most up to the scores that make a story good."""
    enough = np.minimum(sense, MAKES_SENSE) + np.minimum(interest, INTERESTS)
    return enough + (sense + interest) / 2


def ridge(
    features: Float[np.ndarray, "N F"], ratings: Float[np.ndarray, " N"], titles: np.ndarray
) -> Float[np.ndarray, " F"]:
    """The weights, under the penalty that best predicts the ratings of titles that are held out.

    Only a title's own drafts compete, so each title's mean is taken away.
    """
    groups = np.unique(titles, return_inverse=True)[1]
    x, y = (
        a - np.array([a[groups == g].mean(0) for g in range(groups.max() + 1)])[groups]
        for a in (features, ratings)
    )
    scales = x.std(0)
    scales[:-DRAFT_STATISTICS] += np.median(scales) / 10  # Or rounding would swamp the steadiest.
    scales[-DRAFT_STATISTICS:] /= _STATISTIC_SCALE
    x /= scales

    def solved(rows: np.ndarray) -> Float[np.ndarray, "F penalties"]:
        values, vectors = np.linalg.eigh(x[rows] @ x[rows].T)
        return x[rows].T @ (
            vectors @ ((y[rows] @ vectors)[:, None] / np.add.outer(values, _PENALTIES))
        )

    held_out = np.zeros((len(y), len(_PENALTIES)))
    for fold in (groups % _FOLDS == k for k in range(_FOLDS)):
        held_out[fold] = x[fold] @ solved(~fold)
    best = np.square(held_out - y[:, None]).sum(0).argmin()
    print(
        f"Held out, its correlation within titles is {np.corrcoef(held_out[:, best], y)[0, 1]:.2f}."
    )
    return solved(groups >= 0)[:, best] / scales


def fit(folder: pathlib.Path) -> None:
    scores, saved = story_scores(str(folder / "sheets"), "utf-8"), read_model(_MODEL.value)
    drafts = {path.stem: dict(np.load(path)) for path in folder.glob("*.npz")}
    features = np.array([drafts[name][title] for name, title in scores])
    weights = ridge(features, worth(*np.array([*scores.values()]).T), np.array([*scores])[:, 1])
    params = saved.params | {"reranker": weights}
    export_model(saved._replace(params=params), _OUT.value, float16=True)


def main(argv: list[str]) -> None:
    startup.keep_freed_memory()
    startup.cache_compiled_programs()
    stages = {"drafts": (write_drafts, _TITLES), "fit": (fit, _OUT)}
    if len(argv) != 2 or argv[1] not in stages or not stages[argv[1]][1].value:
        raise app.UsageError("give `drafts` with --titles, or `fit` with --out.")
    stages[argv[1]][0](pathlib.Path(_FOLDER.value))


if __name__ == "__main__":
    flags.register_validator(
        "only", lambda x: set(x) <= {*DECODINGS}, f"choose among {[*DECODINGS]}"
    )
    app.run(main)
