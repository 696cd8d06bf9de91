"""From `--config` and its overrides to frozen specs."""

import dataclasses
import importlib.util
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from absl import flags
from ml_collections import ConfigDict, config_flags

from storyvae.errors import UserError
from storyvae.models.interface import NetworkSpec
from storyvae.models.registry import model_spec
from storyvae.spec.decoding import Decoding
from storyvae.spec.execution import Execution
from storyvae.spec.training import TrainSpec
from storyvae.storage.migrations import with_family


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


def given(config: ConfigDict, section: str) -> dict[str, Any]:
    """The fields of a section that are not left unset."""
    return {name: value for name, value in config.get(section, {}).items() if value is not None}


def specs(config: ConfigDict, platform: str) -> Specs:
    try:
        execution = dataclasses.replace(
            Execution.for_platform(platform, config.precision), **given(config, "execution")
        )
        model = model_spec(**with_family(dict(config.model)))
        decoding = Decoding(**given(config, "decoding"))
        train = TrainSpec(**config.train)
        if execution.static_shapes:  # Sampling would save no product, and still cost perplexity.
            train = dataclasses.replace(train, negatives=0)
        return Specs(model, train, execution, decoding)
    except (TypeError, AttributeError) as error:
        raise UserError(
            f"the config has a wrong field ({error}); start from configs/rocstories.py."
        ) from None
