"""One system's scores, with all that a later comparison needs, and the file that holds them."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from storyvae import files
from storyvae.errors import UserError
from storyvae.metrics import resampling
from storyvae.metrics.resampling import Values

# These depend on how many stories are pooled, so only equal counts compare.
_POOLED = ("distinct_", "inter_repetition")


@dataclasses.dataclass
class Result:
    name: str
    scores: dict[str, Any] = dataclasses.field(default_factory=dict)
    draws: dict[str, Values] = dataclasses.field(default_factory=dict)  # Less their mean.
    signature: dict[str, str] = dataclasses.field(default_factory=dict)  # How it was computed.
    examples: dict[str, str] = dataclasses.field(default_factory=dict)  # Stories, by id.
    training: dict[str, Any] | None = None  # Where the model's weights came from.

    def add(self, scores: Mapping[str, Values]) -> None:
        """Each has its value on all the stories, and then in each draw."""
        for key, values in scores.items():
            self.scores[key] = float(values[0])
            if len(values) > 1:
                self.draws[key] = values[1:] - values[1:].mean()

    @property
    def signed(self) -> str:
        return "|".join(f"{key}:{value}" for key, value in self.signature.items())

    def margin(self, key: str) -> float | None:
        return resampling.margin(self.draws[key]) if key in self.draws else None

    def p_value(self, other: "Result", key: str) -> float | None:
        """Of the difference from a system with the same titles. None if they do not compare."""
        if key not in self.draws or key not in other.draws:
            return None
        if key.startswith(_POOLED) and self.scores["stories"] != other.scores["stories"]:
            return None
        difference = self.scores[key] - other.scores[key]
        return resampling.p_value(difference, self.draws[key] - other.draws[key])

    def check_comparable(self, other: "Result", path: str) -> None:
        """Refuses kept scores that were computed on other references or other training data."""
        for key, fix in (
            ("references", "--stories for the same titles"),
            ("data", "the same --data"),
        ):
            if self.signature.get(key) != other.signature[key]:
                raise UserError(
                    f"{path} was not scored with these {key}; evaluate it again with {fix}."
                )

    def write(self, path: str) -> None:
        draws = {key: " ".join(f"{x:.3g}" for x in values) for key, values in self.draws.items()}
        files.write_record(epath.Path(path), "scores", **vars(self) | {"draws": draws})

    @classmethod
    def read(cls, path: str, name: str) -> "Result":
        record = files.read_record(epath.Path(path), "scores")
        try:
            draws = {key: np.array(text.split(), float) for key, text in record["draws"].items()}
            record.update(name=name, draws=draws)
            return cls(**record)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise UserError(f"{path} has unknown or missing fields; evaluate again.") from None


def holds_scores(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return b'"storyvae-scores"' in file.read(64)
