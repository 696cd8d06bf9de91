"""usage: storyvae prepare --train=FILE[,FILE] [--valid=FILE] [--test=FILE] --out=DIR

Tokenises ROCStories tables (storyid, storytitle, sentence1 to sentence5; plain or gzipped) into a
folder that `train` reads. Given only --train, it makes a seeded 80/10/10 split. The held-out
stories are also written as DIR/valid.csv and DIR/test.csv, for `generate` and `evaluate`.
"""

import os

from absl import flags

from storyvae.cli import common
from storyvae.spec import MAX_SEED


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_list("train", None, "Name the tables of training stories.", values)
    flags.DEFINE_list("valid", None, "Validation tables. Default: a tenth of --train.", values)
    flags.DEFINE_list(
        "test", None, "Test tables. Default: a tenth of --train, if --valid is absent too.", values
    )
    common.define_path(values, "out", "Name a new folder for the prepared data.")
    flags.DEFINE_integer("seed", 0, "The seed of the split.", 0, MAX_SEED, values)
    common.define_encoding(values)


def run(values: flags.FlagValues) -> None:
    common.require(values, "train", "out")
    from storyvae.data.prepare import SPLITS, prepare

    sources = {
        name: [os.path.expanduser(path) for path in paths]
        for name in SPLITS
        if (paths := getattr(values, name))
    }
    record = prepare(sources, values.out, values.seed, values.encoding)
    print(
        f"{'split':<6}{'stories':>10}{'tokens':>12}{'unknown':>9}{'longest line':>14}  fingerprint"
    )
    for name, split in record["splits"].items():
        print(
            f"{name:<6}{split['stories']:>10,}{split['tokens']:>12,}"
            f"{split['unknown_tokens'] / split['tokens']:>9.2%}{split['longest_line']:>14}  "
            f"{split['fingerprint']}"
        )
    seeded = "" if record["split_seed"] is None else f", split with seed {record['split_seed']}"
    print(
        f"Wrote {values.out}: {record['words']:,} different words, fingerprint "
        f"{record['fingerprint']}{seeded}."
    )
