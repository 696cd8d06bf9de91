"""The sizes and switches of the recurrent family."""

import dataclasses

import jax

from storyvae.errors import UserError
from storyvae.models import priors
from storyvae.models.interface import NetworkSpec, Traits
from storyvae.spec.checks import check_choice, check_range
from storyvae.spec.execution import Execution
from storyvae.types import Params


@dataclasses.dataclass(frozen=True)
class RecurrentSpec(NetworkSpec):
    family = "recurrent"

    embed_size: int
    hidden_size: int
    attention_size: int  # 0: no attention.
    latent_size: int  # 0: no latent variable.
    prior_size: int
    bag_size: int
    cache_size: int  # 0: no cache and no gate.
    title_in_cache: bool = False
    tie_embeddings: bool = False
    reads: str = "previous"  # The line before, the whole "history", or the "title", in one pass.
    history_size: int = 100  # The last tokens of the history that are read.
    planner: str = ""  # "expand", "direct", "guided", or none.
    guide_size: int = 0  # 0: no guide.
    pointer: bool = False  # The guide may copy a word.
    prior: str = "gaussian"  # A file in models/priors.

    @property
    def traits(self) -> Traits:
        return Traits(
            self.latent_size,
            has_plan=bool(self.planner),
            title_starts_plan=self.planner == "expand",
            one_pass=self.reads == "title",
            traceable=True,
        )

    def for_inference(self, params: Params, execution: Execution) -> Params:
        """Rounds each matrix once, where the sampler would round it for every word."""
        return jax.tree.map(lambda x: x.astype(execution.precision) if x.ndim == 2 else x, params)

    def __post_init__(self) -> None:
        check_range(self, "model.", "vocab_size", 5)
        check_choice(self, "model.", "prior", *priors.names())
        check_range(self, "model.", "embed_size hidden_size history_size", 1)
        check_range(self, "model.", "prior_size bag_size", 1)
        check_range(self, "model.", "attention_size latent_size cache_size guide_size", 0)
        check_choice(self, "model.", "reads", "previous", "history", "title")
        check_choice(self, "model.", "planner", "expand", "direct", "guided", "")
        if self.cache_size and not (self.attention_size and self.reads == "previous"):
            raise UserError(
                "a cache needs attention and model.reads=previous; set those, or "
                "model.cache_size=0."
            )
        if self.guide_size and self.reads != "previous":
            raise UserError("a guide needs model.reads=previous; set that, or model.guide_size=0.")
        if not self.guide_size and (self.pointer or self.planner == "guided"):
            raise UserError(
                "model.pointer and model.planner=guided need a guide; set model.guide_size."
            )
        if self.latent_size and self.reads == "title":
            raise UserError("model.reads=title has no latent; set model.latent_size=0.")
        if self.tie_embeddings and not self.embed_size == self.hidden_size == self.bag_size:
            raise UserError(
                "model.tie_embeddings needs equal model.embed_size, model.hidden_size and "
                "model.bag_size; make them equal or turn it off."
            )
