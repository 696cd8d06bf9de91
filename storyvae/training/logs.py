"""What a run reports: metrics.jsonl, TensorBoard events and a line of progress."""

import datetime
import json
import math
import time

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from storyvae.storage import files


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

        (workdir / "tensorboard").mkdir(exist_ok=True)
        self._events = EventsWriter(str(workdir / "tensorboard" / "events"))
        restart = SessionLog(status=SessionLog.START)  # TensorBoard drops what it has from here on.
        self._events.write_event(Event(wall_time=time.time(), step=step + 1, session_log=restart))

    def write(self, step: int, metrics: dict[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._text += json.dumps({"step": step, **row}) + "\n"
        files.write_text(self._path, self._text)  # Whole, because buckets cannot append.

        summary = Summary(
            value=[Summary.Value(tag=name, simple_value=x) for name, x in metrics.items()]
        )
        self._events.write_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._events.flush()
        print(self._progress(step, metrics), flush=True)

    def close(self) -> None:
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
        line += f"{m['stories_per_second']:.1f} stories/s  {left} left"
        if "valid_loss" in m:
            line += f"\nvalidation: loss {m['valid_loss']:.2f}  "
            line += f"KL {m['valid_kl']:.2f}  " if m["kl"] else ""
            line += f"perplexity {'(bound) ' if m['kl'] or m['plan'] else ''}"
            line += f"{m['valid_perplexity']:.2f}"
        return line
