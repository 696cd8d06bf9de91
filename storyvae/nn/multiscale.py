"""The two attentions of Fan et al. 2018: over the title, and gated multi-scale self-attention.

W is words a story, D the width of a head, and G a count of gated networks.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from storyvae.nn.convolution import GLU_GAIN, Linear, scaled_init
from storyvae.nn.linear import Product, matmul

_MASKED = -1e30


class KVCache(NamedTuple):
    """What one head can attend to."""

    keys: Float[Array, "B M D"]
    values: Float[Array, "B M D"]


class EncodedTitle(NamedTuple):
    kv: KVCache  # The values are zero at padding, so an absent title reads as zero.
    mask: Bool[Array, "B T"]


class TitleAttention(nn.Module):
    """One head over the title, asked by the decoder's state and its input word's embedding."""

    precision: str

    @nn.compact
    def __call__(
        self, x: Float[Array, "B W H"], embedded: Float[Array, "B W E"], title: EncodedTitle
    ) -> Float[Array, "B W H"]:
        queries = Linear(embedded.shape[-1], self.precision, name="query")(x) + embedded
        scores = _scores(queries, title.kv, title.mask[:, None], self.precision)
        read = _products(nn.softmax(scores), title.kv.values, self.precision)
        return Linear(x.shape[-1], self.precision, name="out")(read)


class GatedLayer(NamedTuple):
    """The same layer of several gated networks."""

    kernel: Float[Array, "I G O"]
    bias: Float[Array, "G O"]


class SelfAttention(nn.Module):
    """Head s, counted from 1, sees positions 0, s, 2s, ... strictly before the query.

    The gated networks are stacked: every head's query, then each head's key and value.
    """

    heads: int
    head_size: int
    precision: str

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B W H"],
        positions: Int[Array, "#B W"],
        cache: tuple[KVCache, ...] | None = None,
    ) -> tuple[Float[Array, "B W H"], tuple[KVCache, ...]]:
        """Without a cache, `x` is whole stories. With one, it is the next word of each."""
        size, strides, groups = (
            self.head_size,
            _strides(self.heads),
            [self.heads] + [2] * self.heads,
        )
        layers = [
            self._layer(0, x.shape[-1], 4 * size, GLU_GAIN),
            self._layer(1, 2 * size, 2 * size, GLU_GAIN),
            self._layer(2, size, size, 1.0),
        ]
        if cache is None:
            for_queries, *for_keys_and_values = zip(
                *(_split(layer, groups) for layer in layers), strict=True
            )
            queries = _gated(for_queries, x, self.precision)
            cache = tuple(
                KVCache(*jnp.unstack(_gated(networks, x[:, ::stride], self.precision), axis=2))
                for stride, networks in zip(strides, for_keys_and_values, strict=True)
            )
        else:
            queries, *pairs = lax.split(_gated(layers, x, self.precision), groups, 2)
            cache = tuple(
                _store(kv, pair[:, 0], positions[:, 0], stride)
                for stride, kv, pair in zip(strides, cache, pairs, strict=True)
            )
        reads = [
            _read_earlier(query, kv, positions, stride, self.precision)
            for stride, kv, query in zip(strides, cache, jnp.unstack(queries, axis=2), strict=True)
        ]
        return Linear(x.shape[-1], self.precision, name="out")(jnp.concatenate(reads, -1)), cache

    def _layer(self, index: int, inputs: int, size: int, gain: float) -> GatedLayer:
        shape = 3 * self.heads, size
        kernel = self.param(f"kernel_{index}", scaled_init(gain, inputs), (inputs, *shape))
        return GatedLayer(kernel, self.param(f"bias_{index}", nn.zeros, shape))


def empty_cache(
    rows: int, width: int, heads: int, size: int, precision: str
) -> tuple[KVCache, ...]:
    """Room for each head's own positions among `width`, rounded as the products will read them."""
    shapes = [(rows, -(-width // stride), size) for stride in _strides(heads)]
    return tuple(
        KVCache(jnp.zeros(shape, precision), jnp.zeros(shape, precision)) for shape in shapes
    )


def _strides(heads: int) -> range:
    return range(1, heads + 1)


def _split(layer: GatedLayer, groups: Sequence[int]) -> list[GatedLayer]:
    return list(map(GatedLayer, lax.split(layer.kernel, groups, 1), lax.split(layer.bias, groups)))


def _gated(
    layers: Sequence[GatedLayer], x: Float[Array, "B W H"], precision: str
) -> Float[Array, "B W G D"]:
    """Runs several networks on one input, which makes their first layers a single product."""
    first, *later = layers
    y = Product(first.kernel.reshape(x.shape[-1], -1), precision)(x)
    y = y.reshape(-1, *first.bias.shape) + first.bias
    for layer in later:
        y = _products(nn.glu(y), layer.kernel, precision, axis=1) + layer.bias
    return y.reshape(*x.shape[:2], *y.shape[1:])


def _store(
    kv: KVCache, pair: Float[Array, "B 2 D"], position: Int[Array, " B"], stride: int
) -> KVCache:
    """Writes a key and a value to slot ceil(position / stride).

    Slot i is for position i * stride, and is read only at later positions. Earlier positions write
    there too, but are overwritten before any read, so they need no mask. Nor do paused rows.
    """
    place = jnp.arange(len(pair)), -(-position // stride)
    key, value = jnp.unstack(pair.astype(kv.keys.dtype), axis=1)
    return KVCache(
        kv.keys.at[place].set(key, mode="drop"), kv.values.at[place].set(value, mode="drop")
    )


def _read_earlier(
    queries: Float[Array, "B W D"],
    kv: KVCache,
    positions: Int[Array, "#B W"],
    stride: int,
    precision: str,
) -> Float[Array, "B W D"]:
    """A softmax over the earlier slots and one more, whose score and value are zero."""
    earlier = stride * jnp.arange(kv.keys.shape[1]) < positions[..., None]
    scores = _scores(queries, kv, earlier, precision)
    peak = lax.stop_gradient(scores).max(-1, keepdims=True, initial=0)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + jnp.exp(-peak)
    # Divide first. After a rounded product, the scores' gradients no longer cancel, and blow up.
    return _products(weights / total, kv.values, precision)


def _scores(
    queries: Float[Array, "B W D"], kv: KVCache, seen: Bool[Array, "#B #W M"], precision: str
) -> Float[Array, "B W M"]:
    queries = queries / math.sqrt(queries.shape[-1])
    return jnp.where(seen, _products(queries, kv.keys.swapaxes(1, 2), precision), _MASKED)


def _products(
    a: Float[Array, "_ _ _"], b: Float[Array, "_ _ _"], precision: str, axis: int = 0
) -> Float[Array, "_ _ _"]:
    """One matrix product for each index of `axis`."""
    return jax.vmap(functools.partial(matmul, precision=precision), axis, axis)(a, b)
