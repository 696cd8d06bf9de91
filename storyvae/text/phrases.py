"""Finds phrases and names in a text."""

import re
import unicodedata
from collections.abc import Iterable

from storyvae.text.keywords import STOP_WORDS

_TITLES = {"miss", "sir", "lord", "lady", "old", "little", "doctor", "professor"}


def folded(text: str) -> str:
    """Every run of other characters becomes one space."""
    return re.sub(r"[\W_]+", " ", unicodedata.normalize("NFKC", text).casefold())


def found_in(text: str, phrases: Iterable[str]) -> list[str]:
    """Those that it holds as whole words, whatever their letter case and punctuation."""
    whole = folded(f" {text} ")
    return [phrase for phrase in phrases if folded(f" {phrase} ") in whole]


def mentioned(text: str, names: Iterable[str]) -> list[str]:
    """The names that it holds, whole or by one of their words, as "Mara" is of "Mara Quinn"."""

    def is_there(name: str) -> bool:
        own = (x for x in re.findall(r"\w{3,}", name) if x.lower() not in STOP_WORDS | _TITLES)
        return any(re.search(rf"(?<!\w){re.escape(x)}(?!\w)", text) for x in (name, *own))

    return [*filter(is_there, names)]
