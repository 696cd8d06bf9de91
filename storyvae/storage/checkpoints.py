"""Orbax checkpoints that open on any devices. This is the only file that imports Orbax.

A checkpoint is the folder `checkpoints/<step>` and the record `checkpoints/<step>.json`. The record
is written last and removed first, so a checkpoint with a record is whole, whenever a job was
killed. The record's checksums reveal later damage.
"""

import concurrent.futures
import contextlib
import logging
import os
import re
import uuid
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from storyvae.errors import UserError
from storyvae.runtime import devices
from storyvae.storage import files
from storyvae.storage.migrations import NewerFormatError
from storyvae.storage.records import read_record, write_record
from storyvae.types import PyTree

_LOG = logging.getLogger(__name__)
_KEEP_LATEST = 2
# TensorStore's names for a read that failed whatever the file holds. OS error 2 is a missing file.
_UNREACHABLE = re.compile(
    r"DEADLINE_EXCEEDED|UNAVAILABLE|ABORTED|UNAUTHENTICATED|PERMISSION_DENIED|RESOURCE_EXHAUSTED"
    r"|os_error_code='(?!2')"
)
_BUCKET_CLIENTS = "gcsfs.", "aiohttp.", "google.auth.", "google.api_core."  # Few raise an OSError.


class Checkpoints:
    """The checkpoints of one workdir. Each is a few named trees, which can be read separately."""

    def __init__(self, workdir: epath.Path) -> None:
        self._folder = (workdir.resolve() if files.is_local(workdir) else workdir) / "checkpoints"
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._saving: concurrent.futures.Future[None] | None = None

    def latest_first(self) -> list[int]:
        return sorted(self._steps(r"(\d+)\.json"), reverse=True)

    def best_first(self) -> list[int]:
        """By validation loss. Checkpoints that have none follow, the latest first."""

        def loss(step: int) -> float:
            try:
                return self.notes(step).get("valid_loss") or np.inf
            except (UserError, FileNotFoundError):  # Restoring it will say so.
                return np.inf

        return sorted(self.latest_first(), key=loss)

    def notes(self, step: int) -> dict[str, Any]:
        return self._record(step)["notes"]

    def save(self, step: int, trees: dict[str, PyTree], notes: dict[str, Any]) -> None:
        """Saves in the background, and then keeps only the best and the latest two.

        Every host must call it, and `wait` after the last.
        """
        import orbax.checkpoint.experimental.v1 as ocp  # Slow, and an export does without it.

        self.wait()
        trees = jax.tree.map(np.array, jax.device_get(trees))  # The next step reuses its arrays.
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)):
            raise UserError(
                f"step {step} has non-finite weights and was not saved; lower train.learning_rate."
            )
        with self._reporting_failure(step):
            response = ocp.save_checkpointables_async(self._folder / str(step), trees)

        @self._reporting_failure(step)
        def commit() -> None:
            response.result()
            if devices.is_first_host():
                checksums = {name: checksum(tree) for name, tree in trees.items()}
                write_record(
                    self._folder / f"{step}.json", "checkpoint", checksums=checksums, notes=notes
                )
                self._keep_only({step, *self.latest_first()[:_KEEP_LATEST], *self.best_first()[:1]})

        self._saving = self._thread.submit(commit)

    def wait(self) -> None:
        """Until the last save is whole. Raises what stopped it."""
        if saving := self._saving:
            self._saving = None
            devices.on_first_host(saving.result)
            saving.result()

    def close(self) -> None:
        """Lets this host's save end, without a word to the others."""
        self._thread.shutdown()

    @contextlib.contextmanager
    def _reporting_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as one of several types.
            warnings.filterwarnings("ignore", "coroutine 'OrbaxLayout")  # It drops its other tasks.
            raise UserError(
                f"could not save step {step} in {self._folder} ({_reason(error)}). Earlier "
                "checkpoints are intact; fix that cause, and run the same command again."
            ) from None

    def restore_first(
        self, steps: Iterable[int], shapes: dict[str, PyTree]
    ) -> tuple[int, dict[str, PyTree]] | None:
        """The first of `steps` that is undamaged, as NumPy arrays. None if there are no steps."""
        import orbax.checkpoint.experimental.v1 as ocp

        targets = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)
        damaged = []
        for step in steps:
            try:
                checksums = self._record(step)["checksums"]
                trees = ocp.load_checkpointables(self._folder / str(step), targets)
                if any(checksum(trees[name]) != checksums[name] for name in shapes):
                    raise ValueError("wrong checksum")
            except (NewerFormatError, MemoryError):
                raise
            except Exception as error:  # Damage surfaces as nearly any type.
                if _is_unreachable(error):
                    raise UserError(
                        f"could not read {self._folder / str(step)} ({_reason(error)}). Nothing "
                        "was changed; check the storage, and run the same command again."
                    ) from None
                damaged.append(
                    f"checkpoint {self._folder / str(step)} is damaged ({_reason(error)})"
                )
            else:
                for message in damaged:
                    _LOG.warning("%s; using step %d instead.", message, step)
                return step, trees
        if damaged:
            raise UserError(
                f"{damaged[0]}, and no other opens; restore it from a copy, or use a new workdir."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Renames later checkpoints, damaged or without a record, and drops half-saved ones."""
        suffix = f".unused-{uuid.uuid4().hex[:8]}"
        for later in {*self._steps(r"(\d+)\.json"), *self._steps(r"(\d+)")}:
            if later > step:
                _LOG.warning("setting checkpoint %d aside as %d%s.", later, later, suffix)
                for name in (f"{later}.json", str(later)):
                    if (self._folder / name).exists():
                        (self._folder / name).rename(self._folder / (name + suffix))
        self._keep_only(set(self.latest_first()))

    def _keep_only(self, steps: set[int]) -> None:
        for step in set(self.latest_first()) - steps:
            (self._folder / f"{step}.json").unlink()
        for step in self._steps(r"(\d+)") - steps:
            (self._folder / str(step)).rmtree()
        for name in self._names():
            if "orbax-checkpoint-tmp" in name:
                (self._folder / name).rmtree()

    def _names(self) -> list[str]:
        return [path.name for path in self._folder.iterdir()] if self._folder.exists() else []

    def _steps(self, pattern: str) -> set[int]:
        return {int(match[1]) for name in self._names() if (match := re.fullmatch(pattern, name))}

    def _record(self, step: int) -> dict[str, Any]:
        return read_record(self._folder / f"{step}.json", "checkpoint")


def checksum(tree: PyTree) -> int:
    crc = 0
    for leaf in jax.tree.leaves(tree):
        crc = zlib.crc32(np.ascontiguousarray(leaf).data, crc)
    return crc


def _is_unreachable(error: BaseException | None) -> bool:
    """Whether the storage failed, so that the checkpoint itself may be whole."""
    if error is None or isinstance(error, FileNotFoundError):
        return False
    failed = isinstance(error, OSError) or type(error).__module__.startswith(_BUCKET_CLIENTS)
    return failed or bool(_UNREACHABLE.search(str(error))) or _is_unreachable(error.__cause__)


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if code := re.search(r"(?:os_error_code='|Errno )(\d+)", str(error)):
        return os.strerror(int(code[1]))
    return " ".join(str(error).split())[:80] or type(error).__name__
