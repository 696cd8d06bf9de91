"""A prepared story, as a model with an outline is trained on it."""

import zlib
from collections.abc import Sequence

from storyvae.text.layout import story_lines
from storyvae.text.outline import extracted
from storyvae.text.untokenize import untokenize

# The shares of stories that go without each, so that the model can write without them too.
_NO_OUTLINE, _NO_CHARACTERS = 0.12, 0.25


def training_lines(
    title: str,
    *sentences: str,
    paragraphs: Sequence[int],
    characters: Sequence[str],
    outline: Sequence[str],
) -> list[str]:
    title, *own = map(untokenize, (title, *sentences))
    draws = [x / 256 for x in zlib.crc32(" ".join(own).encode()).to_bytes(4)]
    if not 0 < len(outline) <= len(own):
        outline = extracted(own, paragraphs)
    outline = () if draws[0] < _NO_OUTLINE else outline
    characters = () if draws[1] < _NO_CHARACTERS else characters
    return [title, *story_lines(own, paragraphs, characters, outline)]
