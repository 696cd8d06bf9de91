"""Batches of stories that have any number of sentences."""

import collections
import dataclasses

import numpy as np
import pytest

from storyvae.data.corpus import Split
from storyvae.errors import UserError
from storyvae.spec.training import TrainSpec
from tests.helpers import CONV, PRESETS, loader_of, random_stories

STORIES = random_stories(0, range(2, 42))


def loader(model):
    model = dataclasses.replace(model, open_ended=True)
    return loader_of(Split.pack(STORIES), model, TrainSpec(10, 4))


@pytest.mark.parametrize("preset", ["cvae_cache", "clm"])
def test_an_epoch_holds_every_token_once_in_at_most_four_shapes(preset):
    source = loader(PRESETS[preset])
    trained = [source.training(step).stories.lines[0, :, 0] for step in range(10)]
    validated = [stories.lines[0] for stories, _ in source.in_order()]
    expected = collections.Counter((*np.concatenate(story[1:]), 3) for story in STORIES)
    for batches in (trained, validated):
        assert collections.Counter(tuple(x[x != 0]) for lines in batches for x in lines) == expected
        assert 1 < len({lines.shape for lines in batches}) <= 4


def test_a_story_longer_than_the_positions_is_refused():
    with pytest.raises(UserError, match=r"the model has 36"):
        loader(CONV)
