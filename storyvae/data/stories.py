"""Written stories, and the JSON Lines file that holds them."""

import dataclasses
import json
from collections.abc import Iterator

from storyvae import files
from storyvae.data.lines import read_lines
from storyvae.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Story:
    """One written story. `str(story)` is its text."""

    id: str
    title: str
    sentences: tuple[str, ...]
    sample: int = 0  # Which of a title's stories this is, from 0.
    plan: tuple[str, ...] = ()  # A keyword for each sentence, if the model plans.

    @property
    def story(self) -> str:
        return " ".join(self.sentences)

    def __str__(self) -> str:
        return self.story


def to_line(story: Story) -> str:
    record = dataclasses.asdict(story) | {
        "story": story.story,
        "version": files.VERSIONS["stories"],
    }
    return json.dumps(record) + "\n"


def read_story_file(path: str) -> Iterator[tuple[str, Story]]:
    """Each story with its place in the file. A line needs `id`, and `story` or `sentences`."""
    for number, line in enumerate(read_lines(path), 1):
        where = f"{path}, line {number}"
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            version, sample = int(record.get("version", 1)), int(record.get("sample", 0))
            sentences = record["sentences"] if "sentences" in record else [record["story"]]
            if not isinstance(sentences, list):
                raise TypeError
            if record.get("story", " ".join(sentences)) != " ".join(sentences):
                sentences = [record["story"].strip()]  # The text was edited, and it is what counts.
            title = str(record.get("title", ""))
            story = Story(
                id=str(record["id"]).strip(), title=title, sentences=tuple(sentences), sample=sample
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(
                f'{where} is not a story; a line must be JSON like {{"id": "1", "story": "..."}}.'
            ) from None
        files.check_version(where, "stories", version)
        yield where, story
