"""Flags that several commands share."""

import contextlib
import os
from typing import Any

from absl import flags

from storyvae.errors import UserError
from storyvae.runtime import startup
from storyvae.spec.execution import PRECISIONS
from storyvae.storage import files

HOST_FLAGS = "distributed", "coordinator", "num_processes", "process_id"


class _PathParser(flags.ArgumentParser):
    def parse(self, argument: str) -> str:
        return os.path.expanduser(argument)  # A shell leaves the ~ of --flag=~/path alone.


def define_path(values: flags.FlagValues, name: str, help: str) -> None:
    flags.DEFINE(_PathParser(), name, None, help, values)


def require(values: flags.FlagValues, *names: str) -> None:
    for name in names:
        if not values[name].value:
            raise UserError(f"--{name} is missing. {values[name].help}")


def draft_of(values: flags.FlagValues, name: str) -> contextlib.AbstractContextManager[Any]:
    """Gives where to write the file that an optional flag names, or None."""
    if not (path := values[name].value):
        return contextlib.nullcontext()
    return files.new_file(f"--{name}", path, values.overwrite)


def define_model(values: flags.FlagValues, use: str, precision: str) -> None:
    names = (
        "smol-360m, smol-360m-long, smol-1.7b, embedded, a workdir, an export or hf://OWNER/NAME."
    )
    define_path(values, "model", f"{names} {use}")
    define_path(values, "base", "The folder of its pretrained base, if that is not where it was.")
    flags.DEFINE_enum("precision", None, PRECISIONS, f"Of the weights. {precision}", values)


def define_reading(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "encoding", "utf-8", "The text encoding of the input tables and lists.", values
    )
    flags.DEFINE_string(
        "title_column",
        None,
        "The column of titles, or first_sentence for untitled stories. Default: title or prompt.",
        values,
    )
    flags.DEFINE_string(
        "story_column", None, "The column of stories. Default: story, or sentence1 onwards.", values
    )


def reading(values: flags.FlagValues) -> dict[str, str]:
    """The flags of `define_reading`, as the readers' keywords."""
    return {name: getattr(values, name) for name in ("encoding", "title_column", "story_column")}


def define_hosts(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "distributed", False, "Join the other hosts of a Slurm job or TPU pod.", values
    )
    flags.DEFINE_string(
        "coordinator", None, "HOST:PORT of process 0, to join hosts by hand.", values
    )
    flags.DEFINE_integer(
        "num_processes", None, "With --coordinator: how many processes.", flag_values=values
    )
    flags.DEFINE_integer(
        "process_id", None, "With --coordinator: this one, from 0.", flag_values=values
    )


def start_jax(values: flags.FlagValues) -> None:
    """Joins the other hosts if there are any, and turns on the compilation cache."""
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    by_hand = values.coordinator, values.num_processes, values.process_id
    if any(value is not None for value in by_hand):
        if (
            None in by_hand
            or not 0 <= values.process_id < values.num_processes
            or ":" not in values.coordinator
        ):
            raise UserError(
                "give --coordinator=HOST:PORT, --num_processes=N and --process_id from 0 to "
                "N-1 together."
            )
        # JAX listens on every interface, which a host behind NAT needs and loopback does not.
        is_loopback = values.coordinator.lower().startswith(("127.", "localhost:", "[::1]:"))
        jax.distributed.initialize(
            *by_hand,
            cluster_detection_method="deactivate",
            coordinator_bind_address=values.coordinator if is_loopback else None,
        )
    elif values.distributed:
        try:
            jax.distributed.initialize()
        except ValueError:
            raise UserError(
                "--distributed found no Slurm job or TPU pod; give --coordinator, "
                "--num_processes and --process_id."
            ) from None
    startup.cache_compiled_programs()
