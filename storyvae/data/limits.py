"""How long a title, a sentence and a story may be, and how longer ones are refused or cut."""

from collections.abc import Iterator
from typing import NamedTuple

from storyvae.data.entries import Entry, Notes
from storyvae.errors import UserError
from storyvae.spec.checks import MAX_LINE_TOKENS
from storyvae.text.tokens import split_words

MAX_LINE_CHARACTERS = 2000
MAX_STORY_TOKENS = 1000
CUT_LINE_TOKENS = 64  # Batches are padded to the longest line, so cutting goes below the limit.


class Line(NamedTuple):
    """A title or a sentence. `words` is always `split_words(text)`."""

    text: str
    words: list[str]
    starts_paragraph: bool = False


def checked_words(text: str, what: str, fix: str = "shorten it") -> list[str]:
    """The cased tokens of a title or sentence, which `what` names if it is empty or too long."""
    if len(text) > MAX_LINE_CHARACTERS or len(words := split_words(text)) > MAX_LINE_TOKENS:
        raise UserError(
            f"{what} is over the limit of {MAX_LINE_TOKENS} tokens or {MAX_LINE_CHARACTERS} "
            f"characters; {fix}."
        )
    if not words:
        raise UserError(f"{what} is empty; give it at least one word.")
    return words


def checked_lines(entry: Entry) -> list[Line]:
    """The title and the sentences, whole. A story that passes a limit is refused."""
    fix = f"shorten it, or pass --cut to keep its first {CUT_LINE_TOKENS} tokens"
    lines = [Line(entry.title, checked_words(entry.title, f"{entry.where}: the title", fix))]
    fix, tokens = "shorten it, or pass --cut to break it into several", 0
    for number, (text, is_first) in enumerate(_sentences(entry), 1):
        words = checked_words(text, f"{entry.where}: sentence {number}", fix)
        lines.append(Line(text, words, is_first))
        tokens += len(lines[-1].words)
        if tokens > MAX_STORY_TOKENS:
            raise UserError(
                f"{entry.where}: the story is over the limit of {MAX_STORY_TOKENS:,} tokens; "
                "shorten it, or pass --cut to keep its beginning."
            )
    return lines


def looks_too_long(entry: Entry) -> bool:
    """A guess from the spaces alone, which is far quicker than tokenising."""
    lines = [entry.title, *(entry.story.split("\n") if entry.is_split else ())]
    return entry.story.count(" ") > MAX_STORY_TOKENS or any(
        len(line) > MAX_LINE_CHARACTERS or line.count(" ") >= MAX_LINE_TOKENS for line in lines
    )


def cut_lines(entry: Entry, notes: Notes) -> tuple[list[Line], bool]:
    """The start of the title, as many whole lines of the story as fit, and whether that is all."""
    title, *rest = _broken(entry.title)
    if rest:
        notes.add(f"titles cut to {CUT_LINE_TOKENS} tokens", entry.where)
    lines, tokens = [title], 0
    for sentence, is_first in _sentences(entry):
        for part, line in enumerate(_broken(sentence)):
            tokens += len(line.words)
            if tokens > MAX_STORY_TOKENS:
                notes.add(f"stories cut to {MAX_STORY_TOKENS:,} tokens", entry.where)
                return lines, False
            if part == 1:
                notes.add(f"sentences broken into lines of {CUT_LINE_TOKENS} tokens", entry.where)
            lines.append(line._replace(starts_paragraph=is_first and not part))
    return lines, True


def _sentences(entry: Entry) -> Iterator[tuple[str, bool]]:
    """Each with whether it starts a paragraph."""
    return ((x, not i) for paragraph in entry.paragraphs() for i, x in enumerate(paragraph))


def _broken(text: str) -> Iterator[Line]:
    """`text` in lines that are short enough, broken at its spaces where it has any."""
    if len(text) <= MAX_LINE_CHARACTERS and len(words := split_words(text)) <= CUT_LINE_TOKENS:
        yield Line(text, words)
        return
    line = Line("", [])
    for piece in _pieces(text):
        longer = Line(f"{line.text} {piece.text}".lstrip(), line.words + piece.words)
        if len(longer.words) > CUT_LINE_TOKENS or len(longer.text) > MAX_LINE_CHARACTERS:
            yield line
            longer = piece
        line = longer
    yield line


def _pieces(text: str) -> Iterator[Line]:
    """The runs between spaces. One that would overfill a line, like a row of stars, is halved."""
    for piece in text.split():
        if len(piece) > MAX_LINE_CHARACTERS or len(words := split_words(piece)) > CUT_LINE_TOKENS:
            yield from _pieces(f"{piece[: len(piece) // 2]} {piece[len(piece) // 2 :]}")
        elif words:
            yield Line(piece, words)
