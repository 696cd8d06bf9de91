"""Bytes on disk to lines of text."""

import gzip
import os
import zlib
from collections.abc import Iterator

from storyvae.errors import UserError


def read_lines(path: str, encoding: str = "utf-8") -> Iterator[str]:
    """Streams a text file, gzipped if its name says so."""
    opener = gzip.open if path.lower().endswith(".gz") else open
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} is a folder or a pipe; name a file, which can be read twice.")
    try:
        with opener(path, "rt", encoding=encoding) as file:
            for number, line in enumerate(file, 1):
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
