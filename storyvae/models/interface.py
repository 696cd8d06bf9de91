"""The network interface: all that training, sampling, scoring and probing know of a model.

A family defines two classes. Its `NetworkSpec` has `family`, the name that model.json stores, its
own fields, and `traits`, which is all that other code may read. It may also name a
`pretrained_tokenizer` and `frozen_params`. Its `Network` has `__call__` for teacher forcing, and
`begin_story`, `begin_sentence`, `step` and `end_sentence` for the sampler.
"""

import dataclasses
import sys
from typing import ClassVar, NamedTuple, TypeAlias

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from storyvae.errors import UserError
from storyvae.models.batch import StoryBatch
from storyvae.models.parts.latent import LatentInput, LatentOutput
from storyvae.nn.dropout import Dropout
from storyvae.nn.pointer import OutputFeatures
from storyvae.spec.execution import Execution
from storyvae.text.tokenizers.interface import Tokenizer
from storyvae.types import Params, PyTree

Logits: TypeAlias = Float[Array, "B V"]


class Traits(NamedTuple):
    """What code outside a family may know of one of its models."""

    latent_size: int = 0
    residual_latent: bool = False  # z at its prior's mean is as none, so the model needs no z.
    title_in_seed: bool = False  # Under one seed, each title gets its own noise.
    has_plan: bool = False
    title_starts_plan: bool = False  # The title's keywords are the plan's first.
    plan_inline: bool = False  # The decoder writes each keyword, just before its sentence.
    one_pass: bool = False  # The decoder runs on through sentence ends, so a story is one line.
    max_length: int = sys.maxsize  # Of a story, in tokens.
    traceable: bool = False  # It has `attention_weights`.
    has_kv_cache: bool = False  # Its state holds every token.
    sentence_overhead: int = 0  # If it packs a story into one sequence: tokens added to a sentence.
    batch_tokens: int = sys.maxsize  # The most tokens written at once, by default.


@dataclasses.dataclass(frozen=True)
class NetworkSpec:
    """All that decides which function the weights compute. A family adds its own fields."""

    family: ClassVar[str]  # Stored in model.json.
    vocab_size: int
    open_ended: bool = dataclasses.field(default=False, kw_only=True)  # Ends with an empty line.

    @property
    def traits(self) -> Traits:
        raise NotImplementedError

    def for_run(self, source: "NetworkSpec | None") -> "NetworkSpec":
        """As a run records it. Refuses a run that cannot start from `source`, or from nothing."""
        return self

    def for_export(self) -> "NetworkSpec":
        """As it may leave this machine: with none of its folders."""
        return self

    def on_base(self, base: str) -> "NetworkSpec":
        """With its pretrained base read from this folder or Hugging Face id."""
        raise UserError("this model has no pretrained base; leave out base.")

    def pretrained_tokenizer(self) -> Tokenizer | None:
        """Without one, a model has the commonest words of its corpus."""
        return None

    def frozen_params(self, precision: str, training: bool) -> Params:
        """Weights that the network reads beside its own. They are neither trained nor saved."""
        return {}

    def for_inference(self, params: Params, precision: str) -> Params:
        """Trained weights as the sampler and the scorer take them."""
        return params


class ModelOutput(NamedTuple):
    """The result of teacher forcing. A part that the model lacks is None."""

    targets: StoryBatch  # What the features predict.
    words: OutputFeatures  # Of [B, S, W] steps.
    plan: OutputFeatures | None = None  # Of [B, S, K] steps.
    latent: LatentOutput | None = None


class AttentionWeights(NamedTuple):
    """What one step attends to. A part that the model lacks is None."""

    source_tokens: Int[Array, "B W"]
    cache_tokens: Int[Array, "B M"]
    source: Float[Array, "B W"] | None = None
    cache: Float[Array, "B M"] | None = None
    gate: Float[Array, "B C"] | None = None  # 1 passes the source's read, and 0 the cache's.


class Network(nn.Module):
    """A family subclasses this. Its states are its own pytrees, whose leaves lead with the batch.

    The sampler calls `begin_story`, and for each sentence `begin_sentence`, `step` for every
    token, and `end_sentence`. A plan comes first, from `begin_plan` and `plan_step`, or a keyword
    comes before each sentence, from `keyword_step`.
    """

    spec: NetworkSpec
    execution: Execution = Execution()

    def __call__(
        self, stories: StoryBatch, noise: Float[Array, "B S Z"], dropout: Dropout | None = None
    ) -> ModelOutput:
        """Teacher forcing. `noise` draws each z from its posterior."""
        raise NotImplementedError

    def text_output(self, stories: StoryBatch) -> ModelOutput:
        """To rerank drafts by: with each z at its posterior's mean, or with none if it can."""
        return self(stories, jnp.zeros((*stories.lines.shape[:2], self.spec.traits.latent_size)))

    def begin_plan(self, title: Int[Array, "B T"]) -> PyTree:
        raise NotImplementedError

    def plan_step(self, state: PyTree, token: Int[Array, " B"]) -> tuple[PyTree, Logits]:
        raise NotImplementedError

    def begin_story(self, given: StoryBatch, max_length: int) -> PyTree:
        """Prefills the story's state from the title and whatever else is known."""
        raise NotImplementedError

    def begin_sentence(
        self, story: PyTree, index: Int[Array, ""], latent: LatentInput
    ) -> tuple[PyTree, PyTree]:
        """The decoder's first state, and the context that stays fixed through the sentence."""
        raise NotImplementedError

    def step(
        self, state: PyTree, token: Int[Array, " B"], context: PyTree
    ) -> tuple[PyTree, Logits]:
        """Reads one token, of which a sentence's first is BOS. PAD leaves a row as it is."""
        raise NotImplementedError

    def keyword_step(
        self, state: PyTree, token: Int[Array, " B"], context: PyTree
    ) -> tuple[PyTree, Logits]:
        """The same for a keyword's tokens, of which the first is EOS."""
        raise NotImplementedError

    def end_sentence(
        self, story: PyTree, index: Int[Array, ""], line: Int[Array, "B T"], state: PyTree
    ) -> PyTree:
        raise NotImplementedError

    def attention_weights(self, story: PyTree, state: PyTree, context: PyTree) -> AttentionWeights:
        """Of the step from `state`."""
        raise NotImplementedError
