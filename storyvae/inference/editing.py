"""Writing parts of given stories anew: gaps, sentences from their z, and steps in z."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.inference.encoding import EncodedStory
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.token_sampler import TokenSampler
from storyvae.inference.writer import Prompt, write_all
from storyvae.spec.checks import MAX_LINE_TOKENS
from storyvae.spec.decoding import Decoding, Request

_SAMPLE = 2**20  # Past any of `generate`'s, so that a redrawn sentence gets another z.


class Edit(NamedTuple):
    story: Story  # As it was typed.
    given: EncodedStory  # What is kept of it.
    latents: Float[np.ndarray, "S Z"] | None = None
    shifts: Float[np.ndarray, "S Z"] | None = None


def fill_gaps(model: LoadedModel, edits: Sequence[Edit], request: Request) -> list[Story]:
    def plans(edit: Edit) -> bool:
        pairs = zip(edit.given.lines, edit.given.plan, strict=False)
        return model.description.plans(request.decoding, any(k and not x for x, k in pairs))

    prompts = _prompts(edits, request)
    stories: dict[int, Story] = {}
    for plan in {*map(plans, edits)}:
        sampler = TokenSampler.of(request.decoding, model.description.tokenizer, plan=plan)
        some = [i for i, edit in enumerate(edits) if plans(edit) == plan]
        written = _write(model, [edits[i] for i in some], [prompts[i] for i in some], sampler)
        stories.update(zip(some, written, strict=True))
    return [stories[i] for i in range(len(edits))]


def between(model: LoadedModel, start: Edit, end: Edit, at: float) -> Edit:
    """A point on the line between two whole stories' latents, in the nearer story's setting."""
    a, b = np.asarray(start.latents), np.asarray(end.latents)
    if len(a) != len(b):
        raise UserError(f"the stories have {len(a)} and {len(b)} sentences; make them equal.")
    story, (title, _, plan), *_ = end if at > 0.5 else start
    if model.description.spec.traits.optional_latent:  # Its z holds the sentence, unaided.
        title, plan = title if start.story.title == end.story.title else model.encode.title(""), []
    return Edit(story, EncodedStory(title, [[]] * len(a), plan), a + at * (b - a))


def move(
    model: LoadedModel,
    edits: Sequence[Edit],
    steps: Sequence[np.ndarray],
    request: Request,
    coupled: bool,
) -> list[Story]:
    """Writes anew each sentence of these whole stories whose z takes a step, and no other.

    Coupled, it samples with noise under which the old z gives the old words.
    """
    moved = []
    for (story, given, z, _), step in zip(edits, steps, strict=True):
        lines = [[] if own.any() else line for line, own in zip(given.lines, step, strict=True)]
        moved.append(Edit(story, given._replace(lines=lines), z, step))
    if not coupled:
        return fill_gaps(model, moved, request)

    plan = not model.description.spec.traits.plan_inline  # A keyword would pin its sentence.
    decoding = _with_room_for(edits, request.decoding, model.description.decoding)
    sampler = TokenSampler.of(decoding, model.description.tokenizer, plan=plan)
    pairs = zip(_prompts(moved, request), _prompts(edits, request), strict=True)
    prompts = [x._replace(original=original) for x, original in pairs]
    return _write(model, edits, prompts, dataclasses.replace(sampler, coupled=True, drafts=2))


def _write(
    model: LoadedModel, edits: Sequence[Edit], prompts: Sequence[Prompt], sampler: TokenSampler
) -> list[Story]:
    """With a sampler that does not plan, a new sentence's keyword is read from it."""

    def unplanned(x: Prompt) -> Prompt:
        original = x.original and unplanned(x.original)
        return x._replace(story=x.story._replace(plan=[]), original=original)

    stories, prompts = [], prompts if sampler.plan else [*map(unplanned, prompts)]
    for edit, own in zip(edits, write_all(model, prompts, sampler), strict=True):
        if not sampler.plan:
            read = model.encode.plan_of(own.title, own.lines)
            each = zip(edit.given.lines, own.lines, edit.given.plan or read, read, strict=True)
            own = own._replace(plan=[kept if a == b else found for a, b, kept, found in each])
        stories.append(_retold(model, edit, own))
    return stories


def _with_room_for(edits: Sequence[Edit], decoding: Decoding, default: Decoding) -> Decoding:
    """The model's own limit gives way to a longer sentence that the user wrote."""
    longest = max((len(line) - 1 for edit in edits for line in edit.given.lines), default=0)
    if longest > decoding.max_tokens == default.max_tokens:
        return decoding.changed(max_tokens=MAX_LINE_TOKENS)
    return decoding


def _prompts(edits: Sequence[Edit], request: Request) -> list[Prompt]:
    return [
        Prompt(x.given, request.seed, i, _SAMPLE, x.latents, x.shifts) for i, x in enumerate(edits)
    ]


def _retold(model: LoadedModel, edit: Edit, new: EncodedStory) -> Story:
    """`new` as text. A sentence that is still the old one stays as it was typed."""
    if list(new.lines) == list(edit.given.lines):
        return edit.story
    texts, plan = model.encode.decode(new.lines, new.plan)
    pairs = enumerate(zip(edit.given.lines, new.lines, strict=True))
    sentences = (edit.story.sentences[i] if a == b else texts[i] for i, (a, b) in pairs)
    return dataclasses.replace(edit.story, sentences=tuple(sentences), plan=plan)
