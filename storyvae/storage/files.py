"""Files that appear whole or not at all."""

import contextlib
import errno
import fcntl
import hashlib
import os
import pathlib
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from storyvae.errors import UserError
from storyvae.runtime import startup

DRAFT = ".storyvae-draft"
_LEASE_SECONDS = 30.0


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
def shared_draft(path: epath.Path) -> Iterator[epath.Path]:
    """For a file that every host writes alike. It replaces any that is there."""
    yield (draft := path.with_name(f"{path.name}.{uuid.uuid4().hex}"))
    draft.replace(path)


def staging_place(path: str) -> pathlib.Path:
    """Where a file is put together. A bucket cannot append or lock, so its files start here."""
    if is_local(path):
        return pathlib.Path(path)
    folder = startup.cache_folder().with_name("storyvae-uploads")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / hashlib.sha256(path.encode()).hexdigest()[:16]


def publish(draft: pathlib.Path, path: str) -> None:
    """Gives a whole draft its name, which an upload takes only once it has ended."""
    if is_local(path):
        draft.replace(path)
    else:
        epath.Path(draft).copy(path + DRAFT, overwrite=True).replace(path)
        draft.unlink()


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[str]:
    """Of a file that may be in a bucket."""
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, os.path.basename(path))
        yield path if is_local(path) else os.fspath(epath.Path(path).copy(copy))


@contextlib.contextmanager
def _drafted(path: str, check: Callable[[], None]) -> Iterator[epath.Path]:
    """One job at a time drafts beside `path`. It clears what a killed one left there."""
    check()
    target = staging_place(path).resolve()
    scratch = target.with_name(target.name + DRAFT)
    lock, work = scratch / "lock", scratch / "work"
    scratch.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, scratch)
        hold_lock(lock, f"another job is writing {path}; wait, or give another name.", stack)
        stack.callback(lock.unlink, missing_ok=True)
        stack.callback(shutil.rmtree, work, ignore_errors=True)
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        yield epath.Path(work / "draft")
        check()  # Something else may have taken the name meanwhile.
        publish(work / "draft", str(target) if is_local(path) else path)


def _remove_if_empty(folder: pathlib.Path) -> None:
    with contextlib.suppress(OSError):  # The next job may be in it already.
        folder.rmdir()


def check_new_folder(path: str) -> None:
    check_local(path)
    if os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
        raise UserError(f"{path} already exists; name a new folder, or remove that one first.")


def check_new_file(flag: str, path: str, overwrite: bool) -> None:
    """Refuses to replace a file unasked, and makes its folder."""
    if not is_local(path) and not path.startswith("gs://"):
        raise UserError(f"{flag}={path} is neither a local path nor gs://; name one of those.")
    target = epath.Path(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{flag}={path} is not a regular file; name one, or leave {flag} out.")
    if target.exists() and not overwrite:
        raise UserError(f"{path} already exists; name another {flag}, or pass --overwrite.")
    staging_place(path).parent.mkdir(parents=True, exist_ok=True)
    if not is_local(path):  # So that a bucket that takes no file fails before the work is done.
        (probe := epath.Path(f"{path}.{uuid.uuid4().hex}")).write_bytes(b"")
        probe.unlink()


def is_local(path: epath.PathLike) -> bool:
    return "://" not in os.fspath(path)


def check_local(path: str) -> None:
    if not is_local(path):
        raise UserError(
            f"{path} is remote, which this folder may not be; use a local or mounted path."
        )


def hold_lock(path: epath.PathLike, refusal: str, stack: contextlib.ExitStack) -> None:
    """Creates and locks `path`, until `stack` closes or the process dies, however it dies."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    stack.callback(os.close, descriptor)
    try:
        _lock(descriptor, path, stack)
        is_current = os.path.samestat(os.fstat(descriptor), os.stat(path))
    except (BlockingIOError, FileNotFoundError, filelock.Timeout):
        is_current = False
    if not is_current:  # Its last holder may have renamed or removed it since it was opened.
        raise UserError(refusal)


def _lock(descriptor: int, path: epath.PathLike, stack: contextlib.ExitStack) -> None:
    """Where the file system has no flock, a lease stands beside `path`, renewed while we live.

    `filelock.FileLock` would not do: without flock, it never frees the lock of a job that was
    killed on another host.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        lease = filelock.SoftFileLease(
            f"{path}.lease", lease_duration=_LEASE_SECONDS, on_compromise=_stop_writing
        )
        stack.enter_context(lease.acquire(timeout=1.5 * _LEASE_SECONDS))


def _stop_writing(loss: filelock.LeaseCompromise) -> None:
    """Another job may hold the lease, so this one ends as if killed, without tidying up."""
    print(f"error: lost the lock {loss.lock_file}; run the same command again.", file=sys.stderr)
    os._exit(1)
