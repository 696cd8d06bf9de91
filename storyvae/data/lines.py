"""Bytes on disk to lines of text."""

import gzip
import io
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator

from storyvae.errors import UserError

MAX_CHARACTERS = 2**24  # In a line of a file, or in a story.


def read_lines(path: str, encoding: str = "utf-8", limit: int = MAX_CHARACTERS) -> Iterator[str]:
    """Streams a text file, gzipped if its name says so."""
    opener = gzip.open if path.lower().endswith(".gz") else open
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} is a folder or a pipe; name a file, which can be read twice.")
    try:
        with opener(path, "rt", encoding=encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise too_long(f"{path}, line {number}", limit)
                if "\0" in line:
                    raise UnicodeError
                yield line.removeprefix("\ufeff") if number == 1 else line
    except FileNotFoundError:
        raise UserError(f"{path} does not exist; check the path.") from None
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text; save it as UTF-8, or name its encoding, "
            "as in --encoding=cp1252 or --encoding=utf-16."
        ) from None
    except LookupError:
        raise UserError(f"--encoding={encoding} is unknown; try utf-8, cp1252 or utf-16.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{path} is not a whole gzip file; fetch or compress it again.") from None


def joined(lines: Iterable[str], where: str, limit: int = MAX_CHARACTERS) -> str:
    text = io.StringIO()
    for line in lines:
        if text.tell() + text.write(line) > limit:
            raise too_long(where, limit)
    return text.getvalue()


def head(path: str, encoding: str) -> list[str]:
    """Enough of a file's start to tell its layout by."""
    start, size = [], 0
    for line in itertools.islice(read_lines(path, encoding), 1000):
        start.append(line[:20_000])
        if (size := size + len(line)) > 10**6:
            break
    return start


def too_long(where: str, limit: int) -> UserError:
    return UserError(f"{where} is over the limit of {limit:,} characters; shorten or divide it.")
