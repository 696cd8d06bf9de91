"""What the benchmarks conclude from their measurements. Nothing is timed here."""

import json
import subprocess
import sys

from benchmarks import hlo, speed_page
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


PROGRAM = """
%inner (p: f32[]) -> f32[] {
  ROOT %a = (f32[2]{0}, s8[4]{0}) custom-call(%p), custom_call_target="gemm"
}
%body (p: f32[]) -> f32[] {
  %b = f32[] fusion(%p), kind=kLoop, calls=%unused, metadata={op_name="jit(f)/while(x)"}
  ROOT %c = f32[] while(%b), condition=%c, body=%inner
}
ENTRY %main (p: f32[]) -> f32[] {
  %d = f32[] while(%p), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"5"}}
  %e = f32[] all-reduce-start(%d), to_apply=%add
  %f = f32[] all-reduce-done(%e)
  ROOT %g = f32[] conditional(%f), branch_computations={%inner, %inner}
}
"""


def test_a_loop_counts_for_each_turn_and_one_of_unknown_length_as_a_wait():
    expected = {"launches": 7, "collectives": 1, "host_waits": 6, "loops_of_unknown_length": 1}
    assert hlo.counts(PROGRAM) == expected


def test_a_program_that_outgrows_its_device_fails_the_compile_check():
    program = (
        "from benchmarks.compile_check import faults;"
        "x = {'program': 'train', 'preset': 'p', 'gpu': 'T4', 'peak_gb': 11, 'host_waits': 0};"
        "print([len(faults([x | y])) for y in ({}, {'peak_gb': 12}, {'host_waits': 1})], end='');"
        "del x['peak_gb']; print(len(faults([x])))"
    )
    command = sys.executable, "-c", program
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "[0, 1, 1]1\n"
