"""The Llama architecture as pure functions of its weights. D is the width of a head.

A matrix is [outputs, inputs], as checkpoints store it. `layers` is either a list, which decodes
faster, or one tree stacked along a first axis, which compiles faster for training.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from storyvae.models.transformer.kv_cache import KeysAndValues
from storyvae.nn.linear import contract, matmul
from storyvae.nn.softmax import NEVER
from storyvae.spec.execution import Execution
from storyvae.types import Params, PyTree

_LONG_SEQUENCE = 256
_LORA_ALPHA = 8


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    positions: int
    norm_epsilon: float
    frequencies: tuple[float, ...]  # Of the rotary embedding, in radians a position.
    tied: bool
    bos: int | None

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Of one layer. Those that read the same input are joined."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, self.size),
            "out": (self.size, self.heads * self.head_size),
            "gate_up": (2 * self.mlp_size, self.size),
            "down": (self.size, self.mlp_size),
        }


def scaled(lora: Params) -> Params:
    """The factors as they are stored, with LoRA's alpha over the rank multiplied in."""
    return {k: x * (_LORA_ALPHA / x.shape[1]) if k.endswith("_b") else x for k, x in lora.items()}


def merged(layers: list[Params], lora: Params) -> list[Params]:
    """Each matrix with its low-rank factors added in. It takes over the old one's memory."""

    def matrix(i: int, name: str, x: Array) -> Array:
        return _add_product(x, lora[f"{name}_a"][i], lora[f"{name}_b"][i])

    return [
        {name: matrix(i, name, x) if x.ndim == 2 else x for name, x in layer.items()}
        for i, layer in enumerate(layers)
    ]


@functools.partial(jax.jit, donate_argnums=0)
def _add_product(
    x: Float[Array, "O I"], a: Float[Array, "I R"], b: Float[Array, "R O"]
) -> Float[Array, "O I"]:
    return (x + jnp.einsum("ir,ro->oi", a, b, precision="highest")).astype(x.dtype)


def empty_kv_cache(
    config: LlamaConfig, rows: int, length: int, execution: Execution
) -> list[KeysAndValues]:
    shape = rows, config.kv_heads, length, config.head_size
    return [KeysAndValues.empty(shape, execution)] * config.layers


def forward(
    config: LlamaConfig, precision: str, base: Params, lora: Params, x: Float[Array, "B W H"]
) -> Float[Array, "B W H"]:
    """The last hidden states of whole sequences, from their embeddings."""
    layer: Any = functools.partial(
        _layer, config, Execution(precision), jnp.arange(x.shape[1])[None]
    )
    if isinstance(base["layers"], list):
        for i in range(config.layers):
            x, _ = layer(x, _weights_of(i, base, lora))
    else:
        # The backward pass recomputes all but the projections, and of long sequences those too.
        kept = ["projection"] if x.shape[1] <= _LONG_SEQUENCE else []
        policy = jax.checkpoint_policies.save_only_these_names(*kept)
        layer = jax.checkpoint(layer, prevent_cse=False, policy=policy)
        x, _ = lax.scan(layer, x, (base["layers"], lora))
    return _rms_norm(x, base["norm"], config)


def forward_one(
    config: LlamaConfig,
    execution: Execution,
    base: Params,
    lora: Params,
    x: Float[Array, "B H"],
    position: Int[Array, " B"],
    cache: list[KeysAndValues],
) -> tuple[Float[Array, "B H"], list[KeysAndValues]]:
    """The same for one more token of each row, whose key and value go to `position`."""
    x, after = x[:, None], []
    for i, kv in enumerate(cache):
        x, kv = _layer(config, execution, position[:, None], x, _weights_of(i, base, lora), kv)
        after.append(kv)
    return _rms_norm(x[:, 0], base["norm"], config), after


def _weights_of(i: int, base: Params, lora: Params) -> tuple[Params, Params]:
    def own(layers: PyTree) -> Params:
        return layers[i] if isinstance(layers, list) else jax.tree.map(lambda x: x[i], layers)

    return own(base["layers"]), own(lora)


@functools.partial(jax.jit, static_argnums=(0, 1))  # So that it is traced once for all layers.
def _layer(
    config: LlamaConfig,
    execution: Execution,
    positions: Int[Array, "#B W"],
    x: Float[Array, "B W H"],
    weights: tuple[Params, Params],
    cache: KeysAndValues | None = None,
) -> tuple[Float[Array, "B W H"], Any]:
    (frozen, lora), (rows, width, _), precision = weights, x.shape, execution.precision

    def project(name: str, x: Float[Array, "B W _"]) -> Float[Array, "B W _"]:
        x = x.reshape(rows * width, -1)
        y = matmul(x, frozen[name].view(precision), precision, "oi")
        if lora:
            y += matmul(matmul(x, lora[f"{name}_a"], precision), lora[f"{name}_b"], precision)
        return checkpoint_name(y, "projection").reshape(rows, width, -1)

    qkv = project("qkv", _rms_norm(x, frozen["attention_norm"], config))
    qkv = qkv.reshape(rows, width, -1, config.head_size).swapaxes(1, 2)
    qk, values = jnp.split(qkv, [config.heads + config.kv_heads], 1)
    rotation = _rotations(config, cache.keys.shape[2] if cache else width)[positions]
    queries, keys = jnp.split(_rotate(qk, rotation), [config.heads], 1)

    # The query heads that share a key-value head are rows of one product.
    queries = queries.reshape(rows, config.kv_heads, -1, config.head_size) * config.head_size**-0.5
    if cache:
        cache = cache.with_token(positions[:, 0], (keys[:, :, 0], values[:, :, 0]), precision)
        read = cache.attend(queries, positions[:, 0], execution)
    else:
        scores = contract("bhqd,bhmd->bhqm", queries, keys, precision)
        causal = (
            jnp.arange(width) <= jnp.tile(positions[0], config.heads // config.kv_heads)[:, None]
        )
        attention = jax.nn.softmax(jnp.where(causal, scores, NEVER))
        read = contract("bhqm,bhmd->bhqd", attention, values, precision)
    read = read.reshape(rows, config.heads, width, -1).swapaxes(1, 2)
    x += project("out", read.reshape(rows, width, -1))

    gate, up = jnp.split(project("gate_up", _rms_norm(x, frozen["mlp_norm"], config)), 2, -1)
    return x + project("down", jax.nn.silu(gate) * up), cache


def _rms_norm(x: Float[Array, "... H"], scale: Array, config: LlamaConfig) -> Float[Array, "... H"]:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_epsilon) * scale


def _rotations(config: LlamaConfig, length: int) -> Float[Array, "M D"]:
    """Each position's cosines and sines. As a constant, or XLA computes them anew for each head."""
    angles = np.outer(np.arange(length, dtype=np.float32), np.array(config.frequencies, "float32"))
    return jnp.asarray(np.concatenate([np.cos(angles), np.sin(angles)], 1))


def _rotate(
    x: Float[Array, "B heads W D"], rotation: Float[Array, "#B W D"]
) -> Float[Array, "B heads W D"]:
    (a, b), (cos, sin) = jnp.split(x, 2, -1), jnp.split(rotation[:, None], 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
