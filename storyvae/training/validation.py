"""Scores on held-out stories: the full softmax, fixed noise, no dropout, and a KL weight of 1."""

from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from storyvae.models.batch import StoryBatch
from storyvae.models.interface import Network
from storyvae.models.loss import LossSums, loss_sums
from storyvae.runtime import devices
from storyvae.training.loader import DataLoader
from storyvae.training.step import VALIDATION, posterior_noise, story_keys
from storyvae.types import Params


class Validator:
    def __init__(self, model: Network, loader: DataLoader, free_bits: float = 0.0) -> None:
        def step(params: Params, batch: tuple[StoryBatch, Int[Array, " B"]]) -> LossSums:
            stories, rows = batch
            noise = posterior_noise(story_keys(0, VALIDATION, 0, rows), stories, model.spec)
            sums = loss_sums(model, params, stories, noise, free_bits=free_bits)
            return lax.psum(sums, devices.AXIS)

        self._step, self._loader = devices.data_parallel(step, same_result=True), loader

    def __call__(self, params: Params) -> dict[str, float]:
        """A plan's cost counts in the bound, so that no score comes from gold keywords alone.

        The loss chooses the best checkpoint. As in training, it does not count what is free of KL.
        """
        batches = [self._step(params, batch) for batch in self._loader.in_order()]
        sums = LossSums(*np.array(jax.device_get(batches), np.float64).sum(0).tolist())
        bound = sums.reconstruction + sums.kl + sums.plan
        with np.errstate(over="ignore"):
            scores: dict[str, Any] = {
                "valid_loss": sums.total(kl_weight=1, bag_weight=0) / sums.sentences,
                "valid_reconstruction": sums.reconstruction / sums.sentences,
                "valid_kl": sums.kl / sums.sentences,
                "valid_plan": sums.plan / sums.sentences,
                "valid_perplexity": np.exp(bound / sums.tokens),
            }
        return {name: float(value) for name, value in scores.items()}
