"""The sizes of the convolutional family."""

import dataclasses

from storyvae.errors import UserError
from storyvae.models.interface import NetworkSpec, Traits
from storyvae.spec.checks import check_range


@dataclasses.dataclass(frozen=True)
class ConvSpec(NetworkSpec):
    family = "convolutional"

    embed_size: int
    encoder_widths: tuple[int, ...]
    decoder_widths: tuple[int, ...]
    heads: int  # Of self-attention, each `embed_size / heads` wide.
    positions: int  # The most tokens in a story, ends of sentences included.
    fusion: bool = False  # A second model beside the first, which is frozen.

    @property
    def traits(self) -> Traits:
        return Traits(one_pass=True, max_length=self.positions)

    def for_run(self, source: NetworkSpec | None) -> NetworkSpec:
        if self.fusion and not source:
            raise UserError(
                "model.fusion needs a trained first model; train without it, then name that "
                "workdir with --init_from."
            )
        return self

    def __post_init__(self) -> None:
        for name in ("encoder_widths", "decoder_widths"):
            object.__setattr__(self, name, tuple(getattr(self, name)))  # JSON holds lists.
            if min(getattr(self, name), default=0) < 1:
                raise UserError(f"model.{name} needs one or more widths of at least 1.")
        check_range(self, "model.", "vocab_size", 5)
        check_range(self, "model.", "embed_size heads positions", 1)
        if self.embed_size % self.heads:
            raise UserError("model.heads must divide model.embed_size; change one of them.")
