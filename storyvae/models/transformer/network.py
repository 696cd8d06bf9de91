"""The pretrained family's network. This adds the sampler's steps to its teacher forcing."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from storyvae.models.batch import (
    StoryBatch,
    lengths_of,
    without_eos,
)
from storyvae.models.interface import Logits
from storyvae.models.parts.cache import push
from storyvae.models.parts.latent import LatentInput
from storyvae.models.transformer.forcing import TeacherForced
from storyvae.models.transformer.parts import summary_of
from storyvae.models.transformer.sequence import (
    NO_MARKER,
    Tokens,
    header,
    marker_of,
)
from storyvae.models.transformer.token_vectors import token_vectors
from storyvae.nn.attention import Memory
from storyvae.nn.pointer import OutputFeatures
from storyvae.nn.rows import InPlace, either
from storyvae.types import BOS, EOS, PAD, PyTree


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


class TransformerNetwork(TeacherForced):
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
        return summary_of(story.middle, story.total)

    def is_past_its_positions(self, state: TransformerState) -> Bool[Array, " B"]:
        return state.position > self.config.positions
