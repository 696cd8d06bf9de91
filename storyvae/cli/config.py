"""From `--config` and its overrides to frozen specs."""

import dataclasses
import importlib.util
import pathlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from absl import flags
from flax import traverse_util
from ml_collections import ConfigDict, config_flags

from storyvae.errors import UserError
from storyvae.models.interface import NetworkSpec
from storyvae.models.registry import FAMILIES, model_spec
from storyvae.runtime.devices import has_bfloat16
from storyvae.spec.decoding import Decoding
from storyvae.spec.execution import Execution
from storyvae.spec.training import TrainSpec
from storyvae.storage.migrations import CHANGED_IN_PRESETS
from storyvae.storage.workdir import Run


class Specs(NamedTuple):
    model: NetworkSpec
    train: TrainSpec
    execution: Execution
    decoding: Decoding


def read_config(choice: str, overrides: Sequence[str] = ()) -> ConfigDict:
    """Loads FILE.py:ARGUMENT, or [NAME:]PRESET,SCALE from the installed configs."""
    source, _, argument = choice.partition(":")
    if not argument and not source.endswith(".py"):
        source, argument = "rocstories", source
    path = pathlib.Path(source).expanduser()
    if path.suffix != ".py":
        installed = source.isidentifier() and importlib.util.find_spec(f"storyvae.configs.{source}")
        path = pathlib.Path(installed.origin or "") if installed else path
    if not path.is_file():
        raise UserError(
            f"the config {source} does not exist; check the path, or name a preset, as in "
            "--config=cvae_cache,small."
        )

    values = flags.FlagValues()
    argv = ["train", f"--config={path}:{argument}" if argument else f"--config={path}", *overrides]
    config_flags.DEFINE_config_file("config", flag_values=values, sys_argv=argv)
    try:
        _, *extra = values(argv)
    except (flags.Error, KeyError, AttributeError) as error:
        cause = error.__cause__ or error.__context__
        if isinstance(cause, UserError):
            raise cause from None
        reason = str(error).strip("'\". ")
        raise UserError(f"bad config or flag: {reason}. See `storyvae train --help`.") from None
    if extra:
        raise UserError(f"unexpected argument {extra[0]!r}; write --flag=value.")
    return values.config


def chosen(config: ConfigDict, overrides: Sequence[str], run: Run | None) -> dict[str, Any]:
    """The part of a config that the user set, by a flag or by departing from its preset.

    That is all of it, if `run` began with another preset.
    """
    own, preset = traverse_util.flatten_dict(config.to_dict(), sep="."), {}
    if "preset" in config and (not run or run.preset in (None, config.preset)):
        preset = traverse_util.flatten_dict(read_config(config.preset).to_dict(), sep=".")
    named = re.findall(r"config\.([\w.]+)", " ".join(overrides))
    if run and run.preset is None:
        changed = CHANGED_IN_PRESETS.get(config.model.family, set())
        named += {x for x in own if x.startswith(("model.", "preset"))} - changed
    kept = {k: x for k, x in own.items() if x is not None and (k in named or x != preset.get(k))}
    return {"model": {}, "train": {}, "decoding": {}} | traverse_util.unflatten_dict(kept, sep=".")


def specs(config: ConfigDict, platform: str) -> Specs:
    def given(section: str) -> dict[str, Any]:
        return {name: x for name, x in config.get(section, {}).items() if x is not None}

    try:
        if "family" not in config.model:
            raise UserError(f"the config has no model.family; set it to {' or '.join(FAMILIES)}.")
        model, decoding = model_spec(**config.model), Decoding(**given("decoding"))
        defaults = Execution.for_platform(platform, _precision(config, model, platform))
        execution = dataclasses.replace(defaults, **given("execution"))
        return Specs(model, TrainSpec(**config.train), execution, decoding)
    except (TypeError, AttributeError) as error:
        raise UserError(
            f"the config has a wrong field ({error}); start from configs/rocstories.py."
        ) from None


def _precision(config: ConfigDict, model: NetworkSpec, platform: str) -> str:
    """Unless one is set, the fast one for this model on this device."""
    if config.precision is not None:
        return config.precision
    if platform != "cpu":
        return model.accelerator_precision(has_bfloat16(platform))
    return "bfloat16" if config.get("cpu_bfloat16") and has_bfloat16(platform) else "float32"
