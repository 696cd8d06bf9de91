"""One run, from training to its scores. Each step is a command in a process of its own."""

import json
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from storyvae.storage import files


class Experiment(NamedTuple):
    """Its stories, scores and record of finished steps lie beside its workdir."""

    config: tuple[str, ...]  # Flags of `train`.
    data: str
    workdir: str

    @property
    def scores(self) -> str:
        return f"{self.workdir}.scores.json"

    def training(self) -> list[str]:
        return ["train", *self.config, f"--data={self.data}", f"--workdir={self.workdir}"]

    def steps(self, references: str, precision: str, scoring: Sequence[str]) -> list[list[str]]:
        model, stories = f"--model={self.workdir}", f"{self.workdir}.jsonl"
        writing = f"--titles={references}", f"--precision={precision}", f"--out={stories}"
        scored = f"--stories={stories}", f"--references={references}", f"--data={self.data}"
        return [
            self.training(),
            ["generate", model, *writing, "--overwrite"],
            ["evaluate", model, *scored, *scoring, f"--out={self.scores}", "--overwrite"],
        ]

    def finished(self, steps: Sequence[list[str]]) -> int:
        """How many of them, from the first, have run with just these flags."""
        if not self._record.exists():
            return 0
        done = [*self._record.read_text().splitlines(), ""]
        return next((i for i, x in enumerate(steps) if json.dumps(x) != done[i]), len(steps))

    def finish(self, steps: Sequence[list[str]], runner: "CommandRunner") -> None:
        first = self.finished(steps)
        if first < len(steps) and self._record.exists():  # Its later steps no longer hold.
            self._note(steps[:first])
        for i in range(first, len(steps)):
            runner(steps[i])
            self._note(steps[: i + 1])

    def _note(self, done: Sequence[list[str]]) -> None:
        files.write_text(self._record, "".join(json.dumps(step) + "\n" for step in done))

    @property
    def _record(self) -> epath.Path:
        return epath.Path(f"{self.workdir}.done")


class CommandRunner(NamedTuple):
    """`train` and `generate` may span several processes, which `launcher` starts."""

    launcher: Sequence[str] = ()
    distributed: bool = False

    def __call__(self, step: Sequence[str]) -> None:
        """Passes a signal on, so that training saves. A step that fails has said why."""
        spans = step[0] != "evaluate"
        step = [*step, *["--distributed"] * (spans and self.distributed)]
        print(shlex.join(["storyvae", *step]), file=sys.stderr, flush=True)
        command = [*(self.launcher if spans else ()), sys.executable, "-m", "storyvae", *step]
        with subprocess.Popen(command, stdout=2) as job:
            try:
                status = job.wait()
            except (SystemExit, KeyboardInterrupt):
                job.send_signal(signal.SIGTERM)
                job.wait()
                raise
        if status:
            sys.exit(status if status > 0 else 128 - status)
