"""The planners: an LSTM that writes one keyword a sentence."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from storyvae.models.guide import Cues, Guide, Lead, none_said
from storyvae.nn.gru import BiGru
from storyvae.nn.linear import Dense, look_up
from storyvae.nn.lstm import Lstm
from storyvae.nn.pointer import Reading
from storyvae.nn.recurrence import scan_rows
from storyvae.spec import Execution, ModelSpec
from storyvae.types import PAD


class Planning(NamedTuple):
    """What the sampler carries from keyword to keyword."""

    state: Float[Array, "B C"]
    said: Bool[Array, "B 1 M"]  # Of the guide's cues.
    lead: Lead | None = None


class Planner(nn.Module):
    """`expand` is a language model of plans, and `direct` a decoder that starts from the title
    (Wang et al. 2020). `guided` is ours, and has the title's words as its cues."""

    spec: ModelSpec
    execution: Execution

    def setup(self) -> None:
        hidden, precision = self.spec.hidden_size, self.execution.precision
        self.lstm = Lstm(self.spec.embed_size, hidden, precision)
        if self.spec.planner == "direct":
            self.encoder = BiGru(hidden, self.execution)
            self.start = Dense(2 * hidden, precision)
        if self.spec.planner == "guided":
            self.guide = Guide(self.spec, 1, precision)

    def begin(self, table: Float[Array, "V E"], title: Int[Array, "B T"]) -> Planning:
        state, lead = jnp.zeros((len(title), 2 * self.spec.hidden_size)), None
        if self.spec.planner == "direct":
            state = self.start(self.encoder(look_up(table, title), (title != PAD).sum(1))[1])
        if self.spec.planner == "guided":
            lead = self.guide.lead(Cues.of(title, jnp.ones((*title.shape, 1)), table))
        return Planning(state, none_said(len(title), lead), lead)

    def step(
        self, table: Float[Array, "V E"], planning: Planning, keyword: Int[Array, " B"]
    ) -> tuple[Planning, Reading]:
        (state, said, lead), inputs = planning, look_up(table, keyword[:, None])
        if lead:
            said |= lead.cues.said(keyword[:, None])
            inputs = self.guide.feed(inputs, lead, said)
        state = self.lstm()(state, inputs[:, 0])
        return Planning(state, said, lead), self._read(state[:, None], inputs, lead, said)

    def __call__(
        self, table: Float[Array, "V E"], title: Int[Array, "B T"], before: Int[Array, "B K"]
    ) -> Reading:
        """Teacher forcing. `before` holds the keyword before each, and PAD past the plan's end."""
        (state, said, lead), inputs = self.begin(table, title), look_up(table, before)
        if lead:
            said = lead.cues.said(before)
            inputs = self.guide.feed(inputs, lead, said)
        states = scan_rows(self.lstm(), state, inputs, None, (before != PAD).sum(1), self.execution)
        return self._read(states, inputs, lead, said)

    def _read(self, states: Array, inputs: Array, lead: Lead | None, said: Array) -> Reading:
        outputs = states[..., : self.spec.hidden_size]
        return self.guide.read(outputs, inputs, lead, said) if lead else Reading(outputs)
