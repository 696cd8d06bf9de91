"""The Python interface."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import TypedDict, Unpack

import jax

from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.models.folder import SHIPPED_MODEL, read_model
from storyvae.sampling.narrator import Narrator
from storyvae.sampling.prompts import rows_of
from storyvae.spec import Execution, Request


class _Options(TypedDict, total=False):
    opening: str
    keywords: Sequence[str]
    sentences: int
    temperature: float
    top_k: int
    top_p: float
    beam_size: int
    latent_temperature: float
    plan_temperature: float
    block_ngrams: int
    min_tokens: int
    max_tokens: int


class StoryModel:
    """A trained model. `storyvae.load` makes one."""

    def __init__(self, narrator: Narrator) -> None:
        self._narrator = narrator

    def generate(self, title: str, *, seed: int = 0, **options: Unpack[_Options]) -> Story:
        """Writes one story, and warns if the model does not know some of the title's words.

        The options are those of `storyvae generate`: `opening`, `keywords`, `sentences`,
        `temperature`, `top_k`, `top_p`, `beam_size`, `latent_temperature`, `plan_temperature`,
        `block_ngrams`, `min_tokens` and `max_tokens`.
        """
        return self._write([title], seed, 1, 1, options)[0]

    def generate_many(
        self,
        titles: Iterable[str],
        *,
        seed: int = 0,
        samples: int = 1,
        batch_size: int = Request.batch_size,
        **options: Unpack[_Options],
    ) -> list[Story]:
        """Writes `samples` stories for each title, in order. Each depends on its seed and place."""
        if isinstance(titles, str):
            raise UserError("generate_many takes a list of titles; use generate for one.")
        return self._write(list(titles), seed, samples, batch_size, options)

    def _write(
        self, titles: list[str], seed: int, samples: int, batch_size: int, options: _Options
    ) -> list[Story]:
        opening, keywords = options.pop("opening", ""), options.pop("keywords", ())
        keywords = keywords.split(",") if isinstance(keywords, str) else keywords
        decoding = self._narrator.description.decoding.changed(**options)
        request = Request(decoding, seed, samples, batch_size, opening, tuple(keywords))
        rows = rows_of(titles)
        count, notice = self._narrator.check(rows, request)
        if notice:
            warnings.warn(notice, stacklevel=3)
        return [story for batch in self._narrator.batches(rows, count, request) for story in batch]


def load(path: str | os.PathLike[str] | None = None, *, precision: str = "float32") -> StoryModel:
    """Opens an export, a workdir at its best checkpoint, or by default the shipped model."""
    execution = Execution.for_platform(jax.default_backend(), precision)
    saved = read_model(SHIPPED_MODEL if path is None else os.path.expanduser(path))
    return StoryModel(Narrator(saved.description, saved.params, execution))
