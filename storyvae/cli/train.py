"""usage: storyvae train --config=[FILE.py:]PRESET,SCALE --data=DIR --workdir=DIR

Trains a model. SIGTERM and Ctrl-C save and stop. Run the same command again to resume, with the
settings that the workdir holds.

presets: cvae_cache, cvae, as2s_cache, as2s, cont_as2s, clm, hierarchical,
         plan_cvae, plan_cvae_direct, plan_and_write, cont_cvae, s2s, plan_cache_cvae,
         transformer_cvae, transformer_lm, transformer_outline
scales:  tiny (seconds), small (a laptop), paper (an accelerator)
files:   rocstories (the default), writingprompts; as in --config=writingprompts:clm,small

Any field of the config can be set, as in --config.train.steps=1000,
--config.train.batch_size=32 (stories, over all devices),
--config.train.checkpoint_every=200 or --config.precision=bfloat16.
--print_config lists them all.
"""

import dataclasses
import itertools
from typing import Any

from absl import flags

from storyvae.cli import common
from storyvae.runtime import startup
from storyvae.spec.brief import FEWEST_WORDS, Brief
from storyvae.types import Params

TAKES_OVERRIDES = True
_SHOWN_TITLES, _SHOWN_SENTENCES = 3, 5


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
    common.define_path(
        values,
        "init_from",
        "Start from this model's weights and words: a folder, `embedded` or `smol-360m`.",
    )
    flags.DEFINE_bool("print_config", False, "Print the config, and do not train.", values)
    flags.DEFINE_bool(
        "dry_run", False, "Print the steps, tokens, weights and memory, and do not train.", values
    )
    flags.DEFINE_bool("show_samples", True, "Print a few stories after each validation.", values)
    common.define_hosts(values)


def run(values: flags.FlagValues, overrides: list[str]) -> int:
    common.require(values, "config")
    from storyvae.cli.config import chosen, read_config, specs

    config = read_config(values.config, overrides)
    if values.print_config:
        print(config)
        return 0
    if values.dry_run:
        return _dry_run(values, config, overrides)
    common.require(values, "data", "workdir")

    import jax
    from etils import epath

    common.start_jax(values)
    startup.list_buckets_afresh()
    asked = specs(config, jax.default_backend())  # Refuses early.

    from storyvae.data.corpus import Corpus
    from storyvae.spec.decoding import Request
    from storyvae.storage.model_folder import read_model
    from storyvae.storage.workdir import Run
    from storyvae.training.loop import Trainer
    from storyvae.training.resume import resume
    from storyvae.training.start import new_run

    corpus, workdir = Corpus.open(values.data), epath.Path(values.workdir)
    own = chosen(config, overrides, stored := Run.read(workdir))
    source = read_model(values.init_from, own["model"].get("base")) if values.init_from else None
    if stored:
        description, run = resume(workdir, stored, corpus, source, own)
    else:
        description, run = new_run(config, asked, own, corpus, source)
    execution = dataclasses.replace(asked.execution, precision=run.precision)
    decoding = description.decoding
    trainer = Trainer(description, run, execution, corpus, workdir, source, resumes=bool(stored))

    def samples(params: Params) -> str:
        from storyvae.inference.generation import generation_for, rows_of
        from storyvae.inference.loaded import LoadedModel

        starts = corpus.valid.story_starts[:-1][:_SHOWN_TITLES]
        lines = list(itertools.islice(corpus.text("valid"), starts[-1] + 1))
        titles = [lines[i] for i in starts]
        request = Request(decoding.changed(sentences=min(description.sentences, _SHOWN_SENTENCES)))
        if description.spec.traits.outlined:
            request = Request(decoding, brief=Brief(words=FEWEST_WORDS))
        generation = generation_for(LoadedModel(description, params, execution), request)
        shown = []
        for story in itertools.chain(*generation.batches(rows_of(titles), len(titles))):
            plan = f" [{', '.join(own)}]" if (own := story.plan or story.outline) else ""
            shown.append(f"  {story.title}{plan}: {story}")
        return "\n".join(shown)

    stopped_by = trainer.run(samples if values.show_samples else None)
    return 128 + stopped_by if stopped_by else 0


def _dry_run(values: flags.FlagValues, config: Any, overrides: list[str]) -> int:
    """Of a new run on an accelerator. It opens none, so it can run before a job is queued."""
    common.require(values, "data")
    import jax

    from storyvae.cli.config import chosen, specs
    from storyvae.data.corpus import Corpus
    from storyvae.storage.model_folder import read_model
    from storyvae.training.estimate import estimate
    from storyvae.training.start import new_run

    jax.config.update("jax_platforms", "cpu")
    asked, own = specs(config, "gpu"), chosen(config, overrides, None)
    source = read_model(values.init_from, own["model"].get("base")) if values.init_from else None
    description, run = new_run(config, asked, own, corpus := Corpus.open(values.data), source)
    print(estimate(description, run.train, asked.execution, corpus))
    return 0
