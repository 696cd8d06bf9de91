"""Frozen settings. A `ConfigDict` becomes these at the edge, and nothing below sees it."""

import dataclasses
import math
from typing import Any, ClassVar, TypeAlias

from storyvae.errors import UserError

MAX_LINE_TOKENS = 128
MAX_SENTENCES = 1000
MAX_DRAWS = 10_000  # Of z, for an importance-weighted likelihood.
MAX_SEED = 2**31 - 1
PRECISIONS = ("float32", "bfloat16")
_LEANING = ("rarity", "stop_penalty", "name_temperature")  # Away from the likeliest word.


def _check_fields(spec: Any, prefix: str, names: str, low: float, high: float = math.inf) -> None:
    """Refuses a setting outside [low, high], NaN and infinity included."""
    for name in names.split():
        value = getattr(spec, name)
        if not (low <= value <= high and value != math.inf):
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise UserError(f"{prefix}{name} is {value}; give a number that is {allowed}.")


def _check_choice(spec: Any, prefix: str, name: str, *choices: str) -> None:
    if (value := getattr(spec, name)) not in choices:
        raise UserError(
            f"{prefix}{name} is {value!r}; choose {' or '.join(filter(None, choices))}."
        )


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """Everything that decides which function the recurrent writer's weights compute."""

    vocab_size: int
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
    open_ended: bool = False  # An empty sentence ends a story. The corpus decides.
    guide_size: int = 0  # 0: no guide.
    pointer: bool = False  # The guide may copy its cues.

    @property
    def one_pass(self) -> bool:
        return self.reads == "title"

    def __post_init__(self) -> None:
        _check_fields(self, "model.", "vocab_size", 5)
        _check_fields(self, "model.", "embed_size hidden_size history_size", 1)
        _check_fields(self, "model.", "prior_size bag_size", 1)
        _check_fields(self, "model.", "attention_size latent_size cache_size guide_size", 0)
        _check_choice(self, "model.", "reads", "previous", "history", "title")
        _check_choice(self, "model.", "planner", "expand", "direct", "guided", "")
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
        if self.latent_size and self.one_pass:
            raise UserError("model.reads=title has no latent; set model.latent_size=0.")
        if self.tie_embeddings and not self.embed_size == self.hidden_size == self.bag_size:
            raise UserError(
                "model.tie_embeddings needs equal model.embed_size, model.hidden_size and "
                "model.bag_size; make them equal or turn it off."
            )


@dataclasses.dataclass(frozen=True)
class ConvSpec:
    """The same for Hierarchical (Fan et al. 2018), which is a convolutional model of its own."""

    vocab_size: int
    embed_size: int
    encoder_widths: tuple[int, ...]
    decoder_widths: tuple[int, ...]
    heads: int  # Of self-attention, each `embed_size / heads` wide.
    positions: int  # The most tokens in a story, ends of sentences included.
    fusion: bool = False  # A second model beside the first, which is frozen.
    open_ended: bool = False

    latent_size: ClassVar[int] = 0
    planner: ClassVar[str] = ""
    one_pass: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in ("encoder_widths", "decoder_widths"):
            object.__setattr__(self, name, tuple(getattr(self, name)))  # JSON holds lists.
            if min(getattr(self, name), default=0) < 1:
                raise UserError(f"model.{name} needs one or more widths of at least 1.")
        _check_fields(self, "model.", "vocab_size", 5)
        _check_fields(self, "model.", "embed_size heads positions", 1)
        if self.embed_size % self.heads:
            raise UserError("model.heads must divide model.embed_size; change one of them.")


AnySpec: TypeAlias = ModelSpec | ConvSpec


def model_spec(fields: dict[str, Any]) -> AnySpec:
    return ConvSpec(**fields) if "decoder_widths" in fields else ModelSpec(**fields)


@dataclasses.dataclass(frozen=True)
class TrainSpec:
    """The objective, the optimiser and the rhythm of a run. docs/training.md has each field."""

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
    zipf_bias: bool = False

    def __post_init__(self) -> None:
        _check_fields(self, "train.", "steps batch_size accumulate", 1)
        _check_choice(self, "train.", "optimizer", "adam", "nesterov")
        _check_fields(self, "train.", "kl_cycles", 1, 100)
        _check_fields(self, "train.", "free_bits", 0)
        _check_fields(self, "train.", "word_dropout", 0, 1)
        _check_fields(self, "train.", "dropout", 0, 0.99)
        _check_fields(self, "train.", "log_every checkpoint_every validate_every", 1)
        _check_fields(self, "train.", "learning_rate bag_weight negatives max_bad_steps", 0)
        _check_fields(self, "train.", "warmup_fraction decay_fraction kl_anneal_fraction", 0, 1)
        _check_fields(self, "train.", "clip_norm", 1e-6)
        _check_fields(self, "train.", "seed", 0, MAX_SEED)


@dataclasses.dataclass(frozen=True)
class Execution:
    """How the function is computed. Apart from `precision`, these change speed alone."""

    precision: str = "float32"
    block_rows: int = 0  # Rows a recurrence steps at once, skipping padding. 0: one plain scan.
    unroll: int = 1  # Of the plain scan.
    softmax_rows: int = 0  # Tokens the output layer scores at once. 0: one plain softmax.
    softmax_words: int = 2048  # Words it scores at once.
    steps_per_dispatch: int = 1

    def __post_init__(self) -> None:
        _check_choice(self, "", "precision", *PRECISIONS)
        _check_fields(self, "execution.", "block_rows softmax_rows", 0)
        _check_fields(self, "execution.", "unroll softmax_words steps_per_dispatch", 1)

    @classmethod
    def for_platform(cls, platform: str, precision: str = "float32") -> "Execution":
        """The defaults: a CPU is bound by arithmetic, an accelerator by launches."""
        if platform == "cpu":
            return cls(precision, block_rows=80, softmax_rows=512)
        return cls(precision, unroll=4, softmax_rows=2048, softmax_words=32768)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How words are chosen. The defaults are the papers' presets: z from the prior, then greedy."""

    temperature: float = 0.0  # 0: the likeliest word.
    top_k: int = 0  # 0: off.
    top_p: float = 1.0  # 1: off.
    latent_temperature: float = 1.0  # Scales the prior's deviation. 0: its mean.
    block_ngrams: int = 0  # No run of this many tokens occurs twice in a story. 0: off.
    min_tokens: int = 1  # In a sentence.
    max_tokens: int = 31
    beam_size: int = 1
    plan_temperature: float = 0.0
    sentences: int = 0  # 0: as many as in training, or until an open-ended story ends.
    rarity: float = 0.0  # A bonus for rare words that the story does not hold yet.
    plan_rarity: float = 0.0
    stop_penalty: float = 0.0
    name_temperature: float = 0.0  # 0: a new name is chosen like any other word.

    def __post_init__(self) -> None:
        _check_fields(self, "", "temperature latent_temperature plan_temperature", 0, 100)
        _check_fields(self, "", "rarity plan_rarity stop_penalty name_temperature", 0, 100)
        _check_fields(self, "", "beam_size", 1, 100)
        _check_fields(self, "", "sentences", 0, MAX_SENTENCES)
        _check_fields(self, "", "top_k", 0)
        _check_fields(self, "", "top_p", 1e-6, 1)
        _check_fields(self, "", "block_ngrams", 0, MAX_LINE_TOKENS)
        _check_fields(self, "", "max_tokens", 1, MAX_LINE_TOKENS)
        _check_fields(self, "", "min_tokens", 1, self.max_tokens)
        if self.temperature == 0 and (self.top_k > 1 or self.top_p < 1):
            raise UserError(
                "top_k and top_p do nothing at temperature 0; set a temperature above 0."
            )
        if self.temperature and self.beam_size > 1:
            raise UserError("beam search does not sample; leave out temperature or beam_size.")
        if self.beam_size > 1 and any(getattr(self, name) for name in _LEANING):
            raise UserError(f"beam search takes none of {', '.join(_LEANING)}; leave them out.")

    def changed(self, decoding: str | None = None, **options: Any) -> "Decoding":
        """With these options. One that picks another method also clears this one's settings.

        `decoding` names a setting to start from instead. It keeps this one's limits on length.
        """
        if decoding is not None:
            if not (named := DECODINGS.get(decoding.strip().lower())):
                raise UserError(f"decoding is {decoding!r}; choose {' or '.join(DECODINGS)}.")
            limits = {"max_tokens": self.max_tokens, "sentences": self.sentences}
            return named.changed(None, **limits | options)
        cleared: dict[str, Any] = {}
        if options.get("temperature") == 0 or options.get("beam_size", 1) > 1:
            cleared = {"temperature": 0.0, "top_k": 0, "top_p": 1.0} | dict.fromkeys(_LEANING, 0.0)
        elif options.get("temperature"):
            cleared = {"beam_size": 1}
        if "max_tokens" in options:
            cleared["min_tokens"] = min(self.min_tokens, options["max_tokens"])
        return dataclasses.replace(self, **cleared | options)


# Chosen for the shipped model, on validation titles.
_BALANCED = Decoding(
    temperature=0.63,
    plan_temperature=0.65,
    latent_temperature=0.3,
    rarity=0.1,
    plan_rarity=0.35,
    stop_penalty=0.5,
    name_temperature=1.0,
    block_ngrams=3,
)
DECODINGS = {
    "paper": Decoding(),
    "balanced": _BALANCED,
    "diverse": dataclasses.replace(
        _BALANCED, temperature=0.74, plan_temperature=0.8, latent_temperature=0.5
    ),
}


@dataclasses.dataclass(frozen=True)
class Request:
    """What to write for each title."""

    decoding: Decoding = Decoding()
    seed: int = 0
    samples: int = 1
    batch_size: int = 256  # Stories written at once, over all devices.
    opening: str = ""  # Sentences that each story starts with.
    keywords: tuple[str, ...] = ()  # For the sentences after them.

    def __post_init__(self) -> None:
        _check_fields(self, "", "seed", 0, MAX_SEED)
        _check_fields(self, "", "samples batch_size", 1, 1_000_000)
