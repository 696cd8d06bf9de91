"""Makes the stories that `smol-360m-long` is trained on, from WritingPrompts and a reader's notes.

    python -m launch.long_corpus sheets --pairs=valid.wp_source --out=runs/long
    python -m launch.long_corpus corpus --pairs=valid.wp_source --out=runs/long

`sheets` writes the shortest stories, with instructions, as sheet-N.txt. A reader answers each in
sheet-N.jsonl. `corpus` joins the answers to the stories, and writes train.jsonl, valid.jsonl and
test.jsonl for `storyvae prepare`. No prompt is in two of them.
"""

import hashlib
import itertools
import json
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from absl import app, flags

from storyvae.data.entries import ReadOptions, title_key
from storyvae.data.readers import read_entries
from storyvae.text.markup import mended
from storyvae.text.outline import count_words, part_starts, parts_for
from storyvae.text.sentences import spaced, split_paragraphs
from storyvae.text.untokenize import untokenize

PAIRS = flags.DEFINE_list("pairs", None, "Files of prompts with whole stories.", required=True)
OUT = flags.DEFINE_string("out", None, "The folder of sheets and splits.", required=True)
_READ, _ON_A_SHEET, _TRAINED = 1312, 41, 1000
_HELD_OUT, _HELD_OUT_WORDS = {"test": 40, "valid": 20}, range(225, 376)
_UNSPACED_QUOTE = re.compile(
    r"(?i)(?<=[a-z,:]{2})'(?!(?:[dmnst]|ll|re|ve|am|all|em|er|mon)\b)(?=\w)"
)
INSTRUCTIONS = """\
Each story below has a prompt, numbered paragraphs, and marks that cut it into parts. For each, write
one line of JSON, in order:

{"id": 7, "kind": "story", "first": 1, "last": 12, "characters": ["Mara (a lighthouse keeper)"], "outline": ["...", "..."]}

kind: "explicit" if the story or its prompt describes sex or is sexual in a graphic way, or is at all
  sexual about a child. Swearing and violence alone do not count. "other" if it is a poem, a comment,
  a critique, hate speech or unreadable. Otherwise "story", which includes letters, diaries, speeches
  and dialogues. Unless it is "story", give only id and kind.
first, last: the story's own first and last paragraphs. Leave out a heading, a link, "The End" and the
  author's notes to the reader.
characters: up to three who matter and have a name in the story, the main one first. Spell each name
  as the story mostly does, and add two to five words in brackets on who they are. [] if none is named.
outline: exactly one sentence for each part, in order, of 8 to 14 words. Say plainly what happens in
  that part, in the past tense and in your own words. Use the characters' names, and "I" if the story
  does. Read alone after the prompt, the sentences should make a clear little story, in which the
  first sets up the situation and the last tells how it ends. Never mention "the story" or "the narrator".
"""  # noqa: E501


class Pair(NamedTuple):
    prompt: str
    paragraphs: list[list[str]]

    @property
    def words(self) -> int:
        return count_words(*itertools.chain(*self.paragraphs))


def shortest(paths: Sequence[str]) -> list[Pair]:
    """Without Markdown's emphasis, and without rules and other lines that have no word."""
    pairs = []
    for entry in (x for path in paths for x in read_entries(path, ReadOptions())):
        text = re.sub(r"[*_#^~]+|&\w+ ?;|&nbsp", "", mended(entry.story.replace("<newline>", "\n")))
        text = _UNSPACED_QUOTE.sub(" '", text)
        lines = (untokenize(" ".join(x.split())) for x in text.split("\n") if re.search(r"\w", x))
        pairs.append(Pair(untokenize(entry.title), split_paragraphs(spaced("\n".join(lines)))))
    return sorted(pairs, key=lambda pair: pair.words)[:_READ]


def shown(number: int, pair: Pair) -> Iterator[str]:
    sentences = [*itertools.chain(*pair.paragraphs)]
    firsts = [*itertools.accumulate(map(len, pair.paragraphs), initial=0)]
    starts = part_starts(sentences, firsts, parts_for(pair.words))
    yield f"\n\n=== id {number}, {len(starts)} parts. Prompt: {pair.prompt}"
    for i, sentence in enumerate(sentences):
        yield f"\n<part {starts.index(i) + 1}>" if i in starts else ""
        yield f"\n{firsts.index(i) + 1}| {sentence}" if i in firsts else f" {sentence}"


def write_sheets(pairs: Sequence[Pair], folder: pathlib.Path) -> None:
    folder.mkdir(parents=True)
    count = -(-len(pairs) // _ON_A_SHEET)
    for sheet in range(count):
        stories = (x for i in range(sheet, len(pairs), count) for x in shown(i, pairs[i]))
        (folder / f"sheet-{sheet}.txt").write_text(INSTRUCTIONS + "".join(stories) + "\n")


def answered(pairs: Sequence[Pair], folder: pathlib.Path) -> Iterator[dict]:
    for path in sorted(folder.glob("sheet-*.jsonl")):
        for answer in map(json.loads, filter(str.strip, path.read_text().splitlines())):
            if answer["kind"] == "story":
                prompt, paragraphs = pairs[answer["id"]]
                kept = paragraphs[answer["first"] - 1 : answer["last"]]
                story = {"title": prompt, "story": "\n\n".join(map(" ".join, kept))}
                yield story | {name: answer[name] for name in ("characters", "outline")}


def write_corpus(stories: list[dict], folder: pathlib.Path) -> None:
    """A held-out story has about 300 words, and its prompt's other stories are left out."""

    def key(story: dict) -> bytes:
        return hashlib.sha256(title_key(story["title"]).encode()).digest()

    fitting = {key(x): x for x in stories if count_words(x["story"]) in _HELD_OUT_WORDS}
    drawn = (fitting[x] for x in sorted(fitting))
    splits = {name: [*itertools.islice(drawn, count)] for name, count in _HELD_OUT.items()}
    held = {key(story) for split in splits.values() for story in split}
    rest = (story for story in stories if key(story) not in held)
    splits["train"] = sorted(rest, key=lambda x: count_words(x["story"]))[:_TRAINED]
    for name, split in splits.items():
        with (folder / f"{name}.jsonl").open("x") as file:
            file.writelines(json.dumps(story) + "\n" for story in split)
        words = [count_words(story["story"]) for story in split]
        print(f"{name}: {len(split)} stories, {sum(words):,} words, the longest {max(words)}")


def main(argv: list[str]) -> None:
    if argv[1:] not in (["sheets"], ["corpus"]):
        raise app.UsageError("name a step: sheets or corpus.")
    pairs, folder = shortest(PAIRS.value), pathlib.Path(OUT.value)
    if argv[1] == "sheets":
        write_sheets(pairs, folder)
    else:
        write_corpus([*answered(pairs, folder)], folder)


if __name__ == "__main__":
    app.run(main)
