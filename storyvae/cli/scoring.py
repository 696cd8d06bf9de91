"""Flags that the commands for evaluation share."""

import os
import pathlib
import sys
from typing import TYPE_CHECKING

from absl import flags

from storyvae.cli import common
from storyvae.errors import UserError

if TYPE_CHECKING:
    from storyvae.evaluation.stand_ins import StandIns
    from storyvae.evaluation.table import Table

_FORMATS = "terminal", "markdown", "csv", "latex"
_PAPERS = "rocstories", "writingprompts", "none"
LANGUAGE_MODEL, EMBEDDER = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"


def define_references(values: flags.FlagValues) -> None:
    common.define_path(values, "references", "Name the human stories that the titles came from.")
    common.define_reading(values)


def define_systems(values: flags.FlagValues) -> None:
    flags.DEFINE_list("systems", [], "Name their files, as in ours=a.jsonl,theirs=b.txt.", values)


def named_paths(values: flags.FlagValues, flag: str) -> dict[str, str]:
    """A list of [NAME=]PATH. A path with no name gets that of its file."""
    paths: dict[str, str] = {}
    for item in filter(None, getattr(values, flag)):
        name, path = item.split("=", 1) if "=" in item and not os.path.exists(item) else ("", item)
        name = name.strip() or pathlib.Path(path).stem
        if name in paths:
            raise UserError(f"--{flag} has two named {name!r}; name them, as in one=PATH,two=PATH.")
        paths[name] = os.path.expanduser(path.strip())
    if values[flag].value and not paths:
        raise UserError(f"--{flag} names nothing. {values[flag].help}")
    return paths


def define_table(values: flags.FlagValues, papers: str) -> None:
    flags.DEFINE_enum(
        "format", _FORMATS[0], _FORMATS, "Of the printed table.", values, case_sensitive=False
    )
    flags.DEFINE_list("columns", [], "Its scores, as in B-2,D-2,length. Default: all.", values)
    flags.DEFINE_enum(
        "papers", papers, _PAPERS, "Whose figures to add.", values, case_sensitive=False
    )
    common.define_path(values, "report", "An HTML file for the table, plots and stories.")
    flags.DEFINE_bool("overwrite", False, "Replace --report if it exists.", values)


def formatted(table: "Table", values: flags.FlagValues) -> str:
    if values.format == "terminal":
        return table.terminal(bold=sys.stdout.isatty())
    return getattr(table, values.format)()


def define_stand_ins(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("stand_ins", False, "Add model-made scores of fluency and theme.", values)
    flags.DEFINE_string(
        "language_model", LANGUAGE_MODEL, "For fluency: a Hub name or a folder.", values
    )
    flags.DEFINE_string("embedder", EMBEDDER, "For the theme: a Hub name or a folder.", values)


def stand_ins(values: flags.FlagValues) -> "StandIns | None":
    from storyvae.evaluation.stand_ins import StandIns

    names = map(os.path.expanduser, (values.language_model, values.embedder))
    return StandIns(*names) if values.stand_ins else None
