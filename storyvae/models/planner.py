"""The planners of Plan-CVAE (Wang et al. 2020): an LSTM that writes one keyword a sentence."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from storyvae.nn.gru import BiGru
from storyvae.nn.linear import Dense
from storyvae.nn.lstm import Lstm
from storyvae.nn.recurrence import scan_rows
from storyvae.spec import Execution, ModelSpec


class Planner(nn.Module):
    """`expand` is a language model of plans. `direct` is a decoder that starts from the title."""

    spec: ModelSpec
    execution: Execution

    def setup(self) -> None:
        hidden, precision = self.spec.hidden_size, self.execution.precision
        self.lstm = Lstm(self.spec.embed_size, hidden, precision)
        if self.spec.planner == "direct":
            self.encoder = BiGru(hidden, self.execution)
            self.start = Dense(2 * hidden, precision)

    def begin(self, title: Float[Array, "B T E"], lengths: Int[Array, " B"]) -> Float[Array, "B C"]:
        if self.spec.planner == "direct":
            return self.start(self.encoder(title, lengths)[1])
        return jnp.zeros((len(title), 2 * self.spec.hidden_size))

    def step(
        self, state: Float[Array, "B C"], keyword: Float[Array, "B E"]
    ) -> tuple[Float[Array, "B C"], Float[Array, "B H"]]:
        state = self.lstm()(state, keyword)
        return state, state[:, : self.spec.hidden_size]

    def __call__(
        self, state: Float[Array, "B C"], keywords: Float[Array, "B S E"], lengths: Int[Array, " B"]
    ) -> Float[Array, "B S H"]:
        states = scan_rows(self.lstm(), state, keywords, None, lengths, self.execution)
        return states[..., : self.spec.hidden_size]
