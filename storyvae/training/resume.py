"""A stored run goes on with its own settings, whatever its preset has since become."""

import dataclasses
from typing import Any

from etils import epath

from storyvae.data.corpus import Corpus
from storyvae.errors import UserError
from storyvae.spec.training import ADJUSTABLE
from storyvae.storage.checkpoints import checksum
from storyvae.storage.model_folder import Description, SavedModel
from storyvae.storage.records import read_record
from storyvae.storage.workdir import Run


def resume(
    folder: epath.Path, run: Run, corpus: Corpus, source: SavedModel | None, chosen: dict[str, Any]
) -> tuple[Description, Run]:
    """Applies the part of the config that the user has `chosen`, or refuses it as another run."""

    def check(prefix: str, stored: dict[str, Any], asked: dict[str, Any]) -> None:
        for name, x in stored.items():
            if name not in ADJUSTABLE and asked.get(name, x) != x:
                raise UserError(
                    f"{folder} was trained with {prefix}{name}={x}, not {asked[name]}; keep that, "
                    f"or name a new --workdir, which can start from --init_from={folder}."
                )

    model = dict(chosen["model"])
    check(
        "model.", {"family": read_record(folder / "model.json", "model")["model"]["family"]}, model
    )
    held = Description.read(folder, model.pop("base", None))  # A base is known by its checksum.
    text = corpus.text_fingerprint(held.tokenizer, held.spec.traits.outlined)
    if run.data != corpus.fingerprint or run.text not in (None, text):
        raise UserError(f"{folder} was trained on other data; use that, or a new --workdir.")
    init_from = f"{checksum(source.params):08x}" if source else ""
    if init_from and run.init_from not in (None, init_from):
        raise UserError(
            f"{folder} did not start from those weights; leave out --init_from to resume it, or "
            "name a new --workdir."
        )
    # The config's size is only a limit on the corpus's words, which a base or a source adds to.
    if (limit := model.pop("vocab_size", 0)) and not (text or init_from or run.init_from):
        model["vocab_size"] = min(limit, len(corpus.vocabulary))
    check("model.", dataclasses.asdict(held.spec), model)
    check("train.", dataclasses.asdict(run.train), chosen["train"])
    check("", {"precision": run.precision}, chosen)
    train = dataclasses.replace(run.train, **chosen["train"])
    run = dataclasses.replace(run, train=train, text=text, preset=chosen.get("preset", run.preset))
    return held._replace(decoding=held.decoding.changed(**chosen["decoding"])), run
