"""Every layout gives the same stories, and `prepare` accounts for all that it leaves out."""

import contextlib
import csv
import itertools
import json
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st
from nltk.tokenize import NLTKWordTokenizer
from tensorboardX.record_writer import RecordWriter

from storyvae.data import builders, chunks, workers
from storyvae.data.corpus import Corpus
from storyvae.data.entries import Entry, Notes
from storyvae.data.holdout import hold_out
from storyvae.data.limits import checked_words, cut_lines
from storyvae.data.prepare import prepare
from storyvae.data.readers import read_stories, read_titles
from storyvae.errors import UserError
from storyvae.text.tokens import tokenize
from tests.helpers import DEMO, snapshot
from tests.test_data import TABLE, contents, fingerprint, saved

STORIES = [(row[1], row[2:]) for row in TABLE[1:]]
WHOLE = [(title, " ".join(sentences)) for title, sentences in STORIES]


def tokenised(text):
    return " ".join(NLTKWordTokenizer().tokenize(text))


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def tokens(stories):
    return [[tokenize(line) for line in (title, *sentences)] for title, sentences in stories]


def found(path, **columns):
    return tokens((row.title, row.sentences) for row in read_stories(str(path), **columns))


def stored(folder, split):
    """The lines of each story in a prepared split, as text."""
    corpus = Corpus.open(str(folder))
    ids, lines, stories = getattr(corpus, split)
    text = [" ".join(corpus.vocabulary.decode(ids[a:b])) for a, b in itertools.pairwise(lines)]
    return [text[a:b] for a, b in itertools.pairwise(stories)]


def notes(folder):
    record = json.loads((folder / "corpus.json").read_text())
    return {note["what"]: note["count"] for note in record["notes"]}


LAYOUTS = {
    "whole.csv": saved([("title", "story"), *WHOLE]),
    "whole.tsv": saved([("Story", "Prompt"), *(row[::-1] for row in WHOLE)], delimiter="\t"),
    "excel.csv": "\ufeff"
    + saved(
        [["Our stories", ""], ["", ""], ["TITLE", "STORY"]]
        + [[cell.replace("'", "\u2019") for cell in row] for row in WHOLE],
        delimiter=";",
    ),
    "export.csv": saved(
        [("row_id", "prompt", "story", "completion")]
        + [(i, f"[ WP ] {t}\n", " \n \n ".join(s), "") for i, (t, s) in enumerate(STORIES)]
    ),
    "whole.jsonl": json_lines({"prompt": title, "text": story} for title, story in WHOLE),
    "split.jsonl": json_lines({"sentences": s, "Title": t} for t, s in STORIES),
    "plan_and_write.txt": "".join(
        f"{t.lower()} <EOT> a\t#\tb <EOL> "
        + "".join(f" </s> {tokenised(x).lower()}" for x in s)
        + "\n"
        for t, s in STORIES
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_stories_and_titles(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(LAYOUTS[name].encode())
    assert found(path) == tokens(STORIES)
    assert [row[:2] for row in read_titles(str(path))] == [r[:2] for r in read_stories(str(path))]


def test_flags_name_other_columns(data, cli, refused, tmp_path):
    (tmp_path / "a.csv").write_text(saved([("Name", "Body Text", "title"), *WHOLE]))
    command = "prepare", f"--train={tmp_path / 'a.csv'}", f"--out={tmp_path / 'out'}"
    assert "one of: Name, Body Text" in refused(*command, "--title_column=heading")
    cli(*command, "--title_column=name", "--story_column=Body Text")
    assert fingerprint(tmp_path / "out") == fingerprint(data)


def test_untitled_stories_can_take_their_opening_as_the_title(tmp_path):
    (tmp_path / "a.csv").write_text(saved([["Story"], *([story] for _, story in WHOLE)]))
    header = ["InputStoryid", *(f"InputSentence{i}" for i in range(1, 5))]
    header += ["RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2", "AnswerRightEnding"]
    cloze = [header] + [
        [i, *s[:4], *(["No.", s[4], 2] if i % 2 else [s[4], "No.", 1])]
        for i, (_, s) in enumerate(STORIES)
    ]
    (tmp_path / "b.tsv").write_text(saved(cloze, delimiter="\t"))
    for path in (tmp_path / "a.csv", tmp_path / "b.tsv"):
        assert found(path, title_column="first_sentence") == tokens(
            (s[0], s[1:]) for _, s in STORIES
        )
        titles = read_titles(str(path), title_column="first_sentence")
        assert [row.title for row in titles] == [s[0] for _, s in STORIES]
    (tmp_path / "b.tsv").write_text(saved((row[:-1] for row in cloze), delimiter="\t"))
    with pytest.raises(UserError, match="both endings and the answer"):
        found(tmp_path / "b.tsv", title_column="first_sentence")


class Tales(tfds.core.GeneratorBasedBuilder):
    """A dataset of someone else's making."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        text = tfds.features.Text
        features = {"id": np.int64, "title": text(), "sentences": tfds.features.Sequence(text())}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(0, 40), "dev": self._generate_examples(40, 50)}

    def _generate_examples(self, start, stop):
        for i in range(start, stop):
            yield i, {"id": i, "title": STORIES[i][0], "sentences": STORIES[i][1]}


@pytest.mark.parametrize("file_format", ["array_record", "parquet", "tfrecord"])
def test_a_built_tfds_dataset(tmp_path, file_format):
    built_as = "array_record" if file_format == "tfrecord" else file_format
    builder = Tales(data_dir=tmp_path, file_format=built_as)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    folder = tmp_path / "tales" / "1.0.0"
    if file_format == "tfrecord":  # TFDS writes these only with TensorFlow.
        writer = RecordWriter(str(folder / "tales-dev.tfrecord-00000-of-00001"))
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        for record in builder.as_data_source("dev", deserialize_method=raw):
            writer.write(record)
        writer.close()
        info = folder / "dataset_info.json"
        info.write_text(info.read_text().replace("array_record", "tfrecord"))

    rows = {row.id: (row.title, list(row.sentences)) for row in read_stories(f"{folder}:dev")}
    assert rows == {str(i): STORIES[i] for i in range(40, 50)}
    with pytest.raises(UserError, match="has the splits train, dev"):
        found(folder)
    (shard,) = folder.glob(f"tales-dev.{file_format}*")
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UserError, match="not a whole TFDS dataset"):
        found(f"{folder}:dev")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"title": "A", "story": "B."}\n[1]', "line 2 is not a story"),
        ("a.jsonl", '{"title": "A", "story": "B."}\n{"title": "A"}', "line 2 has no story column"),
        ("a.jsonl", '{"title": ["A"], "story": "B."}', "title is not text"),
        ("a.jsonl", '{"title": "A", "story": "\\ud83d"}', "broken character"),
        ("a.txt", "a <EOT> b <EOL> </s> c .\nd", "line 2 has no <EOT>"),
        ("a.txt", "a <EOT>\nb <EOT>", "has no story in its rows"),
        ("a.xls", "PK", "save it as CSV"),
        ("a.csv", f"title,story\n{'so ' * 129},B.", "--cut to keep its first 64"),
        ("a.csv", f"title,story\nA,B too. {'so ' * 129}", "line 2: sentence 2 is over the limit"),
        ("a.csv", f"title,story\nA,{'Go on. ' * 334}", "1,000 tokens; shorten it, or pass --cut"),
        (
            "a.csv",
            "title,story\n" + "A,B.\n" * 600 + f"A,{'word ' * 10**6}",
            "line 602: sentence 1",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_come_before_any_building(refused, tmp_path, monkeypatch, name, text, message):
    monkeypatch.delattr(builders.Stories, "build")
    (tmp_path / name).write_text(text)
    assert message in refused("prepare", f"--train={tmp_path / name}", f"--out={tmp_path / 'out'}")


def test_what_is_skipped_cut_or_shared_is_counted(cli, tmp_path):
    numbers = [f"w{i}" for i in range(150)]
    train = [
        ["Spring term"],
        ["title", "sentence1", "sentence2", "sentence3", "author"],
        ["Rain", "It rained.", "", "We hid.", "Ann"],
        [],
        ["", "No title."],
        ["No story"],
        ["Nor here", "\u200b"],
        [" ".join(numbers[:70]), " ".join(numbers)],
        ["Long", *["so " * 400] * 3],
    ]
    valid = [
        ["title", "story"],
        ["Wet", "it rained . we hid ."],
        ["RAIN!", "We swam"],
        ["Rain", "It"],
    ]
    (tmp_path / "t.csv").write_text(saved(train))
    (tmp_path / "v.csv").write_text(saved(valid))
    out = tmp_path / "out"
    files = f"--train={tmp_path / 't.csv'}", f"--valid={tmp_path / 'v.csv'}"
    printed = cli("prepare", *files, f"--out={out}", "--cut")
    assert notes(out) == {
        "lines above the header skipped": 1,
        "empty sentences skipped": 1,
        "cells of the column 'author' not read": 1,
        "blank rows skipped": 1,
        "rows skipped for having no title": 1,
        "rows skipped for having no story": 2,
        "titles cut to 64 tokens": 1,
        "sentences broken into lines of 64 tokens": 4,
        "stories cut to 1,000 tokens": 1,
    }
    assert f"2 rows skipped for having no story (first: {tmp_path / 't.csv'}, line 6)" in printed
    assert "valid, 1 are also in train, and 2 have a title that is" in printed
    assert f"{3 / 13:.2%}" in printed  # Wet, ! and swam.
    _, broken, long = stored(out, "train")
    assert [line.split() for line in broken] == [
        numbers[:64],
        numbers[:64],
        numbers[64:128],
        numbers[128:],
    ]
    assert len(" ".join(long[1:]).split()) == 800 + 3 * 64


@given(
    st.lists(
        st.sampled_from(["so ", "a,b " * 40, "*" * 150, "x" * 2500, "\u200b", ". A"]), max_size=5
    )
)
def test_cutting_keeps_the_text_and_gives_lines_that_pass_the_limits(parts):
    story = "Go " + "".join(parts)
    lines = cut_lines(Entry.of("1", "Title", story, ""), Notes())[0][1:]
    kept = "".join(word for line in lines for word in line.words)
    assert kept == story.replace(" ", "").replace("\u200b", "")
    assert all(checked_words(text, "") == words and len(words) <= 64 for text, words, _ in lines)


def test_held_out_stories_of_any_length_read_back_the_same(cli, tmp_path):
    stories = [["One."], ["Two. Of them", "=1+1", 'He said "so".'], [f"s{i}" for i in range(1000)]]
    path = tmp_path / "a.jsonl"
    path.write_text(json_lines({"title": "T", "sentences": story} for story in stories))
    cli("prepare", f"--train={path}", f"--valid={path}", f"--out={tmp_path / 'out'}")
    assert [row[2:] for row in contents(tmp_path / "out" / "valid.csv")] == stories
    assert [len(story) for story in stored(tmp_path / "out", "valid")] == [2, 4, 1001]
    with open(tmp_path / "out" / "valid.csv", newline="") as file:
        assert next(csv.reader(file))[-1] == "sentence1000"


def test_a_seeded_split_keeps_each_prompt_in_one_part(cli, tmp_path):
    forms = "[ WP ] Do n't open door {} .", "Don't open door {}.", "DON'T OPEN DOOR {} [EU]"
    rows = [(form.format(i), f"Story{i}.") for form in forms for i in range(20)]
    (tmp_path / "a.csv").write_text(saved([("prompt", "story"), *rows]))
    cli("prepare", f"--train={tmp_path / 'a.csv'}", f"--out={tmp_path / 'out'}")
    for name in ("valid.csv", "test.csv"):
        stories = [row[2] for row in contents(tmp_path / "out" / name)]
        assert [stories.count(story) for story in stories] == [3] * 6


@given(st.lists(st.sampled_from("aaaaaabcd")).map(lambda keys: [*keys, *"abc"]), st.integers(0, 9))
def test_no_split_is_empty_however_uneven_the_prompts(keys, seed):
    parts = hold_out(keys, ["valid", "test"], seed).values()
    assert all(parts)
    assert sorted(itertools.chain(*parts)) == list(range(len(keys)))
    assert sum(len({keys[i] for i in part}) for part in parts) == len(set(keys))


def test_workers_chunks_and_shards_change_no_byte(data, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 2)
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(builders, "_SHARD", 7)
    prepare({"train": [str(DEMO)]}, str(tmp_path / "out"))
    assert snapshot(tmp_path / "out") == snapshot(data)
    assert fingerprint(data) == "1b75983dd2ec8b02"  # Workdirs record it, so it may never change.


def test_workers_keep_order_and_read_only_a_little_ahead(monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 2)
    jobs = itertools.count()
    with contextlib.closing(workers.parallel_map(abs, jobs)) as results:
        assert list(itertools.islice(results, 40)) == list(range(40))
        time.sleep(0.2)  # Workers that were free to run ahead would do so.
        assert next(jobs) < 60
    with pytest.raises(UserError, match="a worker process was killed"):
        list(workers.parallel_map(os._exit, [1] * 4))


def test_workers_die_with_their_parent():
    program = (
        "import os, time; from storyvae.data import workers; workers.cores = lambda: 2\n"
        "def work(_): os.write(1, b'%d\\n' % os.getpid()); time.sleep(600)\n"
        "list(workers.parallel_map(work, range(9)))"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        children = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.kill()
        try:
            parent.communicate(timeout=120)  # The pipe closes when its last writer has ended.
        except subprocess.TimeoutExpired:
            for child in children:
                child.kill()
            raise
