"""Which files of a folder, or of a pattern such as `*.parquet`, hold its stories."""

import collections
import glob
import logging
import os
import re

from storyvae.errors import UserError

_LOG = logging.getLogger(__name__)
TEXT = re.compile(r"(?i)\.(?:txt|md|markdown)$")
_SHARD = re.compile(r"(?i)\.(?:parquet|arrow|jsonl?|ndjson|csv|tsv)(?:\.gz)?$")
_ABOUT = re.compile(  # Files that describe a collection, and are no part of it.
    r"(?i)(?:readme|licen[cs]e|copying|changelog|contributing|_?index)(?:\.\w+)?"
    r"|(?:dataset_\w+|state|metadata)\.json|cache-\w+\.arrow"
)
_SPLIT = re.compile(r"(?<![^/_.-])(?:train|valid|validation|val|dev|test)(?![^/_.-])")


def files_of(path: str, split: str) -> list[str]:
    """The most numerous kind at one depth, in order. Numbers in names sort by value."""
    root, pattern = (path, "**") if os.path.isdir(path) else ("", path)
    found = glob.glob(pattern, root_dir=root or None, recursive=True)
    names = [name for name in found if os.path.isfile(os.path.join(root, name))]
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    kinds = collections.defaultdict(list)
    for name in names:
        suffix = TEXT.search(name) or _SHARD.search(name)
        if suffix and not _ABOUT.fullmatch(os.path.basename(name)):
            kinds[name.count(os.sep), "" if suffix.re is TEXT else suffix[0]].append(name)
    read = max((kinds[kind] for kind in sorted(kinds)), key=len, default=[])
    if read and (others := {*names} - {*read}):
        _LOG.warning("%s: only files like %s are read, so not %s.", path, read[0], min(others))
    splits = collections.defaultdict(list)
    for name in read:  # A story's own name says nothing of its split, as in night_train.txt.
        own = root and _SPLIT.search(os.path.dirname(name) if TEXT.search(name) else name)
        splits[own[0] if own else ""].append(os.path.join(root, name))
    if read and (split not in splits if split else len(splits) > 1):
        raise UserError(
            f"{path} has the splits {sorted(splits)}; name one, as in {path}:{max(splits)}, or "
            f"choose files with a quoted pattern, as in '{path}/*.jsonl'."
        )
    return splits[split or next(iter(splits), "")]
