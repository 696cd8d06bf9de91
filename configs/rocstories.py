"""Models for ROCStories: `--config=configs/rocstories.py:PRESET,SCALE`. See presets.py."""

from ml_collections import ConfigDict

from storyvae.configs import presets


def get_config(choice: str = "") -> ConfigDict:
    return presets.preset_config(*presets.parse(choice)).lock()
