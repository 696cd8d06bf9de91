"""The planners: an LSTM that writes one keyword a sentence."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from storyvae.models.batch import StoryBatch, decoder_inputs, lengths_of
from storyvae.models.parts.guide import Conditioning, CopySource, Guide, no_coverage
from storyvae.nn.gru import BiGru
from storyvae.nn.linear import Dense, look_up
from storyvae.nn.lstm import Lstm
from storyvae.nn.pointer import OutputFeatures
from storyvae.nn.recurrence import scan_rows
from storyvae.nn.softmax import OutputLayer
from storyvae.spec.execution import Execution


class PlannerState(NamedTuple):
    """What the sampler carries from keyword to keyword."""

    state: Float[Array, "B C"]
    covered: Bool[Array, "B 1 M"]  # Of the guide's words.
    conditioning: Conditioning | None = None


class Planner(nn.Module):
    """`expand` is a language model of plans, and `direct` a decoder that starts from the title
    (Wang et al. 2020). `guided` is ours, and may copy the title's words."""

    kind: str  # "" switches it off.
    embed_size: int
    size: int
    guide_size: int
    pointer: bool
    execution: Execution

    def setup(self) -> None:
        size, precision = self.size, self.execution.precision
        self.lstm = Lstm(self.embed_size, size, precision)
        self.encoder, self.start = BiGru(size, self.execution), Dense(2 * size, precision)
        self.guide = Guide(self.embed_size, size, self.guide_size, 1, self.pointer, precision)

    def begin(self, table: Float[Array, "V E"], title: Int[Array, "B T"]) -> PlannerState:
        state, guided = jnp.zeros((len(title), 2 * self.size)), None
        if self.kind == "direct":
            state = self.start(self.encoder(look_up(table, title), lengths_of(title))[1])
        if self.kind == "guided":
            guided = self.guide.condition(CopySource.of(title, jnp.ones((*title.shape, 1)), table))
        return PlannerState(state, no_coverage(len(title), guided), guided)

    def step(
        self,
        table: Float[Array, "V E"],
        layer: OutputLayer,
        before: PlannerState,
        keyword: Int[Array, " B"],
    ) -> tuple[PlannerState, OutputFeatures]:
        (state, covered, guided), inputs = before, look_up(table, keyword[:, None])
        if guided:
            covered |= guided.source.covered(keyword[:, None])
            inputs = self.guide.inputs(inputs, guided, covered)
        state = self.lstm()(state, inputs[:, 0])
        features = self._read(layer, state[:, None], inputs, guided, covered)
        return PlannerState(state, covered, guided), features

    def __call__(
        self, table: Float[Array, "V E"], layer: OutputLayer | None, stories: StoryBatch
    ) -> OutputFeatures | None:
        """Teacher forcing."""
        if not (self.kind and layer):
            return None
        before = decoder_inputs(stories.plan[..., 0])
        (state, covered, guided), inputs = self.begin(table, stories.title), look_up(table, before)
        if guided:
            covered = guided.source.covered(before)
            inputs = self.guide.inputs(inputs, guided, covered)
        states = scan_rows(self.lstm(), state, inputs, None, lengths_of(before), self.execution)
        return self._read(layer, states, inputs, guided, covered)

    def _read(
        self,
        layer: OutputLayer,
        states: Array,
        inputs: Array,
        guided: Conditioning | None,
        covered: Array,
    ) -> OutputFeatures:
        outputs = states[..., : self.size]
        if guided:
            return self.guide.read(layer, outputs, inputs, guided, covered)
        return OutputFeatures(layer, outputs)
