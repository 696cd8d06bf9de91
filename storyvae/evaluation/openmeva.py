"""OpenMEVA's mans_roc.json (Guan et al. 2021): machine stories that five people each rated."""

import json
import pathlib
import statistics

from storyvae.errors import UserError

NAMES = {"[FEMALE]": "Mary", "[MALE]": "John", "[NEUTRAL]": "Sam"}  # The file masks its names.


def unmasked(text: str) -> str:
    for mask, name in NAMES.items():
        text = text.replace(mask, name)
    return text.replace(" n ' t", " n't").replace(" ' ", " '")


def read_rated(path: str) -> list[tuple[str, float]]:
    """Each story, with its opening, and its mean rating."""
    try:
        return [
            (unmasked(f"{item['prompt']} {story['text']}"), statistics.fmean(story["score"]))
            for item in json.loads(pathlib.Path(path).read_bytes()).values()
            for story in item["gen"].values()
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UserError(
            f"{path} is not laid out as OpenMEVA's mans_roc.json; name that file."
        ) from None
