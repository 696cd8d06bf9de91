"""The recurrent network. CVAE-Cache, Plan-CVAE and their baselines are switches on it."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from storyvae.models.batch import StoryBatch, decoder_inputs, flatten_rows, lengths_of
from storyvae.models.interface import AttentionWeights, Logits, ModelOutput, Network
from storyvae.models.parts.cache import Cache
from storyvae.models.parts.guide import Conditioning, CopySource, Guide, no_coverage
from storyvae.models.parts.latent import Latent, LatentInput
from storyvae.models.parts.planner import Planner, PlannerState
from storyvae.models.recurrent.decoder import DecoderCell, Memories
from storyvae.models.recurrent.history import WORD_KINDS, History
from storyvae.models.recurrent.spec import RecurrentSpec
from storyvae.nn.attention import Attention
from storyvae.nn.dropout import Dropout
from storyvae.nn.gru import BiGru, Gru
from storyvae.nn.linear import Dense, look_up, uniform_init
from storyvae.nn.pointer import OutputFeatures
from storyvae.nn.recurrence import scan_rows
from storyvae.nn.softmax import OutputLayer
from storyvae.nn.staged_scan import LengthBounds
from storyvae.types import PAD

_POSITIONS = 8  # A guide tells this many sentences apart. Later ones count as the last.


class StoryState(NamedTuple):
    """What the sampler carries from sentence to sentence."""

    history: History
    plan: Int[Array, "B S"]
    state: Float[Array, "B H"]  # Where the last sentence left the decoder.


class SentenceContext(NamedTuple):
    """What stays fixed while the sampler writes a sentence."""

    memories: Memories
    conditioning: Conditioning | None


class DecoderState(NamedTuple):
    """What the sampler carries from word to word."""

    state: Float[Array, "B H"]
    covered: Bool[Array, "B 1 M"]  # Of the guide's words.


class RecurrentNetwork(Network):
    """Writes a sentence from its `History` and, where the spec has them, a latent and a keyword."""

    spec: RecurrentSpec

    def setup(self) -> None:
        spec, execution, precision = self.spec, self.execution, self.execution.precision
        embed, hidden, guide = spec.embed_size, spec.hidden_size, spec.guide_size
        self.embedding = self.param("embedding", uniform_init, (spec.vocab_size, embed))
        self.encoder = BiGru(hidden, execution)
        self.start = Dense(hidden, precision)
        self.decoder = Gru(embed + (2 * hidden if spec.attention_size else 0), hidden, precision)
        self.output = self._output_layer("output", hidden)
        self.attention = Attention(hidden, spec.attention_size, execution)
        self.guide = Guide(embed, hidden, guide, WORD_KINDS, spec.pointer, precision)
        self.hint = Dense(2 * hidden, precision, nn.zeros)
        self.planner = Planner(spec.planner, embed, hidden, guide, spec.pointer, execution)
        self.cache = Cache(spec.cache_size, hidden, spec.attention_size, execution)
        self.latent = Latent(
            spec.latent_size, spec.prior, spec.prior_size, spec.bag_size, precision
        )
        # Checkpoints hold these two parts' weights at the top level. A weight's first value depends
        # on the order in which its level's are made, so the cache's gate is made here.
        nn.share_scope(self, self.cache)
        nn.share_scope(self, self.latent)
        self.cache_cell = self.cache.cell()
        self.bag = self._output_layer("bag", spec.bag_size) if spec.latent_size else None
        self.plan_output = self._output_layer("plan", hidden) if spec.planner else None

    def _output_layer(self, name: str, size: int) -> OutputLayer:
        words, tied = self.spec.vocab_size, self.spec.tie_embeddings
        table = self.embedding if tied else self.param(f"{name}_table", uniform_init, (words, size))
        return OutputLayer(table, self.param(f"{name}_bias", nn.zeros, (words,)))

    def embed(self, words: Int[Array, "..."]) -> Float[Array, "... E"]:
        return look_up(self.embedding, words)

    def encode(
        self, lines: Int[Array, "... T"], bounds: LengthBounds | None = None
    ) -> tuple[Float[Array, "... T C"], Float[Array, "... C"]]:
        """Each token's state, and each line's summary: the papers' x and c."""
        rows = lines.reshape(-1, lines.shape[-1])
        states, summaries = self.encoder(self.embed(rows), lengths_of(rows), bounds)
        return states.reshape(*lines.shape, -1), summaries.reshape(*lines.shape[:-1], -1)

    def _condition(
        self, c: Float[Array, "... C"], history: History, keyword: Int[Array, "... 1"], index: Array
    ) -> tuple[Float[Array, "... _"], CopySource | None]:
        """c with what else the sentence is given, and the guide's words."""
        if self.spec.guide_size:
            source = history.copy_source(keyword, self.embedding)
            position = jax.nn.one_hot(jnp.minimum(index, _POSITIONS - 1), _POSITIONS)
            position = jnp.broadcast_to(position, (*c.shape[:-1], _POSITIONS))
            return c + self.hint(source.summary(), position), source
        if self.spec.planner and not self.spec.traits.one_pass:
            return jnp.concatenate([c, self.encode(keyword)[1]], -1), None
        return c, None

    def _memories(
        self, history: History, states: Float[Array, "N W C"], cached: bool = True
    ) -> Memories:
        if not self.spec.attention_size:
            return Memories(None, None)
        source, words = self.attention.memory(states, lengths_of(history.source)), history.cache
        return Memories(
            source, self.cache.memory(self.embed(words), lengths_of(words)) if cached else None
        )

    def _cell(self, memories: Memories) -> DecoderCell:
        attention = self.attention.reader() if memories.source else None
        return DecoderCell(self.decoder(), attention, self.cache_cell if memories.cache else None)

    # Teacher forcing.

    def __call__(
        self, stories: StoryBatch, noise: Float[Array, "B S Z"], dropout: Dropout | None = None
    ) -> ModelOutput:
        """Forces every sentence of every story at once."""
        spec, histories, lines = self.spec, self._histories(stories), stories.lines
        if spec.reads == "previous":  # Each line is encoded once, as a source and as a target.
            every = jnp.concatenate([stories.title[:, None], lines], 1)
            states, both = self.encode(every, stories.bounds)
            c, x = both[:, :-1], both[:, 1:]
        else:
            states, c = self.encode(histories.source)
            x = self.encode(lines, stories.bounds)[1] if spec.latent_size else c
        c, source = self._condition(c, histories, stories.plan, jnp.arange(c.shape[1]))
        z, posterior = self.latent.infer(noise, x, c)
        latent = self.latent.output(z, posterior, c, self.bag) if posterior and self.bag else None

        inputs = _dropout(self.embed(decoder_inputs(lines, dropout)), dropout, 1)
        if source:
            guided, covered = self.guide.condition(source, z), source.covered(decoder_inputs(lines))
            inputs = self.guide.inputs(inputs, guided, covered)
        decoded = self._decode(inputs, stories, histories, states, self.start(z, c))
        words = OutputFeatures(self.output, _dropout(decoded, dropout, 2))
        if source:
            words = self.guide.read(self.output, words.states, inputs, guided, covered)
        return ModelOutput(
            stories, words, self.planner(self.embedding, self.plan_output, stories), latent
        )

    def _histories(self, stories: StoryBatch) -> History:
        """The history that each sentence sees, with the sentence as second axis."""

        def step(history: History, index: Int[Array, ""]) -> tuple[History, History]:
            return history.after(stories.lines[:, index], index, self.spec), history

        first = History.of_title(stories.title, stories.plan[..., 0], self.spec)
        count = stories.lines.shape[1]
        _, histories = lax.scan(
            step, first, jnp.arange(count), unroll=count <= self.execution.unroll
        )
        present = stories.lines[..., :1] != PAD
        return jax.tree.map(lambda x: jnp.where(present, x.swapaxes(0, 1), PAD), histories)

    def _decode(
        self,
        inputs: Float[Array, "B S W E"],
        stories: StoryBatch,
        histories: History,
        sources: Float[Array, "B _ T C"],
        starts: Float[Array, "B S H"],
    ) -> Float[Array, "B S W H"]:
        def part(first: int, end: int, cached: bool) -> Float[Array, "B _ W H"]:
            history, source, start, words, steps = jax.tree.map(
                lambda x: flatten_rows(x[:, first:end]),
                (histories, sources, starts, inputs, lengths_of(stories.lines)),
            )
            memories = self._memories(history, source, cached)
            cell = self._cell(memories)
            states = scan_rows(cell, start, words, memories, steps, self.execution, stories.bounds)
            return states.reshape(len(inputs), end - first, *states.shape[1:])

        # The first sentences' cache is always empty. Where arithmetic is the cost, they skip it.
        empty, count = 1 if self.spec.title_in_cache else 2, inputs.shape[1]
        if self.spec.cache_size and self.execution.block_rows and empty < count < 8:
            return jnp.concatenate([part(0, empty, False), part(empty, count, True)], 1)
        return part(0, count, True)

    # Sampling.

    def begin_plan(self, title: Int[Array, "B T"]) -> PlannerState:
        return self.planner.begin(self.embedding, title)

    def plan_step(
        self, state: PlannerState, token: Int[Array, " B"]
    ) -> tuple[PlannerState, Logits]:
        assert self.plan_output
        state, features = self.planner.step(self.embedding, self.plan_output, state, token)
        return state, features.logits(self.execution.precision)

    def begin_story(self, given: StoryBatch, max_length: int) -> StoryState:
        plan, state = given.plan[..., 0], jnp.zeros((len(given.title), self.spec.hidden_size))
        return StoryState(History.of_title(given.title, plan, self.spec), plan, state)

    def begin_sentence(
        self, story: StoryState, index: Int[Array, ""], latent: LatentInput
    ) -> tuple[DecoderState, SentenceContext]:
        """Eq. 5."""
        states, c = self.encode(story.history.source)
        c, source = self._condition(c, story.history, story.plan[:, index, None], index)
        z = self.latent.sample(c, latent)
        state, guided = self.start(z, c), self.guide.condition(source, z) if source else None
        if self.spec.traits.one_pass:
            state = jnp.where(index > 0, story.state, state)
        context = SentenceContext(self._memories(story.history, states), guided)
        return DecoderState(state, no_coverage(len(state), guided)), context

    def step(
        self, state: DecoderState, token: Int[Array, " B"], context: SentenceContext
    ) -> tuple[DecoderState, Logits]:
        (before, covered), (memories, guided), inputs = state, context, self.embed(token[:, None])
        if guided:
            covered |= guided.source.covered(token[:, None])
            inputs = self.guide.inputs(inputs, guided, covered)
        advance = functools.partial(self._cell(memories), before, inputs[:, 0])
        if memories.cache and self.execution.block_rows:  # As in `_decode`, skip an empty cache.
            without = memories._replace(cache=None)
            after = lax.cond(
                memories.cache.mask.any(), lambda: advance(memories), lambda: advance(without)
            )
        else:
            after = advance(memories)
        features = OutputFeatures(self.output, after[:, None])
        if guided:
            features = self.guide.read(self.output, features.states, inputs, guided, covered)
        state = DecoderState(jnp.where(token[:, None] == PAD, before, after), covered)
        return state, features.logits(self.execution.precision)

    def end_sentence(
        self, story: StoryState, index: Int[Array, ""], line: Int[Array, "B T"], state: DecoderState
    ) -> StoryState:
        return StoryState(story.history.after(line, index, self.spec), story.plan, state.state)

    def attention_weights(
        self, story: StoryState, state: DecoderState, context: SentenceContext
    ) -> AttentionWeights:
        weights = self._cell(context.memories).weights(state.state, context.memories)
        return AttentionWeights(story.history.source, story.history.cache, *weights)


def _dropout(x: Float[Array, "B S W _"], dropout: Dropout | None, stream: int) -> Array:
    """Dropout, with one mask a sentence."""
    if not (dropout and dropout.units):
        return x
    mask = dropout.mask(stream, dropout.units, (*x.shape[:2], 1, x.shape[3]))
    return jnp.where(mask, 0, x / (1 - dropout.units))
