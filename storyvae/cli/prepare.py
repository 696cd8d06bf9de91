"""usage: storyvae prepare --train=FILE[,FILE] [--valid=FILE] [--test=FILE] --out=DIR
       storyvae prepare --writingprompts=DIR [--download] --out=DIR

Tokenises stories into a folder that `train` reads. A FILE is a table (CSV, TSV, .xlsx, Parquet),
JSON or JSON Lines, chats included, text with a story a line, under title lines or between
separators, one of a .source and .target pair, or a folder of .txt or Markdown files, of shards or
of a saved dataset. FOLDER:SPLIT names one split of a folder.
Given only --train, it makes a seeded 80/10/10 split that keeps each title in one part. The held-out
stories are also written as DIR/valid.csv and DIR/test.csv, for `generate` and `evaluate`.

A title or sentence may have 128 tokens, and a story 1,000. Longer ones need --cut.
"""

import os
from typing import Any

from absl import flags

from storyvae.cli import common
from storyvae.errors import UserError
from storyvae.spec.checks import MAX_SEED
from storyvae.storage import files


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_list("train", None, "Name the files of training stories.", values)
    flags.DEFINE_list("valid", None, "Validation files. Default: a tenth of --train.", values)
    flags.DEFINE_list(
        "test", None, "Test files. Default: a tenth of --train, if --valid is absent too.", values
    )
    common.define_path(
        values, "writingprompts", "The folder of the WritingPrompts release, for its own splits."
    )
    flags.DEFINE_bool("download", False, "Fetch that release if its folder is new.", values)
    common.define_path(values, "out", "Name a new folder for the prepared data.")
    flags.DEFINE_bool(
        "cut",
        False,
        "Cut titles at 64 tokens and stories at 1,000, and break sentences into lines of 64. "
        "Always on with .wp_source files.",
        values,
    )
    flags.DEFINE_integer("seed", 0, "The seed of the split.", 0, MAX_SEED, values)
    common.define_reading(values)


def run(values: flags.FlagValues) -> None:
    common.require(values, *([] if values.writingprompts else ["train"]), "out")
    from storyvae.data import writingprompts
    from storyvae.data.prepare import SPLITS, prepare

    sources = {
        name: [os.path.expanduser(path) for path in paths]
        for name in SPLITS
        if (paths := getattr(values, name))
    }
    if values.writingprompts:
        if sources:
            raise UserError(
                "--writingprompts has its own splits; drop --train, --valid and --test."
            )
        files.check_new_folder(values.out)  # Before a long download.
        sources = writingprompts.release(values.writingprompts, values.download)
    elif values.download:
        raise UserError("--download fetches WritingPrompts; name a folder with --writingprompts.")
    record = prepare(sources, values.out, values.seed, cut=values.cut, **common.reading(values))
    _report(record, values.out)


def _report(record: dict[str, Any], out: str) -> None:
    print(
        f"{'split':<6}{'stories':>9}{'tokens':>13}{'unknown':>9}{'longest line':>14}"
        f"{'most sentences':>16}  fingerprint"
    )
    for name, split in record["splits"].items():
        print(
            f"{name:<6}{split['stories']:>9,}{split['tokens']:>13,}"
            f"{split['unknown_tokens'] / split['tokens']:>9.2%}{split['longest_line']:>14}"
            f"{record['most_sentences'][name]:>16}  {split['fingerprint']}"
        )
    for note in record["notes"]:
        print(f"{note['count']:,} {note['what']} (first: {note['first']}).")
    earlier = ["train"]
    for name, stories in record["shared_stories"].items():
        print(
            f"Of the stories in {name}, {stories:,} are also in {' or '.join(earlier)}, and "
            f"{record['shared_titles'][name]:,} have a title that is."
        )
        earlier.append(name)
    seeded = "" if record["split_seed"] is None else f", split with seed {record['split_seed']}"
    print(
        f"Wrote {out}: {record['words']:,} different words, fingerprint "
        f"{record['fingerprint']}{seeded}."
    )
