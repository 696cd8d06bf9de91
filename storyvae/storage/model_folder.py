"""A model on disk: a workdir or an export. Either can be moved, and neither holds code."""

import dataclasses
import pathlib
import zipfile
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from flax import traverse_util

from storyvae.errors import UserError
from storyvae.models.interface import NetworkSpec
from storyvae.models.registry import model_spec, param_shapes
from storyvae.spec.decoding import Decoding
from storyvae.storage import files, hub
from storyvae.storage.checkpoints import Checkpoints
from storyvae.storage.directions import Directions
from storyvae.storage.records import (
    VOCABULARY,
    check_unchanged,
    read_record,
    read_vocabulary,
    write_record,
    write_vocabulary,
)
from storyvae.text.tokenizers.interface import Tokenizer
from storyvae.text.tokenizers.words import WordTokenizer
from storyvae.types import Params

SHIPPED_MODEL = pathlib.Path(__file__).parents[1] / "shipped"
NAMED_MODELS = {x: SHIPPED_MODEL / x for x in ("smol-360m", "smol-1.7b", "smol-360m-long")}
NAMED_MODELS |= {"embedded": SHIPPED_MODEL, "shipped": SHIPPED_MODEL}
DEFAULT_MODEL, LONG_MODEL = "smol-360m", "smol-360m-long"
_DRY_PAST_ITS_LENGTH = 1.2
_WEIGHTS = "weights.npz"


class Description(NamedTuple):
    """All that a model is, but its weights."""

    spec: NetworkSpec
    tokenizer: Tokenizer
    sentences: int  # The most in a training story.
    decoding: Decoding = Decoding()  # Unless the user says otherwise.
    sentence_counts: tuple[int, ...] = ()  # Training stories of 1, 2, ... sentences, if they vary.

    def plans(self, decoding: Decoding, has_keywords: bool) -> bool:
        """Whether keywords are written before their sentences. Only an inline plan is optional."""
        return decoding.always_plan or has_keywords or not self.spec.traits.plan_inline

    def decoding_with(self, **options: Any) -> Decoding:
        """A pretrained model loops past the length that it has learned, so there it gets DRY."""
        decoding = self.decoding.changed(**options)
        loops = decoding.sentences > self.sentences and not self.tokenizer.vocabulary
        if loops and not (decoding.dry or options.keys() & {"dry", "decoding"}):
            return decoding.changed(dry=_DRY_PAST_ITS_LENGTH)
        return decoding

    def write(self, folder: epath.Path, training: dict[str, Any] | None = None) -> None:
        """Comes after the weights of an export, whose checksum it records."""
        checksums = {}
        if vocabulary := self.tokenizer.vocabulary:
            write_vocabulary(folder, vocabulary)
            checksums[VOCABULARY] = vocabulary.checksum
        if (folder / _WEIGHTS).exists():
            checksums[_WEIGHTS] = files.file_checksum(folder / _WEIGHTS)
        write_record(
            folder / "model.json",
            "model",
            model={"family": self.spec.family} | dataclasses.asdict(self.spec),
            sentences=self.sentences,
            sentence_counts=self.sentence_counts,
            decoding=dataclasses.asdict(self.decoding),
            training=training,
            checksums=checksums,
        )

    @classmethod
    def read(cls, folder: epath.Path, base: str | None = None) -> "Description":
        """`base` says where the pretrained base is, in place of the stored name."""
        if not (folder / "model.json").exists():
            raise UserError(
                f"{folder} holds no model; name a workdir of `train`, a folder from `export`, "
                f"or one of {', '.join(NAMED_MODELS)}."
            )
        record = read_record(folder / "model.json", "model")
        try:
            spec, decoding = model_spec(**record["model"]), Decoding(**record["decoding"])
            sentences, counts = int(record["sentences"]), tuple(map(int, record["sentence_counts"]))
        except (KeyError, TypeError, ValueError):
            raise UserError(
                f"{folder / 'model.json'} has unknown or missing fields; restore it, or "
                "upgrade storyvae."
            ) from None
        spec = spec.on_base(base) if base else spec
        tokenizer = spec.pretrained_tokenizer() or WordTokenizer(read_vocabulary(folder))
        if len(tokenizer.tokens) != spec.vocab_size:
            raise UserError(
                f"the vocabulary of {folder} belongs to another model; restore the original."
            )
        if tokenizer.vocabulary:
            check_unchanged(record, folder / VOCABULARY, tokenizer.vocabulary.checksum)
        return cls(spec, tokenizer, sentences, decoding, counts)


class SavedModel(NamedTuple):
    description: Description
    params: Params
    training: dict[str, Any]  # Where the weights came from: step, stories seen, validation scores.


def folder_of(path: epath.PathLike) -> epath.Path:
    """A shipped model goes by its name, unless a folder of that name holds a model."""
    if str(path).lower().startswith(hub.PREFIX):
        return hub.download(str(path))
    if (epath.Path(path) / "model.json").exists():
        return epath.Path(path)
    return epath.Path(NAMED_MODELS.get(str(path).lower(), path))


def read_model(path: epath.PathLike, base: str | None = None) -> SavedModel:
    """Opens an export, a workdir at its best checkpoint, a shipped model or an hf:// one."""
    folder = folder_of(path)
    description = Description.read(folder, base)
    if not (folder / "run.json").exists():
        record, path = read_record(folder / "model.json", "model"), folder / _WEIGHTS
        params = _read_weights(path)
        if str(folder) not in map(str, NAMED_MODELS.values()):  # It takes a second of tracing.
            _check_shapes(params, description.spec, path)
        check_unchanged(record, path, files.file_checksum(path))
        return SavedModel(description, params, record["training"])
    checkpoints = Checkpoints(folder)
    found = checkpoints.restore_first(
        checkpoints.best_first(), {"params": param_shapes(description.spec)}
    )
    if found is None:
        raise UserError(
            f"{folder} has no checkpoint yet; let `train` reach train.checkpoint_every steps."
        )
    step, tree = found
    training = read_record(folder / "run.json", "run") | {"step": step} | checkpoints.notes(step)
    return SavedModel(description, tree["params"], training)


def export_model(
    model: SavedModel, out: str, float16: bool = False, directions: Directions | None = None
) -> None:
    """Writes the weights, their description and a card, without the optimiser, to a new folder."""
    weights = traverse_util.flatten_dict(model.params, sep="/")
    arrays: dict[str, Any] = {
        name: np.asarray(w, np.float16 if float16 else np.float32) for name, w in weights.items()
    }
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise UserError("some weights are too large for float16; export without --float16.")
    with files.new_folder(out) as folder:
        np.savez(folder / _WEIGHTS, **arrays)
        spec = model.description.spec.for_export()
        model.description._replace(spec=spec).write(folder, model.training)
        if directions:
            directions.export(folder, _read_weights(folder / _WEIGHTS))
        card = hub.model_card(read_record(folder / "model.json", "model"))
        files.write_text(folder / "README.md", card)


def _read_weights(path: epath.Path) -> Params:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            weights = {name: archive[name].astype(np.float32) for name in archive.files}
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error):
        raise UserError(
            f"{path} is damaged or holds more than plain arrays; export the model again."
        ) from None
    return traverse_util.unflatten_dict(weights, sep="/")


def _check_shapes(params: Params, spec: NetworkSpec, path: epath.Path) -> None:
    if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, param_shapes(spec)):
        raise UserError(f"{path} does not fit the model.json beside it; export the model again.")
