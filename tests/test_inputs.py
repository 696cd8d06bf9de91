"""Files as people in this field hold them. Each means the same to every command."""

import csv
import gzip
import json

import pytest

from storyvae.data.readers import read_stories, read_titles
from storyvae.errors import UserError
from tests.helpers import ROOT
from tests.test_data import fingerprint, saved
from tests.test_readers import json_lines, notes, stored

INPUTS = ROOT / "tests" / "inputs"
REFERENCES = f"--references={INPUTS / 'refs.csv'}"
_, *ROWS = csv.reader((INPUTS / "refs.csv").read_text().splitlines())
TITLES, TEXTS = [row[1] for row in ROWS], [row[2] for row in ROWS]
SENTENCES = [text.replace(". ", ".|").split("|") for text in TEXTS]
PAIRS = list(zip(TITLES, TEXTS, strict=True))
RECORDS = [{"title": title, "story": text} for title, text in PAIRS]

# Layouts that tests/inputs has no file of.
WRITTEN = {
    "tabs.txt": "".join(f"{title}\t{text}\n" for title, text in PAIRS),
    "pretty.txt": json.dumps(RECORDS, indent=2),
    "wrapper.json": json.dumps({"version": "1.0", "data": RECORDS}),
    "columns.json": json.dumps({"title": dict(enumerate(TITLES)), "story": dict(enumerate(TEXTS))}),
    "numpy.csv": saved(
        [("title", "story")]
        + [
            (t, "[" + "\n ".join(map(repr, s)) + "]")
            for t, s in zip(TITLES, SENTENCES, strict=True)
        ]
    ),
    "quoted.tsv": saved(
        [("title", "story"), *((title, text.replace(". ", ".\n")) for title, text in PAIRS)],
        delimiter="\t",
    ),
    "strings.json": json.dumps(TEXTS),
    "lines.txt": "\n\n".join(TEXTS),
    "rules.txt": "\n------\n".join("\n\n".join(story) for story in SENTENCES),
    "blanks.txt": "\n\n".join("\n".join(story) for story in SENTENCES),
    "alone.target": "\n".join(TEXTS),
}
TITLED = (
    *("json-array.json", "binary.parquet", "binary.xlsx", "list-cell.csv", "one-a-line.txt"),
    *("pair.source", "pair.target", "titles.txt", "no-id.jsonl", *list(WRITTEN)[:6]),
)
UNTITLED = "json-lists.json", "separators.txt", *list(WRITTEN)[6:]


@pytest.fixture
def path(name, tmp_path):
    if name not in WRITTEN:
        return str(INPUTS / name)
    (tmp_path / name).write_text(WRITTEN[name])
    return str(tmp_path / name)


def scores(cli, path, *flags):
    return json.loads(cli("evaluate", f"--stories={path}", *(flags or [REFERENCES]), "--json"))


@pytest.mark.parametrize("name", TITLED)
def test_titled_layouts(cli, path, caplog):
    rows = [(row.id, row.title, list(row.sentences)) for row in read_stories(path)]
    assert rows == list(zip("123", TITLES, SENTENCES, strict=True))
    assert [row.title for row in read_titles(path)] == TITLES
    assert scores(cli, path)["bleu_4"] == 100
    assert (
        ("from " + path + ", sheet Stories, row 4" in caplog.text)
        if "xlsx" in path
        else not caplog.text
    )


@pytest.mark.parametrize("name", UNTITLED)
def test_untitled_layouts(cli, path):
    rows = read_stories(path, title_column="first_sentence")
    assert [[row.title, *row.sentences] for row in rows] == SENTENCES
    assert scores(cli, path)["bleu_4"] == 100
    own = f"--references={path}", "--title_column=first_sentence"
    assert scores(cli, path, *own)["bleu_4"] == 100
    if not path.endswith("target"):
        with pytest.raises(UserError, match="--title_column=first_sentence"):
            list(read_stories(path))


def test_a_folder_is_titled_by_its_names_and_matched_by_them(cli):
    rows = read_stories(str(INPUTS / "folder"))
    assert [(row.title, " ".join(row.sentences)) for row in rows] == sorted(
        (title.lower(), text) for title, text in PAIRS
    )
    assert scores(cli, INPUTS / "folder")["bleu_4"] == 100


def test_binary_layouts_prepare_as_their_table_does(cli, tmp_path):
    for name in ("refs.csv", "binary.parquet", "binary.xlsx"):
        flags = f"--train={INPUTS / name}", f"--valid={INPUTS / name}"
        cli("prepare", *flags, f"--out={tmp_path / name}")
        assert fingerprint(tmp_path / name) == fingerprint(tmp_path / "refs.csv")
    assert notes(tmp_path / name) == {"lines above the header skipped": 2}


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("wrapped.csv", [2, 2]),
        ("tsv-quotes.tsv", [2, 2, 2, 2]),
        ("speaker.csv", [3]),
        ("single-quotes.csv", [2]),
        ("early-split.csv", [2]),
        ("no-space.csv", [3]),
        ("bare-lines.csv", [3]),
    ],
)
def test_counts_of_sentences(path, counts):
    assert [len(row.sentences) for row in read_stories(path)] == counts


def test_nan_is_a_missing_value(cli, tmp_path):
    path = INPUTS / "nan.jsonl"
    cli("prepare", f"--train={path}", f"--valid={INPUTS / 'refs.csv'}", f"--out={tmp_path}")
    assert [story[0] for story in stored(tmp_path, "train")] == ["moth"]
    assert notes(tmp_path) == {f"rows skipped for having no {x}": 1 for x in ("title", "story")}


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("markup.csv", "line 2 is the first with an escape sequence"),
        ("hypotheses.txt", "line 1 is the first with a numbered field ('H-2"),
        ("undecoded.txt", "line 1 is the first with a subword mark"),
        ("unk.txt", "line 1 is the first with a control token"),
    ],
)
def test_markup_is_named_once(cli, path, warning, caplog):
    assert scores(cli, path)["bleu_4"] < 100
    assert caplog.text.count(warning) == 1


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ('See <a href="x">this</a>.', "HTML tag"),
        ("It ended.<br />", "HTML tag"),
        ("[CLS] It ended.", "control token"),
        ("It began.\n## Two\nIt ended.", "Markdown heading"),
        ("Tom &amp; Ann.", "HTML entity"),
        ("It sna ##pped.", "subword"),
        ("\u2581It \u2581end ed.", "subword"),
        ("It didn\u00e2\u20ac\u2122t.", "wrong encoding"),
        ("\x1b[32mIt ended.", "control character"),
        ("7\nIt ended.", "numbered field"),
        ("It ended.|||0.5", "separator"),
        ("1984 was < 1985, & Tom's #1 fan paid $5 @ 6:30 [sic].\n\tA new paragraph.", None),
    ],
)
def test_kinds_of_markup(tmp_path, caplog, text, kind):
    (tmp_path / "a.jsonl").write_text(json_lines([RECORDS[0], {"title": "1984", "story": text}]))
    list(read_stories(str(tmp_path / "a.jsonl")))
    assert (kind in caplog.text and "line 2" in caplog.text) if kind else not caplog.text


def test_a_sentence_a_row_is_named(caplog):
    assert len(list(read_stories(str(INPUTS / "row-a-sentence.csv")))) == 9
    assert "line 3 repeats the title above it" in caplog.text


def test_unk_is_one_token(cli):
    found = scores(cli, INPUTS / "unk.txt")
    assert found["length"] == found["reference_length"]


def test_stories_without_ids_are_matched_by_title_unless_that_is_ambiguous(cli, refused, tmp_path):
    path, references = tmp_path / "s.jsonl", tmp_path / "r.jsonl"
    path.write_text(json_lines(RECORDS[:0:-1]))
    found = scores(cli, path)
    assert (found["stories"], found["bleu_4"]) == (2, 100)
    references.write_text(json_lines(RECORDS * 2))
    line = refused("evaluate", f"--stories={path}", f"--references={references}")
    assert "line 1: 2 stories of" in line


def test_an_edited_story_counts_for_every_command(cli, tmp_path, caplog):
    path = tmp_path / "s.jsonl"
    own = {"sentences": ["Before."], "version": 1, "written_by": {"seed": 0}}
    path.write_text(json_lines(record | own for record in RECORDS))
    assert [list(row.sentences) for row in read_stories(str(path))] == SENTENCES
    assert (scores(cli, path)["bleu_4"], caplog.text) == (100, "")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt.gz", lambda: gzip.compress(b"a" * 2**20) * 3072, "over the limit of 16,777,216"),
        ("a.txt.gz", lambda: gzip.compress(b"a" * 2**20 + b"\n") * 3072, "limit of 1,000,000"),
        ("a.txt", lambda: b"Go on. " * 150_000, "over the limit of 1,000,000"),
        ("a.jsonl", lambda: b'{"story": ' + b"[" * 100_000, "is nested past"),
        ("a.json", lambda: b'[\n{"story": "A."},\n{"story" "B."}]', "line 3 is not valid JSON"),
        ("a.parquet", lambda: (INPUTS / "binary.parquet").read_bytes()[:-9], "not a whole Parquet"),
        ("a.xlsx", lambda: (INPUTS / "binary.xlsx").read_bytes()[:-99], "not a whole Excel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_huge_and_broken_files_are_refused(refused, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content())
    assert message in refused("evaluate", f"--stories={tmp_path / name}", REFERENCES)
