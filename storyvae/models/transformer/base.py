"""Finds a pretrained base, named by a Hugging Face id or a folder. It runs no code from it."""

import functools
import itertools
import json
import os
import pathlib
import zlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float

from storyvae.errors import MissingBaseError, UserError
from storyvae.models.transformer.decoder import DecoderConfig
from storyvae.runtime import startup
from storyvae.text.tokenizers.subwords import SubwordTokenizer

_CONFIG, _TOKENIZER = "config.json", "tokenizer.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# The values that `decoder.py` implements. A config that leaves one out means the first.
_IMPLEMENTED = {
    "model_type": ("llama", "qwen2", "qwen3"),
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_type": ("default", "llama3"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "sliding_window": (None,),
    "quantization_config": (None,),
    "auto_map": (None,),
}

Stamp: TypeAlias = tuple[str, int, int]  # A file's path, its size, and when it last changed.


class Base(NamedTuple):
    name: str
    revision: str  # The commit on the Hub. A folder has none.
    config: DecoderConfig
    config_checksum: str
    tokenizer: SubwordTokenizer
    shards: list[pathlib.Path]
    checksum: str  # Of the tokenizer's file and the shards.


def open_base(name: str, revision: str = "") -> Base:
    """One that is on disk needs no network, and is read whole only when its files have changed."""
    is_local = os.path.isdir(name)
    if name.startswith((".", "/")) and not is_local:
        raise MissingBaseError(f"the base {name} is not here; name its folder with --base.")

    def fetch(*files: str) -> pathlib.Path:
        return _in_folder(name, files) if is_local else _download(name, revision, files)

    config, config_checksum = _read_config(path := fetch(_CONFIG), name)  # Before anything large.
    revision = "" if is_local else path.parent.name
    shards = [fetch(_WEIGHTS, _INDEX)]
    if shards[0].name == _INDEX:
        shards = [*map(fetch, sorted({*json.loads(shards[0].read_bytes())["weight_map"].values()}))]
    stamps = [
        (str(x), x.stat().st_size, x.stat().st_ctime_ns) for x in (fetch(_TOKENIZER), *shards)
    ]
    checksum = startup.disk_cache().cache(_checksum)(stamps)
    return Base(name, revision, config, config_checksum, _tokenizer(stamps[0]), shards, checksum)


def _in_folder(folder: str, files: tuple[str, ...]) -> pathlib.Path:
    """The first of these files that the folder has."""
    for file in files:
        if (path := pathlib.Path(folder, file).absolute()).is_file():
            return path
    raise MissingBaseError(f"the base {folder} has no {files[0]}; name a whole checkpoint.")


def _download(name: str, revision: str, files: tuple[str, ...]) -> pathlib.Path:
    """The first of these files that the Hub has. A copy on disk comes before any request."""
    from huggingface_hub import errors, hf_hub_download

    for on_disk, file in itertools.product((True, False), files):
        try:
            path = hf_hub_download(name, file, revision=revision or None, local_files_only=on_disk)
            return pathlib.Path(path)
        except errors.GatedRepoError:
            raise MissingBaseError(
                f"the base {name} is gated; accept its terms on huggingface.co, and run "
                "`hf auth login`."
            ) from None
        except Exception:  # The hub's errors, and those of its HTTP client, share no other class.
            continue
    raise MissingBaseError(
        f"the base {name} is not a folder, and its {files[0]} did not download from "
        "huggingface.co; check the name, the connection and the free space."
    )


def _checksum(stamps: list[Stamp]) -> str:
    crc = 0
    for path, *_ in stamps:
        with open(path, "rb") as file:
            while block := file.read(2**24):
                crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


@functools.cache
def _tokenizer(stamp: Stamp) -> SubwordTokenizer:
    return SubwordTokenizer(pathlib.Path(stamp[0]))


def _read_config(path: pathlib.Path, name: str) -> tuple[DecoderConfig, str]:
    """With a checksum that ignores the file's layout."""
    try:
        found = json.loads(path.read_bytes())
        checksum = zlib.crc32(json.dumps(found, sort_keys=True).encode())
        found |= {"rope_theta": found.get("rope_theta", 10_000)}
        found |= found.get("rope_scaling") or found.get("rope_parameters") or {}
        found.setdefault("rope_type", found.get("type", "default"))
        if (kind := found.get("model_type", "llama")) != "llama":  # Qwen names an unused window.
            found["sliding_window"] = found.get("use_sliding_window") or None
        for field, values in _IMPLEMENTED.items():
            if (value := found.get(field, values[0])) not in values:
                raise UserError(
                    f"the base {name} has {field}={str(value)[:40]}, which is not implemented; "
                    "name a plain Llama, Qwen2 or Qwen3 checkpoint."
                )
        size, heads = found["hidden_size"], found["num_attention_heads"]
        head_size = found.get("head_dim") or (128 if kind == "qwen3" else size // heads)
        config = DecoderConfig(
            vocab_size=found["vocab_size"],
            size=size,
            mlp_size=found["intermediate_size"],
            layers=found["num_hidden_layers"],
            heads=heads,
            kv_heads=found.get("num_key_value_heads") or heads,
            head_size=head_size,
            positions=found.setdefault("max_position_embeddings", 2048),
            norm_epsilon=found.get("rms_norm_eps", 1e-6),
            frequencies=tuple(_frequencies(found, head_size).tolist()),
            tied=found.get("tie_word_embeddings", False),
            bos=found.get("bos_token_id", 1 if kind == "llama" else None),
            bos_is_default=kind == "llama" and "bos_token_id" not in found,
            qkv_bias=kind == "qwen2",
            qk_norm=kind == "qwen3",
        )
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a decoder's config ({error!r}); restore it.") from None
    return config, f"{checksum:08x}"


def _frequencies(rope: dict[str, Any], head_size: int) -> Float[np.ndarray, " F"]:
    """Llama 3 slows the slow rotations by `factor`, keeps the fast ones, and blends the rest."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] != "llama3":
        return frequencies
    length = rope.get("original_max_position_embeddings", rope["max_position_embeddings"])
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((length * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / rope["factor"])
