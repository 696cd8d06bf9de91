"""The Python interface."""

import functools
import os

from storyvae.api.model import StoryModel
from storyvae.api.stream import StoryStream
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.inference.loaded import LoadedModel, read_chosen
from storyvae.inference.scores import Latents, Score
from storyvae.inference.trace import SentenceTrace, Trace
from storyvae.runtime import startup
from storyvae.storage.directions import Directions
from storyvae.storage.model_folder import DEFAULT_MODEL, LONG_MODEL, folder_of

__all__ = [
    "Latents",
    "Score",
    "SentenceTrace",
    "Story",
    "StoryModel",
    "StoryStream",
    "Trace",
    "load",
]


def load(
    path: str | os.PathLike[str] | None = None,
    *,
    precision: str | None = None,
    base: str | os.PathLike[str] | None = None,
) -> StoryModel:
    """Opens "smol-360m", "smol-360m-long", "smol-1.7b", "embedded", "hf://OWNER/NAME" or a folder.

    The default is the first, which then hands long stories to the second. A `smol` model downloads
    its base once. `base` says where a pretrained base is, if not where the model names it.
    """
    for name, value in (("path", path), ("base", base)):
        if not isinstance(value, str | os.PathLike | None):
            raise UserError(f"{name} is {value!r:.40}; give a model's name or folder.")
    startup.cache_compiled_programs()
    folder = folder_of(DEFAULT_MODEL if path is None else os.path.expanduser(path))
    saved = read_chosen(folder, os.fspath(base or ""))
    long = functools.cache(lambda: load(LONG_MODEL, precision=precision, base=base))
    model, directions = LoadedModel.of(saved, precision), Directions(folder, saved.params)
    return StoryModel(model, directions, long if path is None else None)
