"""A story file that is written in pieces, survives a kill, and takes its name only when whole."""

import contextlib
import json
import pathlib
from collections.abc import Sequence
from typing import BinaryIO

from etils import epath

from storyvae.data.stories import Story, to_line
from storyvae.errors import UserError
from storyvae.storage import files


class ResumableOutput:
    """Stories go to `<out>.partial`, and `<out>.job` says which job they belong to."""

    _file: BinaryIO

    def __init__(self, out: str, overwrite: bool) -> None:
        self._out, self._partial, self._job = (
            pathlib.Path(out + end) for end in ("", ".partial", ".job")
        )
        self._overwrite = overwrite
        self._check_name()

    def open(self, job: str, stack: contextlib.ExitStack) -> int:
        """Starts or resumes the job with this fingerprint. Returns how many stories are written."""
        self._check_name()  # Another job may have ended while the model was loading.
        files.hold_lock(
            self._partial,
            f"another job is writing {self._out}; wait, or name another --out.",
            stack,
        )
        same_job = self._job.exists() and self._job.read_text() == job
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
        files.write_text(epath.Path(self._job), job)
        return count

    def append(self, stories: Sequence[Story], **notes: object) -> None:
        self._file.write("".join(to_line(story, **notes) for story in stories).encode())
        self._file.flush()

    def finish(self) -> None:
        self._check_name()  # If it is refused, the stories stay in the partial file.
        self._partial.replace(self._out)
        self._job.unlink(missing_ok=True)

    def _check_name(self) -> None:
        files.check_new_file("--out", str(self._out), self._overwrite)


def _is_whole(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return line.endswith(b"\n")
