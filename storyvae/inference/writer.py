"""All writing comes here: it fills the gaps of stories in batches, and keeps the best drafts."""

import itertools
import logging
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from storyvae.errors import UserError
from storyvae.inference import batching
from storyvae.inference.bans import Bans
from storyvae.inference.encoding import EncodedStory
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.rerank import Draft, best_draft
from storyvae.inference.sampler import Prompts, Samples, write_stories
from storyvae.inference.token_sampler import TokenSampler
from storyvae.runtime import devices
from storyvae.storage.model_folder import Description
from storyvae.types import EOS, PAD

_LOG = logging.getLogger(__name__)


class Prompt(NamedTuple):
    """One story to write. A gap is an empty line or keyword, or a z that is left out."""

    story: EncodedStory
    seed: int
    number: int  # Its place among the titles.
    sample: int
    latents: Float[np.ndarray, "_ Z"] | None = None  # Of its first sentences.
    shifts: Float[np.ndarray, "S Z"] | None = None  # Added to each z.
    original: "Prompt | None" = None  # For a coupled sampler: the story whose noise it shares.
    ban: Sequence[str] = ()


def write_all(
    model: LoadedModel, prompts: Sequence[Prompt], sampler: TokenSampler
) -> list[EncodedStory]:
    sentences = max((len(prompt.story.lines) for prompt in prompts), default=1)
    size = stories_at_once(model.description, sampler, len(prompts), sentences)
    return [story for batch in write(model, prompts, sampler, size) for story in batch]


def stories_at_once(
    description: Description, sampler: TokenSampler, stories: int, sentences: int, rows: int = 0
) -> int:
    """For batches of about `rows` drafts, or of as many as suit the model."""
    shape = batching.padded_count(sentences, description), sampler.max_tokens + 1
    tokens = batching.room() * description.spec.traits.batch_tokens
    rows = rows or batching.rows_that_fit(tokens, *shape)
    return batching.batch_size(rows, stories, sampler.drafts)


def write(
    model: LoadedModel, prompts: Iterable[Prompt], sampler: TokenSampler, size: int
) -> Iterator[list[EncodedStory]]:
    """The stories of each batch of `size` prompts. Every host must call it alike."""
    warns = sampler.max_tokens == model.description.decoding.max_tokens  # Else it was asked for.
    for batch in drafts_of(model, prompts, sampler, size):
        kept = [(prompt.story.title, _kept(model, sampler, prompt, x)) for prompt, x in batch]
        if warns and any(draft.is_cut for _, draft in kept):
            _LOG.warning("a sentence was stopped at max_tokens, which is %d.", sampler.max_tokens)
            warns = False
        yield [EncodedStory(title, draft.lines, draft.plan) for title, draft in kept]


def drafts_of(
    model: LoadedModel, prompts: Iterable[Prompt], sampler: TokenSampler, size: int
) -> Iterator[list[tuple[Prompt, list[Draft]]]]:
    placed, waiting, each = model.placed(model.writing), iter(prompts), sampler.drafts

    def dispatches() -> Iterator[tuple[list[Prompt], Samples]]:
        while batch := list(itertools.islice(waiting, size)):
            arrays = as_prompts(model.description, batch, sampler, size)
            own = sampler.with_letters(model.description.tokenizer) if arrays.bans else sampler
            yield batch, placed.run(write_stories, own, arrays)

    # A CPU gains nothing from a batch that waits, and would hold its key-value cache too.
    is_cpu = jax.default_backend() == "cpu"
    for batch, sharded in dispatches() if is_cpu else devices.one_ahead(dispatches()):
        samples = jax.tree.map(devices.join, sharded)
        rows = range(len(batch) * each)
        drafts = [_draft(jax.tree.map(operator.itemgetter(i), samples)) for i in rows]
        yield [(prompt, drafts[i * each : (i + 1) * each]) for i, prompt in enumerate(batch)]


def as_prompts(
    description: Description, batch: Sequence[Prompt], sampler: TokenSampler, size: int
) -> Prompts:
    """A row for each draft. A given EOS ends a story that is shorter than the batch's."""
    rows = [
        prompt.original if prompt.original and not draft else prompt
        for prompt in batch
        for draft in range(sampler.drafts)
    ]
    stories, size = [row.story for row in rows], size * sampler.drafts
    count = batching.padded_count(max(len(story.lines) for story in stories), description)
    width = batching.line_width(stories, sampler.max_tokens + 1)
    lines, plan = batching.as_arrays(description, stories, size, count, width)
    latents = np.full((size, count, description.spec.traits.latent_size), np.nan, np.float32)
    shifts, rng_indices = np.zeros_like(latents), np.zeros((size, 3), np.int32)
    for i, row in enumerate(rows):
        lines[i, 1 + len(row.story.lines) :, 0] = EOS
        rng_indices[i] = row.seed, row.number, row.sample * sampler.drafts + i % sampler.drafts
        for array, own in ((latents, row.latents), (shifts, row.shifts)):
            if own is not None:
                array[i, : len(own)] = own
    bans = Bans.of(description.tokenizer, [row.ban for row in rows], size)
    return Prompts(lines[:, 0], rng_indices, lines[:, 1:], plan, latents, shifts, bans)  # type: ignore[arg-type]


def _draft(row: Samples) -> Draft:
    written = (row.lines[:, 0] != PAD) & (row.lines[:, 0] != EOS)
    lines, plan = ([x[x != PAD].tolist() for x in part[written]] for part in (row.lines, row.plan))
    scores = np.asarray(row.word_scores, float), np.asarray(row.plan_scores, float)
    return Draft(lines, plan, *scores, bool(row.is_cut), bool(row.overran), row.summary)


def _kept(model: LoadedModel, sampler: TokenSampler, prompt: Prompt, drafts: list[Draft]) -> Draft:
    description, drafts = model.description, drafts[-1:] if sampler.coupled else drafts
    best = best_draft(description.tokenizer, prompt.story, drafts, model.reranker)
    if best.overran and not (sampler.ends_by_itself and best.lines):
        raise UserError(
            f"this model's {description.spec.traits.max_length:,} positions ran out after "
            f"{len(best.lines)} of {len(prompt.story.lines)} sentences; ask for fewer."
        )
    return best
