"""The settings of the pretrained family, and the base that they name."""

import dataclasses
import functools
import os
from typing import Any

from storyvae.errors import UserError
from storyvae.models import priors
from storyvae.models.interface import NetworkSpec, Traits
from storyvae.models.transformer import weights
from storyvae.models.transformer.base import Base, open_base
from storyvae.spec.checks import check_choice, check_range
from storyvae.spec.execution import Execution
from storyvae.text.layout import CUE
from storyvae.text.tokenizers.interface import Ids
from storyvae.text.tokenizers.subwords import SubwordTokenizer
from storyvae.types import EOS, Params

_KV_CACHE_BYTES = 820_000_000  # At 16 bits. It sets the default batch.


@dataclasses.dataclass(frozen=True)
class TransformerSpec(NetworkSpec):
    family = "transformer"

    base: str  # A Hugging Face id or a folder.
    lora_rank: int
    latent_size: int  # 0: no latent variable.
    prior_size: int
    plan: bool  # A keyword before each sentence.
    cache_size: int  # 0: no gated cache.
    cache_hidden_size: int
    prior: str = "gaussian"
    outline: bool = False  # For long stories, in place of the plan: see text/layout.py.
    # A run fills these in, so that its model is never given another base.
    base_revision: str = ""
    base_checksum: str = ""
    config_checksum: str = ""

    def __post_init__(self) -> None:
        check_range(self, "model.", "lora_rank prior_size cache_hidden_size", 1)
        check_range(self, "model.", "latent_size cache_size", 0)
        check_choice(self, "model.", "prior", *priors.names())
        if self.outline and (self.plan or self.cache_size):
            raise UserError(
                "model.outline needs model.plan=False and model.cache_size=0; set both."
            )

    @functools.cached_property
    def opened_base(self) -> Base:
        base = open_base(self.base, self.base_revision)
        for what, stored, found in (
            ("weights or tokenizer", self.base_checksum, base.checksum),
            ("config.json", self.config_checksum, base.config_checksum),
        ):
            if stored not in ("", found):
                raise UserError(
                    f"{self.base} is not the base that this model was trained on, as its {what} "
                    "changed; restore it, or name a copy of the original with --base."
                )
        return base

    @functools.cached_property
    def prefix(self) -> list[int]:
        """What every story's sequence starts with."""
        ids = self.opened_base.config.bos, *self.opened_base.tokenizer.base_ids("Title:")
        return [i + EOS + 1 for i in ids if i is not None]

    @functools.cached_property
    def cue(self) -> int:
        """The first token of a line that is read and never written."""
        return self.opened_base.tokenizer.encode(CUE)[0]

    @property
    def takes_ending(self) -> bool:
        """Whether a given last sentence is read before the first."""
        return not (self.open_ended or self.outline)

    @property
    def vector_size(self) -> int:
        """Of `token_vectors`."""
        return self.latent_size

    @property
    def traits(self) -> Traits:
        config = self.opened_base.config
        token_bytes = 4 * config.layers * config.kv_heads * config.head_size
        return Traits(
            self.latent_size,
            optional_latent=self.latent_size > 0,
            has_plan=self.plan,
            plan_inline=self.plan,
            outlined=self.outline,
            packed=True,
            max_length=config.positions,
            batch_tokens=min(_KV_CACHE_BYTES // token_bytes, 32_000),
        )

    def positions_of(self, title: Any, tokens: Any, sentences: Any, keywords: Any) -> Any:
        return len(self.prefix) + title - 1 + tokens + sentences * (not self.outline) + keywords

    def first_tokens(self, title: Ids) -> list[int]:
        return [*self.prefix, *title[:-1]]

    def for_run(self, source: NetworkSpec | None) -> "TransformerSpec":
        spec = self.on_base(self.base)
        base = spec.opened_base
        if self.vector_size > (size := base.config.size):
            raise UserError(f"model.latent_size is over the base's width; give at most {size}.")
        if isinstance(source, TransformerSpec) and source.base_identity() != spec.base_identity():
            raise UserError("--init_from was trained on another base; set model.base to that.")
        return dataclasses.replace(
            spec,
            base_revision=base.revision,
            base_checksum=base.checksum,
            config_checksum=base.config_checksum,
        )

    def for_export(self) -> "TransformerSpec":
        base = f"./{os.path.basename(self.base)}" if os.path.isabs(self.base) else self.base
        return dataclasses.replace(self, base=base)

    def on_base(self, base: str) -> "TransformerSpec":
        folder = os.path.expanduser(base)
        base = os.path.abspath(folder) if os.path.isdir(folder) else base
        revision = self.base_revision if base == self.base else ""
        return dataclasses.replace(self, base=base, base_revision=revision)

    def base_identity(self) -> str:
        return f"{self.opened_base.checksum}-{self.opened_base.config_checksum}"

    def pretrained_tokenizer(self) -> SubwordTokenizer:
        return self.opened_base.tokenizer

    def accelerator_precision(self, has_bfloat16: bool) -> str:
        return "bfloat16"  # Even where it is no faster, as the base then takes half the memory.

    def frozen_params(self, precision: str) -> Params:
        return {"base": weights.for_training(self.opened_base, self.vector_size, precision)}

    def frozen_shapes(self, precision: str) -> Params:
        return {"base": weights.shapes(self.opened_base, self.vector_size, precision)}

    def for_inference(self, params: Params, execution: Execution) -> Params:
        if "base" in params:  # A run's own, which keep their form.
            return params
        precision = "int8" if execution.int8 else execution.precision
        base = weights.merged(self.opened_base, self.vector_size, params["lora"], precision)
        return {name: x for name, x in params.items() if name != "lora"} | {"base": base}
