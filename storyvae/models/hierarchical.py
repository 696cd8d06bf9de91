"""Hierarchical (Fan et al. 2018): a convolutional writer of whole stories, and its fusion."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from storyvae.models.forcing import Dropout, Forced, Stories, decoder_inputs
from storyvae.nn.convolution import SQRT_HALF, GatedConvolution, HashedDropout, Linear, scaled_init
from storyvae.nn.linear import look_up
from storyvae.nn.multiscale import SelfAttention, Slots, Title, TitleAttention, empty_cache
from storyvae.nn.pointer import Reading
from storyvae.nn.softmax import OutputLayer
from storyvae.spec import MAX_LINE_TOKENS, ConvSpec, Execution
from storyvae.types import PAD

ENCODER_KERNEL, DECODER_KERNEL = 3, 4
TITLE_POSITIONS = MAX_LINE_TOKENS + 1  # With its EOS.
EMBEDDING_DEVIATION = 0.1


class Kept(NamedTuple):
    """What a decoder block keeps of the words so far."""

    recent: Float[Array, "B 3 H"]  # The inputs that its kernel still covers.
    cache: tuple[Slots, ...]  # One for each head.


class State(NamedTuple):
    position: Int[Array, " B"]
    memories: tuple[tuple[Kept, ...], ...]  # For each network, for each block.


class Progress(NamedTuple):
    state: State
    titles: tuple[Title, ...]  # One for each network.


class Encoder(nn.Module):
    spec: ConvSpec
    precision: str

    @nn.compact
    def __call__(
        self, embedded: Float[Array, "B T E"], real: Bool[Array, "B T"], dropout: HashedDropout
    ) -> Title:
        widths, reach = self.spec.encoder_widths, ENCODER_KERNEL // 2
        x = Linear(widths[0], self.precision, name="entry")(embedded)
        for i, (width, drop) in enumerate(zip(widths, dropout.fork(len(widths)), strict=True)):
            padded = jnp.pad(drop(x) * real[..., None], ((0, 0), (reach, reach), (0, 0)))
            x, residual = GatedConvolution(width, self.precision, name=f"block_{i}")(x, padded)
            x = (x + residual) * SQRT_HALF
        keys = Linear(self.spec.embed_size, self.precision, name="exit")(x)
        return Title(Slots(keys, (keys + embedded) * SQRT_HALF * real[..., None]), real)


class DecoderBlock(nn.Module):
    """Takes whole stories, or with `kept` one word of each."""

    spec: ConvSpec
    width: int
    precision: str

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B W I"],
        embedded: Float[Array, "B W E"],
        positions: Int[Array, "#B W"],
        title: Title,
        dropout: HashedDropout,
        kept: Kept | None,
    ) -> tuple[Float[Array, "B W H"], Kept]:
        heads, precision, reach = self.spec.heads, self.precision, DECODER_KERNEL - 1
        recent, cache = kept or (jnp.zeros((len(x), reach, x.shape[-1])), None)
        padded = jnp.concatenate([recent, dropout(x)], 1)
        x, residual = GatedConvolution(self.width, precision, name="convolution")(x, padded)
        x += TitleAttention(precision, name="title")(x, embedded, title)
        attend = SelfAttention(heads, self.spec.embed_size // heads, precision, name="story")
        read, cache = attend(x, positions, cache)
        x = nn.LayerNorm(name="norm")(x + read)
        return (x + residual) * SQRT_HALF, Kept(padded[:, -reach:], cache)


class Network(nn.Module):
    """One whole model: embeddings, encoder, decoder and output layer."""

    spec: ConvSpec
    precision: str

    def setup(self) -> None:
        spec, precision = self.spec, self.precision
        words, size = spec.vocab_size, spec.embed_size
        normal = nn.initializers.normal(EMBEDDING_DEVIATION)
        self.embedding = self.param("embedding", normal, (words, size))
        self.title_positions = self.param("title_positions", normal, (TITLE_POSITIONS, size))
        self.story_positions = self.param("story_positions", normal, (spec.positions, size))
        self.encoder = Encoder(spec, precision)
        self.entry = Linear(spec.decoder_widths[0], precision)
        self.block = [DecoderBlock(spec, width, precision) for width in spec.decoder_widths]
        self.exit = Linear(size, precision)
        self.output = OutputLayer(
            self.param("output_table", scaled_init(1.0, size), (words, size)),
            self.param("output_bias", nn.zeros, (words,)),
        )

    def __call__(
        self, title: Int[Array, "B T"], words: Int[Array, "B W"], dropout: HashedDropout
    ) -> Float[Array, "B W E"]:
        encoding, decoding = dropout.fork(2)
        positions = jnp.arange(words.shape[1])[None]
        return self.decode(words, positions, self.encode(title, encoding), decoding)[0]

    def encode(self, title: Int[Array, "B T"], dropout: HashedDropout) -> Title:
        drop, dropout = dropout.fork(2)
        places = look_up(self.title_positions, jnp.arange(title.shape[1]))
        return self.encoder(drop(look_up(self.embedding, title) + places), title != PAD, dropout)

    def decode(
        self,
        words: Int[Array, "B W"],
        positions: Int[Array, "#B W"],
        title: Title,
        dropout: HashedDropout,
        memories: tuple[Kept, ...] | None = None,
    ) -> tuple[Float[Array, "B W E"], tuple[Kept, ...]]:
        drop_in, drop_out, *drops = dropout.fork(2 + len(self.block))
        places = look_up(self.story_positions, positions)
        embedded = drop_in(look_up(self.embedding, words) + places)
        x, after = self.entry(embedded), []
        for i, block in enumerate(self.block):
            x, kept = block(
                x, embedded, positions, title, drops[i], memories[i] if memories else None
            )
            after.append(kept)
        return drop_out(self.exit(x)), tuple(after)

    def empty_memories(self, rows: int, width: int) -> tuple[Kept, ...]:
        heads, widths = self.spec.heads, self.spec.decoder_widths
        return tuple(
            Kept(
                jnp.zeros((rows, DECODER_KERNEL - 1, inputs)),
                empty_cache(rows, width, heads, self.spec.embed_size // heads, self.precision),
            )
            for inputs in (widths[0], *widths[:-1])
        )


class Fusion(nn.Module):
    """Gates the states of two models, and mixes them into one."""

    precision: str

    @nn.compact
    def __call__(
        self, first: Float[Array, "... E"], second: Float[Array, "... E"]
    ) -> Float[Array, "... E"]:
        size, x = first.shape[-1], jnp.concatenate([first, second], -1)
        x *= nn.sigmoid(Linear(2 * size, self.precision, name="gates")(x))
        for i in range(2):
            x = Linear(2 * size, self.precision, name=f"linear_{i}")(x)
            x = nn.glu(nn.LayerNorm(name=f"norm_{i}")(x))
        return nn.LayerNorm(name="norm_2")(Linear(size, self.precision, name="linear_2")(x))


class Hierarchical(nn.Module):
    """One network, or under fusion a frozen one and a second that learns beside it."""

    spec: ConvSpec
    execution: Execution = Execution()

    def setup(self) -> None:
        self.first = Network(self.spec, self.execution.precision)
        if self.spec.fusion:
            self.second = Network(self.spec, self.execution.precision)
            self.fusion = Fusion(self.execution.precision)

    @property
    def output(self) -> OutputLayer:
        return self._networks()[-1].output

    def __call__(
        self, stories: Stories, noise: Float[Array, "B 1 0"], dropout: Dropout | None = None
    ) -> Forced:
        words = decoder_inputs(stories.lines[:, 0], dropout)
        thinning = (dropout.units, dropout.stream(1)) if dropout else ()
        return Forced(Reading(self.features(stories.title, words, *thinning)[:, None]))

    def features(
        self,
        title: Int[Array, "B T"],
        words: Int[Array, "B W"],
        dropout: float = 0.0,
        keys: PRNGKeyArray | None = None,
    ) -> Float[Array, "B W E"]:
        """What `output` reads after each of `words`. Dropout needs a key for each story."""
        self._check_width(words.shape[1])
        *frozen, learning = self._networks()
        features = [network(title, words, HashedDropout()) for network in frozen]
        features.append(learning(title, words, HashedDropout.from_keys(dropout, keys)))
        return self._fuse(*features)

    def begin_story(
        self, title: Int[Array, "B T"], plan: Int[Array, "B K"], width: int
    ) -> Progress:
        """Makes room for `width` words. Every leaf leads with the batch."""
        self._check_width(width)
        memories = tuple(network.empty_memories(len(title), width) for network in self._networks())
        context = tuple(network.encode(title, HashedDropout()) for network in self._networks())
        return Progress(State(jnp.zeros(len(title), jnp.int32), memories), context)

    def begin_sentence(
        self,
        progress: Progress,
        index: Int[Array, ""],
        noise: Float[Array, "B 0"],
        given: Array | None = None,
    ) -> tuple[State, tuple[Title, ...]]:
        return progress

    def end_sentence(
        self, progress: Progress, index: Int[Array, ""], line: Int[Array, "B T"], state: State
    ) -> Progress:
        return Progress(state, progress.titles)

    def step(
        self, state: State, word: Int[Array, " B"], context: tuple[Title, ...]
    ) -> tuple[State, Float[Array, "B E"]]:
        """Feeds each row one word. A row given PAD stays put, and its features mean nothing."""
        moves, features, memories = word != PAD, [], []
        for network, title, before in zip(self._networks(), context, state.memories, strict=True):
            x, after = network.decode(
                word[:, None], state.position[:, None], title, HashedDropout(), before
            )
            features.append(x[:, 0])
            memories.append(
                tuple(
                    Kept(jnp.where(moves[:, None, None], new.recent, old.recent), new.cache)
                    for old, new in zip(before, after, strict=True)
                )
            )
        return State(state.position + moves, tuple(memories)), self._fuse(*features)

    def logits(self, features: Float[Array, "B E"]) -> Float[Array, "B V"]:
        return self.output.logits(features, self.execution.precision)

    def _networks(self) -> list[Network]:
        return [self.first, self.second] if self.spec.fusion else [self.first]

    def _fuse(
        self, first: Float[Array, "... E"], second: Float[Array, "... E"] | None = None
    ) -> Float[Array, "... E"]:
        return first if second is None else self.fusion(lax.stop_gradient(first), second)

    def _check_width(self, width: int) -> None:
        if width > self.spec.positions:
            raise ValueError(f"{width} words do not fit in {self.spec.positions} positions.")
