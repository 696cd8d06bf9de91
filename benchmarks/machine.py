"""The hardware and the libraries that a figure was measured on."""

import importlib.metadata
import os
import pathlib
import platform
import re
import subprocess
import sys

_LIBRARIES = "jax", "torch", "transformers", "peft", "ctranslate2"


def describe_machine() -> dict[str, str]:
    """JAX is asked in another process, so that this one never holds an accelerator."""
    program = "import jax; x = jax.devices(); print(x[0].platform, len(x), 'x', x[0].device_kind)"
    found = subprocess.check_output([sys.executable, "-c", program], text=True).strip()
    processor = pathlib.Path("/proc/cpuinfo").read_text()
    named = re.search(r"model name\s*: (.*)", processor)
    features = [x for x in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if f" {x}" in processor]
    cores = f"{len(os.sched_getaffinity(0))} cores"
    versions = {x.name.lower(): x.version for x in importlib.metadata.distributions()}
    return {
        **dict(zip(("platform", "devices"), found.split(" ", 1), strict=True)),
        "processor": ", ".join([named[1] if named else platform.machine(), cores, *features]),
        "python": platform.python_version(),
        **{name: versions[name] for name in _LIBRARIES if name in versions},
    }
