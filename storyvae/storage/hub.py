"""Sharing an export on the Hugging Face Hub: its model card, and its download."""

import json
import re
from typing import Any

from etils import epath

from storyvae.errors import UserError
from storyvae.version import __version__

PREFIX = "hf://"
_FILES = ["model.json", "weights.npz", "vocabulary.json", "directions/*.json"]


def download(address: str) -> epath.Path:
    """The folder of hf://OWNER/NAME[@REVISION]. With no network, a copy on disk serves."""
    import huggingface_hub

    if not (named := re.fullmatch(r"([\w.-]+/[\w.-]+)/?(?:@(.+))?", address[len(PREFIX) :])):
        raise UserError(f"{address} names no model; write hf://OWNER/NAME, or add @REVISION to it.")
    try:
        folder = epath.Path(
            huggingface_hub.snapshot_download(named[1], revision=named[2], allow_patterns=_FILES)
        )
    except Exception:  # The hub's errors, and those of its HTTP client, share no narrower class.
        raise UserError(
            f"{address} did not download from huggingface.co; check the name and the connection, "
            "and for a private model run `hf auth login`."
        ) from None
    if not (folder / "model.json").exists():
        raise UserError(f"{address} holds no storyvae model; upload a folder from `export`.")
    return folder


def model_card(record: dict[str, Any]) -> str:
    """The README.md of an export whose model.json is `record`."""
    base, training = record["model"].get("base"), record["training"] or {}
    header = ["library_name: storyvae", "pipeline_tag: text-generation", "language: en"]
    header.append("license: unknown")
    is_local = bool(base) and base.startswith("./")
    if base and not is_local:
        header += [f"base_model: {json.dumps(base)}", "base_model_relation: adapter"]
    figures = {
        "steps": training.get("step"),
        "stories seen": training.get("stories_seen"),
        "validation loss, nats a sentence": training.get("valid_loss"),
    }
    rows = (f"| {name} | {round(x, 2):,} |" for name, x in figures.items() if x is not None)
    arguments = '"hf://OWNER/NAME"' + ', base="FOLDER_OF_THE_BASE"' * is_local
    settings = json.dumps({key: record[key] for key in ("model", "decoding")}, indent=1)
    return "\n".join(
        [
            *("---", *header, "---", ""),
            f"# A {record['model']['family']} story model\n",
            f"Give it a title, and it writes a story. It needs storyvae {__version__} or later.\n",
            "```python\nimport storyvae\n",
            f'print(storyvae.load({arguments}).generate("Lake fun"))\n```\n',
            *("## Training\n", "| figure | value |", "| --- | --- |", *rows, ""),
            "The terms of the training stories, and of any model that training started from, may "
            "bind these weights. <!-- Name both here, and set `license` in the header. -->\n",
            *("## Settings\n", "```json", settings, "```", ""),
        ]
    )
