"""Orbax checkpoints that open on any devices. This is the only file that imports Orbax.

A checkpoint is the folder `checkpoints/<step>` and the record `checkpoints/<step>.json`. The record
is written last and removed first, so a checkpoint with a record is whole, whenever a job was
killed. The record's checksums reveal later damage.
"""

import logging
import re
import uuid
import zlib
from collections.abc import Iterable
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


class Checkpoints:
    """The checkpoints of one workdir. Each is a few named trees, which can be read separately."""

    def __init__(self, workdir: epath.Path) -> None:
        self._folder = (workdir.resolve() if files.is_local(workdir) else workdir) / "checkpoints"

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
        """Saves, and then keeps only the best and the latest two. Every host must call it."""
        import orbax.checkpoint.experimental.v1 as ocp  # Slow, and an export does without it.

        trees = jax.device_get(trees)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)):
            raise UserError(
                f"step {step} has non-finite weights and was not saved; lower train.learning_rate."
            )
        try:
            ocp.save_checkpointables(self._folder / str(step), trees)
        except Exception as error:  # TensorStore reports a full disk as one of several types.
            raise UserError(
                f"could not save step {step} in {self._folder} ({_reason(error)}). Earlier "
                "checkpoints are intact; free some space and run the same command again."
            ) from None

        def commit() -> None:
            checksums = {name: checksum(tree) for name, tree in trees.items()}
            write_record(
                self._folder / f"{step}.json", "checkpoint", checksums=checksums, notes=notes
            )
            self._keep_only({step, *self.latest_first()[:_KEEP_LATEST], *self.best_first()[:1]})

        devices.on_first_host(commit)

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


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    for known in ("No space left on device", "Disk quota exceeded", "File too large"):
        if known in str(error):
            return known
    return " ".join(str(error).split())[:80] or type(error).__name__
