"""The recurrent writer. CVAE-Cache, Plan-CVAE and their baselines are switches on it."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from storyvae.models.decoder import Context, DecoderCell, Glance
from storyvae.models.forcing import Dropout, Forced, Stories, decoder_inputs, flatten_rows
from storyvae.models.guide import Cues, Guide, Lead, none_said
from storyvae.models.past import CUE_KINDS, Past
from storyvae.models.planner import Planner, Planning
from storyvae.nn.attention import Attention, Gate
from storyvae.nn.gaussian import GaussianHead
from storyvae.nn.gru import BiGru, Gru
from storyvae.nn.linear import Dense, Product, look_up, uniform_init
from storyvae.nn.pointer import Reading
from storyvae.nn.recurrence import scan_rows
from storyvae.nn.softmax import OutputLayer
from storyvae.spec import Execution, ModelSpec
from storyvae.types import PAD

_POSITIONS = 8  # A guide tells this many sentences apart. Later ones count as the last.


class Progress(NamedTuple):
    """What the sampler carries from sentence to sentence."""

    past: Past
    plan: Int[Array, "B K"]
    state: Float[Array, "B H"]  # Where the last sentence left the decoder.


class Setting(NamedTuple):
    """What stays fixed while the sampler writes a sentence."""

    context: Context
    lead: Lead | None


class Place(NamedTuple):
    """What the sampler carries from word to word."""

    state: Float[Array, "B H"]
    said: Bool[Array, "B 1 M"]  # Of the guide's cues.


class Writer(nn.Module):
    """Writes a sentence from its `Past` and, where the spec has them, a latent and a keyword."""

    spec: ModelSpec
    execution: Execution = Execution()

    def setup(self) -> None:
        spec, execution, precision = self.spec, self.execution, self.execution.precision
        hidden = spec.hidden_size
        self.embedding = self.param("embedding", uniform_init, (spec.vocab_size, spec.embed_size))
        self.encoder = BiGru(hidden, execution)
        self.start = Dense(hidden, precision)
        read_size = 2 * hidden if spec.attention_size else 0
        self.decoder = Gru(spec.embed_size + read_size, hidden, precision)
        self.output = self._output_layer("output", hidden)
        if spec.attention_size:
            self.attention = Attention(hidden, spec.attention_size, execution)
        if spec.cache_size:
            self.cache_encoder = BiGru(hidden, execution)
            self.cache_attention = Attention(hidden, spec.attention_size, execution)
            self.gate = self.param("gate", uniform_init, (5 * hidden, 2 * hidden))
        if spec.latent_size:
            self.recognition = GaussianHead(spec.latent_size, 0, precision)
            self.prior = GaussianHead(spec.latent_size, spec.prior_size, precision)
            self.bag_hidden = Dense(spec.bag_size, precision)
            self.bag = self._output_layer("bag", spec.bag_size)
        if spec.guide_size:
            self.guide = Guide(spec, CUE_KINDS, precision)
            self.hint = Dense(2 * hidden, precision, nn.zeros)
        if spec.planner:
            self.planner = Planner(spec, execution)
            self.plan_output = self._output_layer("plan", hidden)

    def _output_layer(self, name: str, size: int) -> OutputLayer:
        words = self.spec.vocab_size
        tied = self.spec.tie_embeddings
        table = self.embedding if tied else self.param(f"{name}_table", uniform_init, (words, size))
        return OutputLayer(table, self.param(f"{name}_bias", nn.zeros, (words,)))

    def embed(self, words: Int[Array, "..."]) -> Float[Array, "... E"]:
        return look_up(self.embedding, words)

    def encode(
        self, lines: Int[Array, "... T"]
    ) -> tuple[Float[Array, "... T C"], Float[Array, "... C"]]:
        """Each token's state, and each line's summary: the papers' x and c."""
        rows = lines.reshape(-1, lines.shape[-1])
        states, summaries = self.encoder(self.embed(rows), _lengths(rows))
        return states.reshape(*lines.shape, -1), summaries.reshape(*lines.shape[:-1], -1)

    def _condition(
        self, c: Float[Array, "... C"], past: Past, keyword: Int[Array, "... 1"], index: Array
    ) -> tuple[Float[Array, "... _"], Cues | None]:
        """c with what else the sentence is given, and the guide's cues."""
        if self.spec.guide_size:
            cues = past.cues(keyword, self.embedding)
            position = jax.nn.one_hot(jnp.minimum(index, _POSITIONS - 1), _POSITIONS)
            position = jnp.broadcast_to(position, (*c.shape[:-1], _POSITIONS))
            return c + self.hint(cues.summary(), position), cues
        if self.spec.planner and not self.spec.one_pass:
            return jnp.concatenate([c, self.encode(keyword)[1]], -1), None
        return c, None

    def _context(self, past: Past, states: Float[Array, "N W C"], cached: bool = True) -> Context:
        if not self.spec.attention_size:
            return Context(None, None)
        source = self.attention.memory(states, _lengths(past.source))
        if not (cached and self.spec.cache_size):
            return Context(source, None)
        lengths = _lengths(past.cache)
        states, _ = self.cache_encoder(self.embed(past.cache), lengths)
        return Context(source, self.cache_attention.memory(states, lengths))

    def _cell(self, context: Context) -> DecoderCell:
        return DecoderCell(
            self.decoder(),
            self.attention.reader() if context.source else None,
            self.cache_attention.reader() if context.cache else None,
            Gate(Product(self.gate, self.execution.precision)) if context.cache else None,
        )

    # Teacher forcing.

    def __call__(
        self,
        stories: Stories,
        noise: Float[Array, "B S Z"],
        dropout: Dropout | None = None,
    ) -> Forced:
        """Forces every sentence of every story at once."""
        spec, pasts = self.spec, self._pasts(stories)
        if spec.reads == "previous":  # Each line is encoded once, as a source and as a target.
            states, both = self.encode(jnp.concatenate([stories.title[:, None], stories.lines], 1))
            c, x = both[:, :-1], both[:, 1:]
        else:
            states, c = self.encode(pasts.source)
            x = self.encode(stories.lines)[1] if spec.latent_size else c
        keywords = stories.plan if spec.planner else jnp.zeros(c.shape[:2], jnp.int32)
        c, cues = self._condition(c, pasts, keywords[..., None], jnp.arange(c.shape[1]))

        z, posterior, prior, bag_states, plan = noise, None, None, None, None
        if spec.latent_size:
            prior, posterior = self.prior(c), self.recognition(x, c)
            z = posterior.sample(noise)
            bag_states = jnp.tanh(self.bag_hidden(z, c))
        if spec.planner:
            plan = self.planner(self.embedding, stories.title, decoder_inputs(stories.plan))

        inputs = _thinned(self.embed(decoder_inputs(stories.lines, dropout)), dropout, 1)
        if cues:
            lead, said = self.guide.lead(cues, z), cues.said(decoder_inputs(stories.lines))
            inputs = self.guide.feed(inputs, lead, said)
        decoded = self._decode(inputs, _lengths(stories.lines), pasts, states, self.start(z, c))
        decoded = _thinned(decoded, dropout, 2)
        words = self.guide.read(decoded, inputs, lead, said) if cues else Reading(decoded)
        return Forced(words, posterior, prior, bag_states, plan)

    def _pasts(self, stories: Stories) -> Past:
        """The past that each sentence sees, with the sentence as second axis."""

        def step(past: Past, index: Int[Array, ""]) -> tuple[Past, Past]:
            return past.after(stories.lines[:, index], index, self.spec), past

        first = Past.of_title(stories.title, stories.plan, self.spec)
        _, pasts = lax.scan(step, first, jnp.arange(stories.lines.shape[1]))
        present = stories.lines[..., :1] != PAD
        return jax.tree.map(lambda x: jnp.where(present, x.swapaxes(0, 1), PAD), pasts)

    def _decode(
        self,
        inputs: Float[Array, "B S W E"],
        lengths: Int[Array, "B S"],
        pasts: Past,
        sources: Float[Array, "B _ T C"],
        starts: Float[Array, "B S H"],
    ) -> Float[Array, "B S W H"]:
        def part(first: int, end: int, cached: bool) -> Float[Array, "B _ W H"]:
            past, source, start, words, steps = jax.tree.map(
                lambda x: flatten_rows(x[:, first:end]), (pasts, sources, starts, inputs, lengths)
            )
            context = self._context(past, source, cached)
            states = scan_rows(self._cell(context), start, words, context, steps, self.execution)
            return states.reshape(len(inputs), end - first, *states.shape[1:])

        # The first sentences' cache is always empty. Where arithmetic is the cost, they skip it.
        empty, count = 1 if self.spec.title_in_cache else 2, inputs.shape[1]
        if self.spec.cache_size and self.execution.block_rows and empty < count < 8:
            return jnp.concatenate([part(0, empty, False), part(empty, count, True)], 1)
        return part(0, count, True)

    # Sampling.

    def begin_plan(self, title: Int[Array, "B T"]) -> Planning:
        return self.planner.begin(self.embedding, title)

    def plan_step(
        self, planning: Planning, keyword: Int[Array, " B"]
    ) -> tuple[Planning, Float[Array, "B V"]]:
        planning, reading = self.planner.step(self.embedding, planning, keyword)
        return planning, reading.logits(self.plan_output, self.execution.precision)

    def begin_story(
        self, title: Int[Array, "B T"], plan: Int[Array, "B K"], tokens: int
    ) -> Progress:
        state = jnp.zeros((len(title), self.spec.hidden_size))
        return Progress(Past.of_title(title, plan, self.spec), plan, state)

    def begin_sentence(
        self,
        progress: Progress,
        index: Int[Array, ""],
        noise: Float[Array, "B Z"],
        given: Float[Array, "B Z"] | None = None,
    ) -> tuple[Place, Setting]:
        """The decoder's first state (eq. 5) and its context. Where z is not given, or is NaN, it
        comes from the prior."""
        states, c = self.encode(progress.past.source)
        c, cues = self._condition(c, progress.past, progress.plan[:, index, None], index)
        z = self.prior(c).sample(noise) if self.spec.latent_size else noise
        z = z if given is None else jnp.where(jnp.isnan(given), z, given)
        state, lead = self.start(z, c), self.guide.lead(cues, z) if cues else None
        if self.spec.one_pass:
            state = jnp.where(index > 0, progress.state, state)
        context = self._context(progress.past, states)
        return Place(state, none_said(len(state), lead)), Setting(context, lead)

    def step(self, place: Place, word: Int[Array, " B"], setting: Setting) -> tuple[Place, Reading]:
        """PAD leaves a row as it is."""
        (state, said), (context, lead), inputs = place, setting, self.embed(word[:, None])
        if lead:
            said |= lead.cues.said(word[:, None])
            inputs = self.guide.feed(inputs, lead, said)
        advance = functools.partial(self._cell(context), state, inputs[:, 0])
        if context.cache and self.execution.block_rows:  # As in `_decode`, skip an empty cache.
            without = context._replace(cache=None)
            after = lax.cond(
                context.cache.real.any(), lambda: advance(context), lambda: advance(without)
            )
        else:
            after = advance(context)
        place, states = Place(jnp.where(word[:, None] == PAD, state, after), said), after[:, None]
        return place, self.guide.read(states, inputs, lead, said) if lead else Reading(states)

    def logits(self, reading: Reading) -> Float[Array, "B V"]:
        return reading.logits(self.output, self.execution.precision)

    def glance(self, place: Place, setting: Setting) -> Glance:
        return self._cell(setting.context).glance(place.state, setting.context)

    def end_sentence(
        self, progress: Progress, index: Int[Array, ""], line: Int[Array, "B T"], place: Place
    ) -> Progress:
        return Progress(progress.past.after(line, index, self.spec), progress.plan, place.state)


def _lengths(lines: Int[Array, "... T"]) -> Int[Array, "..."]:
    return (lines != PAD).sum(-1)


def _thinned(x: Float[Array, "B S W _"], dropout: Dropout | None, stream: int) -> Array:
    """Dropout, with one mask a sentence."""
    if not (dropout and dropout.units):
        return x
    mask = dropout.mask(stream, dropout.units, (*x.shape[:2], 1, x.shape[3]))
    return jnp.where(mask, 0, x / (1 - dropout.units))
