"""The versioned JSON file that describes each stored thing."""

import json
from typing import Any

from etils import epath

from storyvae.errors import UserError
from storyvae.storage import files
from storyvae.storage.migrations import VERSIONS, NewerFormatError, Record, migrate
from storyvae.text.vocabulary import Vocabulary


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
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise UserError(f"{path} is damaged or is not a storyvae {kind} file; restore it from a copy.")


def read_vocabulary(folder: epath.Path) -> Vocabulary:
    return Vocabulary(read_record(folder / "vocabulary.json", "vocabulary")["words"])


def write_vocabulary(folder: epath.Path, vocabulary: Vocabulary) -> None:
    write_record(folder / "vocabulary.json", "vocabulary", words=vocabulary.words)
