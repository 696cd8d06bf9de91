"""Each format's version, and the steps that bring an older record up to it."""

from collections.abc import Callable
from typing import Any, TypeAlias

from storyvae.errors import UserError
from storyvae.spec.checks import MAX_LINE_TOKENS

Record: TypeAlias = dict[str, Any]


def with_family(model: Record) -> Record:
    """Models and configs from before families were named are known by their fields."""
    return {"family": "convolutional" if "decoder_widths" in model else "recurrent"} | model


def _model_3(record: Record) -> Record:
    """A limit of 31 tokens was the default, whatever the data, and so may cut sentences."""
    decoding = record.get("decoding", {})
    if decoding.get("max_tokens", 31) == 31:
        decoding = decoding | {"max_tokens": MAX_LINE_TOKENS}
    return record | {"decoding": decoding, "sentence_counts": []}


# Step i takes version i + 1 to the next. A new step needs a fixture in tests/released/.
MIGRATIONS: dict[str, list[Callable[[Record], Record]]] = {
    "corpus": [lambda record: record | {"has_text": False}],
    "model": [lambda record: record | {"model": with_family(record["model"])}, _model_3],
    **{kind: [] for kind in ("vocabulary", "run", "checkpoint", "stories", "scores", "sheets")},
    **{kind: [] for kind in ("direction", "job", "sweep")},
}
VERSIONS = {kind: len(steps) + 1 for kind, steps in MIGRATIONS.items()}


class NewerFormatError(UserError):
    """A file comes from a later release."""


def migrate(record: Record, kind: str, version: int, where: str) -> Record:
    if version > VERSIONS[kind]:
        raise NewerFormatError(
            f"{where} has {kind} format {version}, and this release reads up to "
            f"{VERSIONS[kind]}; upgrade storyvae."
        )
    for step in MIGRATIONS[kind][version - 1 :]:
        record = step(record)
    return record
