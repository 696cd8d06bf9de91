"""The settings that decide speed."""

import dataclasses

from storyvae.spec.checks import check_choice, check_range

PRECISIONS = ("float32", "bfloat16", "int8")


@dataclasses.dataclass(frozen=True)
class Execution:
    """How the function is computed. Apart from the first two, these change speed alone."""

    precision: str = "float32"
    int8: bool = False  # A frozen base and its products are rounded to 8 bits. It cannot train.
    block_rows: int = 0  # Rows that a blocked scan steps at once. 0: the staged scan.
    unroll: int = 1  # A staged scan of at most so many steps is compiled with no loop.
    softmax_rows: int = 0  # Tokens the output layer scores at once. 0: one plain softmax.
    softmax_words: int = 2048  # Words it scores at once.
    steps_per_dispatch: int = 1
    static_shapes: bool = False  # No loop of a train step or a prefill has a length that is data.
    kv_block: int = 0  # Positions of a key-value cache that attention reads at once. 0: all.
    decoder_rows: int = 0  # Tokens that a pretrained decoder writes at once. 0: the whole batch.
    tokens_per_check: int = 1  # Those that the sampler writes before it asks whether all are done.

    def __post_init__(self) -> None:
        check_choice(self, "", "precision", *PRECISIONS[:2])
        check_range(self, "execution.", "block_rows softmax_rows", 0)
        check_range(self, "execution.", "unroll softmax_words steps_per_dispatch", 1)

    @property
    def kv_precision(self) -> str:
        return "bfloat16" if self.int8 else self.precision

    @classmethod
    def for_platform(cls, platform: str, precision: str = "float32") -> "Execution":
        """The defaults: a CPU is bound by arithmetic, and an accelerator by launches.

        On a GPU, a loop whose length is data also waits for the host at every turn.
        """
        if platform == "cpu":
            return cls(precision, block_rows=80, softmax_rows=512, kv_block=16, decoder_rows=50)
        return cls(
            precision,
            unroll=28,
            softmax_rows=2560,
            softmax_words=32768,
            static_shapes=True,
            tokens_per_check=24,
        )
