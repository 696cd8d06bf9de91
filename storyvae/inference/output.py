"""A story file that is written in pieces, survives a kill, and takes its name only when whole."""

import contextlib
import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO

from etils import epath

from storyvae.data.readers import Row
from storyvae.data.stories import Story, to_line
from storyvae.errors import UserError
from storyvae.inference.briefs import brief_of
from storyvae.spec.brief import Brief
from storyvae.spec.decoding import Request
from storyvae.storage import files
from storyvae.storage.migrations import Record
from storyvae.storage.records import read_record, write_record


class ResumableOutput:
    """Stories go to `<out>.partial`, and `<out>.job` says which job they belong to."""

    _file: BinaryIO

    def __init__(self, out: str, overwrite: bool) -> None:
        self._out, self._overwrite = out, overwrite
        self._check_name()
        stem = files.staging_place(out)
        self._partial, self._job = (pathlib.Path(f"{stem}.{end}") for end in ("partial", "job"))

    def open(
        self, job: Record, is_unversioned: Callable[[str], bool], stack: contextlib.ExitStack
    ) -> int:
        """Starts or resumes the job with this record. Returns how many stories are written."""
        self._check_name()  # Another job may have ended while the model was loading.
        files.hold_lock(
            self._partial,
            f"another job is writing {self._out}; wait, or name another --out.",
            stack,
        )
        stored = self._job.read_text(errors="replace") if self._job.exists() else ""
        if stored.startswith("{"):
            same_job = read_record(epath.Path(self._job), "job") == json.loads(json.dumps(job))
        else:
            same_job = bool(stored) and is_unversioned(stored)
        if not same_job and self._partial.stat().st_size and not self._overwrite:
            raise UserError(
                f"{self._partial} is from other titles, settings or weights; finish it with its "
                "own command, or pass --overwrite."
            )
        self._file = stack.enter_context(self._partial.open("r+b"))
        count = end = 0
        for line in self._file if same_job else ():
            if not _is_whole(line):
                break
            count, end = count + 1, end + len(line)
        self._file.seek(end)
        self._file.truncate()
        write_record(epath.Path(self._job), "job", **job)
        return count

    def append(self, stories: Sequence[Story], **notes: object) -> None:
        self._file.write("".join(to_line(story, **notes) for story in stories).encode())
        self._file.flush()

    def finish(self) -> None:
        self._check_name()  # If it is refused, the stories stay in the partial file.
        files.publish(self._partial, self._out)
        self._job.unlink(missing_ok=True)

    def _check_name(self) -> None:
        files.check_new_file("--out", self._out, self._overwrite)


def briefs_digest(rows: Iterable[Row], request: Request, only_bans: bool) -> str:
    """Of what the model reads of each story's brief. It is empty if there is nothing."""
    digest, has_any = hashlib.sha256(), False
    for row in rows:
        brief = brief_of(row, request, ("ban",) if only_bans else None)
        digest.update(repr(brief).encode())
        has_any |= brief != Brief()
    return digest.hexdigest() * has_any


def titles_digest(rows: Iterable[Row], start: str = "") -> str:
    digest = hashlib.sha256(start.encode())
    for row in rows:
        digest.update(repr((row.id, row.title)).encode())
    return digest.hexdigest()


def unversioned_job(request: Request, precision: str, weights: int, rows: Iterable[Row]) -> str:
    """A job file with no version holds only this digest, which left out the later defaults."""
    text = repr(dataclasses.replace(request, batch_size=1))
    for default in (
        f"brief={Brief()!r}",
        "dry=0.0",
        "always_plan=True",
        "first_temperature=0.0",
        "best_of=1",
        "fill='', mood=()",
        "plan=True",
        "ending=''",
    ):
        text = text.replace(f", {default})", ")")
    return titles_digest(rows, f"({text}, {precision!r}){weights}")


def _is_whole(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return line.endswith(b"\n")
