"""Each format's version, and the steps that bring an older record up to it."""

from collections.abc import Callable
from typing import Any, TypeAlias

from storyvae.errors import UserError
from storyvae.spec.checks import MAX_LINE_TOKENS

Record: TypeAlias = dict[str, Any]


def _model_2(record: Record) -> Record:
    """A model that names no family is known by its fields."""
    family = "convolutional" if "decoder_widths" in record["model"] else "recurrent"
    return record | {"model": {"family": family} | record["model"]}


def _model_3(record: Record) -> Record:
    """A limit of 31 tokens was the default, whatever the data, and so may cut sentences."""
    if record["model"]["family"] == "transformer":
        record = record | {"model": record["model"] | {"family": "legacy_transformer"}}
    decoding = record.get("decoding", {})
    if decoding.get("max_tokens", 31) == 31:
        decoding = decoding | {"max_tokens": MAX_LINE_TOKENS}
    return record | {"decoding": decoding, "sentence_counts": []}


def _with_dry(record: Record) -> Record:
    return record | {"decoding": {"dry": 0.0} | record["decoding"]}


def _job_2(record: Record) -> Record:
    return _with_dry(record) | {"briefs": ""}


def _sweep_2(record: Record) -> Record:
    """The inputs of a file of stories name every decoding flag."""
    added = {"--dry": "0.0"} if "--top_k" in record["inputs"] else {}
    return record | {"inputs": record["inputs"] | added}


def _run_2(record: Record) -> Record:
    train = {name: x for name, x in record["train"].items() if name != "zipf_bias"}
    unknown = dict.fromkeys(("text", "init_from", "preset"))
    return record | unknown | {"precision": train.pop("precision"), "train": train}


def _scores_2(record: Record) -> Record:
    """A pretrained CVAE's plain likelihood stood under the names of both of its bounds."""
    scores = record["scores"]
    if scores.get("kl", 0) > 1 and scores["perplexity"] == scores["perplexity_bound"]:
        for figures in (scores, record["draws"]):
            figures.pop("perplexity_bound", None)
            if "perplexity" in figures:
                figures["text_perplexity"] = figures.pop("perplexity")
    return record


# A run of format 1 names no preset, so its model must be the preset's, but for these fields.
CHANGED_IN_PRESETS = {
    "recurrent": {"model.title_in_cache"},
    "transformer": {"model.family", "model.latent_size"},
}

# Step i takes version i + 1 to the next. A new step needs a fixture in tests/released/.
MIGRATIONS: dict[str, list[Callable[[Record], Record]]] = {
    "corpus": [lambda x: x | {"has_text": False}, lambda x: x | {"has_briefs": False}],
    "model": [_model_2, _model_3, _with_dry],
    "job": [_job_2],
    "run": [_run_2],
    "scores": [_scores_2],
    "sweep": [_sweep_2],
    **{kind: [] for kind in ("vocabulary", "checkpoint", "stories", "sheets", "direction")},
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
