"""`transformer_cvae`, and with its parts switched off `transformer_lm`.

The posterior reads a sentence's pooled embeddings, so it means something from the first step. The
prior reads the hidden state just before the sentence, so one causal pass gives every prior and
every token's loss. z acts on its keyword and sentence, as `residual.py` describes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from storyvae.models.batch import (
    PackedShape,
    StoryBatch,
    flatten_rows,
    lengths_of,
    with_eos,
    without_eos,
)
from storyvae.models.interface import Logits, ModelOutput, Network
from storyvae.models.parts.cache import Cache, push
from storyvae.models.parts.latent import Latent, LatentInput
from storyvae.models.transformer import residual, weights
from storyvae.models.transformer.decoder import DecoderConfig, decode
from storyvae.models.transformer.sequence import NO_MARKER, Fields, header, marker_of, whole_story
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.nn.attention import Memory
from storyvae.nn.convolution import scaled_init
from storyvae.nn.dropout import Dropout, HashedDropout
from storyvae.nn.gaussian import Gaussian
from storyvae.nn.linear import Dense, look_up
from storyvae.nn.pointer import OutputFeatures
from storyvae.nn.rows import InPlace
from storyvae.nn.softmax import FrozenOutputLayer
from storyvae.types import EOS, PAD, Params

_FEATURE_NORM = 8.0  # Of what the parts read, whatever the base's own scale.
_GAIN_RATE = 20  # So that a short run at LoRA's learning rate can settle z's gain.


class TransformerState(NamedTuple):
    """What the sampler carries from token to token, and from sentence to sentence."""

    kv_cache: InPlace
    position: Int[Array, " B"]
    hidden: Float[Array, "B H"]  # At the last token read.
    counts: Int[Array, " B"]  # Of sentences in the story.
    cache: Int[Array, "B M"]  # The gated cache's queue.
    remaining: Float[Array, "B Z"]  # Of a residual latent's offset.


class TransformerContext(NamedTuple):
    marker: Int[Array, " B"]
    z: Float[Array, "B Z"]  # Of a residual latent, the offset from its prior's mean.
    memory: Memory | None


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


class TransformerNetwork(Network):
    spec: TransformerSpec

    def setup(self) -> None:
        spec, precision = self.spec, self.execution.precision
        self.config = config = spec.opened_base.config
        self.lora = Lora(config, spec.lora_rank)
        self.markers = self.param("markers", nn.initializers.normal(0.5), (NO_MARKER, config.size))
        self.latent = Latent(
            spec.latent_size, spec.prior, spec.prior_size, spec.bag_size, precision
        )
        self.is_residual = spec.residual_size > 0
        if self.is_residual:
            self.z_gain = self.param("z_gain", nn.zeros, (spec.latent_size,))
        self.z_to_states = Dense(2 * config.size, precision, nn.zeros)
        self.bag_to_states = Dense(config.size, precision, nn.zeros)
        width = spec.cache_hidden_size
        self.cache = Cache(spec.cache_size, width, width, self.execution)
        self.states_to_cache = Dense(3 * width, precision)
        self.cache_to_states = Dense(config.size, precision, nn.zeros)

    # Teacher forcing.

    def __call__(
        self, stories: StoryBatch, noise: Float[Array, "B S Z"], dropout: Dropout | None = None
    ) -> ModelOutput:
        fields = Fields.of(stories)
        if dropout:
            fields = fields.dropped(dropout, self.spec.open_ended, self.is_residual)
        return self._force(fields, noise, dropout)

    def text_output(self, stories: StoryBatch) -> ModelOutput:
        """Of the text alone, with no keywords and no z."""
        fields = Fields.of(stories._replace(plan=jnp.zeros_like(stories.plan)))
        fields = fields._replace(has_latent=~fields.has_latent)
        noise = jnp.zeros((*stories.lines.shape[:2], self.spec.latent_size))
        return self._force(fields, noise)._replace(plan=None, latent=None)

    def _force(
        self, fields: Fields, noise: Float[Array, "B S Z"], dropout: Dropout | None = None
    ) -> ModelOutput:
        stories, base = fields.stories, self._base
        (z, posterior), has_z = self._infer(stories.lines, noise), fields.has_latent[:, None, None]
        z_in, z_out = self._project(z * has_z)

        sequences, ids, places = whole_story(
            self.spec.prefix, fields, self.spec.open_ended, dropout
        )
        size = stories.packed or PackedShape(sequences.ids.size, sequences.ids.shape[1])
        tokens, positions, segment_ids = sequences.packed(size.total)
        inputs = self._embed(tokens.ids, tokens.markers)
        inputs += jnp.pad(z_in, ((0, 0), (1, 0), (0, 0)))[segment_ids, tokens.sentences]
        if dropout and dropout.units:
            masks = HashedDropout.from_keys(dropout.units, dropout.stream(1))
            inputs *= masks(jnp.ones((len(z), size.longest, self.config.size)))[
                segment_ids, positions
            ]
        hidden, decoder = inputs, self._decoder()
        if not self.is_initializing():  # Making the first weights needs shapes alone.
            hidden, _ = decoder(inputs, positions, segment_ids, shape=(len(z), size.longest))

        latent = None
        if posterior:
            # The prior and the bag of words read the decoder, and do not train it.
            c = _normalized(lax.stop_gradient(hidden[places[..., 0] - 1]))
            zipf = self._output._replace(
                bias=base["bias"] - jnp.log1p(jnp.arange(self.spec.vocab_size))
            )
            latent = self.latent.output(z, posterior, c, zipf)
            latent = latent._replace(
                bag=OutputFeatures(zipf, self.bag_to_states(latent.bag.states))
            )

        states = hidden[places] + z_out[:, :, None]
        if latent and self.is_residual:
            offset = z - lax.stop_gradient(latent.prior.mean)
            bias = self._bias(residual.remaining_at_each(offset, ids, self._token_vectors(ids)))
            states = jnp.where(has_z[..., None], lax.stop_gradient(states) + bias, states)
        if self.spec.cache_size:
            memory = self._memory(flatten_rows(self._queues(stories)))
            states = self._with_cache(flatten_rows(states), memory).reshape(states.shape)
        keyword, words = jnp.split(states, [1 + stories.plan.shape[2]], 2)
        plan = OutputFeatures(self._output, keyword) if self.spec.plan else None
        targets = stories._replace(plan=with_eos(stories.plan))
        return ModelOutput(targets, OutputFeatures(self._output, words), plan, latent)

    def _infer(
        self, lines: Int[Array, "B S T"], noise: Float[Array, "B S Z"]
    ) -> tuple[Float[Array, "B S Z"], Gaussian | None]:
        if not self.is_residual:
            centred = self._embed(lines) - self._base["mean_embedding"]
            pooled = jnp.sum(centred, 2, where=lines[..., None] > EOS)
            return self.latent.infer(noise, _normalized(pooled))
        pooled = residual.token_scale(self.spec.latent_size) * self._token_vectors(lines).sum(2)
        z, posterior = self.latent.infer(noise, _normalized(pooled) / _FEATURE_NORM)
        return z + pooled, posterior and posterior._replace(mean=posterior.mean + pooled)

    def _queues(self, stories: StoryBatch) -> Int[Array, "B S M"]:
        """The cache as each sentence finds it."""

        def step(queue: Array, line: Array) -> tuple[Array, Array]:
            return push(queue, without_eos(line)), queue

        return lax.scan(step, self._first_queue(stories.title), stories.lines.swapaxes(0, 1))[
            1
        ].swapaxes(0, 1)

    # Sampling.

    def step_sizes(self, rows: int) -> list[int]:
        size = min(rows, self.execution.decoder_rows or rows)
        return [size, *(x for x in (size // 3, size // 12) if x >= 4)]

    def begin_story(self, given: StoryBatch, max_length: int) -> TransformerState:
        """The titles, and any given endings, are packed and read a block of tokens at a time."""
        (rows, count, _), decoder = given.lines.shape, self._decoder()
        counts = (given.lines[..., 0] != EOS).sum(1)
        ending = given.lines[jnp.arange(rows), counts - 1] * (not self.spec.open_ended)
        headers = header(self.spec.prefix, given.title, ending)
        lengths, block = (
            lengths_of(headers.ids),
            min(8 * rows, self.execution.decoder_rows or 2**12),
        )
        tokens, positions, segment_ids = headers.packed(-(-headers.ids.size // block) * block)
        blocks = self._embed(tokens.ids, tokens.markers), positions, segment_ids

        def prefill(i: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            x, at, row = (lax.dynamic_slice_in_dim(x, i * block, block) for x in blocks)
            hidden, kv_cache = decoder(x, at, row, carry[1])
            return carry[0].at[jnp.where(at == lengths[row] - 1, row, rows)].set(hidden), kv_cache

        length = headers.ids.shape[1] + max_length + count * (1 + given.plan.shape[2])
        empty = self.config.empty_cache(rows, min(length, self.config.positions), self.execution)
        start = jnp.zeros((rows, self.config.size)), empty
        hidden, kv_cache = lax.fori_loop(0, -(-lengths.sum() // block), prefill, start)
        queue, remaining = self._first_queue(given.title), jnp.zeros((rows, self.spec.latent_size))
        return TransformerState(InPlace(kv_cache), lengths, hidden, counts, queue, remaining)

    def begin_sentence(
        self, story: TransformerState, index: Int[Array, ""], latent: LatentInput
    ) -> tuple[TransformerState, TransformerContext]:
        z = self.latent.sample(c := _normalized(story.hidden), latent)
        if self.is_residual:
            z = latent.guidance * (z - self.latent.prior(c).moments().mean)
        marker = marker_of(index, story.counts, self.spec.open_ended)
        context = TransformerContext(marker, z, self._memory(story.cache))
        if not self.spec.plan:  # Else the keyword's first step reads the EOS.
            story, _ = self.step(story, jnp.full_like(marker, EOS), context)
        return story, context

    def step(
        self, state: TransformerState, token: Int[Array, " B"], context: TransformerContext
    ) -> tuple[TransformerState, Logits]:
        inputs = self._embed(token, jnp.where(token == EOS, context.marker, NO_MARKER))
        z_in, z_out = self._project(context.z)
        # A row that is given PAD does not advance, so what it wrote is overwritten.
        (kv_cache, rows), moves = state.kv_cache, token != PAD
        hidden, kv_cache = self._decoder()(inputs + z_in, state.position, rows, kv_cache)
        state = state._replace(
            kv_cache=InPlace(kv_cache, rows),
            position=state.position + moves,
            hidden=jnp.where(moves[:, None], hidden, state.hidden),
        )
        if self.is_residual:
            vector = self._token_vectors(token)
            remaining = residual.remaining_after(state.remaining, context.z, token, vector)
            state, z_out = state._replace(remaining=remaining), self._bias(remaining)
        states = self._with_cache((state.hidden + z_out)[:, None], context.memory)
        return state, OutputFeatures(self._output, states).logits(self.execution.precision)

    def keyword_step(
        self, state: TransformerState, token: Int[Array, " B"], context: TransformerContext
    ) -> tuple[TransformerState, Logits]:
        """A keyword is one word of letters."""
        state, logits = self.step(state, token, context)
        first, later = self._base["keyword_biases"]
        return state, logits + jnp.where(token[:, None] == EOS, first, later)

    def end_sentence(
        self,
        story: TransformerState,
        index: Int[Array, ""],
        line: Int[Array, "B T"],
        state: TransformerState,
    ) -> TransformerState:
        return state._replace(cache=push(state.cache, without_eos(line)))

    def is_past_its_positions(self, state: TransformerState) -> Bool[Array, " B"]:
        return state.position > self.config.positions

    # Shared by both.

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

    def _project(self, z: Float[Array, "... Z"]) -> list[Float[Array, "... H"]]:
        """What a z that is not residual adds to the inputs, and to the last hidden states."""
        if self.is_residual or not self.spec.latent_size:
            return [jnp.zeros((*z.shape[:-1], self.config.size))] * 2
        z_in, z_out = jnp.split(self.z_to_states(z), 2, -1)
        return [self._scale * z_in, z_out]

    def _token_vectors(self, ids: Int[Array, "..."]) -> Float[Array, "... Z"]:
        return residual.token_vectors(self._base, self._output.table, ids)

    def _bias(self, remaining: Float[Array, "... Z"]) -> Float[Array, "... H"]:
        """What a residual latent adds to the last hidden states."""
        gain = residual.token_scale(self.spec.latent_size) / 3 * jnp.exp(_GAIN_RATE * self.z_gain)
        return (gain * remaining) @ self._base["components"].T

    def _first_queue(self, title: Int[Array, "B T"]) -> Int[Array, "B M"]:
        return push(jnp.zeros((len(title), self.spec.cache_size), jnp.int32), without_eos(title))

    def _memory(self, queue: Int[Array, "N M"]) -> Memory | None:
        vectors = _normalized(self._embed(queue) - self._base["mean_embedding"])
        return self.cache.memory(vectors, lengths_of(queue))

    def _with_cache(
        self, states: Float[Array, "N W H"], memory: Memory | None
    ) -> Float[Array, "N W H"]:
        """The gate mixes a read of the cache with one of the decoder's own state."""
        if not (memory and (cell := self.cache.cell())):
            return states
        own = jnp.tanh(self.states_to_cache(_normalized(states)))
        query, read = jnp.split(own, [self.spec.cache_hidden_size], -1)
        mixed, _ = jax.vmap(cell, (1, 1, None), 1)(query, read, memory)
        return states + self.cache_to_states(mixed)


def _normalized(x: Float[Array, "... H"]) -> Float[Array, "... H"]:
    return _FEATURE_NORM * x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)
