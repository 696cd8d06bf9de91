"""One model of a sweep, from training to its scores. Each step is a process of its own.

On a pod, every host runs the sweep. No step starts until all have joined it, and none ends until
its file is there, so all hosts find the same steps left to do.
"""

import dataclasses
import functools
import itertools
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys
import zlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from etils import epath

from storyvae.errors import UserError
from storyvae.evaluation.results import Result
from storyvae.evaluation.systems import References
from storyvae.storage import files
from storyvae.storage.checkpoints import Checkpoints
from storyvae.storage.model_folder import Description
from storyvae.storage.records import read_record, write_record
from storyvae.storage.workdir import Run
from storyvae.version import __version__

_FOLDER_FLAGS = {"--data": "corpus.json", "--language_model": "**/*", "--embedder": "**/*"}


class CommandRunner(NamedTuple):
    """A step may span several processes, which `launcher` starts."""

    launcher: Sequence[str] = ()
    hosts: Sequence[str] = ()  # The flags by which they join.

    def __call__(self, step: Sequence[str]) -> bool:
        """Whether it succeeded; if not, it has said why. It gets our signals, so that it saves."""
        step = [*step, *self.hosts]
        print(shlex.join(["storyvae", *step]), file=sys.stderr, flush=True)
        command = [*self.launcher, sys.executable, "-m", "storyvae", *step]
        with subprocess.Popen(command, stdout=2) as job:
            try:
                status = job.wait()
            except (SystemExit, KeyboardInterrupt):
                job.send_signal(signal.SIGTERM)
                job.wait()
                raise
        status = status if status >= 0 else 128 - status
        if status - 128 in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # Meant for us too.
            sys.exit(status)
        return status == 0


class Experiment(NamedTuple):
    workdir: str
    steps: int
    training: list[str]  # A command.
    decodings: dict[str, list[str]]  # The flags of `generate`, for each row of the table.
    scoring: list[str]  # The flags of `evaluate`.

    def finish(self, references: str, runner: CommandRunner) -> None:
        """Does what is not done. A decoding that fails leaves the others."""
        if Checkpoints(epath.Path(self.workdir)).latest_first()[:1] != [self.steps]:
            is_done = self.results(References(references)).keys() == self.decodings.keys()
            if is_done or not runner(self.training):  # A run may have stopped early.
                return
        self.results(References(references), runner)

    def results(
        self, references: References, runner: CommandRunner | None = None
    ) -> dict[str, Result]:
        """By row. Without a runner, only those that are stored."""
        model, found = f"--model={self.workdir}", {}
        text = repr([(x.id, x.title, x.sentences) for x in references.rows.values()])
        output = functools.partial(_output, references=zlib.crc32(text.encode()), runner=runner)
        for row, writing in self.decodings.items() if Run.read(epath.Path(self.workdir)) else ():
            command = ["generate", model, f"--titles={references.path}", *writing]
            if stem := output(command, self.workdir, ".jsonl"):
                scored = f"--stories={stem}.jsonl", f"--references={references.path}"
                command = ["evaluate", model, *scored, *self.scoring]
                if stem := output(command, f"{stem}.scores", ".json"):
                    found[row] = Result.read(f"{stem}.json", row)
        return found


def find_workdir(
    root: epath.Path, name: str, run: Run, model: Description, taken: Collection[str]
) -> str:
    """Of NAME, NAME_2 and so on, the one that holds this run, or else the first that holds none."""
    pattern = re.compile(rf"{re.escape(name)}(_\d+)?")
    stored = [x for x in root.iterdir() if pattern.fullmatch(x.name)] if root.exists() else []
    ours = (x for x in sorted(stored, key=str) if _holds(x, run, model))
    numbered = (root / (name + f"_{n}" * (n > 1)) for n in itertools.count(1))
    free = (x for x in numbered if not Run.read(x))
    return next(path for x in itertools.chain(ours, free) if (path := os.fspath(x)) not in taken)


def _holds(folder: epath.Path, run: Run, model: Description) -> bool:
    if not (stored := Run.read(folder)):
        return False
    if stored.init_from is None:  # Format 1 leaves out its source, and may misstate its settings.
        done, saves = epath.Path(f"{folder}.done"), Checkpoints(folder)
        wanted = {"zipf_bias": True} | dataclasses.asdict(run.train)
        used = ({"zipf_bias": True} | saves.notes(x).get("train", {}) for x in saves.latest_first())
        if any(x != wanted for x in used) or (done.exists() and "--init_from" in done.read_text()):
            return False
        stored = dataclasses.replace(stored, init_from="", text=stored.text or "")
    if stored.precision_is_default is None:
        stored = dataclasses.replace(stored, precision_is_default=run.precision_is_default)
    elif stored.precision_is_default:  # This process cannot know what the device would choose.
        stored = dataclasses.replace(stored, precision=run.precision)
    if dataclasses.replace(stored, preset=run.preset) != run:
        return False
    try:
        held = Description.read(folder)
    except UserError:  # Its base has changed or gone, so it is not this run.
        return False
    return (held.spec, held.tokenizer.tokens) == (model.spec, model.tokenizer.tokens)


def _output(
    command: list[str], stem: str, suffix: str, references: int, runner: CommandRunner | None
) -> str | None:
    """Of STEM, STEM.2 and so on, the one whose file this command wrote. A runner writes it."""
    given = (x for x in command[1:] if not x.startswith(("--titles=", "--references=")))
    inputs = {"storyvae": __version__, "references": references, **dict(map(_contents, given))}
    for name in (stem + f".{n}" * (n > 1) for n in itertools.count(1)):
        out, record, partial = (epath.Path(name + suffix + x) for x in ("", ".sweep", ".partial"))
        made = read_record(record, "sweep") if record.exists() else {}
        if out.exists():
            if made == {"inputs": inputs, "checksum": files.file_checksum(out)}:
                return name
        elif made.get("inputs") == inputs or not (made or partial.exists()):
            break
    if runner:
        _write(record, inputs=inputs)  # So that a killed job resumes here.
        if runner([*command, f"--out={out}"]):
            _write(record, inputs=inputs, checksum=files.file_checksum(out))
            return name
    return None


def _write(record: epath.Path, **fields: Any) -> None:
    with files.shared_draft(record) as draft:
        write_record(draft, "sweep", **fields)


def _contents(flag: str) -> tuple[str, str | list[int]]:
    """A flag's name, and its value or the checksums of the files that it names."""
    name, _, value = flag.partition("=")
    found: list[Any] = []
    if name in _FOLDER_FLAGS:
        found = sorted(pathlib.Path(value).expanduser().glob(_FOLDER_FLAGS[name]))
    elif name in ("--mood", "--stories"):
        found = [epath.Path(value).expanduser()]
    elif name == "--model":  # A checkpoint's record has the checksum of its weights.
        path = epath.Path(value)
        best = path / "checkpoints" / f"{Checkpoints(path).best_first()[0]}.json"
        found = [path / "model.json", best, *sorted(path.glob("directions/*"), key=str)]
    present = (epath.Path(x) for x in found if x.exists() and not x.is_dir())
    return name, [*map(files.file_checksum, present)] or value
