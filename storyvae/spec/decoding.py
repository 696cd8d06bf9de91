"""The settings of decoding."""

import dataclasses
import math
import numbers
from typing import Any

from storyvae.errors import UserError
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
}


def check_kind(name: str, value: Any, kind: Any) -> None:
    accepted, wanted = _KINDS[kind]
    is_scalar_array = getattr(value, "shape", None) == ()
    if not isinstance(value.item() if is_scalar_array else value, accepted):
        raise UserError(f"{name} is {value!r:.40}; give {wanted}.")


def _check_kinds(spec: Any) -> None:
    for field in dataclasses.fields(spec):
        if field.type in _KINDS:
            check_kind(field.name, getattr(spec, field.name), field.type)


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
    best_of: int = 1  # Drafts of each story, which are reranked.
    first_temperature: float = 0.0  # 0: a story's first word is chosen like any other.

    def __post_init__(self) -> None:
        _check_kinds(self)
        for name in ("temperature", "plan_temperature", "first_temperature"):
            if getattr(self, name):
                check_range(self, "", name, _COLDEST, 100)
        check_range(self, "", "temperature latent_temperature plan_temperature", 0, 100)
        check_range(self, "", "rarity plan_rarity stop_penalty name_temperature", 0, 100)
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
    seed: int = 0
    samples: int = 1
    batch_size: int | None = None  # Stories written at once, over all devices. None: the model's.
    opening: str = ""  # Sentences that each story starts with.
    keywords: tuple[str, ...] = ()  # For the sentences after them.
    ending: str = ""  # Each story's last sentence.
    plan: bool = True  # False: a model that can write without keywords does.
    fill: str = ""  # A whole story, with underscores for each sentence to write.
    mood: tuple[float, ...] = ()  # A direction, along which the z of the last sentences moves.

    def __post_init__(self) -> None:
        _check_kinds(self)
        check_range(self, "", "seed", 0, MAX_SEED)
        check_range(self, "", "samples", 1, 1_000_000)
        if not all(map(math.isfinite, self.mood)):
            raise UserError("the mood is not finite; give mood_amount an ordinary number.")
        if self.batch_size is not None:
            check_kind("batch_size", self.batch_size, int)
            check_range(self, "", "batch_size", 1, MAX_STORIES_AT_ONCE)

    def fingerprint(self) -> str:
        """Of what decides the stories. Later fields count only if set, so older jobs resume."""
        text = repr(dataclasses.replace(self, batch_size=1))
        return (
            text.replace(", first_temperature=0.0)", ")")
            .replace(", best_of=1)", ")")
            .replace(", fill='', mood=())", ")")
            .replace(", plan=True)", ")")
            .replace(", ending='')", ")")
        )
