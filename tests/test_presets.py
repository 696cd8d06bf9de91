"""Each preset learns, and each mechanism does what only it can."""

import csv
import dataclasses
import itertools
import json
import random

import jax
import numpy as np
import pytest
from etils import epath

from storyvae.api import StoryModel
from storyvae.cli.config import read_config, specs
from storyvae.configs.presets import PAPER_PRESETS, SCALES
from storyvae.data.corpus import Corpus
from storyvae.data.prepare import prepare
from storyvae.inference.loaded import LoadedModel
from storyvae.models.registry import build
from storyvae.runtime import devices
from storyvae.spec.training import TrainSpec
from storyvae.storage.model_folder import NAMED_MODELS, Description, SavedModel, export_model
from storyvae.storage.records import read_record
from storyvae.training.loader import DataLoader
from storyvae.training.start import describe, with_weights_of
from storyvae.training.step import make_train_step
from tests.helpers import PLAIN, QUICK, ROOT, random_params, state_of

# Model-written. They differ in length, so a model must also learn where each ends.
BY_HEART = {
    "Kite": ["Ann had a kite.", "It was in a tree.", "She got a ladder."],
    "Soup": ["It was his soup.", "There was too much salt!"],
    "Bus": ["We were on the bus.", "It had no roof.", "Then came the rain."],
}
SETTLING = "train.batch_size=3", "train.decay_fraction=0.4"  # Else rounding decides the last step.
THINGS = ["kite", "drum", "coin", "shell", "map", "bell", "sock", "key"]


def prepared(folder, stories):
    with open(folder / "stories.csv", "w", newline="") as file:
        rows = [(title, " ".join(sentences)) for title, sentences in stories]
        csv.writer(file).writerows([("title", "story"), *rows])
    paths = [str(folder / "stories.csv")]
    prepare({"train": paths, "valid": paths}, str(folder / "data"))
    return folder / "data"


def train(preset, data, steps, *fields, source=None):
    """With the real loader and step, and no validation or checkpoint."""
    flags = *QUICK, f"--config.train.steps={steps}", *(f"--config.{x}" for x in fields)
    model, spec, execution, decoding = specs(read_config(f"{preset},tiny", flags), "cpu")
    corpus = Corpus.open(str(data))
    description = describe(model, decoding, corpus, source)
    loader = DataLoader(*corpus.tokenized("train", description.tokenizer), description, spec)
    params = random_params(description.spec, 0.08)  # NumPy's, as drawing JAX's compiles slowly.
    state = state_of(with_weights_of(source, params) if source else params)
    state, step = (
        devices.replicate(state),
        make_train_step(build(description.spec, execution), spec),
    )
    for i in range(steps):
        state, *_ = step(state, loader.training(i))
    return SavedModel(description, jax.device_get(state.params), {})


def model_of(saved):
    return StoryModel(LoadedModel(saved.description, saved.params, PLAIN))


@pytest.fixture(scope="module")
def three_stories(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("by_heart"), BY_HEART.items())


def recited(saved):
    stories = model_of(saved).generate_many(BY_HEART, decoding="paper", latent_temperature=0)
    return {story.title: list(story.sentences) for story in stories}


@pytest.mark.parametrize("preset", [name for name in PAPER_PRESETS if name != "hierarchical"])
def test_each_preset_learns_a_tiny_corpus_by_heart(three_stories, preset):
    assert recited(train(preset, three_stories, 200, *SETTLING)) == BY_HEART


def test_hierarchical_learns_by_heart_alone_and_in_fusion(refused, three_stories, tmp_path):
    small = *SETTLING, "model.decoder_widths=(32,)", "train.learning_rate=0.01"
    first = train("hierarchical", three_stories, 300, *small)
    assert recited(first) == BY_HEART
    flags = "--config=hierarchical,tiny", "--config.model.fusion=True", f"--data={three_stories}"
    assert "--init_from" in refused("train", *flags, f"--workdir={tmp_path}")
    second = train("hierarchical", three_stories, 300, *small, "model.fusion=True", source=first)
    assert recited(second) == BY_HEART
    jax.tree.map(np.testing.assert_array_equal, first.params["first"], second.params["first"])


@pytest.mark.parametrize("preset", ["cvae_cache", "as2s_cache", "as2s"])
def test_only_a_cache_recalls_a_word_from_three_sentences_back(tmp_path, preset):
    def story(thing):
        return [f"Ann found a {thing}.", "She went home.", "It got late.", f"She lost the {thing}."]

    data = prepared(tmp_path, [("A find", story(thing)) for thing in THINGS])
    # The loss rests on a plateau for up to 200 steps before the cache comes into use.
    settings = "kl_anneal_fraction=0", "learning_rate=0.02", "decay_fraction=0.3"
    model = model_of(train(preset, data, 500, *(f"train.{x}" for x in settings)))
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
    model = model_of(saved := train("plan_cvae", data, 300))
    export_model(saved, str(tmp_path / "run"))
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
    models = {
        name: specs(read_config(f"{corpus}:{name},{scale}"), "cpu").model for name in PAPER_PRESETS
    }
    assert len({dataclasses.astuple(model) for model in models.values()}) == 13
    for name, model in models.items():
        assert bool(model.traits.latent_size) == ("cvae" in name)
        assert bool(model.traits.has_plan) == ("plan" in name)
        assert bool(getattr(model, "cache_size", 0)) == ("cache" in name)


def recipe(fields):
    """Without what changes no weight. Results from before a field have its default."""
    skipped = "seed", "log_every", "checkpoint_seconds", "precision", "zipf_bias"
    return TrainSpec(**{name: x for name, x in fields.items() if name not in skipped})


@pytest.mark.parametrize(
    ("choice", "path", "changes"),
    [
        ("cvae_cache,paper", "paper/cvae_cache.json", {}),
        ("plan_cvae,paper", "paper/plan_cvae.json", {}),
        ("cvae_cache,small", "cache/cvae_cache-small-0.json", {"negatives": 2000}),
    ],
)
def test_a_preset_is_the_recipe_of_its_results(choice, path, changes):
    measured = json.loads((ROOT / "docs" / "results" / path).read_text())["training"]
    config = read_config(choice)
    assert recipe(config.train) == recipe(measured["train"] | changes)
    flagged = read_config(choice, measured.get("flags", [])[1:])
    assert config.model == flagged.model
    assert flagged.precision in (None, "bfloat16" if config.cpu_bfloat16 else "float32")
    assert config.model.title_in_cache == ("cache" in choice)


@pytest.mark.parametrize(
    ("name", "preset", "flagged"),
    [
        ("smol-360m", "transformer_cvae", {}),
        ("smol-360m-long", "transformer_outline", {"steps": 240}),
    ],
)
def test_a_pretrained_preset_is_the_recipe_of_its_shipped_model(name, preset, flagged):
    stored = read_record(NAMED_MODELS[name] / "model.json", "model")
    stored["model"].setdefault("outline", False)
    config = read_config(f"{preset},small")
    config.train.update(flagged)
    assert recipe(config.train) == recipe(stored["training"]["train"])
    assert (dict(config.model) | {"vocab_size": 49156}).items() <= stored["model"].items()
    assert (stored["decoding"] | {"max_tokens": None}).items() <= dict(config.decoding).items()


def described(folder, stories):
    model, _, _, decoding = specs(read_config("cvae,tiny"), "cpu")
    return describe(model, decoding, Corpus.open(str(prepared(folder, stories))))


@pytest.mark.parametrize(("others", "open_ended"), [(1, False), (2, True)])
def test_the_data_decides_how_long_stories_and_sentences_are(tmp_path, others, open_ended):
    stories = [("A title" + " that goes on" * 30, ["It ran.", "It sat.", "It slept."])] * 9
    description = described(tmp_path, stories + [("Far", ["It went" + " on" * 47 + "."])] * others)
    description.write(folder := epath.Path(tmp_path))
    description = Description.read(folder)
    assert (description.spec.open_ended, description.sentences) == (open_ended, 3)
    assert description.sentence_counts == (others, 0, 9)
    assert description.decoding.max_tokens == 55
