"""Spreading work over devices and hosts. This is the only file that calls `pmap`."""

import contextlib
import functools
import pathlib
import re
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm.auto import tqdm

from storyvae.errors import UserError
from storyvae.types import PyTree

AXIS = "devices"
_TRANSIENT: dict[str, Any] = {"leave": False, "disable": None}  # Shown only to a person.


def data_parallel(
    function: Callable[..., PyTree],
    *,
    same_result: bool,
    donate: bool = False,
    carries: bool = False,
) -> Any:
    """Compiles `function(shared, shard)` for every device.

    `shared` has no device axis and `shard` has one, as `split` makes it. With `same_result` the
    function reduces over `AXIS` itself, and its result has no device axis either. If it
    `carries`, it takes a second shard, whose memory it reuses.
    """
    return jax.pmap(
        _in_full_float32(function),
        AXIS,
        in_axes=(None, 0, 0) if carries else (None, 0),
        out_axes=None if same_result else 0,
        donate_argnums=(0,) * donate + (2,) * carries,
    )


@functools.cache
def sharded(
    function: Callable[..., PyTree], model: Hashable, carries: bool = False
) -> Callable[..., PyTree]:
    """Compiles `function(model, *shared, shard)`, and says so while it does."""

    def traced(shared: tuple[PyTree, ...], *shards: PyTree) -> PyTree:
        notice = tqdm(desc="Compiling for this kind of call", bar_format="{desc}", **_TRANSIENT)
        notices.enter_context(notice)
        return function(model, *shared, *shards)

    def call(shared: tuple[PyTree, ...], *shards: PyTree) -> PyTree:
        with notices:
            return compiled(shared, *shards)

    notices = contextlib.ExitStack()
    compiled = data_parallel(traced, same_result=False, carries=carries)
    return call


def _in_full_float32(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """By default, a TPU rounds a product's float32 operands to bfloat16, and a GPU to TF32.

    A CPU rounds nothing, and asking it not to would lose its fast matrix-vector kernels.
    """

    @functools.wraps(function)
    def exact(*arguments: PyTree) -> PyTree:
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            return function(*arguments)

    return exact


def has_bfloat16(platform: str) -> bool:
    """Whether the device multiplies in it. Elsewhere it saves memory, and costs time."""
    if platform == "cpu":
        about = pathlib.Path("/proc/cpuinfo")
        return about.exists() and bool(re.search(r"\b(avx512|amx)_bf16\b", about.read_text()))
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return not re.match(r"[1-7]\.", capability)  # A T4 is 7.5.


def replicate(tree: PyTree) -> PyTree:
    """Puts a copy on each of this host's devices, as `data_parallel` wants its `shared`."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (AXIS,))
    return jax.device_put(tree, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()))


def host_share(count: int) -> slice:
    """This host's part of `count` items, which divide evenly over the devices."""
    each = count // jax.process_count()
    return slice(each * jax.process_index(), each * (jax.process_index() + 1))


def split(tree: PyTree) -> PyTree:
    """Deals the rows of this host's share to its devices."""
    count = jax.local_device_count()
    return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), tree)


def deal(tree: PyTree) -> PyTree:
    """Deals this host's share of all the rows to its devices."""
    return split(jax.tree.map(lambda x: x[host_share(len(x))], tree))


def join(shards: jax.Array) -> np.ndarray:
    """The rows of every device of every host, in order."""
    rows = np.asarray(shards).reshape(shards.shape[0] * shards.shape[1], *shards.shape[2:])
    if jax.process_count() == 1:
        return rows
    return np.asarray(multihost_utils.process_allgather(rows, tiled=True))


def one_ahead(dispatches: Iterator[PyTree]) -> Iterator[PyTree]:
    """Yields each once the next has been sent, so that devices work while the host reads."""
    pending = next(dispatches, None)
    while pending is not None:
        sent = next(dispatches, None)
        yield pending
        pending = sent


def is_first_host() -> bool:
    return jax.process_index() == 0


def check_hosts_agree(value: object, what: str) -> None:
    """Fails on every host unless all have the same `value`, as its `repr` shows it."""
    if jax.process_count() > 1:
        digests = multihost_utils.process_allgather(np.uint32(zlib.crc32(repr(value).encode())))
        if len(np.unique(digests)) > 1:
            raise UserError(
                f"the hosts see different {what}; give all the same flags and the same files."
            )


def on_first_host(action: Callable[[], int | None]) -> int:
    """Runs `action` on one host while the others wait. All get its number, or all fail."""
    if jax.process_count() == 1:
        return action() or 0
    outcome = np.array([False, 0], np.int32)
    try:
        if is_first_host():
            outcome[:] = True, action() or 0
    finally:
        succeeded, number = multihost_utils.broadcast_one_to_all(outcome)
    if not succeeded:
        raise UserError("process 0 has stopped; its output says why.")
    return int(number)
