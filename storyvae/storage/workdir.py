"""Claiming a workdir: one job at a time, and only for the model and data it already holds."""

import contextlib
import dataclasses
import logging

from etils import epath

from storyvae.errors import UserError
from storyvae.spec.training import TrainSpec
from storyvae.storage import files
from storyvae.storage.checkpoints import Checkpoints
from storyvae.storage.model_folder import Description
from storyvae.storage.records import read_record, write_record

_LOG = logging.getLogger(__name__)
# What a job killed before its first record leaves.
_FIRST_FILES = {"lock", "run.json.tmp"}


def claim(
    folder: epath.Path,
    description: Description,
    train: TrainSpec,
    precision: str,
    fingerprint: str,
    stack: contextlib.ExitStack,
) -> int:
    """Locks the folder until `stack` closes, and records the run. A refusal changes nothing.

    Returns the number of steps that the run was first planned to take.
    """
    started = (folder / "run.json").exists()
    if not started and folder.exists() and {path.name for path in folder.iterdir()} - _FIRST_FILES:
        raise UserError(f"{folder} is not a workdir and is not empty; name a new --workdir.")
    folder.mkdir(parents=True, exist_ok=True)
    if files.is_local(folder):
        refusal = f"another job is training in {folder}; stop it, or name another --workdir."
        files.hold_lock(folder / "lock", refusal, stack)
    else:
        _LOG.warning("%s cannot be locked; make sure that no other job trains in it.", folder)

    settings = dataclasses.asdict(train) | {"precision": precision}
    described, planned = (folder / "model.json").exists(), train.steps
    if described:
        run = read_record(folder / "run.json", "run")
        if difference := _difference(Description.read(folder), description):
            raise UserError(
                f"{folder} holds {difference}; use its own config and data, or a new --workdir."
            )
        if run["data"] != fingerprint:
            raise UserError(
                f"{folder} was trained on other data ({run['data']}); use that, or a new --workdir."
            )
        trained = bool(Checkpoints(folder).latest_first())
        order = {name: run["train"][name] for name in ("batch_size", "seed")}
        if trained and (changes := _changes(order, settings)):
            raise UserError(
                f"train.{changes[0]}, so {folder} would repeat or skip stories; keep it, or use a "
                "new --workdir. To save memory, raise train.accumulate."
            )
        if trained and run["train"].get("optimizer", "adam") != train.optimizer:
            raise UserError(
                f"{folder} has another train.optimizer; keep it, or use a new --workdir with "
                f"--init_from={folder}."
            )
        if trained:
            planned = run["planned_steps"]
        if changes := _changes(run["train"], settings):
            _LOG.warning("settings differ from this run's earlier ones: %s.", ", ".join(changes))
    write_record(
        folder / "run.json", "run", data=fingerprint, planned_steps=planned, train=settings
    )
    if not described or Description.read(folder).decoding != description.decoding:
        description.write(folder)
    return planned


def _changes(old: dict[str, object], new: dict[str, object]) -> list[str]:
    return [
        f"{name} was {old[name]} and is now {new[name]}" for name in old if old[name] != new[name]
    ]


def _difference(held: Description, wanted: Description) -> str | None:
    if held.tokenizer.tokens != wanted.tokenizer.tokens:
        return "a model with a different vocabulary"
    if held.spec.family != wanted.spec.family:
        return "a different kind of model"
    if changes := _changes(dataclasses.asdict(held.spec), dataclasses.asdict(wanted.spec)):
        return f"a different model (model.{changes[0]})"
    return None
