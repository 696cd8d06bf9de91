"""Settings of the whole process, for the commands and `load`. Importing changes none."""

import ctypes
import gc
import os
import pathlib
import platform
from typing import Any

# glibc's names for them in the environment, with their numbers for `mallopt`.
ALLOCATOR_SETTINGS = {
    "MALLOC_ARENA_MAX": (-8, 1),
    "MALLOC_MMAP_MAX_": (-4, 0),
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**31 - 1),
}


def keep_freed_memory() -> None:
    """Makes glibc reuse a step's scratch memory, which it would unmap and fault in again each step.

    It must run before JAX starts its threads.
    """
    if platform.libc_ver()[0] == "glibc":
        for name, (option, value) in ALLOCATOR_SETTINGS.items():
            if name not in os.environ:
                ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """For after a first step, whose scratch memory the second may not fit into again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def trace_quickly() -> None:
    """Importing and tracing make many objects that last. It must run before JAX is imported."""
    gc.set_threshold(200_000, 50, 50)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")


def compile_quickly() -> None:
    """For a job so short that optimising its programs would take longer than running them."""
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def list_buckets_afresh() -> None:
    """gcsfs would keep each listing for ever, and so miss what other hosts and Orbax write."""
    import fsspec.config

    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


def cache_folder() -> pathlib.Path:
    return pathlib.Path(
        os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache", "storyvae"
    )


def disk_cache() -> Any:
    """A `joblib.Memory`, for results that are slow to make and safe to delete."""
    import joblib

    return joblib.Memory(str(cache_folder()), verbose=0)


def cache_compiled_programs() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX was told of another.

    Several processes get none. Only the first would fill its own, and on later runs the others
    would wait for its share of the autotuning.
    """
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
