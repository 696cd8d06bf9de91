"""What a run reports: metrics.jsonl, TensorBoard events and a line of progress."""

import datetime
import json
import math
import textwrap
import time

from etils import epath
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from storyvae.storage import files

_BUCKET_SECONDS = 30  # Between writes. A bucket allows about one a second to an object.


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError, RecursionError):  # Damage must not stop a run.
        return math.inf


class RunLog:
    """Starts at a checkpoint's step and forgets anything later, so no step is logged twice."""

    def __init__(self, workdir: epath.Path, step: int, steps: int) -> None:
        self._path, self._steps = workdir / "metrics.jsonl", steps
        text = self._path.read_bytes().decode(errors="replace") if self._path.exists() else ""
        self._text = "".join(line + "\n" for line in text.splitlines() if _step_of(line) <= step)
        files.write_text(self._path, self._text)
        self._flushed_at, self._unwritten = time.monotonic(), False

        (workdir / "tensorboard").mkdir(exist_ok=True)
        self._events = EventsWriter(str(workdir / "tensorboard" / "events"))
        restart = SessionLog(status=SessionLog.START)  # TensorBoard drops what it has from here on.
        self._events.write_event(Event(wall_time=time.time(), step=step + 1, session_log=restart))

    def write(self, step: int, metrics: dict[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._text += json.dumps({"step": step, **row}) + "\n"
        self._unwritten = True
        numbers = Summary(
            value=[Summary.Value(tag=name, simple_value=x) for name, x in metrics.items()]
        )
        self._events.write_event(Event(wall_time=time.time(), step=step, summary=numbers))
        if files.is_local(self._path) or time.monotonic() - self._flushed_at > _BUCKET_SECONDS:
            self.flush()
        print(self._progress(step, metrics), flush=True)

    def write_text(self, step: int, tag: str, text: str) -> None:
        """For TensorBoard alone. It is indented, so that Markdown leaves it as it is."""
        block = summary.text(tag, textwrap.indent(text, "    "))
        self._events.write_event(Event(wall_time=time.time(), step=step, summary=block))

    def flush(self) -> None:
        if self._unwritten:
            files.write_text(self._path, self._text)  # Whole, because buckets cannot append.
            self._events.flush()
            self._flushed_at, self._unwritten = time.monotonic(), False

    def close(self) -> None:
        self.flush()
        self._events.close()

    def _progress(self, step: int, m: dict[str, float]) -> str:
        left = datetime.timedelta(seconds=round((self._steps - step) / m["steps_per_second"]))
        line = f"step {step}/{self._steps}  epoch {m['epoch']:.2f}  loss {m['loss']:.2f}  "
        if m["kl"] or m["plan"]:
            line += f"reconstruction {m['reconstruction']:.2f}  "
        if m["kl"]:
            line += f"KL {m['kl']:.2f} x {m['kl_weight']:.2f}  bag {m['bag_of_words']:.2f}  "
        if m["plan"]:
            line += f"plan {m['plan']:.2f}  "
        speed = m["stories_per_second"]
        line += f"{speed:{'.1f' if speed >= 1 else '.2g'}} stories/s  {left} left"
        if "valid_loss" in m:
            line += f"\nvalidation: loss {m['valid_loss']:.2f}  "
            line += f"KL {m['valid_kl']:.2f}  " if m["kl"] else ""
            line += f"perplexity {'(bound) ' if m['kl'] or m['plan'] else ''}"
            line += f"{m['valid_perplexity']:.2f}"
        return line
