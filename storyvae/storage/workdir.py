"""A workdir: one job at a time, and only for the run that it already holds."""

import contextlib
import dataclasses
import os
import threading
import time
import uuid

from etils import epath

from storyvae.errors import UserError
from storyvae.spec.training import TrainSpec
from storyvae.storage import files
from storyvae.storage.checkpoints import Checkpoints
from storyvae.storage.model_folder import Description
from storyvae.storage.records import read_record, write_record

# What a job killed before its first record leaves.
_FIRST_FILES = {"lock", "lock.lease", "run.json.tmp"}
_LEASE_SECONDS = 30.0


@dataclasses.dataclass(frozen=True)
class Run:
    """What run.json records. None stands for what a record of format 1 does not say."""

    train: TrainSpec
    precision: str
    planned_steps: int  # At first. A run may be made longer.
    data: str  # The corpus's fingerprint, which leaves out case and spacing.
    text: str | None  # The fingerprint of its text, for a model that reads that.
    init_from: str | None  # The checksum of the weights that the run started from, if any.
    preset: str | None
    precision_is_default: bool | None = None  # Then the device chose it.

    @classmethod
    def read(cls, folder: epath.Path) -> "Run | None":
        """None until there is a checkpoint, and so something to keep."""
        if not ((path := folder / "run.json").exists() and Checkpoints(folder).latest_first()):
            return None
        record = read_record(path, "run")
        try:
            return cls(TrainSpec(**record.pop("train")), **record)
        except (KeyError, TypeError):
            raise UserError(f"{path} has unknown or missing fields; restore it.") from None

    def write(self, folder: epath.Path) -> None:
        write_record(folder / "run.json", "run", **dataclasses.asdict(self))


def claim(
    folder: epath.Path,
    description: Description,
    run: Run,
    resumes: bool,
    stack: contextlib.ExitStack,
) -> None:
    """Locks the folder until `stack` closes, and records a new run. A refusal changes nothing."""
    started = (folder / "run.json").exists()
    if not started and folder.exists() and {path.name for path in folder.iterdir()} - _FIRST_FILES:
        raise UserError(f"{folder} is not a workdir and is not empty; name a new --workdir.")
    if os.path.exists(saves := folder / "checkpoints") and not os.access(saves, os.W_OK):
        raise UserError(f"{saves} is read-only; make it writable, or train in a copy of {folder}.")
    folder.mkdir(parents=True, exist_ok=True)
    refusal = f"another job is training in {folder}; stop it, or name another --workdir."
    (files.hold_lock if files.is_local(folder) else hold_lease)(folder / "lock", refusal, stack)
    if not resumes:
        if Run.read(folder):  # Another job saved one while this one was starting.
            raise UserError(refusal)
        run.write(folder)
    description.write(folder)


def hold_lease(path: epath.Path, refusal: str, stack: contextlib.ExitStack) -> None:
    """A bucket has no locks. The holder keeps rewriting a file, so one at rest is a dead job's."""

    def watch(mark: str, seconds: float) -> None:
        time.sleep(seconds)
        if path.exists() and path.read_text() != mark:
            raise UserError(refusal)

    def renew() -> None:
        while not released.wait(_LEASE_SECONDS / 4):
            with contextlib.suppress(OSError):
                path.write_text(uuid.uuid4().hex)
        path.unlink(missing_ok=True)

    if path.exists():
        watch(path.read_text(), _LEASE_SECONDS)
    path.write_text(mark := uuid.uuid4().hex)
    watch(mark, _LEASE_SECONDS / 10)  # Of jobs that start together, the last to write stays.
    released, thread = threading.Event(), threading.Thread(target=renew)
    thread.start()
    stack.callback(thread.join)
    stack.callback(released.set)
