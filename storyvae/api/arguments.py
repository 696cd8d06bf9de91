"""What the Python methods take, and the checks that turn anything else into a `UserError`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

import numpy as np

from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.spec.decoding import check_kind

StoryLike: TypeAlias = Story | str
_LARGEST = 1e6  # Of a latent's elements. Far larger ones overflow float32 in the decoder.


class DecodingOptions(TypedDict, total=False):
    decoding: str
    temperature: float
    top_k: int
    top_p: float
    beam_size: int
    latent_temperature: float
    plan_temperature: float
    block_ngrams: int
    min_tokens: int
    max_tokens: int
    rarity: float
    plan_rarity: float
    stop_penalty: float
    name_temperature: float
    first_temperature: float


class FillOptions(DecodingOptions, total=False):
    best_of: int


class GenerateOptions(FillOptions, total=False):
    opening: str
    ending: str
    plan: bool
    keywords: Sequence[str]
    sentences: int
    mood: Any  # A direction, its name or its file.
    mood_amount: float


class UnknownOptionError(UserError, TypeError):
    """It is also what Python raises for an unexpected keyword."""


def check_options(options: Mapping[str, Any], kind: Any) -> None:
    for name in options.keys() - kind.__optional_keys__:
        known = ", ".join(sorted(kind.__optional_keys__))
        raise UnknownOptionError(f"unexpected keyword argument {name!r}; choose from {known}.")


def as_list(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise UserError(f"{name} is {items!r:.40}; give a list.")
    return list(items)


def as_texts(name: str, items: Any) -> list[str]:
    for i, text in enumerate(texts := as_list(name, items)):
        check_kind(f"{name}[{i}]", text, str)
    return texts


def as_keywords(words: Any) -> tuple[str, ...]:
    return tuple(words.split(",") if isinstance(words, str) else as_texts("keywords", words))


def as_story(story: Any) -> Story:
    if not isinstance(story, StoryLike):
        raise UserError(f"the story is {story!r:.40}; give a Story or its text.")
    return Story.from_text(story) if isinstance(story, str) else story


def as_stories(stories: Any) -> list[Story]:
    """One story, or a list of them."""
    several = isinstance(stories, Iterable) and not isinstance(stories, str | bytes)
    return [*map(as_story, stories if several else [stories])]


def one_or_all(argument: Any, results: list[Any]) -> Any:
    """A result for one story or title, and a list of results for a list."""
    return results[0] if isinstance(argument, StoryLike) else results


def as_index(index: Any, count: int) -> int:
    """Of one of `count` sentences, from 0. A negative one counts from the end."""
    check_kind("index", index, int)
    if not -count <= index < count:
        raise UserError(f"the story has no sentence {index}; give 0 to {count - 1}.")
    return index % count


def as_numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError):
        raise UserError(f"{name} is a {type(value).__name__}; give numbers.") from None
    if not (np.abs(array) <= _LARGEST).all():
        raise UserError(f"{name} is not finite, or is over {_LARGEST:,.0f}; give ordinary numbers.")
    return array
