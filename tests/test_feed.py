"""Batches of stories that have any number of sentences."""

import collections
import dataclasses

import numpy as np
import pytest

from storyvae.data.corpus import Split
from storyvae.errors import UserError
from storyvae.models.folder import Description
from storyvae.spec import TrainSpec
from storyvae.training.feed import Feed
from tests.helpers import CONV, PRESETS, WORDS, random_stories

STORIES = random_stories(0, range(2, 42))


def feed(model):
    model = dataclasses.replace(model, open_ended=True)
    return Feed(Split.pack(STORIES), WORDS, Description(model, WORDS, 40), TrainSpec(10, 4))


@pytest.mark.parametrize("preset", ["cvae_cache", "clm"])
def test_an_epoch_holds_every_token_once_in_at_most_four_shapes(preset):
    source = feed(PRESETS[preset])
    trained = [source.training(step).stories.lines[0, :, 0] for step in range(10)]
    validated = [stories.lines[0] for stories, _ in source.in_order()]
    expected = collections.Counter((*np.concatenate(story[1:]), 3) for story in STORIES)
    for batches in (trained, validated):
        assert collections.Counter(tuple(x[x != 0]) for lines in batches for x in lines) == expected
        assert 1 < len({lines.shape for lines in batches}) <= 4


def test_a_story_longer_than_the_positions_is_refused():
    with pytest.raises(UserError, match=r"model\.positions is 36"):
        feed(CONV)
