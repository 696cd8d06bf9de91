"""Limits on settings, and the checks that name a bad one."""

import math
from typing import Any

from storyvae.errors import UserError

MAX_LINE_TOKENS = 128
MAX_SENTENCES = 1000
MAX_DRAWS = 10_000  # Of z, for an importance-weighted likelihood.
MAX_TRAIN_BATCH = 2**16  # Stories.
MAX_SEED = 2**31 - 1


def check_range(spec: Any, prefix: str, names: str, low: float, high: float = math.inf) -> None:
    """Refuses a setting outside [low, high], NaN and infinity included."""
    for name in names.split():
        value = getattr(spec, name)
        if not (low <= value <= high and value != math.inf):
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise UserError(f"{prefix}{name} is {value}; give a number that is {allowed}.")


def check_choice(spec: Any, prefix: str, name: str, *choices: str) -> None:
    if (value := getattr(spec, name)) not in choices:
        raise UserError(
            f"{prefix}{name} is {value!r}; choose {' or '.join(filter(None, choices))}."
        )
