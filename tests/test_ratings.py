"""Sheets for raters, filled in here by rule, and read back."""

import csv
import json
import re

import pytest

from storyvae.data.readers import read_stories
from storyvae.errors import UserError
from storyvae.evaluation.ratings import story_scores
from storyvae.text.tokens import tokenize
from tests.helpers import DEMO, snapshot

ROWS = list(read_stories(str(DEMO)))


@pytest.fixture
def sheets(cli, tmp_path):
    """Makes sheets for whole stories, their first sentences as tokens, and a formula."""
    texts = {
        "whole": [" ".join(row.sentences) for row in ROWS],
        "first": [" ".join(tokenize(row.sentences[0])) for row in ROWS],
        "formula": ["=1+1"] * len(ROWS),
    }
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines))
    systems = ",".join(str(tmp_path / name) for name in texts)

    def make(*flags, out="sheets"):
        common = f"--systems={systems}", f"--references={DEMO}", "--titles=12", "--raters=3"
        cli("sheets", *common, f"--out={tmp_path / out}", *flags)
        return tmp_path / out

    return make


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill(folder, answer, delimiter=",", above=""):
    """`answer(row, rater)` gives the three criteria."""
    for rater, path in enumerate(sorted(folder.glob("*.csv"))):
        rows = read(path)
        with path.open("w", newline="") as file:
            file.write(above)
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerow(name.upper() for name in rows[0])
            for row in sorted(rows, key=lambda row: row["title"]):
                writer.writerows([[*list(row.values())[:-3], *answer(row, rater)], []])


def size(story):
    return 1 if "=" in story else 2 if story.count(".") < 3 else 3


def test_sheets_are_blind_shuffled_and_repeatable(sheets):
    folder = sheets()
    one, two = read(folder / "rater1.csv"), read(folder / "rater2.csv")
    assert len({row.pop("item") for row in one + two}) == 72
    assert one != two
    assert sorted(one, key=str) == sorted(two, key=str)
    for row in one:  # Tokenised text is shown as the raw text is, and no cell is a formula.
        whole = " ".join(next(r for r in ROWS if r.title == row["title"]).sentences)
        assert row["story"] == " =1+1" or whole.lower().startswith(row["story"].lower())
        assert not row["story"][0].islower()
    assert (
        snapshot(sheets(out="again"))
        == snapshot(folder)
        != snapshot(sheets("--seed=1", out="other"))
    )
    assert {
        len(row["story"].split()) for row in read(sheets("--words=2", out="cut") / "rater1.csv")
    } == {1, 2}


TYPED = "The twins' rabbit bit Marcus' iPod (twice). We liked the '80s . . . It is 30\" long."


@pytest.mark.parametrize(
    ("written", "story"),
    [
        (TYPED, TYPED),
        ("NASA hired McKay , and he did n't stay .", "NASA hired McKay, and he didn't stay."),
    ],
)
def test_raters_see_a_story_as_it_was_typed(cli, tmp_path, written, story):
    path, references = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    path.write_text(json.dumps({"title": "Pets", "story": written}))
    references.write_text(json.dumps({"title": "Pets", "story": "We saw Stay win."}))
    cli("sheets", f"--systems={path}", f"--references={references}", f"--out={tmp_path / 'out'}")
    assert [row["story"] for row in read(tmp_path / "out" / "rater1.csv")] == [story]


def test_scores_come_back_to_their_systems(cli, sheets):
    folder = sheets()
    fill(
        folder, lambda row, rater: (size(row["story"]), f"{rater + 1},0", 2), ";", "My ratings\n\n"
    )
    found = json.loads(cli("ratings", f"--sheets={folder}", "--json"))
    means = {name: [x["mean"] for x in row.values()] for name, row in found["systems"].items()}
    assert means == {"whole": [3, 2, 2, 7 / 3], "first": [2, 2, 2, 2], "formula": [1, 2, 2, 5 / 3]}
    readability, consistency, wording = found["agreement"].values()
    assert (readability, wording) == (1, None)
    assert consistency < 0
    assert "324 answers from 3 raters" in cli("ratings", f"--sheets={folder}")


def test_pairs_come_back_to_their_sides(cli, sheets, caplog):
    folder = sheets("--protocol=pairs")

    def choose(row, rater):
        a, b = size(row["story_a"]), size(row["story_b"])
        return "ab"[a < b], "AB"[(a < b) == (min(a, b) == 1)], "A"

    fill(folder, choose)
    (folder / "rater1.csv").unlink()
    found = json.loads(cli("ratings", f"--sheets={folder}", "--json"))
    rates = {name: [x["mean"] for x in row.values()] for name, row in found["systems"].items()}
    assert (rates["first"][:2], rates["formula"][:2]) == ([100, 0], [100, 100])
    assert 20 < rates["first"][2] < 80  # A rater who always says A favours neither.
    assert found["raters"] == 2
    assert "rater1.csv has 0 of its 72 answers" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text, "has an answer"),
        (lambda text: text.replace('"","",""', "4,,", 1), "line 2: readability is '4'"),
        (lambda text: text.replace('"S', '"T', 1), "line 2 has the unknown item"),
        (lambda text: text + text.splitlines()[1], "line 38 repeats the item"),
        (lambda text: text.replace("wording", "words"), "one column named wording"),
    ],
)
def test_ratings_refuses(refused, sheets, spoil, message):
    path = sheets() / "rater2.csv"
    path.write_text(spoil(path.read_text()))
    assert message in refused("ratings", f"--sheets={path.parent}")


def test_a_sheet_under_another_raters_name_is_refused(refused, sheets):
    folder = sheets("--protocol=pairs")
    fill(folder, lambda row, rater: "AAA")
    (folder / "rater1.csv").replace(folder / "rater2.csv")
    assert "keep each sheet's name" in refused("ratings", f"--sheets={folder}")


def answer(path, scores, columns=("sense", "interest")):
    """`scores(story)` gives the columns."""
    rows = [[row["item"], *scores(row["story"])] for row in read(path)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["item", *columns], *rows])


def figures(found, name="mean"):
    return {system: [x[name] for x in row.values()] for system, row in found["systems"].items()}


def test_the_blind_reading_counts_fours_and_fives_and_checks_its_reader(
    sheets, cli, refused, tmp_path
):
    people = {"one": 1, "two": 2, "three": 3, "four": 4, "five": 5}
    stories = {x: {"text": f"[MALE] gave {x} .", "score": [n, n]} for x, n in people.items()}
    (tmp_path / "rated.json").write_text(json.dumps({"0": {"prompt": "hi .", "gen": stories}}))
    folder = sheets("--protocol=sense", f"--rated={tmp_path / 'rated.json'}")
    reader = {"one": 2, "two": 1, "three": 3, "four": 4, "five": 5}  # One swap: 1 - 6 * 2 / 120.
    rows = read(folder / "rater1.csv")
    assert [*rows[0]] == ["item", "title", "story", "sense", "interest"]
    assert {row["title"] for row in rows} == {"(none)", *(row.title.lower() for row in ROWS[:12])}
    assert all(row["story"] == row["story"].lower() for row in rows)
    assert re.findall(r"^(?:- |  )(\w+):", (folder / "instructions.txt").read_text(), re.M) == [
        *("sense", *"54321"),
        *("interest", *"54321"),
    ]

    def scores(story):
        sense = reader.get(story.removeprefix("hi. john gave ")[:-1], 1 + size(story))
        return sense, 6 - sense if story.startswith("hi.") else 3

    answer(folder / "rater1.csv", scores)
    found = json.loads(cli("ratings", f"--sheets={folder}", "--json"))
    means = {name: row[:4] for name, row in figures(found).items()}
    assert means == {"whole": [4, 3, 100, 100], "first": [3, 3, 0, 0], "formula": [2, 3, 0, 0]}
    assert found["spearman"] == pytest.approx(0.9)
    assert all(x is not None for row in figures(found, "margin").values() for x in row)
    assert story_scores(str(folder), "utf-8") == {
        (name, row.id): (sense, 3)
        for name, sense in (("whole", 4), ("first", 3), ("formula", 2))
        for row in ROWS[:12]
    }
    heading = cli("ratings", f"--sheets={folder}").splitlines()[0]
    assert re.split(r"  +", heading)[1:] == [
        "sense",
        "interest",
        "% makes sense",
        "% good",
        "length",
    ]
    flags = "sheets", f"--systems={DEMO}", f"--references={DEMO}", f"--out={tmp_path / 'new'}"
    assert "mans_roc.json" in refused(*flags, "--protocol=sense", f"--rated={DEMO}")


@pytest.fixture
def reading(cli, tmp_path):
    """Two sheets of five stories. They show 3, 5, 4, 6 and 3 tokens, as the fourth is cut."""
    stories = "Ann ran.", "Bob didn't go.", "Cy ate it.", "Di sat on a red mat all day.", "Ed hid."
    path, folder = tmp_path / "a.jsonl", tmp_path / "reading"
    rows = ({"id": x[0], "title": f"Day {i}", "story": x} for i, x in enumerate(stories))
    path.write_text("\n".join(map(json.dumps, rows)))
    flags = "--protocol=sense", "--raters=2", "--words=6", f"--out={folder}"
    cli("sheets", f"--systems=ours={path}", f"--references={path}", *flags)
    return folder


def test_a_story_is_good_only_if_one_rater_gives_it_both_scores(cli, reading):
    one = {"a": (5, 2), "b": (4, 3), "c": (2, ""), "d": (5, ""), "e": ("", "")}
    two = {"a": (3, 5), "b": (5, 4), "c": ("", 1), "d": ("", ""), "e": ("", "")}
    answer(reading / "rater1.csv", lambda story: one[story[0]])
    answer(reading / "rater2.csv", lambda story: two[story[0]])
    found = json.loads(cli("ratings", f"--sheets={reading}", "--json"))
    assert figures(found) == {"ours": pytest.approx([24 / 6, 15 / 5, 400 / 6, 200 / 4, 18 / 4])}
    assert story_scores(str(reading), "utf-8") == {
        ("ours", "A"): (4, 3.5),
        ("ours", "B"): (4.5, 3.5),
        ("ours", "C"): (2, 1),
    }


@pytest.mark.parametrize(
    ("columns", "message"),
    [(("sense", "interest"), "line 2: interest is '6'"), (("sense", "fun"), "named interest")],
)
def test_a_bad_or_missing_interest_is_refused(refused, reading, columns, message):
    answer(reading / "rater1.csv", lambda story: (5, 6), columns)
    assert message in refused("ratings", f"--sheets={reading}")


def test_an_earlier_reading_of_sense_alone_keeps_its_figures(cli, tmp_path, caplog):
    items = {f"S{i}": [str(i), "ours"] for i in range(4)}
    key = {"format": "storyvae-sheets", "version": 1, "protocol": "sense", "systems": ["ours"]}
    (tmp_path / "key.json").write_text(json.dumps(key | {"sheets": {"a.csv": items}, "human": {}}))
    rows = (f"S{i},a title,a story.,{sense}\n" for i, sense in enumerate((5, 4, 4, 3)))
    (tmp_path / "a.csv").write_text("item,title,story,sense\n" + "".join(rows))
    found = json.loads(cli("ratings", f"--sheets={tmp_path}", "--json"))
    assert found["systems"]["ours"] == {
        "sense": {"mean": 4, "margin": None},
        "% makes sense": {"mean": 75, "margin": None},
    }
    assert "answers" not in caplog.text
    with pytest.raises(UserError, match="do not ask for interest"):
        story_scores(str(tmp_path), "utf-8")
