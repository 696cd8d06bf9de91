"""fairseq's files, and fetching their archive from a server on this machine."""

import http.server
import io
import tarfile
import threading

import pytest

from storyvae.data import writingprompts
from storyvae.data.readers import read_stories, read_titles
from tests.test_data import contents
from tests.test_readers import notes, stored

PROMPT = "[ WP ] [ EU ] You ca n't sleep .\n"
STORY = "A title <newline> <newline> `` Go . Now ! '' she said . That \u2019 s all . <newline>\n"
LINES = ["you ca n't sleep .", "a title", '" go . now ! " she said .', "that 's all ."]
RELEASE = {
    "train.wp_source": PROMPT + "[ IP ]\n" + "why " * 70 + "\n",
    "train.wp_target": STORY + "<newline>\n" + "It went on . " * 300 + "\n",
    "valid.wp_source": PROMPT * 2,
    "valid.wp_target": STORY * 2,
    "test.wp_source": "[ IP ]\n",
    "test.wp_target": "so " * 100 + "\n",
}


def archive(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in members.items():
            info = tarfile.TarInfo(f"writingPrompts/{name}")
            info.size = len(text.encode())
            tar.addfile(info, io.BytesIO(text.encode()))
    return packed.getvalue()


@pytest.fixture(autouse=True)
def replies(monkeypatch):
    """What the server will send, one body a request. After them it answers 404."""
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if bodies else 404)
            self.end_headers()
            self.wfile.write(bodies.pop(0) if bodies else b"")

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(writingprompts, "URL", f"http://127.0.0.1:{server.server_port}/a.tgz")
        yield bodies
        server.shutdown()


def test_the_release_is_fetched_once_and_prepared_with_its_own_splits(replies, cli, tmp_path):
    replies.append(archive(RELEASE | {"README": "Not needed.", "../../stray": "Not wanted."}))
    folder, out = tmp_path / "raw" / "wp", tmp_path / "out"
    for target in (out, tmp_path / "again"):
        cli("prepare", f"--writingprompts={folder}", "--download", f"--out={target}")
    assert {p.name: p.read_text() for p in folder.parent.rglob("*") if p.is_file()} == RELEASE

    first, long = ([line.lower() for line in story] for story in stored(out, "train"))
    assert first == LINES
    assert long == [" ".join(["why"] * 64), *["it went on ."] * 250]
    assert len(stored(out, "valid")) == 2
    assert contents(out / "test.csv") == [
        ["1", "[ IP ]", *(" ".join(["so"] * n) for n in (64, 36))]
    ]
    assert notes(out) == {
        "titles had a tag such as [ WP ] removed": 3,
        "rows skipped for having no story": 1,
        "titles cut to 64 tokens": 1,
        "stories cut to 1,000 tokens": 1,
        "sentences broken into lines of 64 tokens": 1,
    }


WHOLE = archive(RELEASE)


@pytest.mark.parametrize(
    ("bodies", "message"),
    [
        ([], "404"),
        ([b"<html>Sign in</html>"], "could not fetch"),
        ([WHOLE[:-30]], "could not fetch"),
        ([WHOLE[:-8] + bytes(4) + WHOLE[-4:]], "CRC"),
        ([archive({"train.wp_source": PROMPT})], "holds no train.wp_target"),
    ],
)
def test_a_failed_fetch_leaves_nothing(replies, refused, tmp_path, bodies, message):
    replies += bodies
    flags = f"--writingprompts={tmp_path / 'wp'}", f"--out={tmp_path / 'out'}"
    assert message in refused("prepare", *flags, "--download")
    assert not list(tmp_path.iterdir())


def test_nothing_is_fetched_unasked_or_over_other_files(replies, refused, tmp_path):
    replies.append(WHOLE)
    (tmp_path / "mine").write_text("Keep me.")
    new, full = tmp_path / "new", tmp_path
    assert "pass --download" in refused("prepare", f"--writingprompts={new}", f"--out={new}")
    for folder, out in ((full, new), (new, full)):
        flags = f"--writingprompts={folder}", f"--out={out}", "--download"
        assert "already exists" in refused("prepare", *flags)
    assert replies


def test_either_file_names_the_pair_and_they_must_match(cli, refused, tmp_path):
    source, target = tmp_path / "a.wp_source", tmp_path / "a.wp_target"
    source.write_text(PROMPT * 2)
    assert [row.title for row in read_titles(str(source))] == ["You ca n't sleep ."] * 2
    command = (
        "prepare",
        f"--train={source},{target}",
        f"--valid={target}",
        f"--out={tmp_path / 'o'}",
    )
    assert "a.wp_target does not exist" in refused(*command)
    target.write_text(STORY)
    assert "a.wp_target ends at line 1" in refused(*command)
    target.write_text(STORY * 2)
    cli(*command)
    assert len(stored(tmp_path / "o", "train")) == 2
    assert [len(row.sentences) for row in read_stories(str(target))] == [3, 3]
