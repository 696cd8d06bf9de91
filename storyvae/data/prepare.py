"""From files of stories to a prepared folder: survey, split, build, tokenise and pack."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from etils import epath
from tqdm import tqdm

from storyvae.data.checksums import checksums
from storyvae.data.chunks import Chunk, chunks_of, tokenize_chunk
from storyvae.data.entries import Entry, Notes, ReadOptions, has_words, title_key
from storyvae.data.holdout import hold_out
from storyvae.data.limits import checked_lines, looks_too_long
from storyvae.data.packing import Numbering, SplitWriter
from storyvae.data.readers import read_entries
from storyvae.data.textfiles import FAIRSEQ_NAME, without_partners
from storyvae.data.workers import parallel_map
from storyvae.errors import UserError
from storyvae.storage import files
from storyvae.storage.records import write_record, write_vocabulary
from storyvae.text.vocabulary import SPECIALS, Vocabulary, WordCounts

SPLITS = ("train", "valid", "test")
_CHECKED_IN_FULL = 500  # Stories that the quick pass tokenises.

Item = TypeVar("Item")


class _Survey(NamedTuple):
    """What a quick pass learns of one flag's files. A bad file is refused during it."""

    keys: list[str]  # Of each story's title.
    ids_repeat: bool
    is_split: bool


class _Part(NamedTuple):
    """A split, as places among the stories of one flag's files."""

    source: str
    places: Sequence[int]


def prepare(
    sources: Mapping[str, Sequence[str]],
    out: str,
    seed: int = 0,
    encoding: str = "utf-8",
    *,
    title_column: str | None = None,
    story_column: str | None = None,
    cut: bool = False,
) -> dict[str, Any]:
    """Writes the folder `out`, and returns what its corpus.json records."""
    reading = ReadOptions(encoding, title_column, story_column)
    cut = cut or _is_writingprompts(sources)
    with files.new_folder(out) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        surveys = {name: _survey(name, paths, reading, cut) for name, paths in sources.items()}
        parts = _parts(surveys, seed)
        dataset = _build(sources, surveys, reading, scratch)
        total = sum(len(part.places) for part in parts.values())
        chunks = (
            chunk
            for name, part in parts.items()
            for chunk in chunks_of(name, dataset.entries(part.source, part.places))
        )
        writers = {name: SplitWriter(name, folder, epath.Path(scratch)) for name in parts}
        vocabulary, splits = _pack(chunks, total, writers, folder, cut, reading.notes)

        titles = {name: [surveys[s].keys[i] for i in places] for name, (s, places) in parts.items()}
        record = {
            "fingerprint": hashlib.sha256(json.dumps(splits).encode()).hexdigest()[:16],
            "split_seed": None if "valid" in sources else seed,
            "words": len(vocabulary) - len(SPECIALS),
            "splits": splits,
            "most_sentences": {name: writer.most_sentences for name, writer in writers.items()},
            "shared_stories": _shared({name: writer.digests for name, writer in writers.items()}),
            "shared_titles": _shared(titles),
            "notes": [
                {"what": what, "count": count, "first": where}
                for what, (count, where) in reading.notes.items()
            ],
        }
        stored: dict[str, Any] = {"has_text": True, "has_briefs": True}
        stored["checksums"] = checksums(folder, vocabulary, has_briefs=True)
        write_record(folder / "corpus.json", "corpus", **record, **stored)
    return record


def _is_writingprompts(sources: Mapping[str, Sequence[str]]) -> bool:
    return any(FAIRSEQ_NAME.search(path) for paths in sources.values() for path in paths)


def _progress(items: Iterable[Item] | None, what: str, total: int | None = None) -> "tqdm[Item]":
    return tqdm(items, what, total, leave=False, unit=" stories", disable=None)


def _usable(paths: Sequence[str], reading: ReadOptions) -> Iterator[Entry]:
    """The stories that have both a title and a text."""
    for path in without_partners(paths):
        usable, lack = False, ""
        for entry in read_entries(path, reading):
            if has_words(entry.title) and entry.has_story():
                usable = True
                yield entry
            else:
                lack = "story" if has_words(entry.title) else "title"
                reading.notes.add(f"rows skipped for having no {lack}", entry.where)
        if not usable:
            raise UserError(
                f"{path} has no {lack} in its rows; give a file with titles and stories."
            )


def _survey(name: str, paths: Sequence[str], reading: ReadOptions, cut: bool) -> _Survey:
    keys: list[str] = []
    ids, is_split = set(), True
    for entry in _progress(_usable(paths, reading), f"Checking {name}"):
        if not cut and (len(keys) < _CHECKED_IN_FULL or looks_too_long(entry)):
            checked_lines(entry)  # The workers check every story, but only after the build.
        keys.append(title_key(entry.title))
        ids.add(entry.id)
        is_split &= entry.is_split
    return _Survey(keys, len(ids) < len(keys), is_split)


def _parts(surveys: Mapping[str, _Survey], seed: int) -> dict[str, _Part]:
    """Without a validation file, takes a tenth of training for each missing split."""
    parts = {name: _Part(name, range(len(survey.keys))) for name, survey in surveys.items()}
    if "valid" not in parts:
        held = hold_out(surveys["train"].keys, [name for name in SPLITS if name not in parts], seed)
        parts |= {name: _Part("train", places) for name, places in held.items()}
    return {name: parts[name] for name in SPLITS if name in parts}


def _build(
    sources: Mapping[str, Sequence[str]],
    surveys: Mapping[str, _Survey],
    reading: ReadOptions,
    folder: str,
) -> Any:
    """Reads the files again, into a TFDS dataset from which any story can be fetched."""
    from storyvae.data import builders  # Only now, so that refusals do not wait for TFDS.

    def entries(name: str) -> Iterator[Entry]:
        found = _usable(sources[name], dataclasses.replace(reading, notes=Notes()))
        for i, entry in enumerate(_progress(found, f"Building {name}", len(surveys[name].keys)), 1):
            # Ids repeat when several files each number their rows. Then each gains its position.
            yield entry._replace(id=f"{entry.id}#{i}") if surveys[name].ids_repeat else entry

    builder = builders.Stories
    if _is_writingprompts(sources):
        builder = builders.WritingPrompts
    elif all(survey.is_split for survey in surveys.values()):
        builder = builders.RocStories
    splits = {name: (len(survey.keys), entries(name)) for name, survey in surveys.items()}
    dataset = builder(splits=splits, data_dir=folder)
    dataset.build()
    return dataset


def _pack(
    chunks: Iterable[Chunk],
    total: int,
    writers: Mapping[str, SplitWriter],
    folder: epath.Path,
    cut: bool,
    notes: Notes,
) -> tuple[Vocabulary, dict[str, Any]]:
    """Tokenises on every core, and writes the vocabulary and the splits."""
    counts, numbering = WordCounts.of(), Numbering()
    results = parallel_map(functools.partial(tokenize_chunk, cut=cut), chunks)
    with _progress(None, "Tokenising", total) as progress, contextlib.closing(results):
        for result in results:
            writers[result.split].add(result, numbering)
            counts.add(result.counts)
            notes.merge(result.notes)
            progress.update(len(result.story_lengths))
    vocabulary = Vocabulary.from_counts(counts)
    write_vocabulary(folder, vocabulary)
    final_ids = numbering.final_ids(vocabulary)
    return vocabulary, {name: writer.save(final_ids) for name, writer in writers.items()}


def _shared(splits: Mapping[str, Sequence[Item]]) -> dict[str, int]:
    """For each split after the first, how many of its items an earlier split has too."""
    seen: set[Item] = set()
    shared = {}
    for name, items in splits.items():
        if seen:
            shared[name] = sum(item in seen for item in items)
        seen.update(items)
    return shared
