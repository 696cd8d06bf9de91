"""Likelihoods, latents and traces, against the NumPy reference."""

import collections
import dataclasses
import functools
import math

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from storyvae import Story, StoryModel, UserError
from storyvae.inference.encoding import EncodedStory
from storyvae.inference.generation import Generation, rows_of
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.sampler import Prompts, latent_input
from storyvae.inference.scorer import score_stories
from storyvae.models.loss import loss_sums
from storyvae.models.registry import build
from storyvae.spec.decoding import Decoding, Request
from storyvae.storage.model_folder import Description
from tests import reference
from tests.helpers import (
    CONV,
    PLAIN,
    PRESETS,
    SPEC,
    TOKENIZER,
    WORDS,
    batch,
    in_float64,
    random_params,
    random_stories,
)

DECODING = Decoding(max_tokens=6, min_tokens=2)
STORY = Story(title="w6 w7", sentences=("w8 the w9", "w10 w11 w12 w13", "a w14", "w15 w16 w6"))
IDS = [WORDS.encode(text.split()) for text in (STORY.title, *STORY.sentences)]


def parts(spec, sentences=4):
    return Description(spec, TOKENIZER, sentences, DECODING), random_params(spec)


def model_of(spec):
    return StoryModel(LoadedModel(*parts(spec), PLAIN))


def scorer_of(spec, params=None):
    description, own = parts(spec)
    return functools.partial(score_stories, LoadedModel(description, params or own, PLAIN))


def follow(spec, story, noise, plan=(), from_prior=False):
    seen, params = collections.defaultdict(list), in_float64(random_params(spec))
    sums, logits = reference.score_story(params, spec, story, noise, plan, from_prior, seen)
    return sums, logits, seen


@pytest.mark.parametrize("preset", ["cvae_cache", "plan_cvae", "plan_and_write", "plan_cache_cvae"])
def test_scores_of_ragged_stories_are_the_references(preset):
    spec, stories = PRESETS[preset], random_stories(0, [5, 2, 4])
    plans = [list(range(7, 6 + len(story))) if spec.planner else [] for story in stories]
    encoded = [
        EncodedStory(s[0], s[1:], [[x] for x in plan])
        for s, plan in zip(stories, plans, strict=True)
    ]
    for story, plan, scored in zip(stories, plans, scorer_of(spec)(encoded), strict=True):
        (words, kl, _, planning), logits, _ = follow(spec, story, scored.noise[0], plan)
        each = [
            sum(reference.log_softmax(x)[word] for x, word in zip(own, line, strict=True))
            for own, line in zip(logits, story[1:], strict=True)
        ]
        np.testing.assert_allclose(scored.words[0], each, rtol=1e-4)
        assert scored.bound.sum() == pytest.approx(-words - kl - planning, rel=1e-4)
        assert scored.tokens.tolist() == [len(line) for line in story[1:]]


def test_z_from_the_prior_is_the_references():
    encoded = [EncodedStory(IDS[0], IDS[1:], [])]
    (usual,), (other,) = (scorer_of(SPEC)(encoded, at_prior=x) for x in (False, True))
    (words, *_), _, _ = follow(SPEC, IDS, usual.noise[0], from_prior=True)
    assert other.words.sum() == pytest.approx(-words, rel=1e-4)


def test_an_open_ended_story_is_scored_as_training_scores_it():
    spec = dataclasses.replace(CONV, open_ended=True)
    forced = batch([IDS], spec), np.zeros((1, 1, 0))
    sums = jax.jit(loss_sums, static_argnums=0)(build(spec, PLAIN), random_params(spec), *forced)
    score = model_of(spec).score(STORY)
    assert score.tokens.tolist() == [4, 5, 3, 4, 1]
    assert score.perplexity == pytest.approx(np.exp(sums.reconstruction / sums.tokens), rel=1e-4)


def test_importance_weighting_agrees_with_exact_integration():
    spec, story = dataclasses.replace(SPEC, latent_size=1), IDS[:3]
    params = random_params(spec)
    params["start"]["kernel"][0] *= 3  # So that z matters.
    for head, offset in (("recognition", (0.7, 1.2)), ("prior", (0, 0))):
        params[head]["out"]["kernel"] *= 0.1
        params[head]["out"]["bias"][:] = offset

    grid = np.linspace(-6, 6, 121)  # In the prior's own units.
    densities = []
    for u in grid:
        _, logits = reference.score_story(
            in_float64(params), spec, story, np.full((2, 1), u), from_prior=True
        )
        pairs = zip(logits, story[1:], strict=True)
        own = [sum(reference.log_softmax(x)[w] for x, w in zip(*p, strict=True)) for p in pairs]
        densities.append(own + stats.norm.logpdf(u))
    exact = logsumexp(densities, 0) + np.log(grid[1] - grid[0])

    (scored,) = scorer_of(spec, params)([EncodedStory(story[0], story[1:], [])], draws=1000)
    np.testing.assert_allclose(scored.weighted, exact, atol=0.1)
    assert (scored.bound < exact - 0.3).all()


def test_encode_and_prior_are_the_references():
    model = model_of(SPEC)
    q, p = model.encode(STORY), model.prior(STORY)
    (_, kl, *_), _, seen = follow(SPEC, IDS, np.zeros((4, 3)))
    found = np.stack([q.mean, q.std, p.mean, p.std], 1)
    np.testing.assert_allclose(found, seen["gaussians"], rtol=1e-3, atol=1e-4)
    assert q.kl(p).sum() == pytest.approx(kl, rel=1e-4)
    assert model.score(STORY).kl.sum() == pytest.approx(kl, rel=1e-4)


def test_a_trace_is_the_references_and_its_latents_decode_to_its_story():
    model = model_of(SPEC)
    trace = model.trace(STORY.title, seed=3, latent_temperature=0.5)
    assert trace.story == model.generate(STORY.title, seed=3, latent_temperature=0.5)
    story = [IDS[0], *(WORDS.encode(s.words[:-1]) for s in trace.sentences)]
    prompts = Prompts(np.array([IDS[0]]), np.array([[3, 0, 0]]), None, None)
    noise = np.concatenate([latent_input(prompts, i, 3, 0.5).noise for i in range(4)])
    _, _, seen = follow(SPEC, story, noise, from_prior=True)
    for i, sentence in enumerate(trace.sentences, 1):
        assert sentence.source == tuple(WORDS.words[w] for w in story[i - 1])
        assert (
            sentence.cache
            == tuple(w for s in trace.sentences[: max(i - 2, 0)] for w in s.words[:-1])[-7:]
        )
        for name in ("attention", "cache_attention", "gate") if i > 2 else ("attention",):
            np.testing.assert_allclose(getattr(sentence, name), seen[name, i], atol=1e-4)
    assert (trace.sentences[1].gate == 1).all()

    z = [mean + std * n for (_, _, mean, std), n in zip(seen["gaussians"], noise, strict=True)]
    assert (
        model.decode(STORY.title, z, seed=9)
        == trace.story
        != model.decode(STORY.title, np.negative(z))
    )
    assert model.decode(STORY.title, z[:2]).sentences == trace.story.sentences[:2]


def test_moves_are_decodes_of_the_right_latents():
    model = model_of(SPEC)
    other = Story(title="w20", sentences=STORY.sentences[::-1])
    a, b = model.encode(STORY).mean, model.encode(other).mean
    assert model.interpolate(STORY, other, 0.25) == model.decode("w6 w7", 0.75 * a + 0.25 * b)
    assert model.interpolate(STORY, other, 1) == model.decode("w20", b)
    way = model.direction(["w8 w9", "w10"], ["w11"])
    means = [model.encode(text).mean[0] for text in ("w8 w9", "w10", "w11")]
    difference = (means[0] + means[1]) / 2 - means[2]
    length = 2.5 * np.mean([math.dist(x, model.prior("w8").mean[0]) for x in means])
    np.testing.assert_allclose(way, difference * length / math.hypot(*difference), atol=1e-5)
    assert (
        model.move(STORY, way, 9, temperature=0)
        == model.decode("w6 w7", a + 9 * way)
        != model.decode("w6 w7", a)
    )


def test_redraw_keeps_the_other_sentences_as_they_were_typed():
    story = Story(title="w6", sentences=("Unknown  words!", *STORY.sentences[1:]))
    drawn = [model_of(SPEC).redraw(story, -2, seed=seed, temperature=1) for seed in range(3)]
    assert {(*s.sentences[:2], s.sentences[3]) for s in drawn} == {
        (*story.sentences[:2], story.sentences[3])
    }
    assert len({s.sentences[2] for s in drawn}) == 3
    written = model_of(SPEC).generate("w6", temperature=1)
    assert model_of(SPEC).redraw(written, 0, temperature=1) != written


def test_an_edited_plan_is_followed_from_its_first_change():
    model = model_of(PRESETS["plan_cvae"])
    story = dataclasses.replace(STORY, plan=("w8", "w10", "w14", "w15"))
    assert model.rewrite(story, story.plan) == story
    edited = model.rewrite(story, ["w8", "w22", "", "w15"], seed=1)
    assert (edited.sentences[0], edited.plan[:2], edited.plan[3]) == (
        "w8 the w9",
        ("w8", "w22"),
        "w15",
    )
    assert len(set(edited.plan)) == 4
    assert edited.sentences[1] != story.sentences[1]
    z = model.encode(story).mean
    assert model.decode(story.title, z).plan == model.generate(story.title).plan
    moved = model.move(story, z, 1, temperature=0)
    assert model.decode(story.title, 2 * z, keywords=story.plan) == moved
    with pytest.raises(UserError, match="2 keywords for 4 sentences"):
        model.rewrite(story, "w8,w9")


def test_interactive_calls_do_not_recompile():
    model, compiled = model_of(SPEC), []

    def explore(story, seed, spread):
        z = model.encode(story).sample(seed)
        model.decode(story.title, z, seed=seed, max_tokens=6, min_tokens=1 + seed)
        model.redraw(story, seed, latent_temperature=spread)
        model.move(story, model.direction([story], ["w9"]), spread)
        model.interpolate(story, story, spread), model.score(story, draws=1 + seed)
        model.trace(story.title, seed=seed, latent_temperature=spread)

    def listen(event, *_, **__):
        compiled.append(event)

    explore(STORY, 0, 1)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        explore(Story(title="w9 w9 w9", sentences=("w7", "w8 w8")), 1, 0.3)
        assert compiled == []
        jax.jit(lambda x: x + 1)(0)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("spec", "call", "message"),
    [
        (SPEC, lambda m: m.decode("w6", np.zeros(3)), r"give \(sentences, 3\)"),
        (SPEC, lambda m: m.decode("w6", np.full((1, 3), np.nan)), "not finite"),
        (SPEC, lambda m: m.redraw(STORY, 4), "no sentence 4"),
        (SPEC, lambda m: m.interpolate(STORY, "w6"), "4 and 1 sentences"),
        (SPEC, lambda m: m.direction("w6", ["w7"]), "two lists"),
        (SPEC, lambda m: m.move(STORY, np.zeros(4)), "direction has the shape"),
        (SPEC, lambda m: m.encode(""), "0 sentences"),
        (SPEC, lambda m: m.score("w6 " * 200), "sentence 1 is over the limit"),
        (SPEC, lambda m: m.rewrite(STORY, ["w6"] * 4), "no planner"),
        (PRESETS["as2s"], lambda m: m.encode(STORY), "no latent"),
        (CONV, lambda m: m.trace("w6"), "no cache or gate"),
        (CONV, lambda m: m.score("w6 " * 40), "41 of this model's 36 positions"),
    ],
)
def test_misuse_is_named(spec, call, message):
    with pytest.raises(UserError, match=message):
        call(model_of(spec))


def test_a_story_in_a_notebook_is_text():
    shown = Story(title="<i>", sentences=("a < b & <img>",), plan=("<u>",))._repr_html_()
    assert all(text in shown for text in ("&lt;i&gt;", "a &lt; b &amp; &lt;img&gt;", "&lt;u&gt;"))


def test_best_of_keeps_the_draft_whose_tokens_are_likeliest_and_repeat_least():
    """With no latent and no plan, `score` is exact."""
    generator = LoadedModel(*parts(PRESETS["s2s"]), PLAIN)
    model, titles = StoryModel(generator), ["w6 w7", "w9", "w12 w8"]
    drafts = model.generate_many(titles, samples=6, temperature=1, batch_size=6)

    def merit(story):
        counts = collections.Counter(story.story.lower().split())
        repeats = sum(n - 1 for n in counts.values())
        return (model.score(story).log_likelihood.sum() - repeats) / counts.total()

    best = [max(drafts[i : i + 3], key=merit) for i in range(0, 18, 3)]
    expected = [dataclasses.replace(story, sample=i % 2) for i, story in enumerate(best)]
    assert (
        model.generate_many(titles, samples=2, best_of=3, temperature=1, batch_size=5) == expected
    )
    assert len({story.sample % 3 for story in best}) > 1
    request = Request(DECODING.changed(temperature=1, best_of=3), samples=2, batch_size=6)
    resumed = Generation(generator, request).batches(rows_of(titles), 3, skip=3)
    assert [story for batch in resumed for story in batch] == expected[3:]


def test_each_title_has_its_own_noise():
    a, b, again = (np.array([[x, 3, 0]]) for x in (7, 8, 7))
    wider, indices = np.pad(again, ((0, 0), (0, 9))), np.array([[5, 0, 0]])
    a, b, again = (
        latent_input(Prompts(x, indices, None, None), 0, 3, 1).noise for x in (a, b, wider)
    )
    assert a.tolist() == again.tolist() != b.tolist()


def test_a_story_draws_its_length_from_the_training_stories_that_have_room():
    description, params = parts(SPEC)
    description = description._replace(sentence_counts=(0, 30, 0, 10))
    model = StoryModel(LoadedModel(description, params, PLAIN))
    lengths = [len(x.sentences) for x in model.generate_many(["w6"], samples=200)]
    assert set(lengths) == {2, 4}
    assert lengths.count(2) == pytest.approx(150, abs=20)
    ended = model.generate_many(["w6"], samples=200, opening="W7.", ending="W8.")
    assert {(len(x.sentences), x.sentences[-1]) for x in ended} == {(4, "W8.")}


def test_a_sentence_that_reaches_the_models_limit_is_named(caplog):
    model_of(SPEC).generate("w6", min_tokens=6)
    assert "stopped at max_tokens, which is 6" in caplog.text
