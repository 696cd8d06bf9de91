"""One system's scores, with all that a later comparison needs, and the file that holds them."""

import dataclasses
import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from storyvae.errors import UserError
from storyvae.metrics import resampling
from storyvae.metrics.resampling import Values
from storyvae.storage.records import read_record, write_record

# For scores that start so, the parts of two signatures that must agree for them to compare.
_DEPENDS_ON = {
    ("distinct_", "inter_repetition"): ("stories",),
    ("copied",): ("data",),
    ("perplexity",): ("scored", "words", "z"),
    ("text_perplexity",): ("scored", "words"),
    ("kl", "title_ranking", "active_units", "mutual_", "reconstruction_", "recovery_"): ("scored",),
    ("cloze",): ("cloze",),
    ("stand_in_",): ("stand_ins",),
}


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

    @classmethod
    def mean(cls, name: str, seeds: Sequence["Result"]) -> "Result":
        """Of runs that differ in their seed alone, with the first one's stories."""
        first, name = seeds[0], f"{name} ({len(seeds)} seed{'s' * (len(seeds) > 1)})"
        keys = (key for key, value in first.scores.items() if not isinstance(value, list))
        scores = {k: statistics.mean(x.scores[k] for x in seeds if k in x.scores) for k in keys}
        return cls(name, scores, signature=first.signature, examples=first.examples)

    @property
    def signed(self) -> str:
        return "|".join(f"{key}:{value}" for key, value in self.signature.items())

    def margin(self, key: str) -> float | None:
        return resampling.margin(self.draws[key]) if key in self.draws else None

    def unlike(self, other: "Result", key: str) -> list[str]:
        """The parts of the signatures that keep a score from comparing with another system's."""
        parts = next((x for starts, x in _DEPENDS_ON.items() if key.startswith(starts)), ())
        return [part for part in parts if self.signature.get(part) != other.signature.get(part)]

    def p_value(self, other: "Result", key: str) -> float | None:
        """Of the difference from a system with the same titles. None if they do not compare."""
        if key not in self.draws or key not in other.draws or self.unlike(other, key):
            return None
        difference = self.scores[key] - other.scores[key]
        return resampling.p_value(difference, self.draws[key] - other.draws[key])

    def check_comparable(self, other: "Result", path: str) -> None:
        """Refuses kept scores that were computed on other references or other training data."""
        fixes = {
            "references": "evaluate its --stories again, or give --references just its titles",
            "data": "evaluate it again with the same --data",
        }
        for key, fix in fixes.items():
            if key in other.signature and self.signature.get(key) != other.signature[key]:
                raise UserError(f"{path} was not scored with these {key}; {fix}.")

    def write(self, path: str) -> None:
        draws = {key: " ".join(f"{x:.3g}" for x in values) for key, values in self.draws.items()}
        write_record(epath.Path(path), "scores", **vars(self) | {"draws": draws})

    @classmethod
    def read(cls, path: str, name: str) -> "Result":
        record = read_record(epath.Path(path), "scores")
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
