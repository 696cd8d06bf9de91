"""Both papers' systems, and ours, at three scales. Each corpus's config file starts from these.

A preset chooses the model's parts, and a scale its size and training. docs/training.md explains
each field. Where docs/results or a shipped model measures a preset, the preset is that recipe.
"""

import dataclasses

from ml_collections import ConfigDict, config_dict

from storyvae.errors import UserError
from storyvae.spec.decoding import DECODINGS, Decoding

_NO_LATENT, _NO_CACHE = {"latent_size": 0}, {"cache_size": 0}
_NO_ATTENTION = {"attention_size": 0}
_HISTORY, _ONE_PASS = {"reads": "history", **_NO_CACHE}, {"reads": "title", **_NO_CACHE}

# What each preset changes in CVAE-Cache.
SWITCHES: dict[str, dict] = {
    "cvae_cache": {},
    "cvae": _NO_CACHE,
    "as2s_cache": _NO_LATENT,
    "as2s": _NO_LATENT | _NO_CACHE,
    "cont_as2s": _HISTORY | _NO_LATENT,
    "clm": _ONE_PASS | _NO_LATENT | _NO_ATTENTION,
    "s2s": _HISTORY | _NO_LATENT | _NO_ATTENTION,
    "cont_cvae": _HISTORY | _NO_ATTENTION,
    "plan_and_write": _ONE_PASS | _NO_LATENT | {"planner": "direct"},
    "plan_cvae_direct": _HISTORY | _NO_ATTENTION | {"planner": "direct"},
    "plan_cvae": _HISTORY | _NO_ATTENTION | {"planner": "expand"},
    "plan_cache_cvae": {"planner": "guided", "title_in_cache": True, "pointer": True},
}
PRETRAINED: dict[str, dict] = {
    "transformer_cvae": {},
    "transformer_lm": _NO_LATENT | {"plan": False},
    "transformer_outline": {"plan": False, "outline": True},
}
PAPER_PRESETS = (*SWITCHES, "hierarchical")
PRESETS = (*PAPER_PRESETS, *PRETRAINED)
SCALES = ("tiny", "small", "paper")

# Each field at the three scales.
_RECURRENT = {
    "vocab_size": (2000, 16_000, 30_000),
    "embed_size": (48, 192, 300),
    "hidden_size": (48, 192, 500),
    "attention_size": (16, 64, 500),
    "latent_size": (8, 64, 300),
    "prior_size": (32, 256, 400),
    "bag_size": (48, 192, 400),
    "cache_size": (20, 20, 20),
    "history_size": (100, 100, 100),
    "tie_embeddings": (False, True, False),
}
_CONVOLUTIONAL = {
    "vocab_size": _RECURRENT["vocab_size"],
    "embed_size": (32, 128, 256),
    "encoder_widths": ((32,), (64, 128), (128, 128, 512)),
    "decoder_widths": ((32, 48), (128, 128, 192), (512, 512, 512, 512, 768, 768, 1024)),
    "heads": (2, 4, 4),
    "positions": (1024, 1024, 1024),
}
_TRAIN = {
    "steps": (300, 2700, 3570),
    "batch_size": (8, 64, 80),
    "learning_rate": (0.01, 0.004, 0.002),
    "warmup_fraction": (0.0, 0.02, 0.01),
    "decay_fraction": (0.0, 0.6, 0.0),
    "negatives": (0, 2000, 2000),
    "log_every": (20, 50, 10),
    "checkpoint_every": (100, 100, 1000),
    "checkpoint_seconds": (0, 60, 60),
    "validate_every": (100, 900, 357),
    "validation_stories": (0, 512, 480),
    "patience": (0, 0, 1),
}
_CONVOLUTIONAL_TRAIN = {
    "optimizer": ("adam", "adam", "nesterov"),
    "learning_rate": (0.003, 0.002, 0.25),
    "clip_norm": (5.0, 5.0, 0.1),
    "dropout": (0.0, 0.1, 0.1),
}
_GUIDED = {"guide_size": (64, 384, 1000), "history_size": (40, 40, 40)}
_GUIDED_TRAIN = {
    "bag_weight": (0.1, 0.1, 0.1),
    "free_bits": (4.0, 4.0, 4.0),
    "dropout": (0.0, 0.1, 0.3),
    "negatives": (0, 3000, 3000),
}
_TRANSFORMER = {
    "base": tuple(f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "360M", "1.7B")),
    "lora_rank": (8, 8, 4),
}
_TRANSFORMER_PARTS = {
    "family": "transformer",
    "vocab_size": 0,  # The base decides.
    "latent_size": 384,
    "prior": "gaussian",
    "prior_size": 128,
    "plan": True,
    "outline": False,
    "cache_size": 0,
    "cache_hidden_size": 64,
}
_TRANSFORMER_TRAIN = {
    "steps": (100, 450, 1784),  # The last is two epochs of ROCStories.
    "batch_size": (4, 12, 64),
    "learning_rate": (0.001, 0.0008, 0.0008),
    "warmup_fraction": (0.04, 0.04, 0.04),
    "decay_fraction": (0.8, 0.8, 0.8),
    "free_bits": (16.0, 16.0, 16.0),
    "kl_anneal_fraction": (0.0, 0.0, 0.0),
    "negatives": (0, 0, 0),
    "log_every": (10, 10, 10),
    "checkpoint_every": (50, 50, 20),
    "validate_every": (100, 225, 223),
    "validation_stories": (64, 64, 512),
    "patience": (0, 0, 0),
}
_OUTLINE_TRAIN = {
    "steps": (100, 1000, 14_000),  # The last is about an epoch of WritingPrompts' whole stories.
    "batch_size": (1, 1, 16),
    "learning_rate": (0.0006, 0.0006, 0.0008),
    "validate_every": (100, 1000, 1000),
    "validation_stories": (8, 20, 256),
}
_TRANSFORMER_DECODING = Decoding(
    temperature=0.5,
    plan_temperature=0.35,
    latent_temperature=0.0,
    name_temperature=1.0,
    first_temperature=1.0,
    stop_penalty=1.0,
    always_plan=False,
)
_OUTLINE_DECODING = Decoding(
    temperature=0.5, top_p=0.9, plan_temperature=0.5, latent_temperature=0.0, rarity=0.1, dry=1.5
)


def parse(choice: str) -> tuple[str, str]:
    preset, _, scale = (part.strip() for part in choice.lower().partition(","))
    for kind, name, known in (("preset", preset, PRESETS), ("scale", scale, SCALES)):
        if name not in known:
            raise UserError(
                f"--config has the unknown {kind} {name!r}; give PRESET,SCALE with a {kind} "
                f"from {', '.join(known)}."
            )
    return preset, scale


def at(scale: str, table: dict) -> dict:
    return {name: values[SCALES.index(scale)] for name, values in table.items()}


def preset_config(preset: str, scale: str) -> ConfigDict:
    config = ConfigDict()
    config.preset = f"{preset},{scale}"  # By it, `train` tells the user's changes from the rest.
    config.precision = config_dict.placeholder(str)  # Unset, it is the device's fast one.
    config.cpu_bfloat16 = scale == "paper"  # Whether that pays on a CPU: only wide matrices gain.
    config.train = at(scale, _TRAIN) | {
        "optimizer": "adam",
        "clip_norm": 5.0,
        "kl_anneal_fraction": 0.25,
        "kl_cycles": 1,
        "free_bits": 0.0,
        "bag_weight": 1.0,
        "word_dropout": 0.0,
        "dropout": 0.0,
        "accumulate": 1,
        "seed": 0,
        "max_bad_steps": 10,
    }
    # Speed alone. A field left unset takes the platform's default.
    speed = "block_rows", "unroll", "softmax_rows", "softmax_words", "steps_per_dispatch"
    config.execution = {name: config_dict.placeholder(int) for name in speed}
    config.execution.static_shapes = config_dict.placeholder(bool)

    if preset in PRETRAINED:
        config.model = at(scale, _TRANSFORMER) | _TRANSFORMER_PARTS | PRETRAINED[preset]
        config.train.update(at(scale, _TRANSFORMER_TRAIN))
        config.cpu_bfloat16 = scale != "tiny"
        decoding = _TRANSFORMER_DECODING.changed(best_of=1 if scale == "tiny" else 8)
        if config.model.outline:
            config.train.update(at(scale, _OUTLINE_TRAIN))
            decoding = _OUTLINE_DECODING.changed(best_of=1 if scale == "tiny" else 4)
    elif preset == "hierarchical":
        config.model = at(scale, _CONVOLUTIONAL) | {"family": "convolutional", "fusion": False}
        config.train.update(at(scale, _CONVOLUTIONAL_TRAIN))
        decoding = Decoding(temperature=0.8, top_k=10)
    else:
        parts: dict = {"reads": "previous", "planner": "", "family": "recurrent"}
        parts |= {"guide_size": 0, "pointer": False, "prior": "gaussian"}
        config.model = at(scale, _RECURRENT) | parts | SWITCHES[preset]
        config.model.title_in_cache = config.model.cache_size > 0
        decoding = DECODINGS["balanced" if preset == "plan_cache_cvae" else "paper"]
        if scale == "paper" and config.model.reads == "history":  # As in Wang et al. (2020).
            config.model.prior_size = 600
        if preset == "plan_cache_cvae":
            config.model.update(at(scale, _GUIDED))
            config.train.update(at(scale, _GUIDED_TRAIN))
    # How the trained model decodes unless told otherwise. The training data sets `max_tokens`.
    config.decoding = dataclasses.asdict(decoding) | {"max_tokens": config_dict.placeholder(int)}
    return config
