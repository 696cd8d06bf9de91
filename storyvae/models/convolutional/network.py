"""Hierarchical (Fan et al. 2018): a convolutional model of whole stories, and its fusion."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from storyvae.models.batch import StoryBatch, decoder_inputs
from storyvae.models.convolutional.layers import ConvSeq2Seq, Fusion, LayerCache
from storyvae.models.convolutional.spec import ConvSpec
from storyvae.models.interface import Logits, ModelOutput, Network
from storyvae.models.parts.latent import LatentInput
from storyvae.nn.dropout import Dropout, HashedDropout
from storyvae.nn.multiscale import EncodedTitle
from storyvae.nn.pointer import OutputFeatures
from storyvae.nn.softmax import OutputLayer
from storyvae.types import PAD


class ConvDecoderState(NamedTuple):
    position: Int[Array, " B"]
    caches: tuple[tuple[LayerCache, ...], ...]  # For each network, for each block.


class ConvStoryState(NamedTuple):
    state: ConvDecoderState
    titles: tuple[EncodedTitle, ...]  # One for each network.


class Hierarchical(Network):
    """One network, or under fusion a frozen one and a second that learns beside it."""

    spec: ConvSpec

    def setup(self) -> None:
        self.first = ConvSeq2Seq(self.spec, self.execution.precision)
        if self.spec.fusion:
            self.second = ConvSeq2Seq(self.spec, self.execution.precision)
            self.fusion = Fusion(self.execution.precision)

    @property
    def output(self) -> OutputLayer:
        return self._networks()[-1].output

    def __call__(
        self, stories: StoryBatch, noise: Float[Array, "B 1 0"], dropout: Dropout | None = None
    ) -> ModelOutput:
        words = decoder_inputs(stories.lines[:, 0], dropout)
        noise_args = (dropout.units, dropout.stream(1)) if dropout else ()
        return ModelOutput(
            stories,
            OutputFeatures(self.output, self.features(stories.title, words, *noise_args)[:, None]),
        )

    def features(
        self,
        title: Int[Array, "B T"],
        words: Int[Array, "B W"],
        dropout: float = 0.0,
        keys: Key[Array, " B"] | None = None,
    ) -> Float[Array, "B W E"]:
        """What `output` reads after each of `words`. Dropout needs a key for each story."""
        self._check_width(words.shape[1])
        *frozen, learning = self._networks()
        features = [network(title, words, HashedDropout()) for network in frozen]
        features.append(learning(title, words, HashedDropout.from_keys(dropout, keys)))
        return self._fuse(*features)

    def begin_story(self, given: StoryBatch, max_length: int) -> ConvStoryState:
        title, width = given.title, max_length
        self._check_width(width)
        caches = tuple(network.empty_caches(len(title), width) for network in self._networks())
        context = tuple(network.encode(title, HashedDropout()) for network in self._networks())
        return ConvStoryState(ConvDecoderState(jnp.zeros(len(title), jnp.int32), caches), context)

    def begin_sentence(
        self, story: ConvStoryState, index: Int[Array, ""], latent: LatentInput
    ) -> tuple[ConvDecoderState, tuple[EncodedTitle, ...]]:
        return story

    def end_sentence(
        self,
        story: ConvStoryState,
        index: Int[Array, ""],
        line: Int[Array, "B T"],
        state: ConvDecoderState,
    ) -> ConvStoryState:
        return ConvStoryState(state, story.titles)

    def step(
        self, state: ConvDecoderState, token: Int[Array, " B"], context: tuple[EncodedTitle, ...]
    ) -> tuple[ConvDecoderState, Logits]:
        moves, features, caches = token != PAD, [], []
        for network, title, before in zip(self._networks(), context, state.caches, strict=True):
            x, after = network.decode(
                token[:, None], state.position[:, None], title, HashedDropout(), before
            )
            features.append(x[:, 0])
            caches.append(
                tuple(
                    LayerCache(jnp.where(moves[:, None, None], new.recent, old.recent), new.cache)
                    for old, new in zip(before, after, strict=True)
                )
            )
        logits = self.output.logits(self._fuse(*features), self.execution.precision)
        return ConvDecoderState(state.position + moves, tuple(caches)), logits

    def is_past_its_positions(self, state: ConvDecoderState) -> Bool[Array, " B"]:
        return state.position > self.spec.positions

    def _networks(self) -> list[ConvSeq2Seq]:
        return [self.first, self.second] if self.spec.fusion else [self.first]

    def _fuse(
        self, first: Float[Array, "... E"], second: Float[Array, "... E"] | None = None
    ) -> Float[Array, "... E"]:
        return first if second is None else self.fusion(lax.stop_gradient(first), second)

    def _check_width(self, width: int) -> None:
        if width > self.spec.positions:
            raise ValueError(f"{width} words do not fit in {self.spec.positions} positions.")
