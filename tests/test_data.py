import csv
import gzip
import io
import json

import numpy as np
import pytest

from storyvae.data.corpus import Corpus, Split, stories_of_step
from storyvae.data.readers import read_stories, read_titles
from storyvae.text.tokens import tokenize
from tests.helpers import DEMO, pad, random_stories, snapshot

TEXT = DEMO.read_text()
TABLE = list(csv.reader(TEXT.splitlines()))
HEADER = TEXT.splitlines()[0]


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def contents(path):
    return [[row.id, row.title, *row.sentences] for row in read_stories(str(path))]


def fingerprint(folder):
    return json.loads((folder / "corpus.json").read_text())["fingerprint"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + saved(TABLE),
        saved(TABLE, delimiter=";"),
        saved(TABLE, delimiter="\t", lineterminator="\r"),
        saved([["My stories, 2026"], [], *TABLE[:9], [""] * 7, [], *TABLE[9:], []]),
        saved([["Story ID", " Title", *(f"Sentence_{i}" for i in range(1, 6))], *TABLE[1:]]),
        saved([[*row[::-1], "note"] for row in TABLE]),
        saved([["", *row, ""] for row in TABLE]),
        saved([*TABLE[:9], TABLE[0], *TABLE[9:]]),
    ],
    ids=["bom", "semicolons", "tabs", "heading", "names", "order", "margins", "joined"],
)
def test_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert contents(tmp_path / "t.csv") == TABLE[1:]


def test_titles_from_a_list_or_a_table(tmp_path):
    (tmp_path / "t.txt").write_bytes("\ufeffOne, two\r\n\r\n  Three \r\n".encode())
    (tmp_path / "t.CSV").write_text('Title\n"One, two"\n\nThree\n')
    (tmp_path / "column.txt").write_text("Title\nOne, two\nThree\n")
    (tmp_path / "t.json").write_text('["One, two", "Three"]')
    for name in ("t.txt", "t.CSV", "column.txt", "t.json"):
        assert [row[:2] for row in read_titles(str(tmp_path / name))] == [
            ("1", "One, two"),
            ("2", "Three"),
        ]


def test_the_split_is_80_10_10_seeded_and_keeps_every_story(data, cli, tmp_path):
    corpus = Corpus.open(str(data))
    lines = corpus.train.padded(np.arange(40), corpus.train.shape, len(corpus.vocabulary))
    train = [
        [[word.lower() for word in corpus.vocabulary.decode(line)] for line in story]
        for story in lines
    ]
    held_out = contents(data / "valid.csv") + contents(data / "test.csv")
    assert (corpus.train.size, corpus.valid.size, len(held_out)) == (40, 5, 10)
    assert train == [
        [tokenize(cell) for cell in row[1:]] for row in TABLE[1:] if row not in held_out
    ]

    out = cli("prepare", f"--train={DEMO}", f"--out={tmp_path / 'other'}", "--seed=1")
    assert fingerprint(data) != fingerprint(tmp_path / "other") in out


def test_gzipped_tokenised_and_several_files_give_the_same_corpus(data, cli, tmp_path):
    tokenised = [[row[0], *(" ".join(tokenize(cell)) for cell in row[1:])] for row in TABLE[21:]]
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(saved(TABLE[:21]).encode()))
    (tmp_path / "b.csv").write_bytes(saved([TABLE[0], *tokenised]).encode())
    cli(
        "prepare",
        f"--train={tmp_path / 'a.csv.gz'},{tmp_path / 'b.csv'}",
        f"--out={tmp_path / 'out'}",
    )
    assert fingerprint(tmp_path / "out") == fingerprint(data)


def test_given_splits_are_kept_and_cells_stay_text(cli, tmp_path):
    (tmp_path / "v.csv").write_bytes(f"{HEADER}\nv,=Caf\u00e9,a,b,c,d,e\n".encode("cp1252"))
    cli(
        "prepare",
        f"--train={DEMO}",
        f"--valid={tmp_path / 'v.csv'}",
        f"--out={tmp_path / 'out'}",
        "--encoding=cp1252",
    )
    assert Corpus.open(str(tmp_path / "out")).train.size == 50
    assert '" =Caf\u00e9"' in (tmp_path / "out" / "valid.csv").read_text()
    assert contents(tmp_path / "out" / "valid.csv") == [["v", "=Caf\u00e9", *"abcde"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "holds no stories"),
        (HEADER.encode(), "holds no stories"),
        (TEXT.replace("sentence3", "third").encode(), "has no column sentence3"),
        (b"title,story\n,It rained.\n,It snowed.", "has no title in its rows"),
        (b"Story\nIt rained.", "--title_column=first_sentence"),
        (b"title,body\nRain,It rained.", "--story_column"),
        (TEXT.replace("It was Sunday.", "so " * 129).encode(), "over the limit of 128 tokens"),
        (TEXT.replace("It was Sunday.", "Alas, Sunday.").encode(), "line 25 has more cells"),
        (TEXT.replace("It was Sunday.", '"It was').encode(), "line 25 is not valid CSV"),
        (TEXT.replace("cafe", "caf\u00e9").encode("cp1252"), "--encoding"),
        (TEXT.encode("utf-16-le"), "--encoding"),
        (saved(TABLE[:3]).encode(), "too few to split"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_prepare_refuses_and_leaves_nothing(refused, tmp_path, content, message):
    if content is not None:
        (tmp_path / "in.csv").write_bytes(content)
    assert message in refused(
        "prepare", f"--train={tmp_path / 'in.csv'}", f"--out={tmp_path / 'out'}"
    )
    assert {path.name for path in tmp_path.iterdir()} <= {"in.csv"}


def test_a_tilde_is_home_and_ids_of_several_files_stay_apart(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.csv").write_text(saved(row[1:] for row in TABLE[:3]))
    cli("prepare", "--train=~/a.csv", "--test=~/a.csv,~/a.csv", "--out=~/out")
    assert len({row[0] for row in contents(tmp_path / "out" / "test.csv")}) == 4


def test_prepare_overwrites_nothing(refused, data):
    before = snapshot(data)
    assert "already exists" in refused("prepare", f"--train={DEMO}", f"--out={data}", "--seed=1")
    assert snapshot(data) == before


def test_batches_hold_every_token_and_rare_words_become_unk():
    stories = random_stories(0, [6, 2, 4])
    expected = pad([stories[2], stories[0], [], stories[1]])
    found = Split.pack(stories).padded(np.array([2, 0, 3, 1]), (6, 7), vocab_size=20)
    np.testing.assert_array_equal(found, np.where(expected < 20, expected, 1))


def test_each_epoch_holds_each_story_once_in_a_new_order():
    epochs = np.concatenate([stories_of_step(step, 6, 20, seed=0) for step in range(10)]).reshape(
        3, 20
    )
    assert (np.sort(epochs) == np.arange(20)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3
