"""In a checkout, this stands for the top-level configs/. A wheel has that folder in its place."""

import pathlib

__path__ = [str(pathlib.Path(__file__).parents[1] / "configs")]
