"""Each file here is a value of `model.prior`, and defines `Prior`: see docs/extending.md."""

import importlib
import pkgutil
from typing import Any


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def find(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}").Prior
