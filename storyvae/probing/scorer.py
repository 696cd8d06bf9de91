"""What a model makes of given stories: each sentence's likelihood, posterior and prior."""

import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from storyvae.models.batch import StoryBatch
from storyvae.models.interface import Network
from storyvae.probing.batching import batches, padded_count
from storyvae.probing.scores import Latents, StoryScores, in_units_of
from storyvae.runtime import devices
from storyvae.sampling.encoding import EncodedStory
from storyvae.sampling.generator import Generator
from storyvae.sampling.prompts import forced_batch
from storyvae.types import Params

_SENTENCES_AT_ONCE = 160


@devices.jit_for_model
def _force(
    model: Network, params: Params, stories: StoryBatch, noise: Float[Array, "B S Z"]
) -> tuple[Float[Array, "B S W"], Float[Array, "3 B S"], Float[Array, "2 2 B S Z"]]:
    """Tokens' log-probabilities; keywords', with z's log ratio and KL; and the Gaussians."""
    output, precision = model.bind({"params": params})(stories, noise), model.execution.precision
    plan = log_ratio = kl = jnp.zeros(stories.plan.shape[:2])
    gaussians = jnp.zeros((2, 2, *plan.shape, 0))
    if output.plan:
        plan = output.plan.log_probabilities(output.targets.plan, precision).sum(-1)
    if latent := output.latent:
        log_ratio, kl, gaussians = latent.log_ratio, latent.kl, jnp.array(latent[:2])
    words = output.words.log_probabilities(stories.lines, precision)
    return words, jnp.array([plan, log_ratio, kl]), gaussians


def score_stories(
    generator: Generator,
    stories: Sequence[EncodedStory],
    draws: int = 1,
    seed: int = 0,
    at_prior: bool = False,
    latents_only: bool = False,
) -> Iterator[StoryScores]:
    """A story's noise depends on the seed, its index and the sentence, and on nothing else.

    With `at_prior`, z has the prior's mean and variance, and only `words` means anything.
    """
    description, force = (
        generator.description,
        functools.partial(_force, generator.model, generator.params),
    )
    ending, latent_size = description.spec.open_ended, description.spec.traits.latent_size
    exact = description.spec.traits.residual_latent and not latents_only
    draws = 1 if exact else draws
    counts = [padded_count(len(story.lines) + ending, description) for story in stories]
    for run, size in batches(counts, _SENTENCES_AT_ONCE):
        batch = forced_batch(description, stories[run], size, counts[run.start])
        shape = batch.lines.shape[1], draws if latent_size else 1, latent_size
        rngs = (np.random.RandomState([seed, run.start + i]) for i in range(size))
        noise = np.stack([rng.normal(size=shape).swapaxes(0, 1) for rng in rngs], 1)
        if at_prior:
            posterior, prior = _latents(force(batch, noise[0].astype(np.float32))[2])
            mean, std = in_units_of(prior, posterior)
            noise = mean + std * noise
        results = zip(*(force(batch, x.astype(np.float32)) for x in noise), strict=True)
        words, by_sentence, gaussians = (np.array(x, float) for x in results)
        likelihoods = generator.reranker.log_likelihoods(stories[run]) if exact else []
        for i, story in enumerate(stories[run]):
            tokens = np.array([*map(len, story.lines), *[1] * ending])
            own, count = words[:, i][:, batch.lines[i] > 0], len(tokens)
            plan, log_ratio, kl = by_sentence[:, :, i, :count].swapaxes(0, 1)
            own = np.add.reduceat(own, np.cumsum(tokens) - tokens, 1)
            posterior, prior = _latents(gaussians[0, :, :, i, :count])
            scores = StoryScores(
                tokens, plan[0], own, noise[:, i, :count], log_ratio, kl.mean(0), posterior, prior
            )
            yield scores._replace(exact=likelihoods[i]) if exact else scores


def _latents(gaussians: Float[Array | np.ndarray, "2 2 ..."]) -> list[Latents]:
    return [Latents(mean, np.exp(x / 2)) for mean, x in np.asarray(gaussians, float)]
