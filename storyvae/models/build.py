"""From a spec to its model and its first weights."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import PRNGKeyArray

from storyvae.models.forcing import Stories
from storyvae.models.hierarchical import Hierarchical
from storyvae.models.writer import Writer
from storyvae.spec import AnySpec, ConvSpec, Execution
from storyvae.types import Params

# Both are called for teacher forcing, and have `output` and the sampler's five methods:
# `begin_story`, `begin_sentence`, `step`, `logits` and `end_sentence`.
Model: TypeAlias = Writer | Hierarchical


def build(spec: AnySpec, execution: Execution) -> Model:
    return Hierarchical(spec, execution) if isinstance(spec, ConvSpec) else Writer(spec, execution)


def init_params(spec: AnySpec, key: PRNGKeyArray) -> Params:
    """Fresh weights. They depend on the key and the spec, and on nothing else."""
    word = jnp.zeros((1, 1), jnp.int32)
    stories, noise = Stories(word, word[None], word), jnp.zeros((1, 1, spec.latent_size))
    return jax.jit(build(spec, Execution()).init)(key, stories, noise)["params"]


def param_shapes(spec: AnySpec) -> Params:
    return jax.eval_shape(lambda: init_params(spec, jax.random.key(0)))


def with_zipf_biases(params: Params) -> Params:
    """Each output layer starts at Zipf's law over the ids, which are in order of frequency.

    From zero, a decoder may saturate its state to express those frequencies, and stall there.
    """
    flat = traverse_util.flatten_dict(params)
    for path, bias in flat.items():
        if path[-1] in ("output_bias", "plan_bias", "bag_bias"):
            flat[path] = -jnp.log(jnp.arange(len(bias)) + 1.0)
    return traverse_util.unflatten_dict(flat)
