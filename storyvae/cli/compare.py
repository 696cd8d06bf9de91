"""usage: storyvae compare --systems=[NAME=]FILE,... --references=FILE [--data=DIR] [--report=FILE]

Prints one table of several systems, with 95% intervals and paired tests against the first. It
adds a row of unrelated human stories, with --data one of looked-up training stories, and then the
papers' figures. A system is a file of stories, or the scores that `evaluate --out` kept.
"""

from absl import flags
from etils import epath

from storyvae.cli import common, scoring
from storyvae.errors import UserError
from storyvae.storage import files


def define_flags(values: flags.FlagValues) -> None:
    scoring.define_systems(values)
    scoring.define_references(values)
    common.define_path(values, "data", "The prepared data that the systems were trained on.")
    scoring.define_table(values, papers="rocstories")
    flags.DEFINE_list(
        "workdirs", [], "[NAME=]DIR,... whose training curves the report shows.", values
    )
    flags.DEFINE_integer("limit", 1000, "Stories that --stand_ins scores. 0: all.", 0, None, values)
    scoring.define_stand_ins(values)


def run(values: flags.FlagValues) -> None:
    common.require(values, "systems", "references")
    if values.workdirs and not values.report:
        raise UserError("--workdirs does nothing without --report; add that, or leave it out.")
    with common.draft_of(values, "report") as draft:
        table = _compare(values, draft)
    print(table)


def _compare(values: flags.FlagValues, page: epath.Path | None) -> str:
    """Returns the table, and writes the report to `page`."""
    from storyvae.evaluation import report
    from storyvae.evaluation.baselines import baselines, paper_rows
    from storyvae.evaluation.results import Result, holds_scores
    from storyvae.evaluation.systems import References, System, check_same_titles, read_system
    from storyvae.evaluation.table import Table, column_keys
    from storyvae.evaluation.text import score_text
    from storyvae.evaluation.training_set import TrainingSet

    paths, keys = scoring.named_paths(values, "systems"), column_keys(values.columns)
    logs = {
        name: report.read_log(path)
        for name, path in scoring.named_paths(values, "workdirs").items()
    }
    references = References(values.references, **common.reading(values))
    training = TrainingSet(values.data) if values.data else None
    stand_ins = scoring.stand_ins(values)
    kept = {name: Result.read(path, name) for name, path in paths.items() if holds_scores(path)}
    systems = {n: read_system(n, path, references) for n, path in paths.items() if n not in kept}
    check_same_titles(list(systems.values()))
    rows = next((system.references for system in systems.values()), list(references.rows.values()))

    def score(system: System) -> Result:
        result = score_text(system, training)
        if stand_ins:
            stand_ins.add_to(result, system, values.limit)
        return result

    plain = [score(system) for system in baselines(rows, training)]
    for name, result in kept.items():
        result.check_comparable(plain[0], paths[name])
    results = [*(kept.get(name) or score(systems[name]) for name in paths), *plain]
    table = Table([*results, *paper_rows(values.papers)], keys, contenders=len(paths))
    if page:
        files.write_text(page, report.page(table, references.rows, logs))
    return scoring.formatted(table, values)
