"""The settings of the pretrained family, and the frozen weights that they name."""

import dataclasses
import os
import re

import numpy as np
from jaxtyping import Float

from storyvae.errors import UserError
from storyvae.models import priors
from storyvae.models.interface import NetworkSpec, Traits
from storyvae.models.transformer import llama
from storyvae.models.transformer.base import (
    base_checksum,
    read_llama_config,
    read_llama_weights,
    read_tokenizer,
)
from storyvae.models.transformer.residual import principal_components
from storyvae.nn.softmax import NEVER
from storyvae.spec.checks import check_choice, check_range
from storyvae.text.tokenizers.subwords import RAKE_TOKENS, SubwordTokenizer
from storyvae.types import EOS, Params

_KV_CACHE_BYTES = 1_320_000_000  # It sets the default batch.


@dataclasses.dataclass(frozen=True)
class TransformerSpec(NetworkSpec):
    family = "transformer"

    base: str  # A Hugging Face id or a folder.
    lora_rank: int
    latent_size: int  # 0: no latent variable.
    prior_size: int
    bag_size: int
    plan: bool  # A keyword before each sentence.
    cache_size: int  # 0: no gated cache.
    cache_hidden_size: int
    prior: str = "gaussian"
    base_checksum: str = ""  # A run fills it in.
    residual_latent: bool = False  # False: z is added to the decoder's inputs and last states.

    def __post_init__(self) -> None:
        check_range(self, "model.", "lora_rank prior_size bag_size cache_hidden_size", 1)
        check_range(self, "model.", "latent_size cache_size", 0)
        check_choice(self, "model.", "prior", *priors.names())

    @property
    def traits(self) -> Traits:
        config = read_llama_config(self.base)
        token_bytes = 8 * config.layers * config.kv_heads * config.head_size  # In float32.
        return Traits(
            self.latent_size,
            has_plan=self.plan,
            plan_inline=self.plan,
            residual_latent=self.residual_latent and self.latent_size > 0,
            title_in_seed=True,
            has_kv_cache=True,
            sentence_overhead=1 + RAKE_TOKENS * self.plan,
            max_length=config.positions,
            batch_tokens=min(_KV_CACHE_BYTES // token_bytes, 16_000),
        )

    def for_run(self, source: NetworkSpec | None) -> "TransformerSpec":
        folder = os.path.expanduser(self.base)
        base = os.path.abspath(folder) if os.path.isdir(folder) else self.base
        size = read_llama_config(base).size
        if self.residual_latent and self.latent_size > size:
            raise UserError(f"model.latent_size is over the base's width; give at most {size}.")
        checksum = base_checksum(base)
        if isinstance(source, TransformerSpec) and source.base_checksum != checksum:
            raise UserError(f"--init_from was trained on {source.base}; set model.base to that.")
        return dataclasses.replace(self, base=base, base_checksum=checksum)

    def for_export(self) -> "TransformerSpec":
        base = f"./{os.path.basename(self.base)}" if os.path.isabs(self.base) else self.base
        return dataclasses.replace(self, base=base)

    def on_base(self, base: str) -> "TransformerSpec":
        folder = os.path.expanduser(base)
        base = os.path.abspath(folder) if os.path.isdir(folder) else base
        return dataclasses.replace(self, base=base)

    def pretrained_tokenizer(self) -> SubwordTokenizer:
        return read_tokenizer(self.base)

    def frozen_params(self, precision: str, training: bool) -> Params:
        """The base, with a row for each of our special ids before its own."""
        if self.base_checksum not in ("", base_checksum(self.base)):
            raise UserError(
                f"{self.base} is not the base that this model was trained on, whose checksum is "
                f"{self.base_checksum}; restore it, or name a copy of it in model.json."
            )
        tokenizer = self.pretrained_tokenizer()
        base = read_llama_weights(self.base, precision, training)
        words = tokenizer.tokens[EOS + 1 :]
        if len(words) > len(base["embedding"]):
            raise UserError(
                f"the tokenizer of {self.base} has more tokens than its weights; restore it."
            )
        # UNK, which stands for a missing title, reads as "?"; BOS as ":"; and EOS as a line break.
        rows = [0, *(tokenizer.base_ids(f"a{mark}")[-1] for mark in "?:\n"), *range(len(words))]
        base |= {name: base[name][rows] for name in ("embedding", "output") if name in base}

        def allowing(pattern: str) -> Float[np.ndarray, " V"]:
            """A bias that bans all but EOS and the tokens that match."""
            matches = map(bool, map(re.compile(pattern).fullmatch, words))
            return np.where([False, False, False, True, *matches], 0, NEVER).astype(np.float32)

        base["bias"] = allowing(r"[^\x00-\x1f]+")  # The base's special tokens have no text.
        base["keyword_biases"] = np.stack([allowing(r" [^\W\d_]+"), allowing(r"[^\W\d_]+")])
        base["mean_embedding"] = base["embedding"].mean(0, dtype=np.float32)
        if self.traits.residual_latent:
            table = base["output" if "output" in base else "embedding"]
            base |= principal_components(table, self.latent_size)
        return {"base": base}

    def for_inference(self, params: Params, precision: str) -> Params:
        if "base" in params:  # A run's own, which keep their form.
            return params
        base = self.frozen_params(precision, False)["base"]
        base["layers"] = llama.merged(base["layers"], llama.scaled(params["lora"]))
        return {name: x for name, x in params.items() if name != "lora"} | {"base": base}
