"""Speed and memory beside the peers, on real stories. It prints tables, and keeps a result file.

    python -m benchmarks.speed --data=PREPARED [--cases=NAME,...] [--out=FILE.json]

The baseline needs the `benchmarks` extra. Other flags, such as --config.execution.unroll=2, go to
ours.
"""

import json
import pathlib
import shlex
import tempfile

from absl import app, flags

from benchmarks import rounds, speed_page
from benchmarks.machine import describe_machine
from benchmarks.rounds import Case, module

_BF16 = "--config.precision=bfloat16"
_SAMPLED = "--config.train.negatives=2000", "--nodecode"
CASES = {
    "float32": Case([], ["baseline float32"]),
    "bfloat16": Case([_BF16], ["baseline bfloat16"]),
    "sampled": Case(_SAMPLED, ["baseline float32"]),
    "sampled_bfloat16": Case([*_SAMPLED, _BF16], ["baseline bfloat16"]),
}

_DATA = flags.DEFINE_string("data", None, "A prepared folder.", required=True)
_CASES = flags.DEFINE_list("cases", "float32,bfloat16,sampled", f"From {', '.join(CASES)}.")
_BASELINE = flags.DEFINE_string("baseline", None, "A command in place of the PyTorch baseline.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns for each side.", 1)
_STEPS = flags.DEFINE_integer("steps", 3, "Timed steps in a turn.", 1)
_OUT = flags.DEFINE_string("out", None, "A new file, for `benchmarks.speed_page`.")
flags.register_validator("cases", lambda cases: set(cases) <= set(CASES), "unknown case")
flags.register_validator("out", lambda x: not (x and pathlib.Path(x).exists()), "name a new file")


def peer_command(peer: str, stories: str, device: str) -> list[str]:
    precision = peer.split()[1]
    ours = module("torch_cvae_cache", stories, f"--device={device}")
    return [*(shlex.split(_BASELINE.value or "") or ours), *["--bf16"] * (precision == "bfloat16")]


def main(argv: list[str]) -> None:
    machine = describe_machine()
    device = "cuda" if machine["platform"] == "gpu" else "cpu"
    shared = f"--data={_DATA.value}", f"--profile={machine['platform'] == 'cpu'}", *argv[1:]
    cases = {x: CASES[x]._replace(flags=[*CASES[x].flags, *shared]) for x in _CASES.value}
    with tempfile.TemporaryDirectory() as folder:
        stories = rounds.write_for_peers(_DATA.value, folder)
        peers = {x: peer_command(x, stories, device) for case in cases.values() for x in case.peers}
        timings = rounds.in_turns(cases, peers, _ROUNDS.value, _STEPS.value)
    own = f"--cases={','.join(cases)} --rounds={_ROUNDS.value} --steps={_STEPS.value}"
    command = " ".join([f"python -m benchmarks.speed --data={_DATA.value}", own, *argv[1:]])
    result = {"command": command, "machine": machine, "timings": timings}
    print(speed_page.section(result))
    if _OUT.value:
        pathlib.Path(_OUT.value).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    app.run(main, flags_parser=lambda argv: flags.FLAGS(argv, known_only=True))
