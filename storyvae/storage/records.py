"""The versioned JSON file that describes each stored thing."""

import json
from typing import Any

from etils import epath

from storyvae.errors import UserError
from storyvae.storage import files
from storyvae.storage.migrations import VERSIONS, NewerFormatError, Record, migrate
from storyvae.text.vocabulary import Vocabulary

VOCABULARY = "vocabulary.json"


def write_record(path: epath.Path, kind: str, **fields: Any) -> None:
    record = {"format": f"storyvae-{kind}", "version": VERSIONS[kind], **fields}
    files.write_text(path, json.dumps(record, indent=1, ensure_ascii=False) + "\n")


def read_record(path: epath.Path, kind: str) -> Record:
    """In today's version, whichever was stored."""
    try:
        record = json.loads(path.read_bytes())
        if record.pop("format") == f"storyvae-{kind}":
            return migrate(record, kind, int(record.pop("version")), str(path))
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        pass
    raise UserError(f"{path} is damaged or is not a storyvae {kind} file; restore it from a copy.")


def check_unchanged(record: Record, path: epath.Path, checksum: int) -> None:
    """Refuses a file that differs from the record beside it. Early records have no checksums."""
    if (stored := record.get("checksums")) and stored.get(path.name) != checksum:
        raise UserError(
            f"{path} is damaged or belongs elsewhere (its checksum is not the stored one); "
            "restore the original, or make the folder again."
        )


def read_vocabulary(folder: epath.Path) -> Vocabulary:
    path = folder / VOCABULARY
    words = read_record(path, "vocabulary").get("words")
    if not (isinstance(words, list) and all(isinstance(word, str) and word for word in words)):
        raise UserError(f"{path} is damaged; restore it from a copy.")
    return Vocabulary(words)


def write_vocabulary(folder: epath.Path, vocabulary: Vocabulary) -> None:
    write_record(folder / VOCABULARY, "vocabulary", words=vocabulary.words)
