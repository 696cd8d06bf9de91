"""The writer: CVAE-Cache (Li et al. 2019), whose latent and cache can each be switched off."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from storyvae.models.cache import Cache, advance
from storyvae.nn.attention import Attention, Gate, Memory, Reader
from storyvae.nn.gaussian import Gaussian, GaussianHead
from storyvae.nn.gru import BiGru, Gru, GruCell
from storyvae.nn.linear import Dense, Product, uniform_init
from storyvae.nn.recurrence import scan_rows
from storyvae.nn.softmax import OutputLayer
from storyvae.spec import Execution, ModelSpec
from storyvae.types import BOS, PAD, Params


class Context(NamedTuple):
    """What the decoder attends to while it writes one sentence."""

    previous: Memory
    cache: Memory | None


@struct.dataclass
class DecoderCell:
    """The one-token step (eqs. 6 to 8). Teacher forcing and the sampler both call it."""

    gru: GruCell
    read_previous: Reader
    read_cache: Reader | None
    gate: Gate | None

    def __call__(
        self, state: Float[Array, "N H"], word: Float[Array, "N E"], context: Context
    ) -> Float[Array, "N H"]:
        read = self.read_previous(state, context.previous)
        if self.read_cache and self.gate and context.cache:
            cached = self.read_cache(state, context.cache)
            read = self.gate(state, read, cached, has_cache=context.cache.real[:, :1] > 0)
        return self.gru(state, jnp.concatenate([word, read], -1))


class Forced(NamedTuple):
    """What teacher forcing yields for each sentence. The last two need a latent."""

    states: Float[Array, "N T H"]
    kl: Float[Array, "N Z"]
    bag_state: Float[Array, "N H"] | None


class Writer(nn.Module):
    """Writes a sentence from the line before it, a latent, and a cache of the lines before that."""

    spec: ModelSpec
    execution: Execution = Execution()

    def setup(self) -> None:
        spec, execution, precision = self.spec, self.execution, self.execution.precision
        hidden = spec.hidden_size
        self.embedding = self.param("embedding", uniform_init, (spec.vocab_size, spec.embed_size))
        self.encoder = BiGru(hidden, execution)
        self.attention = Attention(hidden, spec.attention_size, execution)
        self.start = Dense(hidden, precision)
        self.decoder = Gru(spec.embed_size + 2 * hidden, hidden, precision)
        self.output = self._output_layer("output", hidden)
        if spec.cache_size:
            self.cache_encoder = BiGru(hidden, execution)
            self.cache_attention = Attention(hidden, spec.attention_size, execution)
            self.gate = self.param("gate", uniform_init, (5 * hidden, 2 * hidden))
        if spec.latent_size:
            self.recognition = GaussianHead(spec.latent_size, 0, precision)
            self.prior = GaussianHead(spec.latent_size, spec.prior_size, precision)
            self.bag_hidden = Dense(spec.bag_size, precision)
            self.bag = self._output_layer("bag", spec.bag_size)

    def _output_layer(self, name: str, size: int) -> OutputLayer:
        words = self.spec.vocab_size
        tied = self.spec.tie_embeddings
        table = self.embedding if tied else self.param(f"{name}_table", uniform_init, (words, size))
        return OutputLayer(table, self.param(f"{name}_bias", nn.zeros, (words,)))

    def embed(self, words: Int[Array, "..."]) -> Float[Array, "... E"]:
        return jnp.take(self.embedding, words, axis=0, mode="clip")

    def encode(self, lines: Int[Array, "N T"]) -> tuple[Float[Array, "N T C"], Float[Array, "N C"]]:
        """Each token's state, and each line's summary: the paper's x and c."""
        return self.encoder(self.embed(lines), _lengths(lines))

    def context(
        self,
        previous: Int[Array, "N T"],
        previous_states: Float[Array, "N T C"],
        cache: Cache | None,
    ) -> Context:
        memory = self.attention.memory(previous_states, _lengths(previous))
        if cache is None or not self.spec.cache_size:
            return Context(memory, None)
        lengths = _lengths(cache.words)
        states, _ = self.cache_encoder(self.embed(cache.words), lengths)
        return Context(memory, self.cache_attention.memory(states, lengths))

    def cell(self, cached: bool = True) -> DecoderCell:
        if not (cached and self.spec.cache_size):
            return DecoderCell(self.decoder(), self.attention.reader(), None, None)
        gate = Gate(Product(self.gate, self.execution.precision))
        return DecoderCell(
            self.decoder(), self.attention.reader(), self.cache_attention.reader(), gate
        )

    def begin(
        self, previous: Int[Array, "N T"], cache: Cache, noise: Float[Array, "N Z"]
    ) -> tuple[Float[Array, "N H"], Context]:
        """The decoder's first state (eq. 5) and context for a sentence, with z from the prior."""
        states, c = self.encode(previous)
        z = self.prior(c).sample(noise) if self.spec.latent_size else noise
        return self.start(z, c), self.context(previous, states, cache)

    def __call__(
        self, lines: Int[Array, "B L T"], noise: Float[Array, "B S Z"], from_prior: bool = False
    ) -> Forced:
        """Teacher-forces every sentence of every story at once. Each line is encoded once."""
        stories, count, _ = lines.shape
        states, summaries = (
            x.reshape(stories, count, *x.shape[1:]) for x in self.encode(flatten_rows(lines))
        )
        c, x = flatten_rows(summaries[:, :-1]), flatten_rows(summaries[:, 1:])

        z = kl = flatten_rows(noise)  # Both have no columns without a latent.
        bag_state = None
        if self.spec.latent_size:
            prior: Gaussian = self.prior(c)
            posterior: Gaussian = self.recognition(x, c)
            z, kl = (prior if from_prior else posterior).sample(z), posterior.kl(prior)
            bag_state = jnp.tanh(self.bag_hidden(z, c))
        starts, caches = self.start(z, c).reshape(stories, count - 1, -1), self._caches(lines)

        def decode(first: int, end: int, cached: bool) -> Float[Array, "B _ T H"]:
            previous, previous_states, targets, start, cache = (
                flatten_rows(x[:, first:end]) for x in (lines, states, lines[:, 1:], starts, caches)
            )
            context = self.context(previous, previous_states, Cache(cache) if cached else None)
            words = self.embed(jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=BOS))
            decoded = scan_rows(
                self.cell(cached), start, words, context, _lengths(targets), self.execution
            )
            return decoded.reshape(stories, end - first, *decoded.shape[1:])

        # The first sentences' cache is always empty. Where arithmetic is the cost, they skip it.
        empty = 1 if self.spec.title_in_cache else 2
        if self.spec.cache_size and self.execution.block_rows and empty < count - 1:
            decoded = jnp.concatenate([decode(0, empty, False), decode(empty, count - 1, True)], 1)
        else:
            decoded = decode(0, count - 1, True)
        return Forced(flatten_rows(decoded), kl, bag_state)

    def _caches(self, lines: Int[Array, "B L T"]) -> Int[Array, "B S M"]:
        """The cache that each sentence sees."""

        def step(cache: Cache, index: Int[Array, ""]) -> tuple[Cache, Cache]:
            return advance(cache, lines[:, index], index, self.spec), cache

        empty = Cache.empty(len(lines), self.spec.cache_size)
        _, caches = lax.scan(step, empty, jnp.arange(lines.shape[1] - 1))
        return caches.words.swapaxes(0, 1)


def init_params(spec: ModelSpec, key: PRNGKeyArray) -> Params:
    """Fresh weights. They depend on the key and the spec, and on nothing else."""
    lines, noise = jnp.zeros((1, 2, 1), jnp.int32), jnp.zeros((1, 1, spec.latent_size))
    return jax.jit(Writer(spec).init)(key, lines, noise)["params"]


def flatten_rows(x: Array) -> Array:
    """Joins the story axis and the line axis."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _lengths(lines: Int[Array, "N T"]) -> Int[Array, " N"]:
    return (lines != PAD).sum(1)
