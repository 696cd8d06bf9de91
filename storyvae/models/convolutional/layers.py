"""The encoder, the decoder and the fusion layer of Hierarchical."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from storyvae.models.convolutional.spec import ConvSpec
from storyvae.nn.convolution import SQRT_HALF, GatedConvolution, Linear, scaled_init
from storyvae.nn.dropout import HashedDropout
from storyvae.nn.linear import look_up
from storyvae.nn.multiscale import EncodedTitle, KVCache, SelfAttention, TitleAttention, empty_cache
from storyvae.nn.softmax import OutputLayer
from storyvae.spec.checks import MAX_LINE_TOKENS
from storyvae.types import PAD

ENCODER_KERNEL, DECODER_KERNEL = 3, 4
TITLE_POSITIONS = MAX_LINE_TOKENS + 1  # With its EOS.
EMBEDDING_DEVIATION = 0.1


class LayerCache(NamedTuple):
    """What a decoder block keeps of the words so far."""

    recent: Float[Array, "B 3 H"]  # The inputs that its kernel still covers.
    cache: tuple[KVCache, ...]  # One for each head.


class ConvEncoder(nn.Module):
    spec: ConvSpec
    precision: str

    @nn.compact
    def __call__(
        self, embedded: Float[Array, "B T E"], mask: Bool[Array, "B T"], dropout: HashedDropout
    ) -> EncodedTitle:
        widths, reach = self.spec.encoder_widths, ENCODER_KERNEL // 2
        x = Linear(widths[0], self.precision, name="entry")(embedded)
        for i, (width, drop) in enumerate(zip(widths, dropout.fork(len(widths)), strict=True)):
            padded = jnp.pad(drop(x) * mask[..., None], ((0, 0), (reach, reach), (0, 0)))
            x, residual = GatedConvolution(width, self.precision, name=f"block_{i}")(x, padded)
            x = (x + residual) * SQRT_HALF
        keys = Linear(self.spec.embed_size, self.precision, name="exit")(x)
        return EncodedTitle(KVCache(keys, (keys + embedded) * SQRT_HALF * mask[..., None]), mask)


class DecoderBlock(nn.Module):
    """Takes whole stories, or with `layer_cache` one word of each."""

    spec: ConvSpec
    width: int
    precision: str

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B W I"],
        embedded: Float[Array, "B W E"],
        positions: Int[Array, "#B W"],
        title: EncodedTitle,
        dropout: HashedDropout,
        layer_cache: LayerCache | None,
    ) -> tuple[Float[Array, "B W H"], LayerCache]:
        heads, precision, reach = self.spec.heads, self.precision, DECODER_KERNEL - 1
        recent, cache = layer_cache or (jnp.zeros((len(x), reach, x.shape[-1])), None)
        padded = jnp.concatenate([recent, dropout(x)], 1)
        x, residual = GatedConvolution(self.width, precision, name="convolution")(x, padded)
        x += TitleAttention(precision, name="title")(x, embedded, title)
        attend = SelfAttention(heads, self.spec.embed_size // heads, precision, name="story")
        read, cache = attend(x, positions, cache)
        x = nn.LayerNorm(name="norm")(x + read)
        return (x + residual) * SQRT_HALF, LayerCache(padded[:, -reach:], cache)


class ConvSeq2Seq(nn.Module):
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
        self.encoder = ConvEncoder(spec, precision)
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

    def encode(self, title: Int[Array, "B T"], dropout: HashedDropout) -> EncodedTitle:
        drop, dropout = dropout.fork(2)
        places = look_up(self.title_positions, jnp.arange(title.shape[1]))
        return self.encoder(drop(look_up(self.embedding, title) + places), title != PAD, dropout)

    def decode(
        self,
        words: Int[Array, "B W"],
        positions: Int[Array, "#B W"],
        title: EncodedTitle,
        dropout: HashedDropout,
        caches: tuple[LayerCache, ...] | None = None,
    ) -> tuple[Float[Array, "B W E"], tuple[LayerCache, ...]]:
        drop_in, drop_out, *drops = dropout.fork(2 + len(self.block))
        places = look_up(self.story_positions, positions)
        embedded = drop_in(look_up(self.embedding, words) + places)
        x, after = self.entry(embedded), []
        for i, block in enumerate(self.block):
            x, layer_cache = block(
                x, embedded, positions, title, drops[i], caches[i] if caches else None
            )
            after.append(layer_cache)
        return drop_out(self.exit(x)), tuple(after)

    def empty_caches(self, rows: int, width: int) -> tuple[LayerCache, ...]:
        heads, widths = self.spec.heads, self.spec.decoder_widths
        return tuple(
            LayerCache(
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
