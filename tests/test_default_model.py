"""The default model on its real base, which `make stand-ins` downloads."""

import os

import pytest

import storyvae
from storyvae import Story

pytestmark = pytest.mark.skipif(not os.environ.get("DOWNLOADS"), reason="downloads 0.7 GB")


def test_it_gives_back_who_did_what_to_whom_and_prefers_sense():
    model, texts = storyvae.load(precision="int8"), ["The dog bit the man.", "The man bit the dog."]
    assert [x.story for x in model.decode(["", ""], model.encode(texts))] == texts
    sentences = "Tom had a cat.", "It was old.", "He bought it a blanket.", "The cat was happy."
    told, reversed_ = model.score(
        [Story(title="The old cat", sentences=x) for x in (sentences, sentences[::-1])]
    )
    assert told.perplexity < min(reversed_.perplexity, 12)
