"""usage: storyvae ratings --sheets=DIR [--json]

Reads the raters' filled sheets, saved under their own names beside key.json. Prints each system's
mean score, or the first system's win rate against it, with 95% intervals, and the raters'
agreement as Krippendorff's alpha. For --protocol=sense it adds the share of stories that make sense
(4 or 5), the share that are good (also an interest of 3 or more), and their mean length in tokens.
"""

import json

from absl import flags

from storyvae.cli import common


def define_flags(values: flags.FlagValues) -> None:
    common.define_path(values, "sheets", "Name the folder that `storyvae sheets` wrote.")
    flags.DEFINE_string("encoding", "utf-8", "The text encoding of the sheets.", values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", values)


def run(values: flags.FlagValues) -> None:
    common.require(values, "sheets")
    from storyvae.evaluation.ratings import summary

    found = summary(values.sheets, values.encoding)
    if values.json:
        print(json.dumps(found))
        return

    def shown(mean: float | None, margin: float | None = None) -> str:
        return (
            "-" if mean is None else f"{mean:.2f}" + ("" if margin is None else f" ±{margin:.2f}")
        )

    headings = {"scores": "mean, 1 to 3", "sense": "mean, 1 to 5"}
    heading = headings.get(found["protocol"], f"% won by {found['first']} against")
    rows = [
        [heading, *next(iter(found["systems"].values()))],
        *([name, *(shown(**x) for x in row.values())] for name, row in found["systems"].items()),
        ["agreement (alpha)", *map(shown, found["agreement"].values())],
    ]
    width = max(len(row[0]) for row in rows)
    for name, *cells in rows:
        print(name.ljust(width) + "".join(cell.rjust(15) for cell in cells))
    if "spearman" in found:
        print(f"Spearman's correlation with people, on the rated stories: {found['spearman']:.2f}")
    print(f"{found['answers']:,} answers from {found['raters']} raters.")
