"""The recurrent writer. CVAE-Cache, Plan-CVAE and their baselines are switches on it."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from storyvae.models.decoder import Context, DecoderCell, Glance
from storyvae.models.forcing import Dropout, Forced, Stories, decoder_inputs, flatten_rows
from storyvae.models.past import Past
from storyvae.models.planner import Planner
from storyvae.nn.attention import Attention, Gate
from storyvae.nn.gaussian import GaussianHead
from storyvae.nn.gru import BiGru, Gru
from storyvae.nn.linear import Dense, Product, uniform_init
from storyvae.nn.recurrence import scan_rows
from storyvae.nn.softmax import OutputLayer
from storyvae.spec import Execution, ModelSpec
from storyvae.types import PAD


class Progress(NamedTuple):
    """What the sampler carries from sentence to sentence."""

    past: Past
    plan: Int[Array, "B K"]
    state: Float[Array, "B H"]  # Where the last sentence left the decoder.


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
        if spec.planner:
            self.planner = Planner(spec, execution)
            self.plan_output = self._output_layer("plan", hidden)

    def _output_layer(self, name: str, size: int) -> OutputLayer:
        words = self.spec.vocab_size
        tied = self.spec.tie_embeddings
        table = self.embedding if tied else self.param(f"{name}_table", uniform_init, (words, size))
        return OutputLayer(table, self.param(f"{name}_bias", nn.zeros, (words,)))

    def embed(self, words: Int[Array, "..."]) -> Float[Array, "... E"]:
        return jnp.take(self.embedding, words, axis=0, mode="clip").astype(jnp.float32)

    def encode(
        self, lines: Int[Array, "... T"]
    ) -> tuple[Float[Array, "... T C"], Float[Array, "... C"]]:
        """Each token's state, and each line's summary: the papers' x and c."""
        rows = lines.reshape(-1, lines.shape[-1])
        states, summaries = self.encoder(self.embed(rows), _lengths(rows))
        return states.reshape(*lines.shape, -1), summaries.reshape(*lines.shape[:-1], -1)

    def _with_keyword(self, c: Float[Array, "... C"], keyword: Int[Array, "..."]) -> Array:
        return jnp.concatenate([c, self.encode(keyword[..., None])[1]], -1)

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
        if spec.planner and not spec.one_pass:
            c = self._with_keyword(c, stories.plan)

        z, posterior, prior, bag_states, plan_states = noise, None, None, None, None
        if spec.latent_size:
            prior, posterior = self.prior(c), self.recognition(x, c)
            z = posterior.sample(noise)
            bag_states = jnp.tanh(self.bag_hidden(z, c))
        if spec.planner:
            keywords = self.embed(decoder_inputs(stories.plan))
            first = self.begin_plan(stories.title)
            plan_states = self.planner(first, keywords, _lengths(stories.plan))
        decoded = self._decode(stories.lines, pasts, states, self.start(z, c), dropout)
        return Forced(decoded, posterior, prior, bag_states, plan_states)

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
        lines: Int[Array, "B S W"],
        pasts: Past,
        sources: Float[Array, "B _ T C"],
        starts: Float[Array, "B S H"],
        dropout: Dropout | None,
    ) -> Float[Array, "B S W H"]:
        inputs, count = decoder_inputs(lines, dropout), lines.shape[1]

        def thin(x: Float[Array, "B S W _"], stream: int) -> Array:  # One mask a sentence.
            if not (dropout and dropout.units):
                return x
            shape = *x.shape[:2], 1, x.shape[3]
            return jnp.where(dropout.mask(stream, dropout.units, shape), 0, x / (1 - dropout.units))

        def part(first: int, end: int, cached: bool) -> Float[Array, "B _ W H"]:
            past, source, start, words, lengths = jax.tree.map(
                lambda x: flatten_rows(x[:, first:end]),
                (pasts, sources, starts, vectors, _lengths(lines)),
            )
            context = self._context(past, source, cached)
            states = scan_rows(self._cell(context), start, words, context, lengths, self.execution)
            return states.reshape(len(lines), end - first, *states.shape[1:])

        vectors = thin(self.embed(inputs), 1)
        # The first sentences' cache is always empty. Where arithmetic is the cost, they skip it.
        empty = 1 if self.spec.title_in_cache else 2
        if self.spec.cache_size and self.execution.block_rows and empty < count < 8:
            return thin(jnp.concatenate([part(0, empty, False), part(empty, count, True)], 1), 2)
        return thin(part(0, count, True), 2)

    # Sampling.

    def begin_plan(self, title: Int[Array, "B T"]) -> Float[Array, "B C"]:
        return self.planner.begin(self.embed(title), _lengths(title))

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
    ) -> tuple[Float[Array, "B H"], Context]:
        """The decoder's first state (eq. 5) and its context. Where z is not given, or is NaN, it
        comes from the prior."""
        states, c = self.encode(progress.past.source)
        if self.spec.planner and not self.spec.one_pass:
            c = self._with_keyword(c, progress.plan[:, index])
        z = self.prior(c).sample(noise) if self.spec.latent_size else noise
        state = self.start(z if given is None else jnp.where(jnp.isnan(given), z, given), c)
        if self.spec.one_pass:
            state = jnp.where(index > 0, progress.state, state)
        return state, self._context(progress.past, states)

    def step(
        self, state: Float[Array, "B H"], word: Int[Array, " B"], context: Context
    ) -> tuple[Float[Array, "B H"], Float[Array, "B H"]]:
        """The next state, and what the output layer reads. PAD leaves a row as it is."""
        advance = functools.partial(self._cell(context), state, self.embed(word))
        if context.cache and self.execution.block_rows:  # As in `_decode`, skip an empty cache.
            without = context._replace(cache=None)
            after = lax.cond(
                context.cache.real.any(), lambda: advance(context), lambda: advance(without)
            )
        else:
            after = advance(context)
        return jnp.where(word[:, None] == PAD, state, after), after

    def glance(self, state: Float[Array, "B H"], context: Context) -> Glance:
        return self._cell(context).glance(state, context)

    def end_sentence(
        self, progress: Progress, index: Int[Array, ""], line: Int[Array, "B T"], state: Array
    ) -> Progress:
        return Progress(progress.past.after(line, index, self.spec), progress.plan, state)


def _lengths(lines: Int[Array, "... T"]) -> Int[Array, "..."]:
    return (lines != PAD).sum(-1)
