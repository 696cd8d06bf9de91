"""usage: storyvae sheets --systems=[NAME=]FILE,... --references=FILE --out=DIR

Writes a blind, shuffled CSV sheet for each human rater. With --protocol=scores they give each story
1 to 3 for readability, consistency and wording. With --protocol=pairs they choose between the first
system's story and another's. With --protocol=sense they give each story of the first titles 1 to 5
for sense and for interest. Keep key.json from them. `storyvae ratings` reads the sheets back.
"""

from absl import flags

from storyvae.cli import common, scoring
from storyvae.errors import UserError
from storyvae.spec.checks import MAX_SEED


def define_flags(values: flags.FlagValues) -> None:
    scoring.define_systems(values)
    scoring.define_references(values)
    common.define_path(values, "out", "Name a new folder for the sheets.")
    protocols = "scores", "pairs", "sense"
    flags.DEFINE_enum(
        "protocol", "scores", protocols, "What raters do.", values, case_sensitive=False
    )
    common.define_path(
        values, "rated", "With --protocol=sense: OpenMEVA's mans_roc.json, to check the raters by."
    )
    flags.DEFINE_integer("raters", 5, "How many sheets. Each has every item.", 1, 1000, values)
    flags.DEFINE_integer("titles", 150, "How many titles to draw.", 1, None, values)
    flags.DEFINE_integer("words", 200, "The most words shown of a story.", 1, None, values)
    flags.DEFINE_integer("seed", 0, "Of the titles, the order and the sides.", 0, MAX_SEED, values)


def run(values: flags.FlagValues) -> None:
    common.require(values, "systems", "references", "out")
    from storyvae.evaluation.openmeva import read_rated
    from storyvae.evaluation.sheets import KEY, Study, write_sheets
    from storyvae.evaluation.systems import References, check_same_titles, read_system

    if values.rated and values.protocol != "sense":
        raise UserError("--rated needs --protocol=sense; add that, or leave it out.")
    references = References(values.references, **common.reading(values))
    paths = scoring.named_paths(values, "systems")
    systems = [read_system(name, path, references) for name, path in paths.items()]
    check_same_titles(systems)
    study = Study(*(getattr(values, name) for name in Study._fields))
    items, cut = write_sheets(
        systems, study, values.out, read_rated(values.rated) if values.rated else ()
    )
    if cut:
        print(f"{cut:,} stories were cut to {study.words} words.")
    print(
        f"Wrote {study.raters} sheets of {items:,} items to {values.out}. Give each rater one, and "
        f"instructions.txt, but not {KEY}."
    )
