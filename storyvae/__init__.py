"""Give it a title, and it writes a story.

    import storyvae
    print(storyvae.load().generate("Lake fun"))

The names in `__all__` are the public Python interface. Submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from storyvae.errors import UserError
from storyvae.version import __version__ as __version__

if TYPE_CHECKING:
    from storyvae.api import (
        Latents,
        Score,
        SentenceTrace,
        Story,
        StoryModel,
        StoryStream,
        Trace,
        load,
    )

__all__ = [
    "Latents",
    "Score",
    "SentenceTrace",
    "Story",
    "StoryModel",
    "StoryStream",
    "Trace",
    "UserError",
    "load",
]


def __getattr__(name: str) -> Any:
    """Imports JAX on first use, so that commands which need none start quickly."""
    if name in __all__:
        return getattr(importlib.import_module("storyvae.api"), name)
    raise AttributeError(f"module 'storyvae' has no attribute {name!r}")
