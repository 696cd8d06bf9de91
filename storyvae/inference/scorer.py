"""What a model makes of given stories: each sentence's likelihood, posterior and prior."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from storyvae.inference import batching
from storyvae.inference.encoding import EncodedStory
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.scores import Latents, StoryScores, in_units_of
from storyvae.models.batch import StoryBatch, arrange
from storyvae.models.interface import Network
from storyvae.runtime import devices
from storyvae.storage.model_folder import Description
from storyvae.types import PAD, Params

_BATCH_TOKENS = 5120


def score_stories(
    model: LoadedModel,
    stories: Sequence[EncodedStory],
    draws: int = 1,
    seed: int = 0,
    at_prior: bool = False,
) -> Iterator[StoryScores]:
    """A story's noise depends on the seed, its index and the sentence, and on nothing else.

    With `at_prior`, z has the prior's mean and variance, and only `words` means anything. With no
    `draws`, a model whose latent is optional scores the text alone, with neither z nor a plan.
    """
    description, placed = model.description, model.placed(model.scoring)
    ending, latent_size = description.spec.open_ended, description.spec.traits.latent_size
    most = batching.padded_count(
        max((len(x.lines) for x in stories), default=0) + ending, description
    )
    size = batching.batch_size(batching.rows_that_fit(_BATCH_TOKENS, most), len(stories))

    def force(batch: StoryBatch, noise: np.ndarray) -> list[np.ndarray]:
        rows = batch, noise.astype(np.float32) if draws else None
        return [devices.join(x).astype(float) for x in placed.run(_force, (), rows)]

    for first in range(0, len(stories), size):
        some = [x if draws else x._replace(plan=[]) for x in stories[first : first + size]]
        batch = forced_batch(description, some, size)
        shape = batch.lines.shape[1], max(draws, 1) if latent_size else 1, latent_size
        rngs = (np.random.RandomState([seed, first + i]) for i in range(size))
        noise = np.stack([rng.normal(size=shape).swapaxes(0, 1) for rng in rngs], 1)
        if at_prior:
            posterior, prior = _latents(force(batch, noise[0])[2])
            mean, std = in_units_of(prior, posterior)
            noise = mean + std * noise
        words, by_sentence, gaussians = map(
            np.array, zip(*(force(batch, x) for x in noise), strict=True)
        )
        for i, story in enumerate(some):
            tokens = np.array([*map(len, story.lines), *[1] * ending])
            own, count = words[:, i][:, batch.lines[i] != PAD], len(tokens)
            plan, log_ratio, kl = np.moveaxis(by_sentence[:, i, :count], -1, 0)
            own = np.add.reduceat(own, np.cumsum(tokens) - tokens, 1)
            posterior, prior = _latents(gaussians[0, i, :count])
            yield StoryScores(
                tokens, plan[0], own, noise[:, i, :count], log_ratio, kl.mean(0), posterior, prior
            )


def forced_batch(
    description: Description, stories: Sequence[EncodedStory], size: int
) -> StoryBatch:
    spec, width = description.spec, batching.line_width(stories)
    count = batching.padded_count(max(len(x.lines) for x in stories) + spec.open_ended, description)
    lines, plan = batching.as_arrays(description, stories, size, count, width)
    whole = min(count * width, spec.traits.max_length) * spec.traits.one_pass
    return spec.with_shape(arrange(lines, plan, spec.open_ended, whole), jax.device_count())


def _force(
    model: Network, params: Params, _: tuple[()], rows: tuple[StoryBatch, Array | None]
) -> tuple[Float[Array, "B S W"], Float[Array, "B _ 3"], Float[Array, "B _ _ 4"]]:
    """Tokens' log-probabilities; keywords', with z's log ratio and KL; and the Gaussians."""
    (stories, noise), bound = rows, model.bind({"params": params})
    output = bound.text_output(stories) if noise is None else bound(stories, noise)
    plan = log_ratio = kl = jnp.zeros(stories.plan.shape[:2])
    gaussians, precision = jnp.zeros((*plan.shape, 0, 4)), model.execution.precision
    if output.plan:
        plan = output.plan.log_probabilities(output.targets.plan, precision).sum(-1)
    if latent := output.latent:
        log_ratio, kl = latent.log_ratio, latent.kl
        gaussians = jnp.stack([*latent.posterior, *latent.prior], -1)
    words = output.words.log_probabilities(stories.lines, precision)
    return words, jnp.stack([plan, log_ratio, kl], -1), gaussians


def _latents(gaussians: Float[np.ndarray, "... 4"]) -> list[Latents]:
    return [Latents(gaussians[..., i], np.exp(gaussians[..., i + 1] / 2)) for i in (0, 2)]
