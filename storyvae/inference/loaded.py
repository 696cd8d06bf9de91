"""A model whose weights are ready to write and to score with."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from etils import epath

from storyvae.errors import MissingBaseError, UserError
from storyvae.inference.encoding import StoryEncoder
from storyvae.models.interface import Network, NetworkSpec
from storyvae.models.registry import build
from storyvae.runtime import devices
from storyvae.spec.execution import PRECISIONS, Execution
from storyvae.storage.model_folder import DEFAULT_MODEL, Description, SavedModel, read_model
from storyvae.types import Params, PyTree

_LONG_KV_BLOCKS = 4  # A long story reads so many times the positions at once.


class Placed(NamedTuple):
    """A network, with its weights on every local device."""

    network: Network
    params: Params

    def run(self, function: Callable[..., PyTree], shared: PyTree, rows: PyTree) -> PyTree:
        """Dispatches `function(network, params, shared, rows)`, with the rows dealt to devices."""
        return devices.sharded(function, self.network)((self.params, shared), devices.deal(rows))

    def advance(
        self, function: Callable[..., PyTree], shared: PyTree, rows: PyTree, carry: PyTree
    ) -> PyTree:
        """The same with a last argument that an earlier call returned, and that is used up."""
        compiled = devices.sharded(function, self.network, carries=True)
        return compiled((self.params, shared), devices.deal(rows), carry)


class LoadedModel:
    """It may write at a lower precision than it scores. Each is prepared when first needed."""

    def __init__(
        self,
        description: Description,
        params: Params,
        scoring: Execution,
        writing: Execution | None = None,
    ) -> None:
        self.description, self.encode = description, StoryEncoder(description)
        self.scoring, self.writing = scoring, writing or scoring
        self._params, self.reranker = params, params.get("reranker")
        self._placed: dict[Execution, Placed] = {}

    @classmethod
    def of(cls, saved: SavedModel, precision: str | None = None) -> "LoadedModel":
        """With no `precision`, it takes the defaults that docs/pretrained.md lists."""
        spec, platform = saved.description.spec, jax.default_backend()
        if precision not in (None, *PRECISIONS):
            raise UserError(f"precision is {precision!r:.40}; choose {' or '.join(PRECISIONS)}.")
        if precision == "int8" and not spec.base_identity():
            raise UserError("only a pretrained base is rounded to int8; leave out precision.")

        def execution(name: str) -> Execution:
            own = Execution.for_platform(platform, "float32" if name == "int8" else name)
            block = own.kv_block * (_LONG_KV_BLOCKS if spec.traits.outlined else 1)
            return dataclasses.replace(own, int8=name == "int8", kv_block=block)

        names = (precision, precision) if precision else _default_precisions(spec, platform)
        return cls(saved.description, saved.params, *map(execution, names))

    def placed(self, execution: Execution) -> Placed:
        if execution not in self._placed:
            spec = self.description.spec
            params = devices.replicate(spec.for_inference(self._params, execution))
            self._placed[execution] = Placed(build(spec, execution), params)
        return self._placed[execution]


def _default_precisions(spec: NetworkSpec, platform: str) -> tuple[str, str]:
    """For scoring and for writing. An accelerator holds one copy of a pretrained base for both."""
    if platform == "cpu":
        return "float32", "int8" if spec.base_identity() else "float32"
    fast = spec.accelerator_precision(devices.has_bfloat16(platform))
    return fast if spec.base_identity() else "float32", fast


def read_chosen(folder: epath.Path, base: str | None) -> SavedModel:
    """As `read_model`, with a way out for someone who has no network."""
    try:
        return read_model(folder, base)
    except MissingBaseError as error:
        if folder.name != DEFAULT_MODEL:
            raise
        raise MissingBaseError(f'{error} The model named "embedded" needs no download.') from None
