"""Written stories, and the JSON Lines file that holds them."""

import dataclasses
import html
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from storyvae.errors import UserError
from storyvae.storage.migrations import VERSIONS
from storyvae.text.sentences import split_sentences

GAP = "___"  # Stands for a sentence that is still to be written.
_WHOLE = re.compile(r"[.!?\u2026\n][^\w,;:]*\Z")  # Text that ends where a sentence does.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Story:
    """One story. `str(story)` is its text."""

    id: str = "1"
    title: str
    sentences: tuple[str, ...]
    sample: int = 0  # Which of a title's stories this is, from 0.
    plan: tuple[str, ...] = ()  # A keyword for each sentence, if the model plans.
    outline: tuple[str, ...] = ()  # A sentence for each part of a long story.
    paragraphs: tuple[int, ...] = ()  # The sentences that start one, after the first.

    def __post_init__(self) -> None:
        object.__setattr__(self, "paragraphs", tuple(self.paragraphs))
        for name in ("sentences", "plan", "outline"):
            if isinstance(texts := getattr(self, name), str) or not isinstance(texts, Iterable):
                raise UserError(f"a story's {name} must be a list; or use Story.from_text.")
            object.__setattr__(self, name, tuple(GAP if x is None else x for x in texts))
        for text in (self.title, *self.sentences, *self.plan, *self.outline):
            if not isinstance(text, str):
                raise UserError(f"a story holds {text!r:.40}; give text.")

    @classmethod
    def from_text(cls, text: str, title: str = "") -> "Story":
        """Splits `text` into its sentences."""
        return cls(title=title, sentences=tuple(split_sentences(text)))

    @property
    def story(self) -> str:
        return "".join(self.pieces())

    def pieces(self) -> list[str]:
        """Each sentence, after the space or the blank line that comes before it."""
        gaps = ("\n\n" if i in self.paragraphs else " " * (i > 0) for i in itertools.count())
        return [gap + sentence for gap, sentence in zip(gaps, self.sentences, strict=False)]

    def __str__(self) -> str:
        return self.story

    def _repr_html_(self) -> str:
        """For notebooks. The classes keep MathJax from reading "$5" as a formula."""
        keywords = (f' <i style="opacity:.6">{html.escape(word)}</i>' for word in self.plan)
        lines = "".join(
            f"<li>{html.escape(sentence)}{next(keywords, '')}</li>" for sentence in self.sentences
        )
        body = f'<ol start="0" style="margin:.2em 0">{lines}</ol>'
        if self.outline or self.paragraphs:
            points = "".join(f"<li>{html.escape(point)}</li>" for point in self.outline)
            body = f'<ol style="opacity:.6">{points}</ol>'
            body += "".join(f"<p>{html.escape(x)}</p>" for x in self.story.split("\n\n"))
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="max-width:45em">'
            f"<b>{html.escape(self.title)}</b>{body}</div>"
        )


def split_at_gaps(text: str) -> list[str]:
    """The sentences of `text`, with `GAP` for each run of underscores that stands alone."""
    parts = re.split(r"(?<!\S)_+\.?(?!\S)", text)
    for part in parts[:-1]:
        if part.strip() and not _WHOLE.search(part[-40:]):
            raise _inside_a_sentence(f"{part[-30:]}{GAP}")
    first, *rest = map(split_sentences, parts)
    return whole_gaps([*first, *(x for part in rest for x in (GAP, *part))])


def whole_gaps(sentences: list[str]) -> list[str]:
    for sentence in sentences:
        if sentence != GAP and (at := sentence.find(GAP)) >= 0:
            raise _inside_a_sentence(sentence[max(0, at - 20) : at + 20])
    return sentences


def _inside_a_sentence(place: str) -> UserError:
    return UserError(
        f"the gap in {place.strip()!r} is inside a sentence, and only whole ones are written; "
        f"put {GAP} alone, after the end of a sentence."
    )


def to_line(story: Story, **notes: Any) -> str:
    """Readers ignore the notes."""
    record = dataclasses.asdict(story) | {"story": story.story, "version": VERSIONS["stories"]}
    record |= notes
    return json.dumps(record) + "\n"
