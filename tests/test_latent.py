"""The pretrained CVAE's latent and its reranker, on a tiny random base."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from launch import reranker
from storyvae import Story, StoryModel
from storyvae.inference import writer
from storyvae.inference.generation import Generation, rows_of
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.scorer import score_stories
from storyvae.models.parts.latent import LatentInput
from storyvae.models.transformer.latent import SentenceLatent, training_variances
from storyvae.models.transformer.token_vectors import principal_components
from storyvae.nn.dropout import Dropout
from storyvae.spec.decoding import Request
from storyvae.storage.model_folder import SavedModel
from storyvae.training.start import with_weights_of
from tests import llama_base
from tests.helpers import PLAIN, assert_trees_close, in_float64, random_params
from tests.test_transformer import STORY, control_of, loaded, params_of, with_a_residual_z


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def turned(x, place):
    """Of 8 dimensions, the last 4 are two complex numbers."""
    pairs = (x[4:6] + 1j * x[6:]) * np.exp(1j * place * np.array([1, 0.5]))
    return np.concatenate([x[:4], pairs.real, pairs.imag])


def test_the_bound_is_the_references(base):
    """Token by token in NumPy, from the base's own states, with no adapter."""
    own = loaded(base, latent_size=8, plan=False, cache_size=0)
    params = jax.tree.map(np.zeros_like, drawn := random_params(own.description.spec, 0.1))
    model, story = (
        LoadedModel(own.description, params | {"z": drawn["z"]}, PLAIN),
        own.encode(STORY),
    )
    (scored,), tables = (
        score_stories(model, [story]),
        in_float64(params_of(model)["base"] | {"layers": {}}),
    )
    w, base_ids = in_float64(drawn["z"]), own.description.tokenizer.base_ids

    def dense(layer, *inputs):
        return np.concatenate(inputs) @ layer["kernel"] + layer["bias"]

    ids, starts, middles = [0, *base_ids("Title: The dog")], [], []
    for line in story.lines:
        starts.append(len(ids))
        ids += [*base_ids("\n"), *base_ids(":"), *(x - 4 for x in line[:-1])]
    llama_base.states(ids, lambda x: middles.append(x) or x)
    scales = np.float64(llama_base.tensors()["model.layers.1.input_layernorm.weight"])
    read = 8 * unit(middles[0] * scales)
    vectors = unit((tables["output"] - tables["centre"]) @ tables["components"])

    rests, kls = {}, []
    for line, start, noise in zip(story.lines, starts, scored.noise[0], strict=True):
        features = [
            turned(
                2.2**0.5 * unit(vectors[x] + dense(w["from_states"], read[start + 2 + t]) / 16), t
            )
            for t, x in enumerate(line[:-1])
        ]
        c = np.concatenate([read[start - 1], 8 * unit(read[:start].sum(0))]) / 2**0.5
        prior = dense(w["prior"]["out"], np.tanh(dense(w["prior"]["hidden"], c)))
        spread = (1 + (sum(features) - prior[:8]) ** 2) / np.exp(prior[8:])
        kls.append((spread - 1 + prior[8:]).sum() / 2)
        rests[start] = sum(features) + noise
        rests |= {start + 1 + t: turned(sum(features[t:]) + noise, -t) for t in range(len(line))}

    trust = 22 / (22 + 8)
    levels, middle = 8 * np.array([trust, trust**0.5]), middles[0].copy()
    for i, rest in rests.items():
        size = np.sqrt((middle[i] ** 2).mean())
        middle[i] += size * dense(w["to_layers"], trust * rest * 8 / 22**0.5, levels)
    states, expected = llama_base.states(ids, lambda _: middle), -np.array(kls)
    for k, (line, start) in enumerate(zip(story.lines, starts, strict=True)):
        for i, token in enumerate(line, start + 1):
            gains = np.exp(10 * w["gains"] + dense(w["gate"], 8 * unit(states[i]), levels))
            state = states[i] + gains * rests[i] / 1.25 @ tables["components"].T
            state += dense(w["to_output"], trust * rests[i] * 8 / 22**0.5, levels)
            expected[k] += log_softmax(state @ tables["output"].T + tables["bias"])[token]
    np.testing.assert_allclose(scored.kl, kls, rtol=1e-4)
    np.testing.assert_allclose(scored.bound, expected, rtol=1e-3)


def test_token_vectors_are_whitened():
    table = np.random.default_rng(0).normal(size=(400, 200)) * np.linspace(1, 9, 200) + 5
    found = principal_components(table, 128)
    coordinates = (table[4:] - found["centre"]) @ found["components"]
    np.testing.assert_allclose(np.cov(coordinates.T, bias=True), np.eye(128) / 128, atol=1e-6)


def test_the_posterior_reads_order_and_context_but_nothing_later(base):
    def story(*sentences):
        return Story(title="A", sentences=sentences)

    first, swapped, later, elsewhere = StoryModel(loaded(base, latent_size=9)).encode(
        [
            story("It ran.", "a dog had Tom", "It ran."),
            story("It ran.", "a Tom had dog", "It ran."),
            story("It ran.", "a dog had Tom", "He was sad!"),
            story("He was sad!", "a dog had Tom", "It ran."),
        ]
    )
    np.testing.assert_allclose(first.mean[:2], later.mean[:2], atol=1e-5)
    assert abs(first.mean[1] - swapped.mean[1]).max() > 0.5
    assert abs(first.mean[1] - elsewhere.mean[1]).max() > 0.01


def test_a_z_is_read_at_the_variance_that_suits_it():
    """In turn: the prior's mean, a draw, a shifted mean, and given ones ever further out."""
    latent, c = SentenceLatent(100, "gaussian", 4, 6), np.zeros((6, 12))
    noise, shift, given = *np.zeros((2, 6, 100)), np.full((6, 100), np.nan)
    noise[1], shift[2], given[3:] = 1, 1, np.array([[0.4], [0.7], [9]])
    asked = LatentInput(noise, None, given, shift)
    (_, variances), _ = latent.init_with_output(jax.random.key(0), c, asked, method="draw")
    np.testing.assert_allclose(variances, [np.inf, 1, 1, 1 / 16, 1.5 * (0.49 - 0.44), 1], rtol=1e-4)


def test_training_draws_every_variance_that_is_used():
    found = np.array(training_variances(Dropout(jax.random.split(jax.random.key(0), 4000), 0, 0)))
    shares = np.mean([found == np.inf, found == 1, found < 1 / 16], 1)
    np.testing.assert_allclose(shares, [0.55, 0.15, 0.3 / 5], atol=0.025)


def test_the_latent_methods_work(base):
    model = StoryModel(loaded(base))
    z = model.encode(STORY).mean
    assert z.shape == model.prior(STORY).mean.shape == (3, 3)
    assert model.decode(STORY.title, z, seed=1) != model.decode(STORY.title, z + 9, seed=1)
    assert len(model.decode(STORY.title, z[:2]).sentences) == 2
    assert model.move(STORY, np.ones(3), 1e-4).sentences == STORY.sentences
    assert model.redraw(STORY, 1, temperature=0).sentences[::2] == STORY.sentences[::2]


def test_at_a_latent_temperature_of_0_the_decoder_writes_as_one_with_no_latent(base):
    own = loaded(base, cache_size=0)
    description = loaded(base, latent_size=0, cache_size=0).description
    model, without = StoryModel(own), StoryModel(LoadedModel(description, params_of(own), PLAIN))
    assert model.generate("A", latent_temperature=0) == without.generate("A")
    assert model.generate("A", latent_temperature=9) != without.generate("A")
    control = StoryModel(LoadedModel(control_of(base).description, params_of(own), PLAIN))
    np.testing.assert_allclose(
        model.score(STORY).log_likelihood, control.score(STORY).log_likelihood, rtol=1e-4
    )


def test_a_model_that_need_not_plan_does_so_only_for_given_keywords(base):
    model, free = StoryModel(loaded(base)), {"always_plan": False}
    story = model.generate("A", **free)
    assert story.sentences == model.generate("A", plan=False).sentences
    assert story.sentences != model.generate("A").sentences
    assert model.generate("A", keywords="dog", **free) == model.generate("A", keywords="dog")
    gapped = Story(title="A", sentences=("Tom had a dog.", None))
    asked = [gapped, Story(title="A", sentences=gapped.sentences, plan=("", "sad"))]
    unplanned, planned = model.fill(asked, **free)
    assert unplanned != model.fill(gapped)
    assert unplanned.plan[0] == model.keywords("Tom had a dog.")[0]
    assert planned == model.fill(asked)[1]


def test_a_new_run_takes_the_adapter_of_a_model_with_an_old_latent(base):
    old, new = with_a_residual_z(base).description, loaded(base).description
    source, fresh = SavedModel(old, random_params(old.spec, 0.3), {}), random_params(new.spec, 0.1)
    taken = with_weights_of(source, fresh)
    assert_trees_close(taken["lora"], source.params["lora"])
    assert_trees_close(taken["z"], fresh["z"])


def test_a_reranker_keeps_the_draft_that_it_scores_highest(base):
    own = loaded(base)
    decoding, params = (
        own.description.decoding.changed(best_of=4),
        random_params(own.description.spec, 0.1),
    )
    asked = Generation(own, Request(decoding))
    prompt = asked.prompt(*rows_of(["The dog"]), 0, 0)
    (((_, drafts),),) = writer.drafts_of(own, [prompt], asked.sampler, 1)
    drafts = [x._replace(is_cut=False) for x in drafts]
    features = np.array([x.features() for x in drafts])
    assert features.shape == (4, len(params["reranker"]))
    for wanted, draft in zip(np.eye(4), drafts, strict=True):
        weights = np.linalg.lstsq(features, wanted)[0]
        assert writer.best_draft(own.description.tokenizer, prompt.story, drafts, weights) is draft


def test_the_rerankers_ridge_finds_what_tells_a_titles_drafts_apart():
    rng, titles = np.random.default_rng(0), np.arange(100).repeat(4)
    features, of_title = rng.normal(size=(400, 12)), rng.normal(size=100)[titles]
    features[:, 1] += 9 * of_title
    ratings = 2 * features[:, 0] + 9 * of_title + rng.normal(size=400) / 9
    weights = reranker.ridge(features, ratings, titles)
    assert weights[0] == pytest.approx(2, rel=0.35)
    assert abs(weights[1:]).max() < 0.1
