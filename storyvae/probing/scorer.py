"""What a model makes of given stories: each sentence's likelihood, posterior and prior."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import logsumexp

from storyvae.models.build import Model
from storyvae.models.folder import Description
from storyvae.models.forcing import Stories, arrange
from storyvae.nn.gaussian import Gaussian
from storyvae.probing.encoded import Encoded, batches, room_for
from storyvae.sampling.prompts import line_width
from storyvae.spec import ConvSpec
from storyvae.types import EOS, Params

_SENTENCES_AT_ONCE = 160


@dataclasses.dataclass(frozen=True, eq=False)
class Latents:
    """A diagonal Gaussian over z for each sentence of a story."""

    mean: Float[np.ndarray, "S Z"]
    std: Float[np.ndarray, "S Z"]

    def sample(self, seed: int = 0) -> Float[np.ndarray, "S Z"]:
        return self.mean + self.std * np.random.RandomState(seed).normal(size=self.mean.shape)

    def kl(self, other: "Latents") -> Float[np.ndarray, "S Z"]:
        """KL(self || other) in nats, for each sentence and dimension."""
        mean, std = in_units_of(self, other)
        return (mean**2 + std**2 - 1) / 2 - np.log(std)


def in_units_of(one: Latents, other: Latents) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of `one`, where `other` is the standard normal."""
    return (one.mean - other.mean) / other.std, one.std / other.std


@dataclasses.dataclass(frozen=True, eq=False)
class Score:
    """How likely a story is, in nats for each sentence. A plan's cost is included.

    If the model's stories end by themselves, one more entry scores the end.
    """

    log_likelihood: Float[np.ndarray, " S"]  # Importance-weighted, if the model has a latent.
    bound: Float[np.ndarray, " S"]  # The ELBO.
    kl: Float[np.ndarray, " S"]
    tokens: Int[np.ndarray, " S"]  # With the end token.

    @property
    def perplexity(self) -> float:
        return float(np.exp(-self.log_likelihood.sum() / self.tokens.sum()))


class Scored(NamedTuple):
    """One story, in nats. In an open-ended story, the last sentence is the end token alone."""

    tokens: Int[np.ndarray, " S"]  # EOS included.
    plan: Float[np.ndarray, " S"]  # The log-probability of the keyword.
    words: Float[np.ndarray, "draws S"]  # log p(sentence | z, context), with z from the posterior.
    noise: Float[np.ndarray, "draws S Z"]  # Which made each z.
    posterior: Latents
    prior: Latents

    @property
    def kl(self) -> Float[np.ndarray, " S"]:
        return self.posterior.kl(self.prior).sum(1)

    @property
    def bound(self) -> Float[np.ndarray, " S"]:
        """The ELBO. Without a latent or a plan, it is the exact log-likelihood."""
        return self.words.mean(0) - self.kl + self.plan

    @property
    def weighted(self) -> Float[np.ndarray, " S"]:
        """The importance-weighted estimate. Sentences are weighted apart: a z affects one."""
        mean, std = in_units_of(self.posterior, self.prior)
        log_ratio = (np.log(std) + (self.noise**2 - (mean + std * self.noise) ** 2) / 2).sum(2)
        return logsumexp(self.words + log_ratio, 0) - np.log(len(self.words)) + self.plan


@functools.partial(jax.jit, static_argnums=0)
def _infer(model: Model, params: Params, stories: Stories) -> tuple[Gaussian, Gaussian]:
    noise = jnp.zeros((*stories.lines.shape[:2], model.spec.latent_size))
    forced = model.bind({"params": params})(stories, noise)
    assert forced.posterior and forced.prior
    return forced.posterior, forced.prior


@functools.partial(jax.jit, static_argnums=0)
def _force(
    model: Model, params: Params, stories: Stories, noise: Float[Array, "B S Z"]
) -> tuple[Float[Array, "B S W"], Float[Array, "B K"]]:
    """The log-probability of each token and each keyword."""
    bound, precision = model.bind({"params": params}), model.execution.precision
    forced, plan = bound(stories, noise), jnp.zeros((len(stories.lines), 0))
    if forced.plan:
        plan = forced.plan.log_probabilities(bound.plan_output, stories.plan, precision)
    return forced.words.log_probabilities(bound.output, stories.lines, precision), plan


class Scorer:
    """Forces stories through a model, one at a time or in batches of similar length."""

    def __init__(self, description: Description, model: Model, params: Params) -> None:
        self._description, self._spec = description, description.spec
        self._model, self._params = model, params

    def latents(self, story: Encoded) -> tuple[Latents, Latents]:
        """Each sentence's posterior and prior."""
        (posterior, prior), count = self._gaussians(self._batch([story], 1)), len(story.lines)
        return _cut(posterior, 0, count), _cut(prior, 0, count)

    def score(
        self, stories: Sequence[Encoded], draws: int = 1, seed: int = 0, at_prior: bool = False
    ) -> Iterator[Scored]:
        """A story's noise depends on the seed, its place and the sentence, and on nothing else.

        With `at_prior`, z comes from the prior, and only `words` means anything.
        """
        ending = self._spec.open_ended
        rooms = [room_for(len(story.lines) + ending, self._description) for story in stories]
        draws = draws if self._spec.latent_size else 1
        for run, size in batches(rooms, _SENTENCES_AT_ONCE):
            some = stories[run]
            batch = self._batch(some, size)
            shape = batch.lines.shape[1], draws, self._spec.latent_size
            rngs = (np.random.RandomState([seed, run.start + i]) for i in range(size))
            noise = np.stack([rng.normal(size=shape).swapaxes(0, 1) for rng in rngs], 1)
            posterior, prior = self._gaussians(batch)
            if at_prior:
                mean, std = in_units_of(prior, posterior)
                noise = mean + std * noise
            runs = [_force(self._model, self._params, batch, x.astype(np.float32)) for x in noise]
            words, plans = np.array([run[0] for run in runs], float), np.array(runs[0][1], float)
            for i, story in enumerate(some):
                tokens = np.array([*map(len, story.lines), *[1] * ending])
                count, own = len(tokens), words[:, i][:, batch.lines[i] > 0]
                yield Scored(
                    tokens,
                    plans[i, :count] if self._spec.planner else np.zeros(count),
                    np.add.reduceat(own, np.cumsum(tokens) - tokens, 1),
                    noise[:, i, :count],
                    _cut(posterior, i, count),
                    _cut(prior, i, count),
                )

    def _gaussians(self, batch: Stories) -> tuple[Latents, Latents]:
        if not self._spec.latent_size:
            nothing = np.zeros((*batch.lines.shape[:2], 0))
            return Latents(nothing, nothing), Latents(nothing, nothing)
        q, p = (np.array(x, np.float64) for x in _infer(self._model, self._params, batch))
        return Latents(q[0], np.exp(q[1] / 2)), Latents(p[0], np.exp(p[1] / 2))

    def _batch(self, stories: Sequence[Encoded], size: int) -> Stories:
        spec, description = self._spec, self._description
        count = room_for(max(len(s.lines) for s in stories) + spec.open_ended, description)
        every = (line for story in stories for line in (story.title, *story.lines))
        width = line_width(every, description.decoding.max_tokens)
        lines, plans = (
            np.zeros((size, 1 + count, width), np.int32),
            np.zeros((size, count), np.int32),
        )
        for i, story in enumerate(stories):
            plan = [*story.plan, *[EOS] * spec.open_ended]
            plans[i, : len(plan)] = plan
            for j, line in enumerate((story.title, *story.lines)):
                lines[i, j, : len(line)] = line
        whole = min(count * width, spec.positions) if isinstance(spec, ConvSpec) else count * width
        batch = arrange(lines, spec, None, whole)
        return batch._replace(plan=plans) if spec.planner else batch  # type: ignore[arg-type]


def _cut(batch: Latents, story: int, sentences: int) -> Latents:
    return Latents(batch.mean[story, :sentences], batch.std[story, :sentences])
