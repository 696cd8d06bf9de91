"""Reads a pretrained base, named by a Hugging Face id or a folder. It runs no code from it."""

import contextlib
import functools
import itertools
import json
import os
import pathlib
import zlib
from typing import Any

import jax
import numpy as np
import safetensors
from jaxtyping import Float

from storyvae.errors import UserError
from storyvae.models.transformer.llama import LlamaConfig
from storyvae.text.tokenizers.subwords import SubwordTokenizer
from storyvae.types import Params, PyTree

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# The only values that `llama.py` implements. A config that leaves one out means this value.
_IMPLEMENTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "sliding_window": None,
    "quantization_config": None,
    "auto_map": None,
}
_LAYER_TENSORS = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


class MissingBaseError(UserError):
    """The base is not on disk, and could not be downloaded."""


def fetch(base: str, *names: str) -> pathlib.Path:
    """The first of these files that the base has. One that is on disk needs no network."""
    if os.path.isdir(base):
        for name in names:
            if (path := pathlib.Path(base, name)).is_file():
                return path
        raise MissingBaseError(f"the base {base} has no {names[0]}; name a whole checkpoint.")
    import huggingface_hub

    for on_disk, name in itertools.product((True, False), names):
        # The hub's errors, and those of its HTTP client, share no narrower class.
        with contextlib.suppress(Exception):
            return pathlib.Path(
                huggingface_hub.hf_hub_download(base, name, local_files_only=on_disk)
            )
    raise MissingBaseError(
        f"the base {base} is not a folder, and its {names[0]} did not download from "
        "huggingface.co; check the name, the connection and the free space."
    )


@functools.cache
def read_llama_config(base: str) -> LlamaConfig:
    path = fetch(base, "config.json")
    try:
        found = json.loads(path.read_bytes())
        rope = {"rope_theta": found.get("rope_theta", 10_000)}
        rope |= found.get("rope_scaling") or found.get("rope_parameters") or {}
        kind = rope.get("rope_type", rope.get("type", "default"))
        wrong = {
            k: x for k, ours in _IMPLEMENTED.items() if (x := (found | rope).get(k, ours)) != ours
        }
        wrong |= {} if kind in ("default", "llama3") else {"rope_type": kind}
        for name, value in wrong.items():
            raise UserError(
                f"the base {base} has {name}={str(value)[:40]}, which is not implemented; name a "
                "plain Llama-architecture checkpoint."
            )
        size, heads = found["hidden_size"], found["num_attention_heads"]
        head_size = found.get("head_dim") or size // heads
        frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
        return LlamaConfig(
            vocab_size=found["vocab_size"],
            size=size,
            mlp_size=found["intermediate_size"],
            layers=found["num_hidden_layers"],
            heads=heads,
            kv_heads=found.get("num_key_value_heads") or heads,
            head_size=head_size,
            positions=found.get("max_position_embeddings", 2048),
            norm_epsilon=found.get("rms_norm_eps", 1e-6),
            frequencies=tuple(
                (_llama3(frequencies, rope) if kind == "llama3" else frequencies).tolist()
            ),
            tied=found.get("tie_word_embeddings", False),
            bos=found.get("bos_token_id"),
        )
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a Llama config ({error!r}); restore it.") from None


def _llama3(frequencies: Float[np.ndarray, " F"], rope: dict[str, Any]) -> Float[np.ndarray, " F"]:
    """Slow rotations are slowed by `factor`, fast ones kept, and those between interpolated."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / rope["factor"])


@functools.cache
def read_tokenizer(base: str) -> SubwordTokenizer:
    read_llama_config(base)  # So that another architecture is refused before anything larger loads.
    return SubwordTokenizer(fetch(base, "tokenizer.json"))


def _shards(base: str) -> list[pathlib.Path]:
    if (path := fetch(base, _WEIGHTS, _INDEX)).name == _WEIGHTS:
        return [path]
    names = set(json.loads(path.read_bytes())["weight_map"].values())
    return [fetch(base, name) for name in sorted(names)]


def base_checksum(base: str) -> str:
    """The CRC-32 of the tokenizer's file and the weights' files."""
    crc = 0
    for path in (fetch(base, "tokenizer.json"), *_shards(base)):
        with path.open("rb") as file:
            while block := file.read(2**24):
                crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def read_llama_weights(base: str, precision: str, stacked: bool) -> Params:
    """As `llama.py` takes them, with the embedding and output tables."""
    config = read_llama_config(base)
    homes: dict[str, pathlib.Path] = {}
    shapes = config.matrices()

    def tensor(names: list[str], shape: tuple[int, ...]) -> np.ndarray:
        parts = []
        for name in names:  # Opened for each, so that the pages that were read are let go.
            with safetensors.safe_open(homes[f"{name}.weight"], "numpy") as file:
                parts.append(file.get_tensor(f"{name}.weight"))
        joined = np.concatenate(parts).astype(precision if len(shape) == 2 else "float32")
        if joined.shape != shape:
            raise ValueError(f"{names[0]} has the shape {parts[0].shape}")
        return joined

    def of_layer(i: int, part: str) -> np.ndarray:
        names = [f"model.layers.{i}.{name}" for name in _LAYER_TENSORS[part]]
        return tensor(names, shapes.get(part, (config.size,)))

    try:
        for path in _shards(base):
            with safetensors.safe_open(path, "numpy") as file:
                homes |= dict.fromkeys(file.keys(), path)
        every, table = range(config.layers), (config.vocab_size, config.size)
        layers: PyTree
        if stacked:
            stacks = ((k, np.stack([of_layer(i, k) for i in every])) for k in _LAYER_TENSORS)
            # As bits, because XLA widens a whole bfloat16 array to slice it on a CPU.
            layers = {
                k: jax.device_put(x.view("uint16") if x.itemsize == 2 else x) for k, x in stacks
            }
        else:
            layers = [{k: jax.device_put(of_layer(i, k)) for k in _LAYER_TENSORS} for i in every]
        return {
            "layers": layers,
            "norm": tensor(["model.norm"], (config.size,)),
            "embedding": tensor(["model.embed_tokens"], table),
        } | ({} if config.tied else {"output": tensor(["lm_head"], table)})
    except UserError:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UserError(
            f"the weights of {base} are damaged or do not fit its config ({error}); fetch it again."
        ) from None
