"""Trains, decodes and scores every ROCStories preset, and rebuilds the page of results.

    python -m launch.reproduce --data=runs/roc --scale=small [-- TRAIN_FLAG...]

Each run goes through the steps of `storyvae sweep`.
Run it again to resume. A run whose result file exists is skipped, and a killed one goes on from its
checkpoint. With no --data, it only rebuilds the page from the result files.
"""

import dataclasses
import pathlib
import sys

from absl import app, flags, logging
from etils import epath

from benchmarks.machine import describe_machine
from launch.results_page import BASELINES, RUNS, page
from storyvae.cli.experiment import CommandRunner, Experiment
from storyvae.cli.scoring import EMBEDDER, LANGUAGE_MODEL
from storyvae.configs.presets import SCALES
from storyvae.errors import UserError
from storyvae.evaluation.baselines import baselines
from storyvae.evaluation.results import Result
from storyvae.evaluation.stand_ins import StandIns
from storyvae.evaluation.systems import References
from storyvae.evaluation.text import score_text
from storyvae.evaluation.training_set import TrainingSet
from storyvae.storage import files

_DATA = flags.DEFINE_string("data", None, "ROCStories, from `storyvae prepare`, with a test split.")
_SCALE = flags.DEFINE_enum("scale", "small", SCALES, "Of every preset.")
_RUNS = flags.DEFINE_list("runs", [*RUNS], "Which runs to do. Jobs with others may run beside it.")
_ROOT = flags.DEFINE_string("root", "runs/reproduce", "For checkpoints and stories.")
_RESULTS = flags.DEFINE_string("results", "docs/results", "For the result files and the page.")
_STAND_INS = flags.DEFINE_bool("stand_ins", True, "Score fluency and theme. It needs the extra.")
_LIMIT = flags.DEFINE_integer("limit", 1000, "As in `storyvae evaluate`.", 0)


def run(name: str, data: str, overrides: list[str]) -> Result:
    preset, *changes = RUNS[name]
    config = (f"--config={preset},{_SCALE.value}", *changes, *overrides)
    workdir = pathlib.Path(_ROOT.value, _SCALE.value, name, "model")
    experiment = Experiment((*config, "--noshow_samples"), data, str(workdir))
    scoring = f"--limit={_LIMIT.value}", f"--stand_ins={_STAND_INS.value}"
    experiment.finish(experiment.steps(f"{data}/test.csv", "float32", scoring), CommandRunner())
    result = Result.read(experiment.scores, name)
    assert result.training
    seen = result.training["step"] * result.training["train"]["batch_size"]
    hardware = "{devices}; {processor}".format_map(describe_machine())
    result.training |= {"flags": config, "stories_seen": seen, "hardware": hardware}
    return result


def score_baselines(data: str, folder: pathlib.Path) -> None:
    """Their stories are the corpus's, so their result files hold none."""
    training, references = TrainingSet(data), References(f"{data}/test.csv")
    stand_ins = StandIns(LANGUAGE_MODEL, EMBEDDER) if _STAND_INS.value else None
    for system in baselines(list(references.rows.values()), training):
        result = score_text(system, training)
        if stand_ins:
            stand_ins.add_to(result, system, _LIMIT.value)
        path = folder / f"{BASELINES[system.name]}.json"
        dataclasses.replace(result, examples={}).write(str(path))


def reproduce(overrides: list[str]) -> None:
    folder = pathlib.Path(_RESULTS.value, _SCALE.value)
    if unknown := set(_RUNS.value) - set(RUNS):
        raise UserError(f"--runs has the unknown {min(unknown)!r}; choose from {', '.join(RUNS)}.")
    if data := _DATA.value:
        folder.mkdir(parents=True, exist_ok=True)
        if not all((folder / f"{name}.json").exists() for name in BASELINES.values()):
            score_baselines(data, folder)
        for name in _RUNS.value:
            if not (path := folder / f"{name}.json").exists():
                run(name, data, overrides).write(str(path))
    files.write_text(epath.Path(folder / "README.md"), page(folder))
    print(f"Wrote {folder / 'README.md'}.")


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # absl would show every library's notes.
    try:
        reproduce(argv[1:])
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    app.run(main)
