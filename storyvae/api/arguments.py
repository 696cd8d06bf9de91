"""What the Python methods take, and the checks that turn anything else into a `UserError`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from storyvae.data.stories import GAP, Story, split_at_gaps, whole_gaps
from storyvae.errors import UserError
from storyvae.spec.checks import MAX_SENTENCES
from storyvae.spec.decoding import check_kind

StoryLike: TypeAlias = Story | str
_LARGEST = 1e6  # Of a latent's elements. Far larger ones overflow float32 in the decoder.


class UnknownOptionError(UserError, TypeError):
    """It is also what Python raises for an unexpected keyword."""


def check_options(options: Mapping[str, Any], known: set[str]) -> None:
    for name in options.keys() - known:
        choices = ", ".join(sorted(known))
        raise UnknownOptionError(f"unexpected keyword argument {name!r}; choose from {choices}.")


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


def as_gapped(story: Any, title: str) -> tuple[list[Story], bool]:
    """What `fill` takes, and whether that was a list of stories."""
    if isinstance(story, str):
        story = Story(title="", sentences=tuple(split_at_gaps(story)))
    items: list[Any] = [story] if isinstance(story, Story) else as_list("the story", story)
    are_stories = all(isinstance(x, Story) for x in items)
    stories = items if are_stories else [Story(title="", sentences=tuple(items))]
    for sentences in (whole_gaps([*x.sentences]) for x in stories):
        if GAP not in sentences or len(sentences) > MAX_SENTENCES:
            raise UserError(
                f"fill needs a gap in a story of up to {MAX_SENTENCES:,} sentences; put None for "
                "each sentence to write."
            )
    titled = [dataclasses.replace(x, title=title or x.title) for x in stories]
    return titled, are_stories and not isinstance(story, Story)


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


def as_step(direction: Any, amount: Any, shapes: tuple[tuple[int, ...], ...]) -> np.ndarray:
    if (found := as_numbers("the direction", direction)).shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise UserError(f"direction has the shape {found.shape}; give {wanted}.")
    scale = as_numbers("amount", amount)
    if scale.shape not in ((), found.shape, *((*shape[:-1], 1) for shape in shapes)):
        raise UserError(f"amount has the shape {scale.shape}; give one number.")
    return as_numbers("the step", scale * found)
