"""The pretrained CVAE's latent, which the lower layers encode and the upper layers decode.

Each token of a sentence has a feature: its own vector, plus a learned projection of its state in
the middle of the decoder, which has read the story up to it. A rotary embedding turns half of the
feature by the token's place. The posterior's mean is the sum of these, and its variance is 1.

The features are causal, so the decoder can subtract those of the tokens that it has written. What
remains of z enters the upper layers and the output, and so no word is asked for twice.

Every feature has the same norm, so the noise on z sets its rate, as on a Gaussian channel. Training
draws a variance for each story and tells the decoder of it. The bound is taken at a variance of 1,
a z that the user gives is read at a smaller one, and at an infinite one the decoder ignores z.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from storyvae.models import priors
from storyvae.models.parts.latent import LatentInput, LatentOutput
from storyvae.nn.dropout import Dropout
from storyvae.nn.gaussian import Gaussian
from storyvae.nn.linear import Dense

FEATURE_NORM = 8.0  # Of what a dense layer reads, whatever the base's own scale.
_TOKEN_POWER = 2.2  # A feature's square norm. Half of it is about a token's KL, in nats.
_SENTENCE_POWER = 10 * _TOKEN_POWER
_LEAST_VARIANCE, _GIVEN_VARIANCE = 1 / 32, 1 / 16
_NO_LATENT, _AT_THE_BOUND = 0.55, 0.15  # Shares of training stories. The rest get less noise.
_DISTANCE_NOISE = 1.5  # The variance of a far z, over that of noise of the same length.
# Read closely, a shifted z asks for words that its grammar has no room for. So it is read through
# more noise the longer the shift is, and the shift is made longer, or it would be lost in that.
_SHIFT_NOISE, _GIVEN_SHIFT_GAIN, _DRAWN_SHIFT_GAIN = 0.1, 1.6, 3.0
_GAIN_RATE = 10  # So that a short run at LoRA's learning rate can settle z's gain.


def training_variances(dropout: Dropout, is_long: bool = False) -> Float[Array, " B"]:
    """Log-uniform, where they are neither infinite nor 1.

    Half as many long stories get a z, as one that has a z teaches little of what comes next.
    """
    u = jax.vmap(jax.random.uniform)(dropout.stream(4))
    u = (2 * u - 1 if is_long else u) - _NO_LATENT
    depth = jnp.maximum(u - _AT_THE_BOUND, 0) / (1 - _NO_LATENT - _AT_THE_BOUND)
    return jnp.where(u < 0, jnp.inf, _LEAST_VARIANCE**depth)


class SentenceLatent(nn.Module):
    size: int
    prior_name: str
    prior_size: int
    width: int  # Of the decoder.

    def setup(self) -> None:
        self.prior = priors.find(self.prior_name)(self.size, self.prior_size, "float32")
        self.from_states = Dense(self.size, "float32")
        self.to_layers = Dense(self.width, "float32", nn.zeros)
        self.to_output = Dense(self.width, "float32", nn.zeros)
        self.gate = Dense(1, "float32", nn.zeros)
        self.gains = self.param("gains", nn.zeros, (self.size,))

    def features(
        self,
        vectors: Float[Array, "... Z"],
        states: Float[Array, "... H"],
        places: Int[Array, "..."],
    ) -> Float[Array, "... Z"]:
        """Of tokens at these places in their sentences. A special token has none."""
        x = normalized(vectors + self.from_states(states) / 16) * vectors.any(-1, keepdims=True)
        x = lax.optimization_barrier(x)  # XLA fails to build a GPU kernel that also turns it.
        return _turned(x * _TOKEN_POWER**0.5 / FEATURE_NORM, places)

    def output(
        self, mean: Float[Array, "B S Z"], noise: Float[Array, "B S Z"], c: Float[Array, "B S C"]
    ) -> LatentOutput:
        """At the bound's variance."""
        prior, posterior, z = self.prior(c), Gaussian(mean, jnp.zeros_like(mean)), mean + noise
        log_ratio = prior.log_density(z) - posterior.log_density(z)
        kl = prior.kl_from(posterior, z)
        prior_kl = prior.kl_from(*lax.stop_gradient((posterior, z)))
        return LatentOutput(posterior, prior.moments(), kl, log_ratio, prior_kl=prior_kl)

    def draw(
        self, c: Float[Array, "B C"], asked: LatentInput
    ) -> tuple[Float[Array, "B Z"], Float[Array, " B"]]:
        """z, and the variance that it is read at.

        A given z that lies further from the prior than a sentence does is read as noisier, so a
        sample of the posterior gives a loose paraphrase and not a word salad.
        """
        prior = self.prior(c)
        shift = 0 * asked.noise if asked.shift is None else asked.shift
        z = asked._replace(shift=None).of(prior)
        distance = jnp.square(z - prior.moments().mean).sum(1)
        own = _DISTANCE_NOISE * (distance - 2 * _SENTENCE_POWER) / self.size
        own = jnp.maximum(own, _SHIFT_NOISE * jnp.linalg.norm(shift, axis=1))
        own = jnp.clip(own, _GIVEN_VARIANCE, 1)
        gain = jnp.where(asked.is_given, _GIVEN_SHIFT_GAIN, _DRAWN_SHIFT_GAIN)
        z += jnp.reshape(gain, (-1, 1)) * shift
        return z, jnp.where(asked.is_given, own, jnp.where(asked.is_the_mean, jnp.inf, 1))

    def into_layers(
        self,
        states: Float[Array, "... H"],
        rest: Float[Array, "... Z"],
        places: Int[Array, "..."],
        variance: Float[Array, "..."],
    ) -> Float[Array, "... H"]:
        """What the rest of z adds to the states in the middle. `places` are of the next tokens."""
        scale = jnp.sqrt(jnp.square(lax.stop_gradient(states)).mean(-1, keepdims=True))
        offset = self.to_layers(*self._estimate(_turned(rest, -places), variance[..., None]))
        return scale * offset * jnp.isfinite(variance[..., None])

    def into_output(
        self,
        states: Float[Array, "... H"],
        rest: Float[Array, "... Z"],
        places: Int[Array, "..."],
        variance: Float[Array, "..."],
        components: Float[Array, "H Z"],
    ) -> Float[Array, "... H"]:
        """And to the last states. It starts near what Bayes' rule would add to each logit."""
        rest, variance = _turned(rest, -places), variance[..., None]
        estimate = self._estimate(rest, variance)
        gains = jnp.exp(_GAIN_RATE * self.gains + self.gate(normalized(states), estimate[1]))
        offset = (gains * rest / (variance + 0.25)) @ components.T + self.to_output(*estimate)
        return offset * jnp.isfinite(variance)

    def _estimate(self, rest: Array, variance: Array) -> tuple[Array, Array]:
        """Wiener's estimate of what remains without the noise, and how far it can be trusted."""
        trust = _SENTENCE_POWER / (_SENTENCE_POWER + self.size * variance)
        levels = jnp.concatenate([trust, jnp.sqrt(trust)], -1)
        return trust * rest * FEATURE_NORM / _SENTENCE_POWER**0.5, FEATURE_NORM * levels


def normalized(x: Float[Array, "... H"]) -> Float[Array, "... H"]:
    return FEATURE_NORM * x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


def _turned(x: Float[Array, "... Z"], places: Int[Array, "..."]) -> Float[Array, "... Z"]:
    """The leading components hold most of a word's meaning, and stay as they are."""
    pairs = x.shape[-1] // 4
    kept, a, b = jnp.split(x, [x.shape[-1] - 2 * pairs, x.shape[-1] - pairs], -1)
    angles = places[..., None] * np.linspace(1, 0, pairs, endpoint=False, dtype=np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([kept, a * cos - b * sin, b * cos + a * sin], -1)
