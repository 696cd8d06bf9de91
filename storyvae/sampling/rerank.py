"""Chooses the best of several drafts of a story."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from storyvae.models.batch import StoryBatch, lengths_of, untitled
from storyvae.models.interface import Network
from storyvae.sampling.encoding import EncodedStory
from storyvae.sampling.prompts import forced_batch
from storyvae.storage.model_folder import Description
from storyvae.types import Params

_STORIES_AT_ONCE = 16


@functools.partial(jax.jit, static_argnums=0)
def _score(model: Network, params: Params, stories: StoryBatch) -> Float[Array, " B"]:
    """2 log p(story | title) - log p(story), for each token: likely, and owed to its title."""
    bound = model.bind({"params": params})
    titled, alone = (
        bound.log_likelihood(stories._replace(title=title))
        for title in (stories.title, untitled(stories.title))
    )
    return (2 * titled - alone) / jnp.maximum(lengths_of(stories.lines).sum(1), 1)


def best_drafts(
    description: Description,
    model: Network,
    params: Params,
    drafts: Sequence[EncodedStory],
    each: int,
) -> list[int]:
    """The index of the best in every run of `each` drafts."""
    count = max(len(draft.lines) for draft in drafts) + description.spec.open_ended
    size, scores = min(_STORIES_AT_ONCE, len(drafts)), []
    for first in range(0, len(drafts), size):
        batch = forced_batch(description, drafts[first : first + size], size, count)
        scores.append(_score(model, params, batch))
    best = np.concatenate(scores)[: len(drafts)].reshape(-1, each).argmax(1)
    return (best + np.arange(0, len(drafts), each)).tolist()
