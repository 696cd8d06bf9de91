"""usage: storyvae train --config=[FILE.py:]PRESET,SCALE --data=DIR --workdir=DIR

Trains a model. Run the same command again to resume. SIGTERM and Ctrl-C save and stop.

presets: cvae_cache, cvae, as2s_cache, as2s
scales:  tiny (seconds), small (a laptop), paper (an accelerator)

Any field of the config can be set, as in --config.train.steps=1000,
--config.train.batch_size=32 (stories, over all devices),
--config.train.checkpoint_every=200 or --config.precision=bfloat16.
--print_config lists them all.
"""

from absl import flags

from storyvae.cli import common
from storyvae.types import Params

TAKES_OVERRIDES = True
_SHOWN_TITLES = 3


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "config",
        None,
        "Name a model, as in cvae_cache,small or configs/rocstories.py:cvae_cache,small.",
        values,
    )
    common.define_path(values, "data", "Name a folder made by `storyvae prepare`.")
    common.define_path(
        values, "workdir", "Name a folder, local or gs://, for checkpoints and logs."
    )
    flags.DEFINE_bool("print_config", False, "Print the config, and do not train.", values)
    flags.DEFINE_bool("show_samples", True, "Print a few stories after each validation.", values)
    common.define_hosts(values)


def run(values: flags.FlagValues, overrides: list[str]) -> int:
    common.require(values, "config")
    from storyvae.cli.config import read_config, specs

    config = read_config(values.config, overrides)
    if values.print_config:
        print(config)
        return 0
    common.require(values, "data", "workdir")

    import jax
    import numpy as np

    from storyvae.data.corpus import Corpus
    from storyvae.runtime import devices
    from storyvae.spec import Request
    from storyvae.text.display import readable
    from storyvae.training.loop import Trainer
    from storyvae.types import UNK

    corpus = Corpus.open(values.data)
    common.start_jax(values)
    model, train, execution = specs(config, jax.default_backend())
    trainer = Trainer(model, train, execution, corpus, values.workdir)

    def show_samples(params: Params) -> None:
        from storyvae.sampling.narrator import Narrator, rows_of

        lines = corpus.valid.padded(
            np.arange(min(_SHOWN_TITLES, corpus.valid.size)),
            corpus.valid.shape,
            len(corpus.vocabulary),
        )
        titles = [
            readable(corpus.vocabulary.decode(i for i in line if i != UNK)) or "?"
            for line in lines[:, 0]
        ]
        for batch in Narrator(trainer.description, params, execution).batches(
            rows_of(titles), len(titles), Request()
        ):
            for story in batch if devices.is_first_host() else ():
                print(f"  {story.title}: {story}", flush=True)

    stopped_by = trainer.run(show_samples if values.show_samples else None)
    return 128 + stopped_by if stopped_by else 0
