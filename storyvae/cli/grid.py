"""From a sweep's flags to its experiments. All are checked before the first one starts."""

import dataclasses
import itertools
import math
import re
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
from absl import flags
from etils import epath

from storyvae.cli import generate, train
from storyvae.cli.config import chosen, read_config, specs
from storyvae.cli.experiment import Experiment, find_workdir
from storyvae.data.corpus import Corpus
from storyvae.errors import UserError
from storyvae.storage.model_folder import Description, read_model
from storyvae.storage.workdir import Run
from storyvae.training.loader import DataLoader
from storyvae.training.start import new_run

_MOST_RUNS = 1000
_RESERVED = re.compile("config|print_config|dry_run|workdir|model|titles?|out|encoding|.*_column")


def experiments(values: flags.FlagValues, overrides: Sequence[str]) -> list[Experiment]:
    jax.config.update("jax_platforms", "cpu")  # The accelerator is for the steps' processes.
    overrides = [re.sub(r"^--config\.decoding\.", "--", x) for x in overrides]
    trainings, decodings = _choices(values.vary, overrides)
    lists = _distinct(values.presets), *trainings, _distinct(values.seeds)
    if not 0 < math.prod(map(len, (*lists, *decodings))) <= _MOST_RUNS:
        raise UserError(f"a sweep has from 1 to {_MOST_RUNS:,} runs; change its lists.")
    scoring = {x: values[x].value for x in ("data", "limit", "stand_ins")}
    scoring |= {x: values[x].value for x in ("language_model", "embedder") if values.stand_ins}

    corpus, root = Corpus.open(values.data), epath.Path(values.root)
    found: dict[str, Experiment] = {}
    for preset, *changes, seed in itertools.product(*lists):
        own, rest = _parsed(train, [*map(_flag, (*changes, f"train.seed={seed}")), *overrides])
        writing, rest = _parsed(generate, rest)
        choice = f"{preset},{values.scale}"
        model, run = _new_run(choice, rest, corpus, own.get("init_from"))
        parts = preset.rpartition(":")[2].lower(), values.scale.lower(), *changes, seed
        name = urllib.parse.quote("-".join(parts), safe="=")
        workdir = find_workdir(root, name, run, model, found)
        training = _spelled(own | {"data": values.data, "workdir": workdir})
        label, rows = [preset, *changes, *(x[2:] for x in _spelled(writing))], {}
        for more in itertools.product(*decodings):
            varied, _ = _parsed(generate, map(_flag, more))
            rows[" ".join([*label, *more])] = _in_full(model, writing | varied)
        command = ["train", f"--config={choice}", *rest, *training]
        found[workdir] = Experiment(workdir, run.train.steps, command, rows, _spelled(scoring))
    return [*found.values()]


def _new_run(
    choice: str, overrides: list[str], corpus: Corpus, init_from: str | None
) -> tuple[Description, Run]:
    """As `train` would record it in an empty workdir."""
    config = read_config(choice, overrides)
    own = chosen(config, overrides, None)
    source = read_model(init_from, own["model"].get("base")) if init_from else None
    model, run = new_run(config, specs(config, "cpu"), own, corpus, source)
    DataLoader(*corpus.for_model("train", model), model, run.train)  # It may refuse them.
    return model, run


def _choices(varied: list[str], overrides: list[str]) -> tuple[list[list[str]], list[list[str]]]:
    """Each varied field's FIELD=VALUE settings: first for training, and then for decoding."""
    taken = [x.partition("=")[0] for x in overrides]
    if "--config.train.seed" in taken:
        raise UserError("--config.train.seed would make the runs alike; give --seeds instead.")
    choices: tuple[list[list[str]], list[list[str]]] = [], []
    for item in varied:
        field, _, listed = (x.strip() for x in item.removeprefix("config.").partition("="))
        if not (settings := [f"{field}={x}" for x in _distinct(listed.split(","))]):
            raise UserError(f"--vary={item} has no values; write it as model.cache_size=20,50.")
        if _flag(field) in [*taken, "--config.train.seed"]:
            raise UserError(f"{field} is both varied and set by another flag; keep one of them.")
        taken.append(_flag(field))
        choices[_flag(field)[2:] in _flags_of(generate)].append(settings)
    return choices


def _flag(setting: str) -> str:
    """For FIELD[=VALUE]. A bare `precision` is the config's, and decoding.FLAG is `generate`'s."""
    known = {"init_from", *(x + flag for x in ("", "decoding.") for flag in _flags_of(generate))}
    is_own = setting.partition("=")[0] in known - {"precision"}
    return f"--{setting.removeprefix('decoding.')}" if is_own else f"--config.{setting}"


def _in_full(model: Description, options: dict[str, Any]) -> list[str]:
    """With every field, since a stored model's own may come from another state of its config."""
    own = {x: options.pop(x) for x in ("decoding", *vars(model.decoding)) if x in options}
    return _spelled(dataclasses.asdict(model.decoding_with(**own)) | options)


def _flags_of(command: ModuleType) -> flags.FlagValues:
    command.define_flags(values := flags.FlagValues())
    return values


def _parsed(command: ModuleType, arguments: Iterable[str]) -> tuple[dict[str, Any], list[str]]:
    """The values given to a command's flags, and the other arguments."""
    values = _flags_of(command)
    _, *rest = values(["sweep", *arguments], known_only=True)
    given = {name: values[name].value for name in values if values[name].present}
    if name := next(filter(_RESERVED.fullmatch, given), None):
        raise UserError(f"--{name} does not apply to a sweep; see `storyvae sweep --help`.")
    return given, rest


def _spelled(options: Mapping[str, Any]) -> list[str]:
    given = ((name, x) for name, x in options.items() if x is not None)
    return [f"--{name}={','.join(x) if isinstance(x, list) else x}" for name, x in given]


def _distinct(items: list[str]) -> list[str]:
    return [*dict.fromkeys(filter(None, map(str.strip, items)))]
