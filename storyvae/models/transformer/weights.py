"""A base's weights as the network takes them: stacked to train, or merged with an adapter."""

import inspect
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jaxtyping import Array, Float

from storyvae.errors import UserError
from storyvae.models.transformer.base import Base
from storyvae.models.transformer.token_vectors import principal_components
from storyvae.nn.linear import storage_type
from storyvae.nn.quantization import Quantized
from storyvae.nn.softmax import NEVER
from storyvae.runtime import startup
from storyvae.types import EOS, Params, PyTree

_LORA_ALPHA = 8
_CACHE_LIMIT = "8G"


def scaled(lora: Params) -> Params:
    """The factors as they are stored, with LoRA's alpha over the rank multiplied in."""
    return {k: x * (_LORA_ALPHA / x.shape[1]) if k.endswith("_b") else x for k, x in lora.items()}


def for_training(base: Base, latent_size: int, precision: str) -> Params:
    read, stacks = TensorReader(base), {}
    for name in read.parts:
        x = np.stack([_rounded(read.part(i, name), precision) for i in range(base.config.layers)])
        stacks[name] = jax.device_put(_as_bits(x))
    return {"layers": stacks} | _tables(read, latent_size, lambda x: x.astype(precision))


def shapes(base: Base, latent_size: int, precision: str) -> Params:
    """Of `for_training`, and on an accelerator of `merged` too."""
    config, words, of = base.config, len(base.tokenizer.tokens), jax.ShapeDtypeStruct
    layers = {
        name: of((config.layers, *shape), storage_type(precision) if shape[1:] else "float32")
        for name, (_, shape) in TensorReader(base).parts.items()
    }
    small: Params = {"bias": (words,), "keyword_biases": (2, words)}
    small |= dict.fromkeys(["norm", "mean_embedding"], (config.size,))
    if latent_size:
        small |= {"centre": (config.size,), "components": (config.size, latent_size)}
    names = ["embedding"] if config.tied else ["embedding", "output"]
    tables = dict.fromkeys(names, of((words, config.size), precision))
    return {"layers": layers} | tables | {name: of(x, "float32") for name, x in small.items()}


def merged(base: Base, latent_size: int, lora: Params, precision: str) -> Params:
    """With LoRA's factors added to each matrix. Converting to int8 is slow, so it is kept.

    It is kept under the contents of the base, the factors and the code that converts them.
    """
    if precision != "int8":
        return _merged(base, latent_size, lora, lambda x: jnp.asarray(x, precision))
    cache = startup.disk_cache()
    code = (inspect.getmodule(x) for x in (merged, Quantized, principal_components))
    sources = [inspect.getsource(x) for x in code if x]
    key = base.checksum, base.config_checksum, sources, jax.default_backend()
    weights = cache.cache(_quantized, ignore=["base"])(base, key, latent_size, lora)
    cache.reduce_size(_CACHE_LIMIT)
    for each in weights["layers"].values():
        for i in range(len(each) if isinstance(each, list) else 0):
            each[i] = jax.device_put(each[i])  # One at a time, so that none is held twice.
    return weights


def _quantized(base: Base, key: object, latent_size: int, lora: Params) -> Params:
    quantize = jax.jit(Quantized.of)
    return _merged(base, latent_size, lora, lambda x: jax.device_get(quantize(x)))


def _merged(base: Base, latent_size: int, lora: Params, keep: Callable[..., PyTree]) -> Params:
    read, factors = TensorReader(base), scaled(lora)

    def of_layers(name: str) -> PyTree:
        parts = (read.part(i, name) for i in range(base.config.layers))
        if name not in base.config.matrices():
            return np.stack([*parts], dtype=np.float32)
        each = [*map(keep, map(_add_product, parts, factors[f"{name}_a"], factors[f"{name}_b"]))]
        if jax.default_backend() == "cpu":
            return each
        return jax.tree.map(lambda *x: _as_bits(jnp.stack(x)), *each)

    return _tables(read, latent_size, keep) | {"layers": {x: of_layers(x) for x in read.parts}}


@jax.jit
def _add_product(
    x: Float[Array, "O I"], a: Float[Array, "I R"], b: Float[Array, "R O"]
) -> Float[Array, "O I"]:
    return x + jnp.einsum("ir,ro->oi", a, b, precision="highest")


def _as_bits(stack: np.ndarray | Array) -> np.ndarray | Array:
    """Where a device lacks bfloat16, XLA would widen the whole stack to take one layer from it."""
    return stack.view("uint16") if stack.itemsize == 2 else stack


def _rounded(x: np.ndarray, precision: str) -> np.ndarray:
    return x.astype(precision if x.ndim == 2 else "float32")


def _tables(read: "TensorReader", latent_size: int, keep: Callable[..., PyTree]) -> Params:
    """All but the layers, with a row for each of our special ids before the base's own."""
    base, tables = read.base, read.tables()
    if len(words := base.tokenizer.tokens[EOS + 1 :]) > base.config.vocab_size:
        raise UserError(f"{base.name} has more tokens than weights for them; fetch it again.")
    # UNK, which stands for a missing title, reads as "?"; BOS as ":"; and EOS as a line break.
    rows = [0, *(base.tokenizer.base_ids(f"a{mark}")[-1] for mark in "?:\n"), *range(len(words))]
    tables = {name: x[rows] for name, x in tables.items()}

    def allowing(pattern: str) -> Float[np.ndarray, " V"]:
        """A bias that bans all but EOS and the tokens that match."""
        matches = map(bool, map(re.compile(pattern).fullmatch, words))
        return np.where([False, False, False, True, *matches], 0, NEVER).astype(np.float32)

    output = tables.get("output", tables["embedding"])
    return {
        "norm": read(["model.norm.weight"], (base.config.size,)).astype(np.float32),
        "bias": allowing(r"[^\x00-\x1f]+"),  # The base's special tokens have no text.
        "keyword_biases": np.stack([allowing(r" [^\W\d_]+"), allowing(r"[^\W\d_]+")]),
        "mean_embedding": tables["embedding"].mean(0, dtype=np.float32),
        **(principal_components(output, latent_size) if latent_size else {}),
        **{name: keep(x) for name, x in tables.items()},
    }


class TensorReader:
    """Reads tensors by transformers' names, and refuses those that do not fit the config."""

    def __init__(self, base: Base) -> None:
        self.base, config = base, base.config
        self._homes = {name: path for path in base.shards for name in self._names_in(str(path))}
        shapes, qkv = config.matrices(), [f"self_attn.{x}_proj" for x in "qkv"]
        self.parts: dict[str, tuple[list[str], tuple[int, ...]]] = {
            "attention_norm": (["input_layernorm"], (config.size,)),
            "qkv": (qkv, shapes["qkv"]),
            "out": (["self_attn.o_proj"], shapes["out"]),
            "mlp_norm": (["post_attention_layernorm"], (config.size,)),
            "gate_up": (["mlp.gate_proj", "mlp.up_proj"], shapes["gate_up"]),
            "down": (["mlp.down_proj"], shapes["down"]),
        }
        if config.qkv_bias:
            self.parts["qkv_bias"] = qkv, shapes["qkv"][:1]
        if config.qk_norm:
            self.parts["query_norm"] = ["self_attn.q_norm"], (config.head_size,)
            self.parts["key_norm"] = ["self_attn.k_norm"], (config.head_size,)

    def part(self, layer: int, name: str) -> np.ndarray:
        (modules, shape), kind = self.parts[name], "bias" if name == "qkv_bias" else "weight"
        return self([f"model.layers.{layer}.{x}.{kind}" for x in modules], shape)

    def tables(self) -> dict[str, Float[np.ndarray, "V H"]]:
        """A tied table may be saved under either name. If the two differ, both count."""
        config, names = self.base.config, ["model.embed_tokens.weight", "lm_head.weight"]
        if config.tied:
            names = [name for name in names if name in self._homes] or names
        found = [self([name], (config.vocab_size, config.size)) for name in names]
        is_tied = config.tied and np.array_equal(found[0], found[-1])
        return {"embedding": found[0]} | ({} if is_tied else {"output": found[-1]})

    def __call__(self, names: list[str], shape: tuple[int, ...]) -> np.ndarray:
        """The tensors, joined along their first axis."""
        parts = []
        for name in names:  # Opened for each, so that the pages that were read are let go.
            if name not in self._homes:
                raise self._damaged(f"{name} is missing")
            with safetensors.safe_open(self._homes[name], "numpy") as file:
                parts.append(file.get_tensor(name))
        if {(sum(map(len, parts)), *x.shape[1:]) for x in parts} != {shape}:
            raise self._damaged(f"{names[0]} has the shape {parts[0].shape}")
        return np.concatenate(parts)

    def _names_in(self, path: str) -> list[str]:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                return file.keys()
        except safetensors.SafetensorError as error:
            raise self._damaged(str(error)) from None

    def _damaged(self, reason: str) -> UserError:
        return UserError(
            f"the weights of {self.base.name} are damaged or do not fit its config ({reason}); "
            "fetch it again."
        )
