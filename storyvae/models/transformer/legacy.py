"""The two latents of stored pretrained models of formats 1 and 2. No new model has them.

In both, the posterior pools a sentence's embeddings, and the prior reads the last hidden state.
One adds a projected z to the decoder's inputs and last states. In the residual one, z is a sum of
token vectors, and its offset from the prior's mean biases the logits toward those not yet written.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from storyvae.models.interface import Traits
from storyvae.models.parts.latent import Latent, LatentInput, LatentOutput
from storyvae.models.transformer.forcing import Forcing
from storyvae.models.transformer.latent import FEATURE_NORM, normalized
from storyvae.models.transformer.network import (
    TransformerContext,
    TransformerNetwork,
    TransformerState,
)
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.models.transformer.token_vectors import token_vectors
from storyvae.nn.dropout import Dropout
from storyvae.nn.linear import Dense
from storyvae.nn.pointer import OutputFeatures
from storyvae.types import EOS, PAD


@dataclasses.dataclass(frozen=True, kw_only=True)
class LegacySpec(TransformerSpec):
    family = "legacy_transformer"

    bag_size: int
    residual_latent: bool = False

    @functools.cached_property
    def prefix(self) -> list[int]:
        """These models were trained with no BOS unless the base's config names one."""
        return super().prefix[self.opened_base.config.bos_is_default :]

    @property
    def vector_size(self) -> int:
        return self.latent_size * self.residual_latent

    @property
    def traits(self) -> Traits:
        return super().traits._replace(optional_latent=self.vector_size > 0)


class LegacyNetwork(TransformerNetwork):
    spec: LegacySpec

    def _setup_latent(self) -> None:
        spec, precision, width = self.spec, self.execution.precision, self.config.size
        self.latent = Latent(
            spec.latent_size, spec.prior, spec.prior_size, spec.bag_size, precision
        )
        if spec.vector_size:
            self.z_gain = self.param("z_gain", nn.zeros, (spec.latent_size,))
        self.z_to_states = Dense(2 * width, precision, nn.zeros)
        self.bag_to_states = Dense(width, precision, nn.zeros)
        self.token_scale = (spec.latent_size / 12) ** 0.5

    def _variances(self, dropout: Dropout) -> Float[Array, " B"]:
        dropped = dropout.mask(4, 0.85 if self.spec.vector_size else 0.4, dropout.keys.shape)
        return jnp.where(dropped, jnp.inf, 1)

    def _states(
        self, story: Forcing, noise: Float[Array, "B S Z"], variance: Float[Array, " B"]
    ) -> tuple[Float[Array, "N H"], LatentOutput | None]:
        has_z, lines = jnp.isfinite(variance)[:, None, None], story.lines
        if self.spec.vector_size:
            pooled = self.token_scale * token_vectors(self._base, lines).sum(2)
            z, posterior = self.latent.infer(noise, normalized(pooled) / FEATURE_NORM)
            z, posterior = (
                z + pooled,
                posterior and posterior._replace(mean=posterior.mean + pooled),
            )
        else:
            centred = self._embed(lines) - self._base["mean_embedding"]
            pooled = jnp.sum(centred, 2, where=lines[..., None] > EOS)
            z, posterior = self.latent.infer(noise, normalized(pooled))
        z_in, z_out = self._project(z * has_z)
        hidden = story.run(story.plus(story.inputs, z_in[:, :, None]), slice(None))
        states = hidden[story.places] + z_out[:, :, None]
        if not posterior:
            return story.plus(0 * hidden, states), None

        c = normalized(lax.stop_gradient(hidden[story.places[..., 0] - 1]))
        bias = self._base["bias"] - jnp.log1p(jnp.arange(self.spec.vocab_size))
        latent = self.latent.output(z, posterior, c, zipf := self._output._replace(bias=bias))
        bag: Any = latent.bag
        if self.spec.vector_size:
            offset = z - lax.stop_gradient(latent.prior.mean)

            def step(rest: Array, token: Array) -> tuple[Array, Array]:
                return (after := _without(rest, offset, token, token_vectors(base, token))), after

            base = self._base
            each = jnp.moveaxis(lax.scan(step, offset, jnp.moveaxis(story.ids, 2, 0))[1], 0, 2)
            biased = lax.stop_gradient(states) + self._bias(each)
            states = jnp.where(has_z[..., None], biased, states)
        bag = OutputFeatures(zipf, self.bag_to_states(bag.states))
        return story.plus(0 * hidden, states), latent._replace(bag=bag)

    def _draw(self, story: TransformerState, asked: LatentInput) -> tuple[Array, Array]:
        z = self.latent.sample(c := normalized(story.hidden), asked)
        offset = z - self.latent.prior(c).moments().mean if self.spec.vector_size else z
        return offset, jnp.ones(len(z))

    def _read(
        self,
        state: TransformerState,
        token: Int[Array, " B"],
        x: Array,
        context: TransformerContext,
    ) -> tuple[TransformerState, Float[Array, "B H"]]:
        z_in, z_out = self._project(context.z)
        state, hidden = self._through(state, x + z_in, slice(None))
        if self.spec.vector_size:
            rest = _without(state.rest, context.z, token, token_vectors(self._base, token))
            state, z_out = state._replace(rest=rest), self._bias(rest)
        return state._replace(hidden=hidden), hidden + z_out

    def _project(self, z: Float[Array, "... Z"]) -> list[Float[Array, "... H"]]:
        """What a z that is not residual adds to the inputs, and to the last hidden states."""
        if self.spec.vector_size or not self.spec.latent_size:
            return [jnp.zeros((*z.shape[:-1], self.config.size))] * 2
        z_in, z_out = jnp.split(self.z_to_states(z), 2, -1)
        return [self._scale * z_in, z_out]

    def _bias(self, rest: Float[Array, "... Z"]) -> Float[Array, "... H"]:
        gain = self.token_scale / 3 * jnp.exp(20 * self.z_gain)
        return (gain * rest) @ self._base["components"].T


def _without(rest: Array, offset: Array, token: Int[Array, "..."], vector: Array) -> Array:
    """A token that has been written loses its bias. A keyword or sentence starts from `offset`."""
    starts = (token != PAD) & (token <= EOS)
    rest -= vector * (rest * vector).sum(-1, keepdims=True)
    return jnp.where(starts[..., None], offset, rest)
