"""The network interface: all that training, sampling and scoring know of a model.

A family defines two classes. Its `NetworkSpec` has `family`, the name that model.json stores, its
own fields, and `traits`, which is all that other code may read. It may also name a
`pretrained_tokenizer` and `frozen_params`. Its `Network` has `__call__` for teacher forcing, and
`begin_story`, `begin_sentence`, `step` and `end_sentence` for the sampler.
"""

import dataclasses
import sys
from typing import Any, ClassVar, NamedTuple, TypeAlias

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from storyvae.errors import UserError
from storyvae.models.batch import PackedShape, StoryBatch
from storyvae.models.parts.latent import LatentInput, LatentOutput
from storyvae.nn.dropout import Dropout
from storyvae.nn.pointer import OutputFeatures
from storyvae.spec.execution import Execution
from storyvae.text.tokenizers.interface import Ids, Tokenizer
from storyvae.types import EOS, PAD, Params, PyTree

Logits: TypeAlias = Float[Array, "B V"]
_FEWEST_ROWS = 8
DRAFT_STATISTICS = 3  # A reranker reads these beside a `summary`: see inference/rerank.py.


class Traits(NamedTuple):
    """What code outside a family may know of one of its models."""

    latent_size: int = 0
    optional_latent: bool = False  # z holds a sentence, and text can be scored without it.
    has_plan: bool = False
    title_starts_plan: bool = False  # The title's keywords are the plan's first.
    plan_inline: bool = False  # The decoder writes each keyword, just before its sentence.
    outlined: bool = False  # It reads a story as text/layout.py lays it out, and can `read` ahead.
    one_pass: bool = False  # The decoder runs on through sentence ends, so a story is one line.
    max_length: int = sys.maxsize  # Of a story, in tokens.
    traceable: bool = False  # It has `attention_weights`.
    packed: bool = False  # It lays the stories of a batch end to end, and needs a `PackedShape`.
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

    def positions_of(self, title: Any, tokens: Any, sentences: Any, keywords: Any) -> Any:
        """Those that a story takes, given its counts of tokens. It works on arrays of them too."""
        return tokens

    def first_tokens(self, title: Ids) -> list[int]:
        """What an outlined model reads before its first line."""
        raise NotImplementedError

    def with_shape(self, stories: StoryBatch, parts: int) -> StoryBatch:
        """With the shape that packs each of so many equal parts, if the network needs one."""
        if not self.traits.packed:
            return stories
        title, lines, plan = (np.asarray(x) for x in stories[:3])
        counted = title > PAD, lines > PAD, lines[..., 0] > PAD, plan > EOS
        positions = self.positions_of(*(x.reshape(len(x), -1).sum(1) for x in counted))
        return stories._replace(packed=PackedShape.holding(positions.reshape(parts, -1)))

    def for_run(self, source: "NetworkSpec | None") -> "NetworkSpec":
        """As a run records it. Refuses a run that cannot start from `source`, or from nothing."""
        return self

    def for_export(self) -> "NetworkSpec":
        """As it may leave this machine: with none of its folders."""
        return self

    def on_base(self, base: str) -> "NetworkSpec":
        """With its pretrained base read from this folder or Hugging Face id."""
        raise UserError("this model has no pretrained base; leave out base.")

    def base_identity(self) -> str:
        """It changes whenever the files of a pretrained base do."""
        return ""

    def pretrained_tokenizer(self) -> Tokenizer | None:
        """Without one, a model has the commonest words of its corpus."""
        return None

    def accelerator_precision(self, has_bfloat16: bool) -> str:
        """The default on a GPU or TPU, for training and decoding."""
        return "bfloat16" if has_bfloat16 else "float32"

    def frozen_params(self, precision: str) -> Params:
        """Weights that the network reads beside its own. They are neither trained nor saved."""
        return {}

    def frozen_shapes(self, precision: str) -> Params:
        """Of `frozen_params`, without reading them."""
        return {}

    def for_inference(self, params: Params, execution: Execution) -> Params:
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
        """The same with no z and no plan, where the latent is optional."""
        raise NotImplementedError

    def step_sizes(self, rows: int) -> list[int]:
        """How many of a batch's unfinished rows to step at once. Each size is compiled."""
        return [rows, *(rows // x for x in (2, 4, 8) if rows // x >= _FEWEST_ROWS)]

    def begin_plan(self, title: Int[Array, "B T"]) -> PyTree:
        raise NotImplementedError

    def plan_step(self, state: PyTree, token: Int[Array, " B"]) -> tuple[PyTree, Logits]:
        raise NotImplementedError

    def begin_story(self, given: StoryBatch, max_length: int) -> PyTree:
        """Prefills the story's state from the title and whatever else is known."""
        raise NotImplementedError

    def empty_story(self, rows: int, positions: int) -> PyTree:
        """An outlined model's state before it has read anything."""
        raise NotImplementedError

    def read(
        self, story: PyTree, ids: Int[Array, "B W"], index: Int[Array, " B"], counts: Array
    ) -> PyTree:
        """Prefills lines, each of which starts with EOS. The first is `index` of `counts`."""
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

    def summary(self, story: PyTree) -> Float[Array, "B C"] | None:
        """Of a finished story, if the weights have a `reranker` to read it."""
        return None

    def is_past_its_positions(self, state: PyTree) -> Bool[Array, " B"] | bool:
        """Whether a row has read more tokens than the model can."""
        return False

    def attention_weights(self, story: PyTree, state: PyTree, context: PyTree) -> AttentionWeights:
        """Of the step from `state`."""
        raise NotImplementedError
