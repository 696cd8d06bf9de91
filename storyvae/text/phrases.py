"""Finds phrases and names in a text, whatever their letter case and punctuation."""

import re
from collections.abc import Iterable

from storyvae.text.keywords import STOP_WORDS


def folded(text: str) -> str:
    """Every run of other characters becomes one space."""
    return re.sub(r"[\W_]+", " ", text.casefold())


def found_in(text: str, phrases: Iterable[str]) -> list[str]:
    """Those that it holds as whole words."""
    whole = folded(f" {text} ")
    return [phrase for phrase in phrases if folded(f" {phrase} ") in whole]


def mentioned(text: str, names: Iterable[str]) -> list[str]:
    """The names that it holds, whole or by one of their words, as "Mara" is of "Mara Quinn"."""

    def forms(name: str) -> list[str]:
        return [name, *(x for x in folded(name).split() if x not in STOP_WORDS and len(x) > 2)]

    return [name for name in names if found_in(text, forms(name))]
