"""Dropout whose masks depend on the story alone, not on its batch or device."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, UInt32


class Dropout(NamedTuple):
    keys: Key[Array, " B"]  # One for each story.
    words: float  # The share of the decoder's input words that become UNK.
    units: float

    def stream(self, number: int) -> Key[Array, " B"]:
        return jax.vmap(jax.random.fold_in, (0, None))(self.keys, number)

    def mask(self, stream: int, rate: float, shape: tuple[int, ...]) -> Array:
        """True with chance `rate`. The first axis of `shape` is the story."""
        return jax.vmap(lambda key: jax.random.bernoulli(key, rate, shape[1:]))(self.stream(stream))


class HashedDropout(NamedTuple):
    """Dropout whose masks are a hash of the row's seed, the position and the channel.

    So neither neighbours nor padding move a mask, and a CPU makes one for a few multiplications.
    """

    rate: float = 0.0
    seeds: UInt32[Array, " B"] | None = None

    @classmethod
    def from_keys(cls, rate: float, keys: Key[Array, " B"] | None) -> "HashedDropout":
        if keys is None or not rate:
            return cls()
        return cls(rate, jax.vmap(lambda key: jax.random.bits(key, (), jnp.uint32))(keys))

    def fork(self, count: int) -> list["HashedDropout"]:
        """Independent ones, for as many places."""
        if self.seeds is None:
            return [self] * count
        return [HashedDropout(self.rate, _scramble(self.seeds + i + 1)) for i in range(count)]

    def __call__(self, x: Float[Array, "B W I"]) -> Float[Array, "B W I"]:
        if self.seeds is None:
            return x
        places = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
        bits = _scramble(_scramble(places) ^ self.seeds[:, None, None])
        return jnp.where(bits >= jnp.uint32(int(self.rate * 2**32)), x / (1 - self.rate), 0)


def _scramble(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """A bijection in which every bit stirs every other. The constants are MurmurHash3's."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = (x ^ (x >> shift)) * jnp.uint32(factor)
    return x ^ (x >> 16)
