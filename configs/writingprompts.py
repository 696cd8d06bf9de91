"""Models for WritingPrompts: `--config=configs/writingprompts.py:PRESET,SCALE`. See presets.py."""

from ml_collections import ConfigDict

from storyvae.configs import presets

_VOCAB_SIZE = 2000, 8000, 104_960
_TRAIN = {
    "steps": (300, 2000, 600_000),
    "batch_size": (2, 4, 2),  # Two stories hold about the paper's 80 sentences.
    "learning_rate": (0.005, 0.002, 0.001),
    "warmup_fraction": (0.0, 0.02, 0.0),
    "negatives": (0, 500, 0),
    "validate_every": (100, 250, 20_000),
    "validation_stories": (0, 0, 0),
    "patience": (0, 0, 0),
    "log_every": (20, 50, 100),
    "checkpoint_every": (100, 125, 5000),
}
_PRETRAINED_TRAIN = {
    "steps": (100, 450, 17_000),  # The last is an epoch of the whole corpus.
    "batch_size": (1, 1, 16),
    "validate_every": (100, 225, 1000),
    "validation_stories": (8, 8, 256),
}


def get_config(choice: str = "") -> ConfigDict:
    preset, scale = presets.parse(choice)
    config = presets.preset_config(preset, scale)
    config.preset = f"writingprompts:{config.preset}"
    if preset in presets.PRETRAINED:
        if not config.model.outline:  # That preset is for long stories already.
            config.train.update(presets.at(scale, _PRETRAINED_TRAIN))
        return config.lock()
    config.cpu_bfloat16 = False
    train = presets.at(scale, _TRAIN)
    config.model.vocab_size = _VOCAB_SIZE[presets.SCALES.index(scale)]
    if preset == "hierarchical":
        config.model.positions = 1536  # 1,000 tokens, and an end token for each sentence.
        del train["learning_rate"]
    elif config.model.cache_size:
        config.model.cache_size = 100
    config.train.update(train)
    return config.lock()
