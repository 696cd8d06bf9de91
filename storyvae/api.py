"""The Python interface."""

import os
import pathlib
import warnings
from collections.abc import Iterable
from typing import TypedDict, Unpack

import jax

from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.models.folder import read_model
from storyvae.sampling.narrator import Narrator, rows_of, unknown_words_notice
from storyvae.spec import Decoding, Execution, Request

SHIPPED_MODEL = pathlib.Path(__file__).parent / "shipped"


class _DecodingOptions(TypedDict, total=False):
    temperature: float
    top_k: int
    top_p: float
    latent_temperature: float
    block_ngrams: int
    min_tokens: int
    max_tokens: int


class StoryModel:
    """A trained model. `storyvae.load` makes one."""

    def __init__(self, narrator: Narrator) -> None:
        self._narrator = narrator

    def generate(self, title: str, *, seed: int = 0, **decoding: Unpack[_DecodingOptions]) -> Story:
        """Writes one story, and warns if the model does not know some of the title's words.

        The decoding options are those of `storyvae generate`: `temperature`, `top_k`, `top_p`,
        `latent_temperature`, `block_ngrams`, `min_tokens` and `max_tokens`.
        """
        return self._write([title], Request(Decoding(**decoding), seed))[0]

    def generate_many(
        self,
        titles: Iterable[str],
        *,
        seed: int = 0,
        samples: int = 1,
        batch_size: int = Request.batch_size,
        **decoding: Unpack[_DecodingOptions],
    ) -> list[Story]:
        """Writes `samples` stories for each title, in order. Each depends on its seed and place."""
        if isinstance(titles, str):
            raise UserError("generate_many takes a list of titles; use generate for one.")
        return self._write(list(titles), Request(Decoding(**decoding), seed, samples, batch_size))

    def _write(self, titles: list[str], request: Request) -> list[Story]:
        rows = rows_of(titles)
        count, notice = unknown_words_notice(self._narrator, rows)
        if notice:
            warnings.warn(notice, stacklevel=3)
        return [story for batch in self._narrator.batches(rows, count, request) for story in batch]


def load(path: str | os.PathLike[str] | None = None, *, precision: str = "float32") -> StoryModel:
    """Opens an export, a workdir at its best checkpoint, or by default the shipped model."""
    execution = Execution.for_platform(jax.default_backend(), precision)
    saved = read_model(SHIPPED_MODEL if path is None else os.path.expanduser(path))
    return StoryModel(Narrator(saved.description, saved.params, execution))
