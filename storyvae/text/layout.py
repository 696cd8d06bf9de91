"""The lines in which a model with an outline reads and writes a long story, after its premise.

    [Characters: Mara (a lighthouse keeper), Tom]
    [Outline of 300 words]
    Start: Mara found a letter in the lamp room.
    Then: ...
    End: ...
    [300 words left. Start: Mara found a letter in the lamp room.]
    A sentence.
    A sentence.

    [215 words left. Then: ...]

A line in square brackets is a cue, which the model reads and never writes. The cue before each part
keeps that part's sentence of the outline in view. An empty line ends a paragraph.
"""

from collections.abc import Collection, Iterator, Sequence

from storyvae.text.outline import count_words, part_starts, parts_for

CUE = "["


def characters_cue(characters: Sequence[str]) -> list[str]:
    return [f"[Characters: {', '.join(characters)}]"] if characters else []


def outline_cue(words: int) -> str:
    return f"[Outline of {_rounded(words)} words]"


def label(part: int, parts: int) -> str:
    return "End:" if part == parts - 1 else "Then:" if part else "Start:"


def outline_lines(outline: Sequence[str], words: int) -> list[str]:
    points = (f"{label(i, len(outline))} {point}" for i, point in enumerate(outline))
    return [outline_cue(words), *points] if outline else []


def part_cue(part: int, parts: int, outline: Sequence[str], words_left: int) -> str:
    point = f". {label(part, parts)} {outline[part]}" if outline else ""
    return f"[{_rounded(words_left)} words left{point}]"


def story_lines(
    sentences: Sequence[str],
    paragraphs: Collection[int],
    characters: Sequence[str],
    outline: Sequence[str],
) -> Iterator[str]:
    """All the lines of a whole story. `paragraphs` holds the first sentence of each."""
    words = count_words(*sentences)
    starts = part_starts(sentences, paragraphs, len(outline) or parts_for(words))
    yield from characters_cue(characters)
    yield from outline_lines(outline, words)
    for i, sentence in enumerate(sentences):
        if i and i in paragraphs:
            yield ""
        if i in starts:
            yield part_cue(starts.index(i), len(starts), outline, count_words(*sentences[i:]))
        yield sentence


def _rounded(words: int) -> int:
    return max(10, round(words, -1))
