"""usage: storyvae evaluate --stories=FILE.jsonl --references=FILE [--json]

Prints BLEU 1-4 and distinct 1-4 (0 to 100), mean length and the count of stories. Each story is
matched by its id to a row of the references. Distinct scores fall as the count grows, so compare
them only at the same count.
"""

import json
import logging

from absl import flags

from storyvae.cli import common
from storyvae.errors import UserError
from storyvae.metrics import overlap

_LOG = logging.getLogger(__name__)


def define_flags(values: flags.FlagValues) -> None:
    common.define_path(
        values, "stories", "Name a JSON Lines file with `id` and `story`, as `generate` writes."
    )
    common.define_path(
        values, "references", "Name the table of human stories that the titles came from."
    )
    flags.DEFINE_bool("json", False, "Print one JSON object.", values)
    common.define_reading(values)


def run(values: flags.FlagValues) -> None:
    common.require(values, "stories", "references")
    scores = overlap.score(*_matched(values.stories, values.references, common.reading(values)))
    if values.json:
        print(json.dumps(scores))
        return
    print(f"{'':<9}" + "".join(f"{n:>8}" for n in overlap.ORDERS))
    for label in ("BLEU", "distinct"):
        print(
            f"{label:<9}"
            + "".join(f"{scores[f'{label.lower()}_{n}']:>8.2f}" for n in overlap.ORDERS)
        )
    print(
        f"{scores['stories']:,} stories of {scores['length']:.1f} tokens (references: "
        f"{scores['reference_length']:.1f})"
    )


def _matched(
    stories_path: str, references_path: str, reading: dict[str, str]
) -> tuple[list[list[str]], list[list[str]]]:
    """The tokens of each story and of its reference."""
    from storyvae.data.readers import read_stories
    from storyvae.data.stories import read_story_file
    from storyvae.text.tokens import tokenize

    references: dict[str, str] = {}
    for row in read_stories(references_path, **reading):
        if row.id in references:
            raise UserError(f"{row.where} repeats the id {row.id!r}; give each reference its own.")
        references[row.id] = " ".join(row.sentences)

    stories: dict[tuple[str, int], str] = {}
    for where, story in read_story_file(stories_path):
        if story.id not in references:
            raise UserError(
                f"{where}: the id {story.id!r} is not in {references_path}; generate with "
                f"--titles={references_path}."
            )
        if (story.id, story.sample) in stories:
            raise UserError(
                f"{where} repeats the id {story.id!r}; remove it, or give it its own `sample` "
                "number."
            )
        stories[story.id, story.sample] = story.story
    if not stories:
        raise UserError(
            f"{stories_path} holds no stories; write some with `storyvae generate --out`."
        )
    if unused := len(references) - len({id_ for id_, _ in stories}):
        _LOG.warning(
            "%d of %d references have no story, and are left out.", unused, len(references)
        )
    return [tokenize(text) for text in stories.values()], [
        tokenize(references[id_]) for id_, _ in stories
    ]
