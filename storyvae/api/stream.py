"""A story that is read while it is written."""

from collections.abc import Iterator

from storyvae.data.stories import Story


class StoryStream:
    """Yields each sentence, after its space or blank line, so that together they are the text.

    `story` is as much as is written. It has its outline from the start. Nothing is written until
    it is asked for, so a loop that stops early stops the model.
    """

    def __init__(self, growing: Iterator[Story]) -> None:
        self._growing, self._given = growing, 0
        self.story = next(growing)

    def __iter__(self) -> "StoryStream":
        return self

    def __next__(self) -> str:
        while self._given == len(self.story.sentences):
            self.story = next(self._growing)
        self._given += 1
        return self.story.pieces()[self._given - 1]
