"""What a run will need, from its shapes alone. Nothing is compiled, and no base is loaded."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from storyvae.data.corpus import Corpus
from storyvae.models.batch import StoryBatch
from storyvae.models.loss import loss_sums
from storyvae.models.registry import build, param_shapes
from storyvae.nn.dropout import Dropout
from storyvae.spec.execution import Execution
from storyvae.spec.training import TrainSpec
from storyvae.storage.model_folder import Description
from storyvae.training.loader import DataLoader
from storyvae.training.optimizer import init_optimizer
from storyvae.types import Params, PyTree


class Estimate(NamedTuple):
    train: TrainSpec
    precision: str
    epochs: float
    tokens: int  # Of the sentences that the whole run reads.
    weights: int
    frozen_weights: int
    state_bytes: int  # The weights, their gradient and the optimiser's state.
    activation_bytes: int  # All that the backward pass keeps, for the longest kind of batch.

    def __str__(self) -> str:
        state, activations = self.state_bytes / 1e9, self.activation_bytes / 1e9
        return (
            f"steps    {self.train.steps:,} of {self.train.batch_size:,} stories, "
            f"which is {self.epochs:,.2f} epochs\n"
            f"tokens   about {self.tokens:,}\n"
            f"weights  {self.weights:,} trained, {self.frozen_weights:,} frozen\n"
            f"memory   about {state + activations:,.1f} GB on one accelerator, "
            f"in {self.precision}\n"
            f"         {state:,.1f} GB of weights and their state, which every device holds\n"
            f"         {activations:,.1f} GB of activations, which more devices or a larger "
            "train.accumulate divide"
        )


def estimate(
    description: Description, train: TrainSpec, execution: Execution, corpus: Corpus
) -> Estimate:
    spec, (split, ids) = description.spec, corpus.for_model("train", description)
    loader = DataLoader(split, ids, description, train, execution.static_shapes)
    stories = loader.training(loader.longest_step()).stories
    stories = jax.tree.map(lambda x: x[0, :: train.accumulate, 0], stories)
    params, frozen = param_shapes(spec), spec.frozen_shapes(execution.precision)

    def kept(params: Params, frozen: Params, stories: StoryBatch) -> list[Array]:
        keys = jax.random.split(jax.random.key(0), len(stories.title))
        noise = jnp.zeros((*stories.lines.shape[:2], spec.traits.latent_size))
        dropout = Dropout(keys, train.word_dropout, train.dropout)

        def loss(params: Params) -> Array:
            model = build(spec, execution)
            return loss_sums(model, params | frozen, stories, noise, None, dropout).total(1, 1)

        weights = {*map(id, jax.tree.leaves((params, frozen)))}
        residuals = {id(x): x for x in jax.tree.leaves(jax.vjp(loss, params)[1])}
        return [x for key, x in residuals.items() if key not in weights]

    epochs = train.steps * train.batch_size / split.size
    titles = np.diff(split.line_starts)[split.story_starts[:-1]].sum()
    optimizer = jax.eval_shape(lambda x: init_optimizer(train, x), params)
    logits = 3 * 4 * execution.softmax_rows * min(spec.vocab_size, execution.softmax_words)
    return Estimate(
        train,
        execution.precision,
        epochs,
        round(epochs * (len(split.tokens) - titles)),
        _count(params),
        _count(frozen),
        _bytes((params, params, optimizer, frozen)),
        _bytes(jax.eval_shape(kept, params, frozen, stories)) + logits,
    )


def _count(tree: PyTree) -> int:
    return sum(x.size for x in jax.tree.leaves(tree))


def _bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
