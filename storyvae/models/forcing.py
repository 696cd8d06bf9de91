"""What every model takes and gives under teacher forcing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from storyvae.nn.gaussian import Gaussian
from storyvae.nn.pointer import Reading
from storyvae.spec import AnySpec
from storyvae.text.keywords import Rake
from storyvae.types import BOS, EOS, PAD, UNK


class Stories(NamedTuple):
    """A batch. For a model that writes in one pass, the whole story is one line."""

    title: Int[Array, "B T"]
    lines: Int[Array, "B S W"]  # In an open-ended story, the last sentence is EOS alone.
    plan: Int[Array, "B K"]  # A keyword for each sentence. No columns without a planner.


class Dropout(NamedTuple):
    """Training's noise. A story's masks come from its own key."""

    keys: PRNGKeyArray  # One for each story.
    words: float  # The share of the decoder's input words that become UNK.
    units: float

    def stream(self, number: int) -> PRNGKeyArray:
        return jax.vmap(jax.random.fold_in, (0, None))(self.keys, number)

    def mask(self, stream: int, rate: float, shape: tuple[int, ...]) -> Array:
        """True with chance `rate`. The first axis of `shape` is the story."""
        return jax.vmap(lambda key: jax.random.bernoulli(key, rate, shape[1:]))(self.stream(stream))


class Forced(NamedTuple):
    """What the output layers read, and the two Gaussians. A part that a model lacks is None."""

    words: Reading  # Of [B, S, W] steps.
    posterior: Gaussian | None = None
    prior: Gaussian | None = None
    bag_states: Float[Array, "B S H"] | None = None
    plan: Reading | None = None  # Of [B, K] steps.


def arrange(
    lines: Int[np.ndarray, "B L T"], spec: AnySpec, rake: Rake | None, width: int
) -> Stories:
    """Padded stories as a model takes them. `width` is that of a whole story, for one pass."""
    title, lines = lines[:, 0], lines[:, 1:].copy()
    counts = (lines[..., 0] != PAD).sum(1)
    if spec.open_ended:
        (present,) = np.nonzero(counts)
        lines[present, counts[present], 0] = EOS
    plan = np.zeros((len(lines), lines.shape[1] if rake else 0), np.int32)
    for i, story in enumerate(lines.tolist() if rake else ()):
        assert rake
        sentences = [line[: line.index(EOS) + 1] for line in story if line[0] != PAD]
        plan[i, : len(sentences)] = rake.of_story(title[i].tolist(), sentences)
    if spec.one_pass:
        real = lines != PAD
        joined = np.zeros((len(lines), width), np.int32)
        joined[np.arange(width) < real.sum((1, 2))[:, None]] = lines[real]
        lines = joined[:, None]
    return Stories(title, lines, plan)  # type: ignore[arg-type]


def decoder_inputs(targets: Int[Array, "B ... W"], dropout: Dropout | None = None) -> Array:
    """The word before each target. Every sentence starts with BOS."""
    before = jnp.concatenate([jnp.full_like(targets[..., :1], EOS), targets[..., :-1]], -1)
    words = before
    if dropout and dropout.words:
        words = jnp.where(dropout.mask(0, dropout.words, words.shape), UNK, words)
    return jnp.where(targets == PAD, PAD, jnp.where(before == EOS, BOS, words))


def flatten_rows(x: Array) -> Array:
    """Joins the story axis and the line axis."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
