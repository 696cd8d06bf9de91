"""The decoder of Llama, Qwen2 and Qwen3, as one pure function of its weights.

It reads N tokens of any stories, laid end to end, so training, scoring, prefill and stepping differ
only in which tokens they pass. D is the width of a head.

A matrix is [outputs, inputs], as checkpoints store it, and may have LoRA's factors beside it.
Each weight is stacked over the layers, so one layer is compiled for all. To decode on a CPU, a
matrix is a list of the layers' instead, as taking one from a stack would copy it at every step.
"""

import dataclasses
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from storyvae.models.transformer.kv_cache import KeysAndValues
from storyvae.nn.causal_attention import SAVED, causal_attention
from storyvae.nn.linear import matmul
from storyvae.nn.quantization import Quantized
from storyvae.runtime.devices import has_bfloat16
from storyvae.spec.execution import Execution
from storyvae.types import Params

_MANY_TOKENS = 1280
_Carry: TypeAlias = tuple[Float[Array, "N H"], KeysAndValues | None]


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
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
    bos_is_default: bool  # The config names none, so it is that of transformers.
    qkv_bias: bool  # As in Qwen2.
    qk_norm: bool  # As in Qwen3.

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Of one layer. Those that read the same input are joined."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, self.size),
            "out": (self.size, self.heads * self.head_size),
            "gate_up": (2 * self.mlp_size, self.size),
            "down": (self.size, self.mlp_size),
        }

    def empty_cache(self, rows: int, length: int, execution: Execution) -> KeysAndValues:
        shape = rows, self.layers, self.kv_heads, length, self.head_size
        return KeysAndValues.empty(shape, execution)


def decode(
    config: DecoderConfig,
    execution: Execution,
    weights: Params,
    x: Float[Array, "N H"],
    positions: Int[Array, " N"],
    segment_ids: Int[Array, " N"] | None,
    cache: KeysAndValues | None = None,
    *,
    shape: tuple[int, int] = (0, 0),
    layers: slice = slice(None),
) -> tuple[Float[Array, "N H"], KeysAndValues | None]:
    """The hidden states of embedded tokens, and the cache with their keys and values added.

    A token attends to the earlier ones of its segment. The cache has a row for each segment, and
    without one `shape` bounds the count of segments and their length. A token whose segment is past
    the last is padding. `layers` runs only those, and only the last layer's states are normalised.
    """
    chosen = range(config.layers)[layers]
    if not chosen:
        return x, cache
    rotation = _rotations(config, cache.length if cache else shape[1])[positions]

    def layer(carry: _Carry, i: Int[Array, ""]) -> tuple[_Carry, None]:
        (x, cache), own = carry, _Layer(weights["layers"], chosen, i, execution.precision)
        qkv = own.project("qkv", _rms_norm(x, own["attention_norm"], config))
        qkv += own["qkv_bias"] if config.qkv_bias else 0
        qkv = qkv.reshape(len(x), -1, config.head_size)
        queries, keys, values = jnp.split(qkv, [config.heads, config.heads + config.kv_heads], 1)
        if config.qk_norm:
            queries = _rms_norm(queries, own["query_norm"], config)
            keys = _rms_norm(keys, own["key_norm"], config)
        queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)

        if cache:
            cache = cache.with_tokens(i, (keys, values), positions, segment_ids, execution)
            read = cache.attend(i, queries, positions, segment_ids)
        else:  # Attention alone gives each segment a row, so its cost grows with the longest.
            at, kind = (segment_ids, positions), _attention_precision(execution)
            rows = (
                jnp.zeros((*shape, *y.shape[1:]), kind).at[at].set(y.astype(kind))
                for y in (queries, keys, values)
            )
            read = causal_attention(*rows)[at].astype(jnp.float32)
        x += own.project("out", read.reshape(len(x), -1))

        gate, up = jnp.split(own.project("gate_up", _rms_norm(x, own["mlp_norm"], config)), 2, -1)
        return (x + own.project("down", jax.nn.silu(gate) * up), cache), None

    # The backward pass recomputes all but the products, and of many tokens those too.
    kept = ["projection", SAVED] if len(x) <= _MANY_TOKENS else []
    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    step: Any = layer if cache else jax.checkpoint(layer, prevent_cse=False, policy=policy)
    (x, cache), _ = lax.scan(step, (x, cache), np.array(chosen, np.int32))
    return _rms_norm(x, weights["norm"], config) if chosen.stop == config.layers else x, cache


@dataclasses.dataclass
class _Layer:
    """One layer's weights, among those of all."""

    weights: Params
    among: range
    number: Int[Array, ""]
    precision: str

    def __getitem__(self, name: str) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x)[self.number], self.weights[name])

    def project(self, name: str, x: Float[Array, "N _"]) -> Float[Array, "N _"]:
        each, precision = self.weights[name], self.precision
        is_rounded = isinstance(each[0] if isinstance(each, list) else each, Quantized)

        def times(matrix: Any, x: Any) -> Float[Array, "N _"]:
            if is_rounded:
                return matrix.times(x)
            return matmul(x, matrix.view(precision), precision, "oi")

        inputs = Quantized.of(x) if is_rounded else x
        if isinstance(each, list):
            products = [functools.partial(times, each[i]) for i in self.among]
            return lax.switch(self.number - self.among.start, products, inputs)
        y = times(self[name], inputs)
        if f"{name}_a" in self.weights:
            y += matmul(matmul(x, self[f"{name}_a"], precision), self[f"{name}_b"], precision)
        return checkpoint_name(y, "projection")


def _attention_precision(execution: Execution) -> str:
    """On a CPU, rounding costs more than it saves. A GPU without bfloat16 has no such kernel."""
    platform = jax.default_backend()
    return execution.precision if platform != "cpu" and has_bfloat16(platform) else "float32"


def _rms_norm(
    x: Float[Array, "... H"], scale: Array, config: DecoderConfig
) -> Float[Array, "... H"]:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_epsilon) * scale


def _rotations(config: DecoderConfig, length: int) -> Float[Array, "M D"]:
    """Each position's cosines and sines. As a constant, or XLA computes them anew for each head."""
    angles = np.outer(np.arange(length, dtype=np.float32), np.array(config.frequencies, "float32"))
    return jnp.asarray(np.concatenate([np.cos(angles), np.sin(angles)], 1))


def _rotate(
    x: Float[Array, "N heads D"], rotation: Float[Array, "N D"]
) -> Float[Array, "N heads D"]:
    (a, b), (cos, sin) = jnp.split(x, 2, -1), jnp.split(rotation[:, None], 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
