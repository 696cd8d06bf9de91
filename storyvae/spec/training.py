"""The settings of a training run."""

import dataclasses

from storyvae.spec.checks import MAX_SEED, MAX_TRAIN_BATCH, check_choice, check_range

# What a resumed run may change: how long it is, and how it is watched and fitted into memory.
ADJUSTABLE = {"steps", "patience", "max_bad_steps", "accumulate"}
ADJUSTABLE |= {"log_every", "validate_every", "checkpoint_every", "checkpoint_seconds"}


@dataclasses.dataclass(frozen=True)
class TrainSpec:
    """The objective, the optimiser and the intervals of a run. docs/training.md has each field."""

    steps: int
    batch_size: int
    optimizer: str = "adam"
    learning_rate: float = 1e-3
    warmup_fraction: float = 0.0
    decay_fraction: float = 0.0
    clip_norm: float = 5.0
    kl_anneal_fraction: float = 0.25
    kl_cycles: int = 1
    free_bits: float = 0.0
    bag_weight: float = 1.0
    word_dropout: float = 0.0
    dropout: float = 0.0
    negatives: int = 0  # 0: the full softmax.
    accumulate: int = 1
    seed: int = 0
    log_every: int = 10
    checkpoint_every: int = 500
    validate_every: int = 1000
    max_bad_steps: int = 10
    validation_stories: int = 0  # 0: all.
    checkpoint_seconds: int = 0  # The least time between saves, unless validating or stopping.
    patience: int = 0  # Validations without a new best, after which the run ends. 0: no limit.

    def __post_init__(self) -> None:
        check_range(self, "train.", "steps accumulate", 1)
        check_range(self, "train.", "batch_size", 1, MAX_TRAIN_BATCH)
        check_choice(self, "train.", "optimizer", "adam", "nesterov")
        check_range(self, "train.", "kl_cycles", 1, 100)
        check_range(self, "train.", "free_bits validation_stories checkpoint_seconds patience", 0)
        check_range(self, "train.", "word_dropout", 0, 1)
        check_range(self, "train.", "dropout", 0, 0.99)
        check_range(self, "train.", "log_every checkpoint_every validate_every", 1)
        check_range(self, "train.", "learning_rate bag_weight negatives max_bad_steps", 0)
        check_range(self, "train.", "warmup_fraction decay_fraction kl_anneal_fraction", 0, 1)
        check_range(self, "train.", "clip_norm", 1e-6)
        check_range(self, "train.", "seed", 0, MAX_SEED)
