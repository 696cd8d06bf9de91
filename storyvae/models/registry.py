"""The families of networks, by their stored names."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from storyvae.errors import UserError
from storyvae.models.batch import StoryBatch
from storyvae.models.convolutional.network import Hierarchical
from storyvae.models.convolutional.spec import ConvSpec
from storyvae.models.interface import Network, NetworkSpec
from storyvae.models.recurrent.network import RecurrentNetwork
from storyvae.models.recurrent.spec import RecurrentSpec
from storyvae.models.transformer.legacy import LegacyNetwork, LegacySpec
from storyvae.models.transformer.network import TransformerNetwork
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.spec.execution import Execution
from storyvae.types import Params

FAMILIES: dict[str, tuple[type[NetworkSpec], type[Network]]] = {
    RecurrentSpec.family: (RecurrentSpec, RecurrentNetwork),
    ConvSpec.family: (ConvSpec, Hierarchical),
    TransformerSpec.family: (TransformerSpec, TransformerNetwork),
}
_STORED = FAMILIES | {LegacySpec.family: (LegacySpec, LegacyNetwork)}


def model_spec(family: str, **fields: Any) -> NetworkSpec:
    if family not in _STORED:
        raise UserError(f"model.family is {family!r}; choose {' or '.join(FAMILIES)}.")
    return _STORED[family][0](**fields)


def build(spec: NetworkSpec, execution: Execution) -> Network:
    return _STORED[spec.family][1](spec, execution)


def init_params(spec: NetworkSpec, key: PRNGKeyArray) -> Params:
    """Fresh weights. They depend on the key and the spec, and on nothing else."""
    line = jnp.zeros((1, 1, 1), jnp.int32)
    stories, noise = StoryBatch(line[0], line, line), jnp.zeros((1, 1, spec.traits.latent_size))
    return jax.jit(build(spec, Execution()).init)(key, stories, noise)["params"]


@functools.cache
def param_shapes(spec: NetworkSpec) -> Params:
    return jax.eval_shape(lambda: init_params(spec, jax.random.key(0)))
