"""The public release of WritingPrompts: its files, and fetching them."""

import gzip
import http.client
import os
import shutil
import tarfile
import urllib.error
import urllib.request
import zlib

from tqdm import tqdm

from storyvae.errors import UserError
from storyvae.storage import files

URL = "https://dl.fbaipublicfiles.com/fairseq/data/writingPrompts.tar.gz"
_SPLITS = ("train", "valid", "test")
_FILES = tuple(f"{split}.wp_{side}" for split in _SPLITS for side in ("source", "target"))
_FAILURES = (
    urllib.error.URLError,
    http.client.HTTPException,
    ConnectionError,
    TimeoutError,
    EOFError,
    gzip.BadGzipFile,
    zlib.error,
    tarfile.TarError,
)


def release(folder: str, download: bool = False) -> dict[str, list[str]]:
    """The files of each of the release's own splits. They are fetched only if absent."""
    if missing := _missing(folder):
        if not download:
            raise UserError(
                f"{folder} has no {missing}; name the unpacked writingPrompts folder, or name a "
                "new folder and pass --download."
            )
        _fetch(folder)
    return {split: [os.path.join(folder, f"{split}.wp_source")] for split in _SPLITS}


def _missing(folder: str | os.PathLike[str]) -> str | None:
    return next((name for name in _FILES if not os.path.isfile(os.path.join(folder, name))), None)


def _fetch(folder: str) -> None:
    """Unpacks as it downloads. Only the six files are taken, and never to a path of their own."""
    with files.new_folder(folder) as draft:
        try:
            with (
                urllib.request.urlopen(URL, timeout=60) as response,
                tqdm.wrapattr(
                    response, "read", response.length, desc="Downloading", leave=False, disable=None
                ) as counted,
                gzip.GzipFile(fileobj=counted, mode="rb") as stream,
                tarfile.open(fileobj=stream, mode="r|") as archive,
            ):
                for member in archive:
                    name = os.path.basename(member.name)
                    if name in _FILES and member.isfile() and (data := archive.extractfile(member)):
                        with open(draft / name, "wb") as file:
                            shutil.copyfileobj(data, file)
                stream.read()  # Reaching the end checks gzip's checksum.
        except _FAILURES as error:
            raise UserError(
                f"could not fetch {URL} ({error}); try again, or unpack a copy into {folder}."
            ) from None
        if missing := _missing(draft):
            raise UserError(f"{URL} holds no {missing}; unpack a whole copy into {folder}.")
