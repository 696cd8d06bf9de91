"""The network interface: all that training, sampling, scoring and probing know of a model."""

import dataclasses
import sys
from typing import ClassVar, NamedTuple, TypeAlias

import flax.linen as nn
from jaxtyping import Array, Float, Int

from storyvae.errors import UserError
from storyvae.models.batch import StoryBatch
from storyvae.models.parts.latent import LatentInput, LatentOutput
from storyvae.nn.dropout import Dropout
from storyvae.nn.pointer import OutputFeatures
from storyvae.spec.execution import Execution
from storyvae.types import Params, PyTree

Logits: TypeAlias = Float[Array, "B V"]


class Traits(NamedTuple):
    """What code outside a family may know of one of its models."""

    latent_size: int = 0
    has_plan: bool = False
    title_starts_plan: bool = False  # The title's keywords are the plan's first.
    one_pass: bool = False  # The decoder runs on through sentence ends, so a story is one line.
    max_length: int = sys.maxsize  # Of a story, in tokens.


@dataclasses.dataclass(frozen=True)
class NetworkSpec:
    """All that decides which function the weights compute. A family adds its own fields."""

    family: ClassVar[str]  # Stored in model.json.
    vocab_size: int
    open_ended: bool = dataclasses.field(default=False, kw_only=True)  # Ends with an empty line.

    @property
    def traits(self) -> Traits:
        raise NotImplementedError

    def check_start(self, from_another_model: bool) -> None:
        """Refuses a run that cannot start this way."""

    def for_inference(self, params: Params, precision: str) -> Params:
        """Trained weights as the sampler and the scorer take them."""
        return params


class ModelOutput(NamedTuple):
    """The result of teacher forcing. A part that the model lacks is None."""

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
    token, and `end_sentence`. A plan comes first, from `begin_plan` and `plan_step`.
    """

    spec: NetworkSpec
    execution: Execution = Execution()

    def __call__(
        self, stories: StoryBatch, noise: Float[Array, "B S Z"], dropout: Dropout | None = None
    ) -> ModelOutput:
        """Teacher forcing. `noise` draws each z from its posterior."""
        raise NotImplementedError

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

    def end_sentence(
        self, story: PyTree, index: Int[Array, ""], line: Int[Array, "B T"], state: PyTree
    ) -> PyTree:
        raise NotImplementedError

    def attention_weights(self, story: PyTree, state: PyTree, context: PyTree) -> AttentionWeights:
        """Of the step from `state`."""
        raise UserError("this model has no cache or gate to trace; load a recurrent preset.")
