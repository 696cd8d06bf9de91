"""The pretrained family's weights, and the steps that teacher forcing and sampling share.

The lower half of the layers never sees z. It gives the posterior and the prior what they read. z
acts on its keyword and sentence, as `latent.py` describes.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from storyvae.models.batch import (
    lengths_of,
    without_eos,
)
from storyvae.models.interface import DRAFT_STATISTICS, Network
from storyvae.models.parts.cache import Cache, push
from storyvae.models.transformer import weights
from storyvae.models.transformer.decoder import DecoderConfig, decode
from storyvae.models.transformer.latent import SentenceLatent, normalized
from storyvae.models.transformer.sequence import (
    NO_MARKER,
)
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.nn.attention import Memory
from storyvae.nn.convolution import scaled_init
from storyvae.nn.linear import Dense, look_up
from storyvae.nn.softmax import FrozenOutputLayer
from storyvae.types import EOS, Params


class Lora(nn.Module):
    """The low-rank factors of every layer's matrices. Together they start at zero."""

    config: DecoderConfig
    rank: int

    @nn.compact
    def __call__(self) -> Params:
        factors: Params = {}
        layers = self.config.layers
        for name, (outputs, inputs) in self.config.matrices().items():
            a = self.param(f"{name}_a", scaled_init(1.0, inputs), (layers, inputs, self.rank))
            b = self.param(f"{name}_b", nn.zeros, (layers, self.rank, outputs))
            factors |= {f"{name}_a": a, f"{name}_b": b}
        return weights.scaled(factors)


class TransformerParts(Network):
    spec: TransformerSpec

    def setup(self) -> None:
        spec, precision = self.spec, self.execution.precision
        self.config = config = spec.opened_base.config
        self.lora = Lora(config, spec.lora_rank)
        self.markers = self.param("markers", nn.initializers.normal(0.5), (NO_MARKER, config.size))
        self.lower, self.upper = slice(config.layers // 2), slice(config.layers // 2, None)
        self._setup_latent()
        width = spec.cache_hidden_size
        self.cache = Cache(spec.cache_size, width, width, self.execution)
        self.states_to_cache = Dense(3 * width, precision)
        self.cache_to_states = Dense(config.size, precision, nn.zeros)

    def _setup_latent(self) -> None:
        spec, width = self.spec, self.config.size
        self.z = SentenceLatent(spec.latent_size, spec.prior, spec.prior_size, width)
        self.param("reranker", nn.zeros, (2 * width + DRAFT_STATISTICS,))  # Fitted after training.

    @property
    def _base(self) -> Params:
        if self.is_initializing():
            table = jnp.zeros((self.spec.vocab_size, self.config.size))
            rows = dict.fromkeys(["mean_embedding", "centre"], table[0])
            components = jnp.zeros((self.config.size, self.spec.latent_size))
            return rows | {"embedding": table, "bias": table[:, 0], "components": components}
        return self.get_variable("params", "base")

    def _decoder(self) -> Callable[..., Any]:
        """With LoRA's factors, unless `for_inference` has merged them into the base."""
        lora = self.lora() if self.is_initializing() or self.has_variable("params", "lora") else {}
        base = self._base | ({"layers": self._base.get("layers", {}) | lora} if lora else {})
        return functools.partial(decode, self.config, self.execution, base)

    @property
    def _output(self) -> FrozenOutputLayer:
        base = self._base
        return FrozenOutputLayer(base["output" if "output" in base else "embedding"], base["bias"])

    def _embed(
        self, ids: Int[Array, "..."], markers: Int[Array, "..."] | None = None
    ) -> Float[Array, "... H"]:
        vectors = look_up(self._base["embedding"], ids)
        if markers is None:
            return vectors
        return vectors + self._scale * jax.nn.one_hot(markers, NO_MARKER) @ self.markers

    @property
    def _scale(self) -> Float[Array, ""]:
        """Of an embedding's elements, which differs tenfold between bases."""
        return look_up(self._base["embedding"], jnp.array(EOS)).std()

    def _readable(self, middle: Float[Array, "... H"]) -> Float[Array, "... H"]:
        """As the next layer reads them, which shrinks their few huge channels. With no gradient."""
        if not self.is_initializing():
            middle *= self._base["layers"]["attention_norm"][self.upper.start]
        return normalized(lax.stop_gradient(middle))

    def _first_queue(self, title: Int[Array, "B T"]) -> Int[Array, "B M"]:
        return push(jnp.zeros((len(title), self.spec.cache_size), jnp.int32), without_eos(title))

    def _memory(self, queue: Int[Array, "N M"]) -> Memory | None:
        vectors = normalized(self._embed(queue) - self._base["mean_embedding"])
        return self.cache.memory(vectors, lengths_of(queue))

    def _with_cache(
        self, states: Float[Array, "N W H"], memory: Memory | None
    ) -> Float[Array, "N W H"]:
        """The gate mixes a read of the cache with one of the decoder's own state."""
        if not (memory and (cell := self.cache.cell())):
            return states
        own = jnp.tanh(self.states_to_cache(normalized(states)))
        query, read = jnp.split(own, [self.spec.cache_hidden_size], -1)
        mixed, _ = jax.vmap(cell, (1, 1, None), 1)(query, read, memory)
        return states + self.cache_to_states(mixed)


def summary_of(last: Float[Array, "... H"], total: Float[Array, "... H"]) -> Float[Array, "... C"]:
    """Of a story so far. The prior reads it, and at the story's end so does the reranker."""
    return jnp.concatenate([last, normalized(total)], -1) / 2**0.5
