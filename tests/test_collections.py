"""Chats, shards, Markdown, templates and title lines all give the same three stories."""

import csv
import json
import textwrap
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from storyvae.data.readers import read_stories, read_titles
from storyvae.errors import UserError
from tests.test_inputs import INPUTS, scores
from tests.test_readers import json_lines, notes, stored

KITE = INPUTS / "kite"
REFERENCES = f"--references={KITE / 'references.csv'}"
_, *PAIRS = csv.reader((KITE / "references.csv").read_text().splitlines())
TITLES = [title for title, _ in PAIRS]
CLEAN = sorted((title, text.replace(". ", ".|").split("|")) for title, text in PAIRS)
RECORDS = [{"title": title, "story": text} for title, text in PAIRS]
FIRST = {"title_column": "first_sentence"}


def found(path, **columns):
    rows = list(read_stories(str(path), **columns))
    assert len({row.id for row in rows}) == len(rows)
    return sorted((row.title, list(row.sentences)) for row in rows)


def each(form, between=""):
    return between.join(form.format(*pair, i) for i, pair in enumerate(PAIRS, 1))


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        *((name, flags) for name in ("headings.txt", "labelled.txt") for flags in ({}, FIRST)),
        ("stop-marks.jsonl", {"story_column": "completion"}),
        ("template.jsonl", {"title_column": "instruction"}),
        ("template.jsonl", FIRST),
        *((name, {}) for name in ("title-line", "extras", "markdown", "saved", "keyed.json")),
        *((name, {}) for name in ("shards", "shards:train", "shards/data/*.parquet")),
        *((name, {}) for name in ("paragraphs.jsonl", "chat.jsonl")),
    ],
)
def test_files_as_people_hold_them(name, columns):
    assert found(KITE / name, **columns) == CLEAN
    assert sorted(row.title for row in read_titles(str(KITE / name), **columns)) == sorted(TITLES)


def share_gpt(title, text):
    turns = [("human", title), ("gpt", text), ("human", "Thanks."), ("gpt", "Any time.")]
    return {"conversations": [{"from": who, "value": said} for who, said in turns]}


def turn(role, text):
    return [{"role": role, "content": [{"type": "text", "text": text}]}]


FILES = {
    "sharegpt.json": json.dumps([share_gpt(*pair) for pair in PAIRS]),
    "turns.jsonl": json_lines(
        {"prompt": turn("user", title), "completion": turn("assistant", text)}
        for title, text in PAIRS
    ),
    "columns.json": json.dumps({"title": TITLES, "story": [text for _, text in PAIRS]}),
    "plain.txt": each("{0}\n\n{1}\n", "\n"),
    "tight.txt": each("{0}\n{1}\n"),
    "underlined.txt": each("{0}\n=======\n{1}\n", "\n").replace(". ", ".\n\n* * *\n\n"),
    "wrapped.txt": "\n\n".join(f"{title}\n\n{textwrap.fill(text, 34)}" for title, text in PAIRS),
    "book.md": "# Tales\n\nFor Ann.\n\n" + each("## {0}\n\n### Morning\n\n{1}\n", "\n"),
    "bold.txt": each("**{2}. {0}**\n{1}\n", "---\n"),
    "stars.txt": each("**{0}**\n\n{1}\n", "\n"),
    "ruled.txt": each("---\nTitle: {0}\nAuthor: Ann\nStory: {1}\n"),
    "tokens.txt": each("# {0}\n{1}\n<|endoftext|>\n"),
    "marks.csv": "title,story\n" + each("{0},<|startoftext|>{1}<|endoftext|>\n"),
    "licensed.txt": "Free.\n*** START OF THE PROJECT GUTENBERG EBOOK TALES ***\n\n"
    + each("{0}\n\n{1}\n\n")
    + "*** END OF THE PROJECT GUTENBERG EBOOK TALES ***\nTerms.",
}


@pytest.mark.parametrize("name", FILES)
def test_other_files_of_the_same_kinds(tmp_path, name):
    assert found(written(tmp_path, {name: FILES[name]}) / name) == CLEAN


@pytest.mark.parametrize(
    "form", ["{0}\n{1}", "# {0}\n\n## One\n\n{1}", "---\ntitle: {0}\n---\n# {0}\n{1}"]
)
def test_a_title_in_a_file_beats_its_name(tmp_path, form):
    files = {f"{i}.txt": form.format(*pair) for i, pair in enumerate(PAIRS)}
    assert found(written(tmp_path, files)) == CLEAN


def test_a_numbered_title_may_end_in_a_stop_and_a_story_may_hold_a_list(tmp_path):
    text = "1. Rain\n\nIt fell. We hid.\n\n2. Busted!\n\nWe planned.\n\n1. Run.\n\nWe ran.\n"
    assert found(written(tmp_path, {"a.txt": text}) / "a.txt") == [
        ("Busted!", ["We planned.", "1. Run.", "We ran."]),
        ("Rain", ["It fell.", "We hid."]),
    ]


def test_single_stories(tmp_path):
    kite = [story for story in CLEAN if "Kite" in story[0]]
    text = PAIRS[0][1].replace("blue", "*blue*").replace("barn", "[barn](b.html)![A barn](b.png)")
    files = {"a.md": f"# {TITLES[0]}\n\n    {text}", "a.jsonl": json.dumps(share_gpt(*PAIRS[0]))}
    assert found(KITE / "gutenberg") == kite
    assert [found(written(tmp_path, files) / name) for name in files] == [kite, kite]


def test_what_few_stories_have_is_their_own(tmp_path):
    own = [
        {"title": "Rain", "story": "Rain\nIt fell."},
        {"title": "1. Wake up", "story": "Prompt: be brave.\nResponse: I was. END"},
    ]
    told = [{"title": f"Tale {i}", "story": f"Once upon a time, {i} fell. The End."} for i in "abc"]
    rows = read_stories(str(written(tmp_path, {"a.jsonl": json_lines(own + told)}) / "a.jsonl"))
    assert [(row.title, " ".join(row.sentences)) for row in rows] == [
        (record["title"], record["story"].replace("\n", " ")) for record in own + told
    ]


def test_prepare_counts_what_it_takes_off(cli, tmp_path):
    path = KITE / "stop-marks.jsonl"
    flags = f"--train={path}", f"--valid={path}", "--story_column=completion"
    cli("prepare", *flags, f"--out={tmp_path}")
    assert [len(story) for story in stored(tmp_path, "train")] == [4, 4, 4]
    assert notes(tmp_path) == {
        "stories had a mark such as END removed": 6,
        "titles had a mark such as 1. or -> removed": 6,
    }


def test_the_splits_of_a_folder_are_never_mixed(tmp_path):
    files = {f"data/train-{i}.jsonl": json.dumps(record) for i, record in enumerate(RECORDS)}
    written(tmp_path, files | {"data/test-0.jsonl": '{"title": "Rain", "story": "It fell."}'})
    assert found(f"{tmp_path}:train") == CLEAN
    assert found(f"{tmp_path}:test") == [("Rain", ["It fell."])]
    for path in (tmp_path, f"{tmp_path}:dev"):
        with pytest.raises(UserError, match=r"has the splits \['test', 'train'\]"):
            found(path)


def test_nanoseconds_in_other_columns_do_no_harm(tmp_path):
    times = pa.array([1, 2, 3], pa.timestamp("ns"))
    edits = pa.array([[{"at": 1}]] * 3, pa.list_(pa.struct([("at", pa.timestamp("ns"))])))
    table = pa.Table.from_pylist(RECORDS).append_column("at", times).append_column("edits", edits)
    pq.write_table(table, tmp_path / "a.parquet")
    assert found(tmp_path / "a.parquet") == CLEAN


def test_a_hidden_sheet_is_not_read(tmp_path, caplog):
    def sheet(rows):
        cell = '<c t="inlineStr"><is><t>{}</t></is></c>'.format
        cells = ("".join(map(cell, row)) for row in [("title", "story"), *rows])
        return (
            f"<worksheet><sheetData><row>{'</row><row>'.join(cells)}</row></sheetData></worksheet>"
        )

    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = (
        f'<Relationship Id="{{0}}" Type="{kind}/worksheet" Target="worksheets/{{0}}.xml"/>'.format
    )
    parts = {
        "xl/workbook.xml": '<workbook xmlns:r="r"><sheets><sheet name="Old" state="hidden" '
        'r:id="a"/><sheet name="New" r:id="b"/></sheets></workbook>',
        "_rels/.rels": f'<Relationships><Relationship Id="w" Type="{kind}/officeDocument" '
        'Target="xl/workbook.xml"/></Relationships>',
        "xl/_rels/workbook.xml.rels": f"<Relationships>{link('a')}{link('b')}</Relationships>",
        "xl/worksheets/a.xml": sheet([("Draft", "Not this.")]),
        "xl/worksheets/b.xml": sheet(PAIRS),
    }
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as book:
        for name, xml in parts.items():
            book.writestr(name, xml)
    assert (found(tmp_path / "a.xlsx"), caplog.text) == (CLEAN, "")


@pytest.mark.parametrize(
    "text",
    [
        (KITE / "word-list.txt").read_text(),
        (KITE / "bullets.txt").read_text(),
        *map(each, ("\u2022\t{0}\n", "{2}) **{0}**\n\n", "**{0}**\n", "{2}\t{0}\n", "{0}\n\n")),
    ],
)
def test_a_list_of_titles_loses_its_marks(tmp_path, text):
    path = written(tmp_path, {"a.txt": text}) / "a.txt"
    assert [row.title for row in read_titles(str(path))] == TITLES


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, ()) for name in ("echo.jsonl", "paragraphs.jsonl", "headings.txt", "chat.jsonl")),
        ("other-column.jsonl", ["--story_column=predict"]),
    ],
)
def test_a_systems_stories_are_scored_alone(cli, name, flags):
    result = scores(cli, KITE / name, REFERENCES, *flags)
    assert (result["stories"], result["bleu_4"]) == (3, 100)


def test_a_prompt_on_the_same_line_goes_unless_the_references_have_it(cli, tmp_path):
    written(tmp_path, {"a.txt": each("{0} {1}\n"), "b.txt": each("{0}|||{0} {1}\n")})
    for flag in (REFERENCES, f"--references={tmp_path / 'b.txt'}"):
        assert scores(cli, tmp_path / "a.txt", flag)["bleu_4"] == 100


def test_the_named_column_beats_a_usual_one(cli, tmp_path):
    records = ({"text": "Not this.", "predict": text} for _, text in PAIRS)
    path = written(tmp_path, {"a.jsonl": json_lines(records)}) / "a.jsonl"
    assert scores(cli, path, REFERENCES, "--story_column=predict")["bleu_4"] == 100


def test_a_list_of_samples_scores_as_a_row_for_each(cli, tmp_path):
    rows = [
        {"id": i, "story": text, "sample": sample}
        for i, line in enumerate((KITE / "samples.jsonl").read_text().splitlines(), 1)
        for sample, text in enumerate(json.loads(line)["story"])
    ]
    path = written(tmp_path, {"a.jsonl": json_lines(rows)}) / "a.jsonl"
    result = scores(cli, KITE / "samples.jsonl", REFERENCES)
    assert (result["stories"], result) == (6, scores(cli, path, REFERENCES))


@pytest.mark.parametrize("mark", [" 't", " ' t"])
def test_contractions_as_other_tokenisers_split_them(cli, tmp_path, mark):
    text = (KITE / "split-words.txt").read_text().replace(" 't", mark)
    flag = f"--references={KITE / 'split-words-references.csv'}"
    assert scores(cli, written(tmp_path, {"a.txt": text}) / "a.txt", flag)["bleu_4"] == 100
