"""usage: storyvae sweep --presets=NAME,... --data=DIR --root=DIR [--vary=FIELD=VALUE,...]

Trains, decodes and scores each preset with each seed and each combination of the varied values, in
ROOT/PRESET-SCALE[-FIELD=VALUE]-SEED. It ends in one table of means and standard deviations over the
seeds. Run it again to resume; what a changed input affects is made anew, beside the old. Other
flags go to `train`, as --config.train.steps=900 does, or to `generate`, as --temperature=0.8 does.

Put launch/slurm.sh or launch/tpu.sh in place of `storyvae` for a Slurm array or a TPU VM.
"""

import shlex

from absl import flags
from etils import epath

from storyvae.cli import common, scoring
from storyvae.errors import UserError
from storyvae.runtime import startup
from storyvae.storage import files

TAKES_OVERRIDES = True


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_list("presets", [], "Name them, as in cvae,cvae_cache.", values)
    flags.DEFINE_string("scale", "small", "Of every preset.", values)
    flags.DEFINE_list("seeds", ["0", "1", "2"], "Of training.", values)
    flags.DEFINE_multi_string("vary", [], "As in model.cache_size=20,50 or top_k=5,10.", values)
    common.define_path(values, "data", "Name a folder made by `storyvae prepare`.")
    common.define_path(values, "root", "Name a folder for the runs, local or gs://.")
    common.define_path(values, "references", "The stories to score on. Default: DATA/valid.csv.")
    flags.DEFINE_integer("limit", 1000, "As in `storyvae evaluate`.", 0, None, values)
    scoring.define_stand_ins(values)
    scoring.define_table(values, papers="none")
    flags.DEFINE_bool("train_only", False, "Neither decode nor score.", values)
    flags.DEFINE_bool("dry_run", False, "Print each run's `train` command, and stop.", values)
    flags.DEFINE_integer("task", None, "Do only this run, counted from 0.", 0, None, values)
    flags.DEFINE_string("launcher", "", "Starts each step, as srun does.", values)
    common.define_hosts(values)


def run(values: flags.FlagValues, overrides: list[str]) -> None:
    common.require(values, "presets", "seeds", "data", "root")
    from storyvae.cli import grid
    from storyvae.cli.experiment import CommandRunner
    from storyvae.evaluation import baselines, report
    from storyvae.evaluation.systems import References
    from storyvae.evaluation.table import Table, column_keys

    startup.list_buckets_afresh()
    keys, path = column_keys(values.columns), values.references or f"{values.data}/valid.csv"
    if not values.train_only:
        References(path)  # So that a bad file is refused before any training.
    if values.report:
        files.check_new_file("--report", values.report, values.overwrite)
    runs = grid.experiments(values, overrides)
    if values.task is not None and values.task >= len(runs):
        raise UserError(f"--task is {values.task}; give a number from 0 to {len(runs) - 1}.")

    own = slice(None) if values.task is None else slice(values.task, values.task + 1)
    hosts = [values[name].serialize() for name in common.HOST_FLAGS if values[name].present]
    runner, failed = CommandRunner(shlex.split(values.launcher), hosts), []
    for run in runs[own]:
        if values.dry_run:
            print(shlex.join(["storyvae", *run.training]))
        elif not values.train_only:
            run.finish(path, runner)
        elif not runner(run.training):
            failed.append(run.workdir)

    if not (values.dry_run or values.train_only):
        # Read again, as an input may have changed meanwhile.
        runs, references = grid.experiments(values, overrides), References(path)
        found = [(run, run.results(references)) for run in runs]
        failed = [run.workdir for run, x in found[own] if x.keys() != run.decodings.keys()]
        names = dict.fromkeys(row for run in runs for row in run.decodings)
        rows = {row: seeds for row in names if (seeds := [x[row] for _, x in found if row in x])}
        if rows:
            table = Table.over_seeds(rows, keys, baselines.paper_rows(values.papers))
            print(scoring.formatted(table, values))
        if rows and values.report and values.task is None:
            logs = {epath.Path(x.workdir).name: report.read_log(x.workdir) for x, y in found if y}
            shared = files.shared_draft(epath.Path(values.report))
            with shared if hosts else common.draft_of(values, "report") as draft:
                files.write_text(draft, report.page(table, references.rows, logs))
    if failed:
        raise UserError(
            f"{len(failed)} of {len(runs[own])} runs failed, or had an input changed meanwhile "
            f"(first: {failed[0]}); mend any error above, and run the sweep again."
        )
