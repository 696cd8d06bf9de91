"""`transformer_cvae`, and with its parts switched off `transformer_lm`.

The lower half of the layers never sees z. It gives the posterior and the prior what they read, so
one causal pass yields every z and every token's loss. z acts on its keyword and sentence, as
`latent.py` describes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from storyvae.models.batch import (
    PackedShape,
    StoryBatch,
    flatten_rows,
    lengths_of,
    with_eos,
    without_eos,
)
from storyvae.models.interface import DRAFT_STATISTICS, Logits, ModelOutput, Network
from storyvae.models.parts.cache import Cache, push
from storyvae.models.parts.latent import LatentInput, LatentOutput
from storyvae.models.transformer import weights
from storyvae.models.transformer.decoder import DecoderConfig, decode
from storyvae.models.transformer.latent import SentenceLatent, normalized, training_variances
from storyvae.models.transformer.sequence import (
    NO_MARKER,
    Fields,
    Tokens,
    header,
    marker_of,
    whole_story,
)
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.models.transformer.token_vectors import token_vectors
from storyvae.nn.attention import Memory
from storyvae.nn.convolution import scaled_init
from storyvae.nn.dropout import Dropout, HashedDropout
from storyvae.nn.linear import Dense, look_up
from storyvae.nn.pointer import OutputFeatures
from storyvae.nn.rows import InPlace, either
from storyvae.nn.softmax import FrozenOutputLayer
from storyvae.types import BOS, EOS, PAD, Params, PyTree


class TransformerState(NamedTuple):
    """What the sampler carries from token to token, and from sentence to sentence."""

    kv_cache: InPlace
    position: Int[Array, " B"]
    counts: Int[Array, " B"]  # Of sentences in the story.
    cache: Int[Array, "B M"]  # The gated cache's queue.
    hidden: Float[Array, "B H"]  # At the last token read.
    middle: Float[Array, "B H"]  # And its state between the halves, as `_readable` gives it.
    total: Float[Array, "B H"]  # The sum of those over the story.
    rest: Float[Array, "B Z"]  # z, less the features of the words that are written.
    words: Int[Array, " B"]  # How many those are. -1: the sentence has not begun.


class TransformerContext(NamedTuple):
    marker: Int[Array, " B"]
    z: Float[Array, "B Z"]
    variance: Float[Array, " B"]  # Of the noise that z is taken to have.
    memory: Memory | None


class Forcing(NamedTuple):
    """Whole stories, packed into N tokens. A sentence has W: EOS, a keyword, BOS and its words."""

    lines: Int[Array, "B S T"]
    ids: Int[Array, "B S W"]
    places: Int[Array, "B S W"]  # Among the packed tokens.
    positions: Int[Array, " N"]
    inputs: Float[Array, "N H"]
    run: Callable[[Float[Array, "N H"], slice], Float[Array, "N H"]]  # Some of the layers.

    def plus(self, x: Float[Array, "N H"], each: Float[Array, "B S _ H"]) -> Float[Array, "N H"]:
        return x.at[self.places].add(each * (self.ids != PAD)[..., None])

    def packed(self, each: Shaped[Array, "..."], fill: float = 0) -> Shaped[Array, " N"]:
        """A number for each token of the sentences. Any other token gets `fill`."""
        at = jnp.where(self.ids == PAD, len(self.positions), self.places)
        return jnp.full(len(self.positions), fill, each.dtype).at[at].set(each, mode="drop")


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

    # Teacher forcing.

    def __call__(
        self, stories: StoryBatch, noise: Float[Array, "B S Z"], dropout: Dropout | None = None
    ) -> ModelOutput:
        fields = Fields.of(stories)
        if not dropout:
            return self._force(fields, noise, jnp.ones(len(noise)))
        fields = fields.dropped(dropout, self.spec.takes_ending)
        return self._force(fields, noise, self._variances(dropout), dropout)

    def text_output(self, stories: StoryBatch) -> ModelOutput:
        """Of the text alone, with no keywords and no z."""
        fields = Fields.of(stories._replace(plan=jnp.zeros_like(stories.plan)))
        noise = jnp.zeros((*stories.lines.shape[:2], self.spec.latent_size))
        output = self._force(fields, noise, jnp.full(len(noise), jnp.inf))
        return output._replace(plan=None, latent=None)

    def _force(
        self,
        fields: Fields,
        noise: Float[Array, "B S Z"],
        variance: Float[Array, " B"],
        dropout: Dropout | None = None,
    ) -> ModelOutput:
        stories, rows, decoder = fields.stories, len(noise), self._decoder()
        sequences, ids, places = whole_story(self.spec, fields, dropout)
        size = stories.packed or PackedShape(sequences.ids.size, sequences.ids.shape[1])
        tokens, positions, segment_ids = sequences.packed(size.total)
        inputs = self._embed(*tokens)
        if dropout and dropout.units:
            masks = HashedDropout.from_keys(dropout.units, dropout.stream(1))
            inputs *= masks(jnp.ones((rows, size.longest, self.config.size)))[
                segment_ids, positions
            ]

        def run(x: Float[Array, "N H"], layers: slice) -> Float[Array, "N H"]:
            if self.is_initializing():  # Making the first weights needs shapes alone.
                return x
            return decoder(x, positions, segment_ids, shape=(rows, size.longest), layers=layers)[0]

        story = Forcing(stories.lines, ids, places, positions, inputs, run)
        states, latent = self._states(story, noise, variance)
        if self.spec.cache_size:  # Each sentence has a cache of its own.
            memory = self._memory(flatten_rows(self._queues(stories)))
            states = flatten_rows(self._with_cache(flatten_rows(states[places]), memory))
            places = jnp.arange(places.size).reshape(places.shape)
        keyword, words = (
            OutputFeatures(self._output, states, places=x)
            for x in jnp.split(places, [1 + stories.plan.shape[2]], 2)
        )
        is_cue = (stories.lines[..., :1] == self.spec.cue) & self.spec.outline
        lines = jnp.where(is_cue, PAD, stories.lines)
        targets = stories._replace(lines=lines, plan=with_eos(stories.plan))
        return ModelOutput(targets, words, keyword if self.spec.plan else None, latent)

    def _variances(self, dropout: Dropout) -> Float[Array, " B"]:
        return training_variances(dropout, self.spec.outline)

    def _states(
        self, story: Forcing, noise: Float[Array, "B S Z"], variance: Float[Array, " B"]
    ) -> tuple[Float[Array, "N H"], LatentOutput | None]:
        """What the output layer reads at each token."""
        if not self.spec.latent_size:
            return story.run(story.inputs, slice(None)), None
        middle = story.run(story.inputs, self.lower)
        read, before = self._readable(middle), story.places[..., 0] - 1
        sums = jnp.pad(read.cumsum(0), ((1, 0), (0, 0)))
        c = _summary(read[before], sums[before + 1] - sums[before - story.positions[before]])

        words = jnp.arange(story.ids.shape[2]) - (story.ids.shape[2] - story.lines.shape[2])
        count, ids = story.packed(jnp.maximum(words, 0)), story.packed(story.ids * (words > 0))
        features = self.z.features(token_vectors(self._base, ids), read, count - 1)
        written = _running_sums(features, count, story.lines.shape[2])
        mean = written[story.places[..., -1]] * (story.ids[..., :1] != PAD)
        z = mean + noise * jnp.sqrt(jnp.minimum(variance, 1))[:, None, None]
        sentence = story.packed(jnp.arange(z.size // z.shape[2]).reshape(*z.shape[:2], 1))
        variances = story.packed(variance[:, None, None], jnp.inf)
        rest = flatten_rows(z)[sentence] - written, count, variances

        states = story.run(middle + self.z.into_layers(middle, *rest), self.upper)
        states += self.z.into_output(states, *rest, self._base["components"])
        return states, self.z.output(mean, noise, c)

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
        """Reads the titles, and any given endings."""
        (rows, count, _), is_static = given.lines.shape, self.execution.static_shapes
        counts = (given.lines[..., 0] != EOS).sum(1)
        ending = given.lines[jnp.arange(rows), counts - 1] * self.spec.takes_ending
        headers = header(self.spec.prefix, given.title, ending)
        length = headers.ids.shape[1] + max_length + count * (1 + given.plan.shape[2])
        empty = self.empty_story(rows, length)
        start = empty._replace(counts=counts, cache=self._first_queue(given.title))
        return self._prefill(start, headers, headers.ids.size if is_static else 8 * rows, is_static)

    def empty_story(self, rows: int, positions: int) -> TransformerState:
        length, zeros = min(positions, self.config.positions), jnp.zeros(rows, int)
        kv_cache = InPlace(self.config.empty_cache(rows, length, self.execution))
        queue, rest = jnp.zeros((rows, self.spec.cache_size), int), (rows, self.spec.latent_size)
        states = jnp.zeros((3, rows, self.config.size))
        return TransformerState._make(
            (kv_cache, zeros, zeros, queue, *states, jnp.zeros(rest), zeros)
        )

    def read(
        self, story: PyTree, ids: Int[Array, "B W"], index: Int[Array, " B"], counts: Array
    ) -> TransformerState:
        markers = marker_of(index[:, None] + (ids == EOS).cumsum(1) - 1, counts[:, None], False)
        tokens = Tokens(ids, jnp.where(ids == EOS, markers, NO_MARKER))
        return self._prefill(story._replace(counts=counts), tokens, 32 * len(ids))

    def _prefill(
        self, story: TransformerState, given: Tokens, block: int, is_static: bool = False
    ) -> TransformerState:
        """The tokens are packed, and read a block at a time, with no z."""
        decoder, rows, lengths = self._decoder(), len(given.ids), lengths_of(given.ids)
        block, ends = min(block, self.execution.decoder_rows or 2**12), story.position + lengths
        tokens, places, segment_ids = given.packed(-(-given.ids.size // block) * block)
        positions = places + story.position.at[segment_ids].get(mode="fill", fill_value=0)

        def prefill(i: Array, carry: tuple[Array, Array, Array, Any]) -> tuple[Any, ...]:
            *own, at, row = (
                lax.dynamic_slice_in_dim(x, i * block, block)
                for x in (*tokens, positions, segment_ids)
            )
            hidden, middle, total, kv_cache = carry
            x, kv_cache = decoder(self._embed(*own), at, row, kv_cache, layers=self.lower)
            read, last = self._readable(x), jnp.where(at == ends[row] - 1, row, rows)
            x, kv_cache = decoder(x, at, row, kv_cache, layers=self.upper)
            return (
                hidden.at[last].set(x),
                middle.at[last].set(read),
                total.at[row].add(read),
                kv_cache,
            )

        start = story.hidden, story.middle, story.total, story.kv_cache.arrays
        used = len(positions) if is_static else lengths.sum()
        hidden, middle, total, kv_cache = lax.fori_loop(0, -(-used // block), prefill, start)
        return story._replace(
            kv_cache=InPlace(kv_cache), position=ends, hidden=hidden, middle=middle, total=total
        )

    def begin_sentence(
        self, story: TransformerState, index: Int[Array, ""], latent: LatentInput
    ) -> tuple[TransformerState, TransformerContext]:
        marker = marker_of(index, story.counts, self.spec.open_ended)
        context = TransformerContext(marker, *self._draw(story, latent), self._memory(story.cache))
        if not (self.spec.plan or self.spec.outline):  # Else the next step reads the EOS.
            story, _ = self.step(story, jnp.full_like(marker, EOS), context)
        return story, context

    def _draw(self, story: TransformerState, asked: LatentInput) -> tuple[Array, Array]:
        if not self.spec.latent_size:
            return asked.noise, jnp.ones(len(asked.noise))
        return self.z.draw(self.summary(story), asked)

    def step(
        self, state: TransformerState, token: Int[Array, " B"], context: TransformerContext
    ) -> tuple[TransformerState, Logits]:
        own = jnp.where(token == BOS, EOS, token) if self.spec.outline else token
        inputs = self._embed(own, jnp.where(own == EOS, context.marker, NO_MARKER))
        new, states = self._read(state, token, inputs, context)
        # A row that is given PAD does not advance, so what it put in the cache is overwritten.
        state = either(token == PAD, state, new._replace(position=state.position + 1))
        states = self._with_cache(states[:, None], context.memory)
        return state, OutputFeatures(self._output, states).logits(self.execution.precision)

    def _read(
        self,
        state: TransformerState,
        token: Int[Array, " B"],
        x: Array,
        context: TransformerContext,
    ) -> tuple[TransformerState, Float[Array, "B H"]]:
        """The state after an embedded token, and what the output layer reads."""
        state, x = self._through(state, x, self.lower)
        state = state._replace(middle=(read := self._readable(x)), total=state.total + read)
        if not self.spec.latent_size:
            return self._through(state, x, self.upper)
        is_word = (state.words >= 0) & (token != BOS) & (token != EOS)
        vectors = token_vectors(self._base, jnp.where(is_word, token, PAD))
        feature = self.z.features(vectors, read, state.words)
        state = state._replace(
            rest=jnp.where(is_word[:, None], state.rest - feature, context.z),
            words=jnp.where(is_word, state.words + 1, jnp.where(token == BOS, 0, -1)),
        )
        rest = state.rest, jnp.maximum(state.words, 0), context.variance
        state, x = self._through(state, x + self.z.into_layers(x, *rest), self.upper)
        return state, x + self.z.into_output(x, *rest, self._base["components"])

    def _through(
        self, state: TransformerState, x: Float[Array, "B H"], layers: slice
    ) -> tuple[TransformerState, Float[Array, "B H"]]:
        kv_cache, rows = state.kv_cache
        x, kv_cache = self._decoder()(x, state.position, rows, kv_cache, layers=layers)
        return state._replace(kv_cache=InPlace(kv_cache, rows)), x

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

    def summary(self, story: TransformerState) -> Float[Array, "B C"]:
        return _summary(story.middle, story.total)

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


def _summary(last: Float[Array, "... H"], total: Float[Array, "... H"]) -> Float[Array, "... C"]:
    """Of a story so far. The prior reads it, and at the story's end so does the reranker."""
    return jnp.concatenate([last, normalized(total)], -1) / 2**0.5


def _running_sums(
    x: Float[Array, "N Z"], count: Int[Array, " N"], most: int
) -> Float[Array, "N Z"]:
    """Of each row and those before it, `count` in all. Each step doubles how far a sum reaches."""
    for reach in (2**i for i in range((most - 1).bit_length())):
        x += jnp.where(count[:, None] > reach, jnp.roll(x, reach, 0), 0)
    return x
