"""Files that appear whole or not at all."""

import contextlib
import fcntl
import os
import pathlib
import shutil
import zlib
from collections.abc import Callable, Iterator

from etils import epath

from storyvae.errors import UserError

DRAFT = ".storyvae-draft"


def write_text(path: epath.Path, text: str) -> None:
    draft = path.with_name(path.name + ".tmp")
    with draft.open("wb") as file:
        file.write(text.encode())
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)


def file_checksum(path: epath.Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


@contextlib.contextmanager
def new_folder(path: str) -> Iterator[epath.Path]:
    """Yields a draft folder that becomes `path` on success. `path` must be absent or empty."""
    with _drafted(path, lambda: check_new_folder(path)) as draft:
        draft.mkdir()
        yield draft


def new_file(
    flag: str, path: str, overwrite: bool
) -> contextlib.AbstractContextManager[epath.Path]:
    """Gives where to write the file that becomes `path` on success."""
    return _drafted(path, lambda: check_new_file(flag, path, overwrite))


@contextlib.contextmanager
def _drafted(path: str, check: Callable[[], None]) -> Iterator[epath.Path]:
    """One job at a time drafts beside `path`. It clears what a killed one left there."""
    check()
    target = pathlib.Path(path).resolve()
    scratch = target.with_name(target.name + DRAFT)
    lock, work = scratch / "lock", scratch / "work"
    scratch.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        hold_lock(lock, f"another job is writing {path}; wait, or give another name.", stack)
        try:
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir()
            yield epath.Path(work / "draft")
            check()  # Something else may have taken the name meanwhile.
            (work / "draft").replace(target)
        finally:
            shutil.rmtree(work, ignore_errors=True)
            with contextlib.suppress(OSError):  # The next job may be in it already.
                lock.unlink()
                scratch.rmdir()


def check_new_folder(path: str) -> None:
    check_local(path)
    if os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
        raise UserError(f"{path} already exists; name a new folder, or remove that one first.")


def check_new_file(flag: str, path: str, overwrite: bool) -> None:
    """Refuses to replace a file unasked, and makes its folder."""
    check_local(path)
    target = pathlib.Path(path)
    if target.exists() and not target.is_file():
        raise UserError(f"{flag}={path} is not a regular file; name one, or leave {flag} out.")
    if target.exists() and not overwrite:
        raise UserError(f"{path} already exists; name another {flag}, or pass --overwrite.")
    target.parent.mkdir(parents=True, exist_ok=True)


def is_local(path: epath.PathLike) -> bool:
    return "://" not in os.fspath(path)


def check_local(path: str) -> None:
    if not is_local(path):
        raise UserError(
            f"{path} is remote, which only a workdir may be; use a local or mounted path."
        )


def hold_lock(path: epath.PathLike, refusal: str, stack: contextlib.ExitStack) -> None:
    """Locks `path` until `stack` closes or the process dies, however it dies."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_current = os.path.samestat(os.fstat(descriptor), os.stat(path))
    except (BlockingIOError, FileNotFoundError):
        is_current = False
    if not is_current:  # Its last holder may have renamed or removed it since it was opened.
        raise UserError(refusal)
