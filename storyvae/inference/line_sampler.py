"""The sampler of long stories, which returns to Python after every line.

That lets a sentence be shown as soon as it is written, and lets Python choose what the model reads
next. The key-value cache is carried from call to call, and is never copied.
"""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from storyvae.inference.bans import Bans
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.sampler import drawn_latent, sentence_keys
from storyvae.inference.sentence import Decoder, SamplingState, SentenceConstraints, write_sentence
from storyvae.inference.token_sampler import TokenSampler
from storyvae.models.batch import padded
from storyvae.models.interface import Network
from storyvae.nn.rows import either, without_arrays
from storyvae.runtime import devices
from storyvae.spec.checks import MAX_LINE_TOKENS
from storyvae.text.tokenizers.interface import Ids
from storyvae.types import BOS, EOS, PAD, Params, PyTree

_READ_AT_ONCE, _LENGTH_STEP = 256, 256
MANY_LINES = 1000  # As `left`: the end is not near.
TRIES = 6  # At one line.


class Turn(NamedTuple):
    """What one story asks of the next call."""

    read: Ids = ()  # To read first. Each line of it starts with EOS.
    history: Ids = ()  # What DRY and the bans look back on.
    number: int = 0  # Of the first line of `read`, or else of the one that is written.
    left: int = MANY_LINES  # The lines to come, with the one that is written now.
    start: Ids = ()  # Of that line.
    not_first: Ids = ()  # Tokens that may not start it.
    may_be_empty: bool = False
    again: bool = False  # It takes the place of the last line.
    draw: int = 0  # Numbers its noise.
    writes: bool = True


class Written(NamedTuple):
    ids: list[int]  # Without EOS.
    scores: Float[np.ndarray, " T"]  # The model's own log-probability of each, and of the EOS.
    is_cut: bool


Script: TypeAlias = Generator[Turn, Written, None]


class ScriptedRow(NamedTuple):
    """One row of a batch."""

    script: Script
    positions: int  # The most that it may take.
    title: Ids
    rng_indices: tuple[int, int, int]
    ban: Sequence[str]


class _Rows(NamedTuple):
    turns: Turn  # Of arrays.
    titles: Int[ArrayLike, "B T"]
    rng_indices: Int[ArrayLike, "B 3"]
    bans: Bans | None


def write_lines(
    model: LoadedModel, sampler: TokenSampler, rows: Sequence[ScriptedRow], size: int
) -> Iterator[None]:
    """Runs the scripts side by side, in a batch of `size`, and yields after each line."""
    placed, tokenizer = model.placed(model.writing), model.description.tokenizer
    length = -(-max(row.positions for row in rows) // _LENGTH_STEP) * _LENGTH_STEP
    titles = padded([[row.title for row in rows]], 1, size, MAX_LINE_TOKENS + 1)[0]
    rng_indices = padded([[row.rng_indices for row in rows]], 1, size, 3)[0]
    if bans := Bans.of(tokenizer, [row.ban for row in rows], size):
        sampler = sampler.with_letters(tokenizer)
    widths = {"read": _READ_AT_ONCE, "history": length, "start": sampler.max_tokens + 1}
    widths["not_first"] = TRIES

    scripts = [_in_short_reads(row.script) for row in rows]
    turns = {i: next(script) for i, script in enumerate(scripts)}
    carry = placed.run(_empty, (), np.zeros((size, length), bool))
    while turns:
        each = zip(*(turns.get(i, Turn(writes=False)) for i in range(size)), strict=True)
        arrays = Turn._make(
            padded([x], 1, size, widths[name])[0] if name in widths else np.array(x)
            for name, x in zip(Turn._fields, each, strict=True)
        )
        asked = _Rows(arrays, titles, rng_indices, bans)
        carry, found = placed.advance(_write_line, sampler, asked, carry)
        lines, scores, are_cut = map(devices.join, found)
        for i in [*turns]:
            del turns[i]
            ids = lines[i][lines[i] > EOS].tolist()
            with contextlib.suppress(StopIteration):
                own = Written(ids, scores[i, : len(ids) + 1], bool(are_cut[i]))
                turns[i] = scripts[i].send(own)
        yield


def _in_short_reads(script: Script) -> Script:
    with contextlib.suppress(StopIteration):
        turn = next(script)
        while True:
            while len(turn.read) > _READ_AT_ONCE:
                now, later = turn.read[:_READ_AT_ONCE], turn.read[_READ_AT_ONCE:]
                yield Turn(now, number=turn.number, writes=False)
                turn = turn._replace(read=later, number=turn.number + now.count(EOS))
            turn = script.send((yield turn))


def _empty(model: Network, params: Params, _: tuple[()], shape: Bool[Array, "B W"]) -> PyTree:
    state = model.bind({"params": params}).empty_story(*shape.shape)
    return state, without_arrays(state)


def _write_line(
    model: Network, params: Params, sampler: TokenSampler, rows: _Rows, carry: PyTree
) -> tuple[PyTree, PyTree]:
    """`carry` is the state after the last line, and the state before it, less the cache."""
    turn: PyTree = rows.turns
    size, per_check = len(turn.draw), model.execution.tokens_per_check

    def bound() -> Network:
        return model.bind({"params": params})

    index = turn.number + (turn.read == EOS).sum(1)
    before = bound().read(
        either(turn.again, *carry[::-1]), turn.read, turn.number, index + turn.left
    )
    keys = sentence_keys(rows.titles, rows.rng_indices, turn.draw)
    latent = drawn_latent(keys, model.spec.traits.latent_size, sampler.latent_temperature)
    state, context = bound().begin_sentence(before, index, latent)

    lengths = jnp.full(size, sampler.max_tokens), jnp.full(size, sampler.min_tokens)
    constraints = SentenceConstraints(context, keys, turn.start, *lengths, turn.may_be_empty)
    constraints = constraints._replace(bans=rows.bans, not_first=turn.not_first)
    start = SamplingState.start(state, jnp.where(turn.writes, BOS, PAD), turn.start, turn.history)
    sizes = [size] if per_check > 1 else model.step_sizes(size)
    decoder = Decoder(lambda *x: bound().step(*x), sizes, per_check)
    end = write_sentence(decoder, sampler, constraints, start)
    found = end.line, end.scores, end.is_cut
    return (end.state, without_arrays(before)), found
