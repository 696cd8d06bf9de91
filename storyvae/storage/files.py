"""Files that appear whole or not at all."""

import contextlib
import fcntl
import os
import pathlib
import tempfile
from collections.abc import Iterator

from etils import epath

from storyvae.errors import UserError


def write_text(path: epath.Path, text: str) -> None:
    draft = path.with_name(path.name + ".tmp")
    with draft.open("wb") as file:
        file.write(text.encode())
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)


@contextlib.contextmanager
def new_folder(path: str) -> Iterator[epath.Path]:
    """Yields a draft folder that becomes `path` on success. `path` must be absent or empty."""
    check_local(path)
    target = pathlib.Path(path).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{path} already exists; name a new folder, or remove that one first.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        draft = pathlib.Path(scratch, "draft")
        draft.mkdir()
        yield epath.Path(draft)
        draft.replace(target)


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
    except BlockingIOError:
        raise UserError(refusal) from None
