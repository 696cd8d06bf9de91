"""`evaluate` and `compare` on text: matching, layouts, tables and the report."""

import base64
import csv
import html.parser
import io
import json

import pytest

from storyvae.data.readers import read_stories
from storyvae.evaluation.baselines import LOOK_UP, UNRELATED, baselines, comparable, paper_rows
from storyvae.evaluation.results import Result
from storyvae.evaluation.systems import References
from storyvae.evaluation.text import score_text
from storyvae.evaluation.training_set import TrainingSet
from storyvae.text.tokens import tokenize
from tests.helpers import DEMO, RELEASED, ROOT

ROC = ROOT.parent / "shared" / "data" / "roc"
ROWS = list(read_stories(str(DEMO)))
TEXTS = [" ".join(row.sentences) for row in ROWS]
REFERENCES = f"--references={DEMO}"


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"--stories={path}"


def write_lines(path, lines):
    path.write_text("".join(line + "\n" for line in lines))
    return path


def rows_of(table):
    return {row["system"]: row for row in csv.DictReader(io.StringIO(table))}


def test_evaluate_matches_by_id_and_not_by_order(cli, tmp_path):
    records = [{"id": row.id, "story": " ".join(row.sentences).upper()} for row in ROWS[::-1]]
    arguments = "evaluate", write(tmp_path / "s.jsonl", records), REFERENCES
    scores = json.loads(cli(*arguments, "--json"))
    assert scores["bleu_4"] == 100
    assert scores["stories"] == 50
    assert scores["length"] == scores["reference_length"]
    assert f"{scores['distinct_2']:.2f}" in cli(*arguments)


def test_evaluate_says_when_references_are_left_out(cli, tmp_path, caplog):
    records = [{"id": "demo-02", "sentences": ROWS[1].sentences}]
    assert "100.00" in cli("evaluate", write(tmp_path / "s.jsonl", records), REFERENCES)
    assert "49 of 50 references have no story" in caplog.text


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "holds no stories"),
        ([{"id": "other", "story": "Hi."}], "line 1: the id 'other' is not in"),
        ([{"id": "demo-01", "story": "Hi."}] * 2, "line 2 repeats the id"),
        ([{"id": "demo-01", "title": "Other", "story": "Hi."}], "the title of id 'demo-01' is"),
        ([{"id": "demo-01", "story": "Hi."}, {"story": "Hi."}], "line 2 has no id"),
        ([{"id": "demo-01"}], "line 1 has no story column"),
        ([{"id": "demo-01", "story": {}}], "story is not text"),
        ([5], "line 1 is not a story"),
        ([{"id": "demo-01", "story": "Hi.", "version": 2}], "upgrade storyvae"),
    ],
)
def test_evaluate_refuses(refused, tmp_path, records, message):
    assert message in refused("evaluate", write(tmp_path / "s.jsonl", records), REFERENCES)


@pytest.mark.skipif(not ROC.exists(), reason="ROCStories may not be redistributed")
def test_unrelated_human_stories_score_the_known_values(data):
    rows = list(References(str(ROC / "test.csv.gz")).rows.values())
    scores = score_text(baselines(rows, TrainingSet(str(data)))[0]).scores
    expected = [24.99, 7.14, 1.96, 0.61, 3.05, 27.01, 62.64, 86.17]
    assert list(scores.values())[:8] == pytest.approx(expected, abs=0.01)
    assert list(scores.values())[8:14] == pytest.approx(
        [37.4, 26.8, 22.5, 20.1, 18.6, 20.1], abs=0.05
    )
    assert scores["repeated_trigrams"] == pytest.approx(0.77, abs=0.01)


def test_every_layout_of_the_same_stories_scores_the_same(cli, tmp_path):
    rows = [(row.id, other.sentences) for row, other in zip(ROWS, ROWS[::-1], strict=True)]
    tokenised = [[" ".join(tokenize(s)) for s in story] for _, story in rows]
    layouts = {
        "sentences.jsonl": [json.dumps({"id": id_, "sentences": story}) for id_, story in rows],
        "whole": [
            json.dumps({"ID": id_, "Story": " <newline> ".join(story)}) for id_, story in rows
        ],
        "plain.txt": TEXTS[::-1],
        "spaced.txt": ["", *(text + "\r\n" for text in TEXTS[::-1])],
        "tokens.txt": map(" ".join, tokenised),
        "marked.txt": [
            f"{row.title} <EOT> a b <EOL> </s> {' </s> '.join(story)}"
            for row, story in zip(ROWS, tokenised, strict=True)
        ],
        "table.csv": ["Ours", "Story;ID", *(f"{' '.join(story)};{id_}" for id_, story in rows)],
    }
    first, *others = (
        cli("evaluate", f"--stories={write_lines(tmp_path / name, lines)}", REFERENCES, "--json")
        for name, lines in layouts.items()
    )
    assert others == [first] * 6


def test_plain_text_needs_a_line_for_each_reference(cli, refused, tmp_path, caplog):
    path = write_lines(tmp_path / "s.txt", TEXTS[1:])
    assert "49 stories with no id" in refused("evaluate", f"--stories={path}", REFERENCES)
    write_lines(path, [*TEXTS[1:], ""])
    assert "49 stories with no id" in refused("evaluate", f"--stories={path}", REFERENCES)
    table = write_lines(tmp_path / "s.csv", ["story", "Hi."])
    assert "1 stories with no id or title" in refused("evaluate", f"--stories={table}", REFERENCES)
    write_lines(path, ["", *TEXTS[1:], ""])
    scores = json.loads(cli("evaluate", f"--stories={path}", REFERENCES, "--json"))
    assert (scores["stories"], scores["empty_stories"]) == (50, 1)
    assert 97 < scores["bleu_1"] == scores["bleu_4"] < 99  # The brevity penalty alone.
    assert "1 stories in" in caplog.text


def test_only_empty_stories_score_zero(cli, tmp_path, data):
    stories = write(tmp_path / "s.jsonl", [{"id": row.id, "story": ""} for row in ROWS])
    scores = json.loads(cli("evaluate", stories, REFERENCES, f"--data={data}", "--json"))
    nonzero = {key for key, value in scores.items() if value}
    assert nonzero == {"stories", "empty_stories", "reference_length", "signature"}


def test_copying_and_keywords(cli, tmp_path, data):
    held_out = {
        row.id for name in ("valid", "test") for row in read_stories(str(data / f"{name}.csv"))
    }
    seen, unseen = (next(r for r in ROWS if (r.id in held_out) == out) for out in (False, True))
    words = [tokenize(" ".join(row.sentences)) for row in (seen, unseen)]
    plan = [" ".join(tokenize(seen.sentences[i])[-3:-1]).upper() for i in (0, 1, 4)] + ["absent"]
    records = [
        {"id": seen.id, "sentences": seen.sentences, "plan": plan},
        {"id": unseen.id, "sentences": unseen.sentences},
    ]
    stories = write(tmp_path / "s.jsonl", records)
    scores = json.loads(cli("evaluate", stories, REFERENCES, f"--data={data}", "--json"))
    assert scores["copied"] == pytest.approx(
        100 * (len(words[0]) - 7) / (sum(map(len, words)) - 14)
    )
    assert (scores["keyword_use"], scores["keyword_use_anywhere"]) == (50, 75)


def test_the_look_up_finds_the_nearest_title(data):
    held_out = {
        row.id for name in ("valid", "test") for row in read_stories(str(data / f"{name}.csv"))
    }
    trained = [row for row in ROWS if row.id not in held_out]
    titles = [row.title + " zzz" for row in trained] + ["zzz"]
    *found, any_story = TrainingSet(str(data)).look_up(titles)
    assert found == [row.sentences for row in trained]
    assert any_story in found


@pytest.fixture
def systems(tmp_path, data):
    """The references themselves, the same with one word changed, and ones that are cut short."""
    texts = {
        "same": TEXTS,
        "near": ["Zed " + TEXTS[0].partition(" ")[2], *TEXTS[1:]],
        "short": [" ".join(row.sentences[: 1 + i % 3]) for i, row in enumerate(ROWS)],
    }
    paths = [write_lines(tmp_path / f"{name}.txt", lines) for name, lines in texts.items()]
    return "compare", REFERENCES, f"--data={data}", f"--systems={','.join(map(str, paths))}"


def test_compare_has_the_baselines_the_papers_and_paired_tests(cli, systems):
    rows = rows_of(cli(*systems, "--format=CSV"))
    assert list(rows)[:6] == ["same", "near", "short", UNRELATED, LOOK_UP, "Li 2019: AS2S"]
    assert float(rows["short"]["bleu_1_p"]) < 0.001 < 0.05 < float(rows["near"]["bleu_1_p"])
    assert rows[UNRELATED]["distinct_2"] == rows["same"]["distinct_2"]
    assert rows[LOOK_UP]["copied"] == "100"
    assert rows["Wang 2020: Plan-CVAE"]["bleu_1"] == "30.25"
    for form in ("terminal", "markdown", "latex"):
        table = cli(*systems, f"--format={form}", "--papers=none")
        assert f"{float(rows['short']['bleu_1']):.2f}" in table
        assert f"{float(rows['short']['bleu_1_margin']):.2f}" in table
        assert "Li 2019" not in table


def test_compare_needs_no_training_data_and_plots_the_papers_only_at_their_size(
    cli, systems, tmp_path
):
    command = "compare", REFERENCES, systems[3], "--format=csv", f"--report={tmp_path / 'r.html'}"
    rows = rows_of(cli(*command))
    assert list(rows)[:5] == ["same", "near", "short", UNRELATED, "Li 2019: AS2S"]
    assert (rows["same"]["bleu_4"], "copied" in rows["same"]) == ("100", False)
    page = Page((tmp_path / "r.html").read_text())
    _, plot = (base64.b64decode(a["src"].partition(",")[2]) for t, a in page.tags if t == "img")
    assert b"BLEU-2" in plot
    assert b"CVAE" not in plot
    assert any("about 9,800 stories" in text for text in page.texts)
    papers = paper_rows("rocstories")
    for counts, drawn in (((9814, 9814), papers), ((9814, 200), []), ((4 * 9814,), [])):
        assert comparable(papers, [Result("", {"stories": n}) for n in counts]) == drawn


def test_kept_scores_compare_as_their_stories_do(cli, refused, systems, tmp_path):
    out = tmp_path / "kept" / "short.json"
    keep = "evaluate", f"--stories={tmp_path / 'short.txt'}", REFERENCES, f"--out={out}"
    cli(*keep)
    both = *systems[:3], f"--systems={tmp_path / 'near.txt'},{tmp_path / 'short.txt'},kept={out}"
    assert "not scored with these data" in refused(*both)
    assert "already exists" in refused(*keep)
    cli(*keep, systems[2], "--overwrite")
    rows = rows_of(cli(*both, "--format=csv"))
    for key, value in list(rows["short"].items())[1:-1]:
        assert float(rows["kept"][key] or -1) == pytest.approx(
            float(value or -1), rel=0.01, abs=1e-4
        ), key


def test_compare_refuses_other_titles_and_does_not_test_unequal_counts(
    cli, refused, systems, tmp_path
):
    path = tmp_path / "other.jsonl"
    command = *systems[:3], f"--systems={tmp_path / 'same.txt'},{path}"
    write(path, [{"id": row.id, "story": "Hi."} for row in ROWS[1:]])
    assert "other has no story for 1 of same's titles" in refused(*command)
    write(path, [{"id": row.id, "story": "Hi.", "sample": n} for row in ROWS for n in (0, 1)])
    row = rows_of(cli(*command, "--format=csv"))["other"]
    assert (row["stories"], row["distinct_1_p"], bool(row["bleu_1_p"])) == ("100", "", True)
    assert "D-1 does not compare: rows differ in stories" in cli(*command)
    assert "two named 'other'" in refused(*systems[:3], f"--systems={path},{path}")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_names_and_stories_stay_text(cli, systems, tmp_path):
    story, name = "<script>alert(1)</script> & </td> cost $5.", r"+<b>$x^$|\input{y}_%"
    path, report = write_lines(tmp_path / "odd.txt", [story] * 50), tmp_path / "report.html"
    command = *systems[:3], f"--systems={name}={path}", "--papers=none"
    table = cli(
        *command, f"--report={report}", f"--workdirs={name}={RELEASED / 'workdir'}", "--format=csv"
    )
    assert next(iter(rows_of(table))) == " " + name

    page = Page(report.read_text())
    assert {story, name, ROWS[0].title, TEXTS[0]} <= set(page.texts)
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    assert [a["src"][:14] for tag, a in page.tags if tag == "img"] == ["data:image/svg"] * 3

    assert r"| +\<b\>\$x^\$\|\\input{y}\_% " in cli(*command, "--format=markdown")
    (line,) = (x for x in cli(*command, "--format=latex").splitlines() if x.startswith(" +"))
    assert line.split()[:2] == [r"+$<$b$>$\$x\^{}\$$|$$\backslash$input\{y\}\_\%", "&"]
