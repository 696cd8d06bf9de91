"""Teacher forcing: one causal pass over packed stories yields every z and every token's loss."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from storyvae.models.batch import (
    PackedShape,
    StoryBatch,
    flatten_rows,
    with_eos,
    without_eos,
)
from storyvae.models.interface import ModelOutput
from storyvae.models.parts.cache import push
from storyvae.models.parts.latent import LatentOutput
from storyvae.models.transformer.latent import training_variances
from storyvae.models.transformer.parts import TransformerParts, summary_of
from storyvae.models.transformer.sequence import (
    Fields,
    whole_story,
)
from storyvae.models.transformer.token_vectors import token_vectors
from storyvae.nn.dropout import Dropout, HashedDropout
from storyvae.nn.pointer import OutputFeatures
from storyvae.types import PAD


class Forcing(NamedTuple):
    """Whole stories, packed into N tokens. A sentence has W: EOS, a keyword, BOS and its words."""

    lines: Int[Array, "B S T"]
    ids: Int[Array, "B S W"]
    places: Int[Array, "B S W"]  # Among the packed tokens.
    positions: Int[Array, " N"]
    inputs: Float[Array, "N H"]
    run: Callable[[Float[Array, "N H"], slice], Float[Array, "N H"]]  # Some of the layers.

    def plus(self, x: Float[Array, "N H"], each: Float[Array, "B S _ H"]) -> Float[Array, "N H"]:
        return x.at[self.places].add(each * (self.ids != PAD)[..., None])

    def packed(self, each: Shaped[Array, "..."], fill: float = 0) -> Shaped[Array, " N"]:
        """A number for each token of the sentences. Any other token gets `fill`."""
        at = jnp.where(self.ids == PAD, len(self.positions), self.places)
        return jnp.full(len(self.positions), fill, each.dtype).at[at].set(each, mode="drop")


class TeacherForced(TransformerParts):
    def __call__(
        self, stories: StoryBatch, noise: Float[Array, "B S Z"], dropout: Dropout | None = None
    ) -> ModelOutput:
        fields = Fields.of(stories)
        if not dropout:
            return self._force(fields, noise, jnp.ones(len(noise)))
        fields = fields.dropped(dropout, self.spec.takes_ending)
        return self._force(fields, noise, self._variances(dropout), dropout)

    def text_output(self, stories: StoryBatch) -> ModelOutput:
        """Of the text alone, with no keywords and no z."""
        fields = Fields.of(stories._replace(plan=jnp.zeros_like(stories.plan)))
        noise = jnp.zeros((*stories.lines.shape[:2], self.spec.latent_size))
        output = self._force(fields, noise, jnp.full(len(noise), jnp.inf))
        return output._replace(plan=None, latent=None)

    def _force(
        self,
        fields: Fields,
        noise: Float[Array, "B S Z"],
        variance: Float[Array, " B"],
        dropout: Dropout | None = None,
    ) -> ModelOutput:
        stories, rows, decoder = fields.stories, len(noise), self._decoder()
        sequences, ids, places = whole_story(self.spec, fields, dropout)
        size = stories.packed or PackedShape(sequences.ids.size, sequences.ids.shape[1])
        tokens, positions, segment_ids = sequences.packed(size.total)
        inputs = self._embed(*tokens)
        if dropout and dropout.units:
            masks = HashedDropout.from_keys(dropout.units, dropout.stream(1))
            inputs *= masks(jnp.ones((rows, size.longest, self.config.size)))[
                segment_ids, positions
            ]

        def run(x: Float[Array, "N H"], layers: slice) -> Float[Array, "N H"]:
            if self.is_initializing():  # Making the first weights needs shapes alone.
                return x
            return decoder(x, positions, segment_ids, shape=(rows, size.longest), layers=layers)[0]

        story = Forcing(stories.lines, ids, places, positions, inputs, run)
        states, latent = self._states(story, noise, variance)
        if self.spec.cache_size:  # Each sentence has a cache of its own.
            memory = self._memory(flatten_rows(self._queues(stories)))
            states = flatten_rows(self._with_cache(flatten_rows(states[places]), memory))
            places = jnp.arange(places.size).reshape(places.shape)
        keyword, words = (
            OutputFeatures(self._output, states, places=x)
            for x in jnp.split(places, [1 + stories.plan.shape[2]], 2)
        )
        is_cue = (stories.lines[..., :1] == self.spec.cue) & self.spec.outline
        lines = jnp.where(is_cue, PAD, stories.lines)
        targets = stories._replace(lines=lines, plan=with_eos(stories.plan))
        return ModelOutput(targets, words, keyword if self.spec.plan else None, latent)

    def _variances(self, dropout: Dropout) -> Float[Array, " B"]:
        return training_variances(dropout, self.spec.outline)

    def _states(
        self, story: Forcing, noise: Float[Array, "B S Z"], variance: Float[Array, " B"]
    ) -> tuple[Float[Array, "N H"], LatentOutput | None]:
        """What the output layer reads at each token."""
        if not self.spec.latent_size:
            return story.run(story.inputs, slice(None)), None
        middle = story.run(story.inputs, self.lower)
        read, before = self._readable(middle), story.places[..., 0] - 1
        sums = jnp.pad(read.cumsum(0), ((1, 0), (0, 0)))
        c = summary_of(read[before], sums[before + 1] - sums[before - story.positions[before]])

        words = jnp.arange(story.ids.shape[2]) - (story.ids.shape[2] - story.lines.shape[2])
        count, ids = story.packed(jnp.maximum(words, 0)), story.packed(story.ids * (words > 0))
        features = self.z.features(token_vectors(self._base, ids), read, count - 1)
        written = _running_sums(features, count, story.lines.shape[2])
        mean = written[story.places[..., -1]] * (story.ids[..., :1] != PAD)
        z = mean + noise * jnp.sqrt(jnp.minimum(variance, 1))[:, None, None]
        sentence = story.packed(jnp.arange(z.size // z.shape[2]).reshape(*z.shape[:2], 1))
        variances = story.packed(variance[:, None, None], jnp.inf)
        rest = flatten_rows(z)[sentence] - written, count, variances

        states = story.run(middle + self.z.into_layers(middle, *rest), self.upper)
        states += self.z.into_output(states, *rest, self._base["components"])
        return states, self.z.output(mean, noise, c)

    def _queues(self, stories: StoryBatch) -> Int[Array, "B S M"]:
        """The cache as each sentence finds it."""

        def step(queue: Array, line: Array) -> tuple[Array, Array]:
            return push(queue, without_eos(line)), queue

        return lax.scan(step, self._first_queue(stories.title), stories.lines.swapaxes(0, 1))[
            1
        ].swapaxes(0, 1)


def _running_sums(
    x: Float[Array, "N Z"], count: Int[Array, " N"], most: int
) -> Float[Array, "N Z"]:
    """Of each row and those before it, `count` in all. Each step doubles how far a sum reaches."""
    for reach in (2**i for i in range((most - 1).bit_length())):
        x += jnp.where(count[:, None] > reach, jnp.roll(x, reach, 0), 0)
    return x
