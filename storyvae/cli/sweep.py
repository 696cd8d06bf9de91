"""usage: storyvae sweep --presets=NAME,... --data=DIR --root=DIR [--vary=FIELD=VALUE,...]

Trains, decodes and scores each preset with each seed and each combination of the varied values, in
ROOT/PRESET-SCALE[-FIELD=VALUE]-SEED. It ends in one table of means and standard deviations over the
seeds. Run it again to resume. Other flags, such as --config.train.steps=900, go to `train`.

Put launch/slurm.sh or launch/tpu.sh in place of `storyvae` for a Slurm array or a TPU VM.
"""

import itertools
import os
import shlex
import urllib.parse
from collections.abc import Iterator
from typing import NamedTuple

from absl import flags

from storyvae.cli import common, scoring
from storyvae.cli.experiment import CommandRunner, Experiment
from storyvae.errors import UserError
from storyvae.storage import files

TAKES_OVERRIDES = True
_MOST_RUNS = 1000


class SweepRun(NamedTuple):
    row: str  # Runs that differ only in their seed share it.
    experiment: Experiment
    steps: list[list[str]]


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_list("presets", [], "Name them, as in cvae,cvae_cache.", values)
    flags.DEFINE_string("scale", "small", "Of every preset.", values)
    flags.DEFINE_list("seeds", ["0", "1", "2"], "Of training.", values)
    flags.DEFINE_multi_string(
        "vary", [], "A config field and its values, as in model.cache_size=20,50.", values
    )
    common.define_path(values, "data", "Name a folder made by `storyvae prepare`.")
    common.define_path(values, "root", "Name a folder for the runs.")
    common.define_path(values, "references", "The stories to score on. Default: DATA/valid.csv.")
    flags.DEFINE_integer("limit", 1000, "As in `storyvae evaluate`.", 0, None, values)
    flags.DEFINE_bool("stand_ins", False, "As in `storyvae evaluate`.", values)
    scoring.define_table(values)
    flags.DEFINE_bool("train_only", False, "Stop there, as a bucket or a TPU pod must.", values)
    flags.DEFINE_bool("dry_run", False, "Print each run's `train` command, and stop.", values)
    flags.DEFINE_integer("task", None, "Do only this run, counted from 0.", 0, None, values)
    flags.DEFINE_string("launcher", "", "Starts `train` and `generate`, as srun does.", values)
    flags.DEFINE_bool("distributed", False, "Give `train` and `generate` that flag.", values)


def run(values: flags.FlagValues, overrides: list[str]) -> None:
    common.require(values, "presets", "seeds", "data", "root")
    from storyvae.evaluation.results import Result
    from storyvae.evaluation.systems import References
    from storyvae.evaluation.table import Table, column_keys

    keys, references = column_keys(values.columns), values.references or f"{values.data}/valid.csv"
    if not values.train_only:
        if not files.is_local(values.root):
            raise UserError("stories need a local --root; name one, or pass --train_only.")
        References(references)  # So that a bad file is refused before any training.
    runs = [*_runs(values, references, overrides)]
    if values.task is not None and values.task >= len(runs):
        raise UserError(f"--task is {values.task}; give a number from 0 to {len(runs) - 1}.")

    runner = CommandRunner(shlex.split(values.launcher), values.distributed)
    for _, experiment, steps in runs if values.task is None else [runs[values.task]]:
        if values.dry_run:
            print(shlex.join(["storyvae", *experiment.training()]))
        elif values.train_only:
            runner(experiment.training())
        else:
            experiment.finish(steps, runner)
    if values.dry_run or values.train_only:
        return

    rows: dict[str, list[Result]] = {}
    for row, experiment, steps in runs:
        if experiment.finished(steps) == len(steps):
            rows.setdefault(row, []).append(Result.read(experiment.scores, row))
    print(scoring.formatted(Table.over_seeds(rows, keys), values))


def _runs(values: flags.FlagValues, references: str, overrides: list[str]) -> Iterator[SweepRun]:
    """Each config is checked here, so that a mistake in the last does not wait for the others."""
    from storyvae.cli.config import read_config, specs

    presets, seeds = (_distinct(x) for x in (values.presets, values.seeds))
    choices = _choices(values.vary, overrides)
    grid = [*itertools.islice(itertools.product(presets, *choices, seeds), _MOST_RUNS + 1)]
    if not 0 < len(grid) <= _MOST_RUNS:
        raise UserError(f"a sweep has from 1 to {_MOST_RUNS:,} runs; change its lists.")
    evaluating = f"--limit={values.limit}", f"--stand_ins={values.stand_ins}"
    for preset, *changes, seed in grid:
        own = [*(f"--config.{x}" for x in changes), f"--config.train.seed={seed}", *overrides]
        config = read_config(f"{preset},{values.scale}", _config_flags(own))
        specs(config, "cpu")
        parts = preset.rpartition(":")[2].lower(), values.scale.lower(), *changes, seed
        workdir = os.path.join(values.root, urllib.parse.quote("-".join(parts), safe="="))
        experiment = Experiment((f"--config={preset},{values.scale}", *own), values.data, workdir)
        steps = experiment.steps(references, config.precision, evaluating)
        yield SweepRun(" ".join([preset, *changes]), experiment, steps)


def _choices(varied: list[str], overrides: list[str]) -> list[list[str]]:
    """For each varied field, its FIELD=VALUE settings."""
    taken, choices = [x.partition("=")[0] for x in overrides], []
    if "--config.train.seed" in taken:
        raise UserError("--config.train.seed would make the runs alike; give --seeds instead.")
    for item in varied:
        field, _, listed = (x.strip() for x in item.removeprefix("config.").partition("="))
        if not (settings := [f"{field}={x}" for x in _distinct(listed.split(","))]):
            raise UserError(f"--vary={item} has no values; write it as model.cache_size=20,50.")
        if f"--config.{field}" in [*taken, "--config.train.seed"]:
            raise UserError(f"{field} is both varied and set by another flag; keep one of them.")
        taken.append(f"--config.{field}")
        choices.append(settings)
    return choices


def _config_flags(arguments: list[str]) -> list[str]:
    """Without the flags that are `train`'s own. Any other is left in, to be refused."""
    from storyvae.cli import train

    own = flags.FlagValues()
    train.define_flags(own)
    return own(["train", *arguments], known_only=True)[1:]


def _distinct(items: list[str]) -> list[str]:
    return [*dict.fromkeys(filter(None, map(str.strip, items)))]
