"""Models for ROCStories: `--config=configs/rocstories.py:PRESET,SCALE`.

A preset chooses the model's parts, and a scale its size and training. docs/training.md explains
each field.
"""

from ml_collections import ConfigDict, config_dict

from storyvae.errors import UserError

PRESETS: dict[str, dict] = {
    "cvae_cache": {},
    "cvae": {"model": {"cache_size": 0}},
    "as2s_cache": {"model": {"latent_size": 0}},
    "as2s": {"model": {"latent_size": 0, "cache_size": 0}},
}

SCALES: dict[str, dict] = {
    "tiny": {
        "model": {
            "vocab_size": 2000,
            "embed_size": 48,
            "hidden_size": 48,
            "attention_size": 16,
            "latent_size": 8,
            "prior_size": 32,
            "bag_size": 48,
        },
        "train": {
            "steps": 300,
            "batch_size": 8,
            "learning_rate": 0.01,
            "log_every": 20,
            "checkpoint_every": 100,
            "validate_every": 100,
        },
    },
    "small": {
        "model": {
            "vocab_size": 16_000,
            "embed_size": 192,
            "hidden_size": 192,
            "attention_size": 64,
            "latent_size": 64,
            "prior_size": 256,
            "bag_size": 192,
            "tie_embeddings": True,
        },
        "train": {
            "steps": 2700,
            "batch_size": 64,
            "learning_rate": 0.004,
            "warmup_fraction": 0.02,
            "decay_fraction": 0.6,
            "negatives": 700,
            "log_every": 50,
            "checkpoint_every": 100,
            "validate_every": 450,
        },
    },
    "paper": {},
}


def _paper() -> ConfigDict:
    """The settings of Li et al. (2019). Their batch of 80 sentences is 16 stories."""
    config = ConfigDict()
    config.precision = "float32"
    config.model = {
        "vocab_size": 30_000,
        "embed_size": 300,
        "hidden_size": 500,
        "attention_size": 500,
        "latent_size": 300,
        "prior_size": 400,
        "bag_size": 400,
        "cache_size": 20,
        "title_in_cache": False,
        "tie_embeddings": False,
    }
    config.train = {
        "steps": 40_000,
        "batch_size": 16,
        "learning_rate": 0.001,
        "warmup_fraction": 0.0,
        "decay_fraction": 0.0,
        "clip_norm": 5.0,
        "kl_anneal_fraction": 0.25,
        "bag_weight": 1.0,
        "negatives": 0,
        "accumulate": 1,
        "seed": 0,
        "log_every": 100,
        "checkpoint_every": 1000,
        "validate_every": 2000,
        "max_bad_steps": 10,
    }
    # Speed alone. A field left unset takes the platform's default.
    speed = "block_rows", "unroll", "softmax_rows", "softmax_words", "steps_per_dispatch"
    config.execution = {name: config_dict.placeholder(int) for name in speed}
    return config


def get_config(choice: str = "") -> ConfigDict:
    preset, _, scale = (part.strip() for part in choice.lower().partition(","))
    for kind, name, known in (("preset", preset, PRESETS), ("scale", scale, SCALES)):
        if name not in known:
            raise UserError(
                f"--config has the unknown {kind} {name!r}; give PRESET,SCALE with a {kind} "
                f"from {', '.join(known)}."
            )
    config = _paper()
    config.update(SCALES[scale])
    config.update(PRESETS[preset])
    return config.lock()
