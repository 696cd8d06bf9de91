"""Where a piece of work spends its time, by XLA's operations on a CPU."""

import collections
import pathlib
import re
import tempfile
from collections.abc import Callable

import jax


def top_operations(work: Callable[[], object], count: int = 6) -> dict[str, float]:
    """The kinds of operation that take longest, with their percentages of all operations' time."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(work())
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    times: dict[str, float] = collections.defaultdict(float)
    for event in (x for plane in planes for line in plane.lines for x in line.events):
        kind = re.sub(r"\.\d+|\.clone", "", event.name)
        if not kind.startswith(("while", "call", "cond")) and "hlo_op" in dict(event.stats):
            times[kind] += event.duration_ns
    longest = sorted(times, key=times.__getitem__, reverse=True)[:count]
    return {kind: round(100 * times[kind] / sum(times.values()), 1) for kind in longest}
