"""usage: python -m launch.reproduce --scale=SCALE [--results=DIR] [SWEEP_FLAG...]

Rebuilds the page of results from the files beside it. Given the flags of a finished sweep with one
seed, it first copies that sweep's scores there. It trains and decodes nothing.
"""

import dataclasses
import pathlib
import sys

from absl import flags
from etils import epath

from benchmarks.machine import describe_machine
from launch.results_page import BASELINES, RUNS, page
from storyvae.cli import common, grid, scoring, sweep
from storyvae.errors import UserError
from storyvae.evaluation.baselines import UNRELATED, baselines
from storyvae.evaluation.results import Result
from storyvae.evaluation.systems import References
from storyvae.evaluation.text import score_text
from storyvae.evaluation.training_set import TrainingSet
from storyvae.storage import files


def sweep_results(
    values: flags.FlagValues, overrides: list[str], references: References
) -> dict[str, Result]:
    """By their names on the page, each with the flags and the hardware that trained it."""
    hardware = values.hardware or "{devices}; {processor}".format_map(describe_machine())
    names, found = {row: name for name, row in RUNS.items()}, {}
    for run in grid.experiments(values, overrides):
        results = run.results(references)
        for row in run.decodings:
            if row not in names or names[row] in found:
                raise UserError(
                    f"the page has no place for {row!r} of {run.workdir}; give one of --seeds, and "
                    f"runs from {', '.join(names)}."
                )
            if row not in results:
                raise UserError(f"{run.workdir} has no scores; run the sweep with these flags.")
            used = [x for x in run.training[1:] if not x.startswith(("--data=", "--workdir="))]
            training = {**(results[row].training or {}), "flags": used, "hardware": hardware}
            found[names[row]] = dataclasses.replace(results[row], training=training)
    return found


def score_baselines(values: flags.FlagValues, references: References, folder: pathlib.Path) -> None:
    """Their stories are the corpus's, so their result files hold none."""
    training, stand_ins = TrainingSet(values.data), scoring.stand_ins(values)
    for system in baselines(list(references.rows.values()), training):
        result = score_text(system, training)
        if stand_ins:
            stand_ins.add_to(result, system, values.limit)
        path = folder / f"{BASELINES[system.name]}.json"
        dataclasses.replace(result, examples={}).write(str(path))


def reproduce(argv: list[str]) -> None:
    sweep.define_flags(values := flags.FlagValues())
    flags.DEFINE_string("results", "docs/results", "For the result files and the page.", values)
    flags.DEFINE_string("hardware", "", "What the sweep ran on. Default: this machine.", values)
    _, *overrides = values(["reproduce", *argv], known_only=True)
    folder = pathlib.Path(values.results, values.scale)
    if values.presets or values.data or values.root or overrides:
        common.require(values, "presets", "data", "root")
        references = References(values.references or f"{values.data}/valid.csv")
        found = sweep_results(values, overrides, references)
        results = {str(folder / f"{name}.json"): result for name, result in found.items()}
        for path in results:
            files.check_new_file("--results", path, values.overwrite)
        if not (unrelated := folder / f"{BASELINES[UNRELATED]}.json").exists():
            score_baselines(values, references, folder)
        for result in results.values():
            result.check_comparable(Result.read(str(unrelated), UNRELATED), result.name)
        for path, result in results.items():
            result.write(path)
    files.write_text(epath.Path(folder / "README.md"), page(folder))
    print(f"Wrote {folder / 'README.md'}.")


if __name__ == "__main__":
    if "--help" in sys.argv:
        sys.exit(__doc__)
    try:
        reproduce(sys.argv[1:])
    except (UserError, flags.Error) as error:
        sys.exit(f"error: {error}")
