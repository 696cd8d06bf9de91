"""What the benchmarks conclude from their measurements. Nothing is timed here."""

import json
import subprocess
import sys

from benchmarks import speed_page
from tests.helpers import ROOT


def test_a_gain_is_taken_within_each_round_and_less_time_is_a_gain():
    ours = [{"train_stories_per_s": x, "one_story_ms": 10} for x in (2, 30, 8)]
    theirs = [{"train_stories_per_s": x, "one_story_ms": 20} for x in (1, 10, 8)]
    assert [*speed_page.timing_rows({"a": {"storyvae": ours, "peer": theirs}})][2:] == [
        "| a | training, stories/s | 8 | peer | 8 | 2.00 (1.00 to 3.00) |",
        "| a | one story, warm, ms | 10 | peer | 20 | 2.00 (2.00 to 2.00) |",
    ]


def test_the_speed_page_is_what_its_result_files_give():
    assert (speed_page.FOLDER / "README.md").read_text() == speed_page.page(speed_page.FOLDER)


def test_a_device_that_computes_something_else_fails_the_accelerator_check():
    right = {"loss": 100, "gradient_norm": 5, "stories": [*"abcdefgh"]}
    changes = [{}, {"loss": 100.1}, {"gradient_norm": float("nan")}, {"stories": [*"abcdefXY"]}]
    program = (  # In another process, as the module defines flags.
        "import json, sys; from benchmarks.accelerator_check import compared;"
        "right, changes = json.loads(sys.argv[1]);"
        "print([compared(right | x, right)['agrees'] for x in changes])"
    )
    command = sys.executable, "-c", program, json.dumps([right, changes])
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "[True, False, False, False]\n"
