"""An ordered `map` over the cores, in bounded memory."""

import itertools
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor
from typing import Any

import joblib

from storyvae.errors import UserError

_MOST_WORKERS = 12  # One process reads and writes for them all, and could not keep more busy.
_WORTH_WORKERS = 4  # Jobs. Fewer are done sooner than a worker starts.
_ROUND = 8  # Jobs for each worker. joblib would let results pile up, so it gets a round at a time.


def cores() -> int:
    return min(joblib.cpu_count(), _MOST_WORKERS)


def parallel_map(work: Callable[[Any], Any], jobs: Iterable[Any]) -> Generator[Any, None, None]:
    first = list(itertools.islice(jobs := iter(jobs), _WORTH_WORKERS))
    count = cores() if len(first) == _WORTH_WORKERS else 1
    calls = map(joblib.delayed(work), itertools.chain(first, jobs))
    warnings.filterwarnings("ignore", r"\d+ tasks ", module="joblib")  # Those left by an error.
    parallel = joblib.Parallel(
        count, return_as="generator", initializer=_follow, initargs=(os.getpid(),)
    )
    try:
        for call in calls:
            yield from parallel(itertools.chain([call], itertools.islice(calls, _ROUND * count)))
    except BrokenExecutor:
        raise UserError(
            "a worker process was killed, perhaps for lack of memory; free some, and run again."
        ) from None


def _follow(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends the worker if the parent is killed."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
