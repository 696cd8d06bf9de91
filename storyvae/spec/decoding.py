"""The settings of decoding."""

import dataclasses
import math
import numbers
from typing import Any

from storyvae.errors import UserError
from storyvae.spec.brief import Brief
from storyvae.spec.checks import MAX_LINE_TOKENS, MAX_SEED, MAX_SENTENCES, check_range

_BIASES = (
    "rarity",
    "stop_penalty",
    "name_temperature",
    "first_temperature",
)  # Away from the likeliest word.
_COLDEST = 1e-30  # Dividing float32 logits by less overflows.
MAX_STORIES_AT_ONCE = 65_536
_KINDS: dict[Any, tuple[type, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
    bool: (numbers.Integral, "True or False"),
}


def check_kind(name: str, value: Any, kind: Any) -> None:
    accepted, wanted = _KINDS[kind]
    is_scalar_array = getattr(value, "shape", None) == ()
    if not isinstance(value.item() if is_scalar_array else value, accepted):
        raise UserError(f"{name} is {value!r:.40}; give {wanted}.")


def _check_kinds(spec: Any) -> None:
    field: Any
    for field in dataclasses.fields(spec):
        if field.type in _KINDS:
            check_kind(field.name, value := getattr(spec, field.name), field.type)
            object.__setattr__(spec, field.name, field.type(value))  # NumPy's are not hashable.


def _option(default: Any, help: str) -> Any:
    """A field that is also a flag of `generate`, a keyword in Python and a field of a config."""
    return dataclasses.field(default=default, metadata={"help": help})


def options_of(spec: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(spec) if field.metadata}


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How words are chosen. The defaults are the papers' presets: z from the prior, then greedy."""

    temperature: float = _option(0.0, "0 takes the likeliest word; above 0 samples.")
    top_k: int = _option(0, "Sample among this many likeliest words. 0: all.")
    top_p: float = _option(1.0, "Sample among the likeliest words that hold this probability.")
    latent_temperature: float = _option(1.0, "Scales the spread of z. 0 takes the prior's mean.")
    block_ngrams: int = _option(0, "Never repeat a run of this many words in a story. 0: off.")
    min_tokens: int = _option(1, "The fewest tokens in a sentence.")
    max_tokens: int = _option(31, "The most tokens in a sentence.")
    beam_size: int = _option(1, "Search this many beams for each sentence. 1: off.")
    plan_temperature: float = _option(0.0, "0 takes the likeliest keyword; above 0 samples.")
    sentences: int = _option(0, "Write exactly this many sentences. 0: as in training.")
    rarity: float = _option(0.0, "Favours rare words that the story does not hold yet. 0: off.")
    plan_rarity: float = _option(0.0, "Favours rare keywords. 0: off.")
    stop_penalty: float = _option(0.0, "Nats against ending a sentence. 0: off.")
    name_temperature: float = _option(0.0, "For each new name. 0: as for any other word.")
    best_of: int = _option(1, "Write this many drafts of each story, and keep the best.")
    first_temperature: float = _option(0.0, "For a story's first word. 0: as for any other.")
    always_plan: bool = _option(True, "A pretrained model plans keywords even if given none.")
    dry: float = _option(0.0, "Penalises a repeated run of words, by its length. 0: off.")

    def __post_init__(self) -> None:
        _check_kinds(self)
        for name in ("temperature", "plan_temperature", "first_temperature"):
            if getattr(self, name):
                check_range(self, "", name, _COLDEST, 100)
        check_range(self, "", "temperature latent_temperature plan_temperature", 0, 100)
        check_range(self, "", "rarity plan_rarity stop_penalty name_temperature dry", 0, 100)
        check_range(self, "", "beam_size best_of", 1, 100)
        check_range(self, "", "sentences", 0, MAX_SENTENCES)
        check_range(self, "", "top_k", 0)
        check_range(self, "", "top_p", 1e-6, 1)
        check_range(self, "", "block_ngrams", 0, MAX_LINE_TOKENS)
        check_range(self, "", "max_tokens", 1, MAX_LINE_TOKENS)
        check_range(self, "", "min_tokens", 1, self.max_tokens)
        if self.temperature == 0 and (self.top_k > 1 or self.top_p < 1):
            raise UserError(
                "top_k and top_p do nothing at temperature 0; set a temperature above 0."
            )
        if self.temperature and self.beam_size > 1:
            raise UserError("beam search does not sample; leave out temperature or beam_size.")
        if self.beam_size > 1 and any(getattr(self, name) for name in _BIASES):
            raise UserError(f"beam search takes none of {', '.join(_BIASES)}; leave them out.")

    def changed(self, decoding: str | None = None, **options: Any) -> "Decoding":
        """With these options. One that picks another method also clears this one's settings.

        `decoding` names a setting to start from instead. It keeps this one's limits on length.
        """
        for name in options.keys() & (kinds := type(self).__annotations__).keys():
            check_kind(name, options[name], kinds[name])
        if decoding is not None:
            check_kind("decoding", decoding, str)
            if not (named := DECODINGS.get(decoding.strip().lower())):
                raise UserError(f"decoding is {decoding!r}; choose {' or '.join(DECODINGS)}.")
            limits = {"max_tokens": self.max_tokens, "sentences": self.sentences}
            return named.changed(None, **limits | options)
        cleared: dict[str, Any] = {}
        if options.get("temperature") == 0 or options.get("beam_size", 1) > 1:
            cleared = {"temperature": 0.0, "top_k": 0, "top_p": 1.0} | dict.fromkeys(_BIASES, 0.0)
        elif options.get("temperature"):
            cleared = {"beam_size": 1}
        if "max_tokens" in options:
            cleared["min_tokens"] = min(self.min_tokens, options["max_tokens"])
        return dataclasses.replace(self, **cleared | options)


# Chosen for the embedded model, on validation titles.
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
    "fluent": Decoding(
        0.3, plan_temperature=0.3, latent_temperature=0.3, name_temperature=1.0, block_ngrams=3
    ),
    "balanced": _BALANCED,
    "diverse": dataclasses.replace(
        _BALANCED, temperature=0.74, plan_temperature=0.8, latent_temperature=0.5
    ),
}


@dataclasses.dataclass(frozen=True)
class Request:
    """What to write for each title."""

    decoding: Decoding = Decoding()
    seed: int = _option(0, "The seed of z and of sampling.")
    samples: int = _option(1, "Stories for each title.")
    batch_size: int | None = None  # Drafts written at once, over all devices. None: the model's.
    opening: str = _option("", "Sentences for each story to go on from.")
    keywords: tuple[str, ...] = _option((), "A word for each sentence. The planner fills blanks.")
    ending: str = _option("", "A sentence for each story to end with.")
    plan: bool = _option(True, "--noplan makes a pretrained model write no keywords or outline.")
    fill: str = _option("", "A story with ___ for each sentence to write.")
    mood: tuple[float, ...] = ()  # A direction, along which the z of the last sentences moves.
    brief: Brief = dataclasses.field(default_factory=Brief)  # A row's own goes before it.

    def __post_init__(self) -> None:
        _check_kinds(self)
        check_range(self, "", "seed", 0, MAX_SEED)
        check_range(self, "", "samples", 1, 1_000_000)
        if not all(map(math.isfinite, self.mood)):
            raise UserError("the mood is not finite; give mood_amount an ordinary number.")
        if self.batch_size is not None:
            check_kind("batch_size", self.batch_size, int)
            check_range(self, "", "batch_size", 1, MAX_STORIES_AT_ONCE)


def mood_amount_of(mood: Any, amount: Any) -> Any:
    if mood is None and amount is not None:
        raise UserError("mood_amount does nothing without a mood; name one, or leave it out.")
    return 1.0 if amount is None else amount
