"""Each preset learns, and each mechanism does what only it can."""

import csv
import dataclasses
import itertools
import random

import jax
import numpy as np
import pytest

import storyvae
from storyvae.cli.config import read_config, specs
from storyvae.configs.presets import PRESETS, SCALES
from storyvae.data.prepare import prepare
from storyvae.models.folder import read_model
from tests.helpers import QUICK, losses

# Model-written. They differ in length, so a model must also learn where each ends.
BY_HEART = {
    "Kite": ["Ann had a kite.", "It was in a tree.", "She got a ladder."],
    "Soup": ["It was his soup.", "There was too much salt!"],
    "Bus": ["We were on the bus.", "It had no roof.", "Then came the rain."],
}
THINGS = ["kite", "drum", "coin", "shell", "map", "bell", "sock", "key"]


def prepared(folder, stories):
    with open(folder / "stories.csv", "w", newline="") as file:
        rows = [(title, " ".join(sentences)) for title, sentences in stories]
        csv.writer(file).writerows([("title", "story"), *rows])
    paths = [str(folder / "stories.csv")]
    prepare({"train": paths, "valid": paths}, str(folder / "data"))
    return folder / "data"


def train(cli, preset, data, workdir, steps, *flags):
    rhythm = (
        f"--config.train.{x}={steps}" for x in ("steps", "checkpoint_every", "validate_every")
    )
    places = f"--data={data}", f"--workdir={workdir}"
    cli("train", f"--config={preset},tiny", "--noshow_samples", *places, *rhythm, *QUICK, *flags)
    return storyvae.load(workdir)


@pytest.fixture(scope="module")
def three_stories(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("by_heart"), BY_HEART.items())


def recited(model):
    stories = model.generate_many(BY_HEART, decoding="paper", latent_temperature=0)
    return {story.title: list(story.sentences) for story in stories}


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "hierarchical"])
def test_each_preset_learns_a_tiny_corpus_by_heart(cli, three_stories, tmp_path, preset):
    model = train(cli, preset, three_stories, tmp_path, 150, "--config.train.batch_size=3")
    assert recited(model) == BY_HEART


def test_hierarchical_learns_by_heart_alone_and_in_fusion(cli, refused, three_stories, tmp_path):
    first, second, size = tmp_path / "first", tmp_path / "second", "--config.train.batch_size=3"
    assert recited(train(cli, "hierarchical", three_stories, first, 80, size)) == BY_HEART
    fusion = "--config.model.fusion=True"
    places = f"--data={three_stories}", f"--workdir={second}"
    assert "--init_from" in refused("train", "--config=hierarchical,tiny", fusion, *places)
    flags = size, fusion, f"--init_from={first}"
    assert recited(train(cli, "hierarchical", three_stories, second, 80, *flags)) == BY_HEART
    frozen = (read_model(folder).params["first"] for folder in (first, second))
    jax.tree.map(np.testing.assert_array_equal, *frozen)
    assert losses(second)[0]["loss"] > 10 * losses(second)[-1]["loss"]


@pytest.mark.parametrize("preset", ["cvae_cache", "as2s_cache", "as2s"])
def test_only_a_cache_recalls_a_word_from_three_sentences_back(cli, tmp_path, preset):
    def story(thing):
        return [f"Ann found a {thing}.", "She went home.", "It got late.", f"She lost the {thing}."]

    data = prepared(tmp_path, [("A find", story(thing)) for thing in THINGS])
    # The loss rests on a plateau for up to 200 steps before the cache comes into use.
    settings = "kl_anneal_fraction=0", "learning_rate=0.02", "decay_fraction=0.3"
    flags = (f"--config.train.{setting}" for setting in settings)
    model = train(cli, preset, data, tmp_path / "run", 500, *flags)
    written = {thing: model.generate("A find", opening=story(thing)[0]) for thing in THINGS}
    assert all(list(written[thing].sentences[:3]) == story(thing)[:3] for thing in THINGS)
    recalled = sum(list(written[thing].sentences) == story(thing) for thing in THINGS)
    assert recalled == (len(THINGS) if "cache" in preset else 1)


def test_changing_keyword_i_changes_sentence_i(cli, refused, tmp_path):
    plans = list(itertools.permutations(THINGS, 3))
    random.Random(0).shuffle(plans)
    unseen = [["kite", "drum", "coin"], ["key", "drum", "coin"], ["kite", "key", "coin"]]
    unseen.append(["kite", "drum", "key"])

    def story(plan):
        return [f"Then it was the {word}." for word in plan]

    data = prepared(tmp_path, [("A map", story(p)) for p in plans[:100] if list(p) not in unseen])
    model = train(cli, "plan_cvae", data, tmp_path / "run", 300)
    for plan in unseen:
        written = model.generate("A map", keywords=plan, latent_temperature=0)
        assert (list(written.plan), list(written.sentences)) == (plan, story(plan))

    assert model.generate("A map").plan[0] == "map"  # The title's keyword starts the plan.
    filled = model.generate("A map", keywords=",bell").plan
    assert (filled[1], len(set(filled) & set(THINGS))) == ("bell", 3)
    flags = "generate", f"--model={tmp_path / 'run'}", "--title=A map"
    assert cli(*flags, "--keywords=Sock, key").startswith("Plan: sock, key, ")
    assert "'zeppelin'" in refused(*flags, "--keywords=zeppelin")
    assert "set sentences to 4" in refused(*flags, "--keywords=map,key,sock,bell")


@pytest.mark.parametrize("corpus", ["rocstories", "writingprompts"])
@pytest.mark.parametrize("scale", SCALES)
def test_every_preset_is_a_different_model_at_every_scale(corpus, scale):
    models = {name: specs(read_config(f"{corpus}:{name},{scale}"), "cpu").model for name in PRESETS}
    assert len({dataclasses.astuple(model) for model in models.values()}) == 13
    for name, model in models.items():
        assert bool(model.latent_size) == ("cvae" in name)
        assert bool(model.planner) == ("plan" in name)
        assert bool(getattr(model, "cache_size", 0)) == ("cache" in name)
