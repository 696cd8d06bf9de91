"""The pretrained family, on a tiny random base."""

import dataclasses
import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.special import log_softmax, softmax

from storyvae import Story, StoryModel
from storyvae.errors import UserError
from storyvae.inference import writer
from storyvae.inference.encoding import EncodedStory
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.sampler import write_stories
from storyvae.inference.scorer import forced_batch, score_stories
from storyvae.inference.token_sampler import TokenSampler
from storyvae.models.batch import PackedShape, StoryBatch, decoder_inputs
from storyvae.models.loss import loss_sums
from storyvae.models.parts.latent import LatentInput
from storyvae.models.registry import build
from storyvae.models.transformer.base import open_base
from storyvae.models.transformer.kv_cache import KeysAndValues
from storyvae.models.transformer.legacy import LegacySpec
from storyvae.models.transformer.sequence import Fields
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.nn.dropout import Dropout
from storyvae.runtime import devices
from storyvae.spec.decoding import Decoding
from storyvae.spec.execution import Execution
from storyvae.storage.model_folder import Description, SavedModel
from storyvae.types import EOS, PAD, UNK
from tests import llama_base
from tests.helpers import FAST, PLAIN, assert_trees_close, random_params

STORY = Story(title="The dog", sentences=("Tom had a dog.", "It ran.", "He was sad!"))


@functools.cache
def loaded(base, **switches):
    tokenizer = open_base(base).tokenizer
    fields = {"latent_size": 3, "plan": True, "cache_size": 5} | switches
    kind = functools.partial(LegacySpec, bag_size=9) if "residual_latent" in fields else None
    spec = (kind or TransformerSpec)(
        len(tokenizer.tokens), base, 2, prior_size=7, cache_hidden_size=4, **fields
    )
    decoding = Decoding(temperature=1, plan_temperature=1, max_tokens=11)
    return LoadedModel(Description(spec, tokenizer, 3, decoding), random_params(spec, 0.1), PLAIN)


def params_of(model):
    return model.placed(PLAIN).params


def with_eos_bias(model, bias):
    base = params_of(model)["base"]
    return {"base": base | {"bias": base["bias"].at[EOS].set(bias)}}


def control_of(base):
    return loaded(base, latent_size=0, plan=False, cache_size=0)


def test_without_its_adapter_the_control_is_the_base_reading_a_sentence_a_line(base):
    own = control_of(base)
    blank = jax.tree.map(np.zeros_like, random_params(own.description.spec))
    score = StoryModel(LoadedModel(own.description, blank, PLAIN)).score(STORY)

    base_ids = open_base(base).tokenizer.base_ids
    ids, expected = [0, *base_ids("Title: The dog")], []
    (newline,), tokens = base_ids("\n"), open_base(base).tokenizer.tokens[4:]
    allowed = [i for i, x in enumerate(tokens) if x and min(x) >= " "] + [newline]
    for sentence in STORY.sentences:
        targets = [*base_ids(f" {sentence}"), newline]
        ids += [newline, *base_ids(":"), *targets[:-1]]
        each = log_softmax(llama_base.logits(ids)[-len(targets) :, allowed], 1)
        expected.append(sum(row[allowed.index(x)] for row, x in zip(each, targets, strict=True)))
    np.testing.assert_allclose(score.log_likelihood, expected, rtol=1e-4)


def with_z_in_the_inputs(base):
    return loaded(base, residual_latent=False)


def with_a_residual_z(base):
    return loaded(base, residual_latent=True)


def with_a_wide_z(base):
    return loaded(base, latent_size=9)


@pytest.mark.parametrize(
    "loaded_for", [with_a_wide_z, with_a_residual_z, with_z_in_the_inputs, control_of]
)
def test_cached_steps_equal_teacher_forcing_with_an_ending_given(base, loaded_for):
    own = loaded_for(base)
    model = build(own.description.spec, dataclasses.replace(PLAIN, kv_block=4))
    params, encode = params_of(own), own.encode
    stories = [encode(STORY), encode(Story(title="A", sentences=STORY.sentences[::-1]))]
    batch = forced_batch(own.description, stories, 2)
    noise = np.random.default_rng(0).normal(size=(2, 3, model.spec.latent_size)).astype("f4")

    @jax.jit
    def both(params, batch):
        def bound():
            return model.bind({"params": params})

        body = batch._replace(lines=batch.lines.at[:, 2].set(0), plan=batch.plan.at[:, 2].set(0))
        forced = bound()._force(Fields(body, batch.lines[:, 2], jnp.full(2, 3)), noise, jnp.ones(2))
        z = forced.latent.posterior.sample(noise) if forced.latent else noise

        def sentence(story, i):
            state, context = bound().begin_sentence(
                story, i, LatentInput(noise[:, 0], None, jnp.asarray(z)[:, i])
            )
            start, context = jnp.full((2, 1), EOS), context._replace(variance=jnp.ones(2))
            keyword = jnp.concatenate([start, batch.plan[:, i]], 1) * model.spec.plan
            tokens = jnp.concatenate([keyword, decoder_inputs(batch.lines[:, i])], 1)
            state, logits = lax.scan(lambda s, x: bound().step(s, x, context), state, tokens.T)
            prior = bound().begin_sentence(story, i, LatentInput(0 * noise[:, 0], None))[1].z
            return bound().end_sentence(story, i, batch.lines[:, i], state), (logits, prior)

        _, (logits, priors) = lax.scan(sentence, bound().begin_story(batch, 36), jnp.arange(2))
        return forced, logits.transpose(2, 0, 1, 3), priors.swapaxes(0, 1)

    forced, logits, priors = jax.device_get(both(params, batch))
    parts = zip(
        (forced.plan, forced.words),
        (forced.targets.plan, forced.targets.lines),
        np.split(logits, [7], 2),
        strict=True,
    )
    for features, targets, stepped in parts:
        if features:
            states = features.states[features.places[:, :2]]
            expected = states @ features.layer.table.T + features.layer.bias
            mask = targets[:, :2] > 0
            np.testing.assert_allclose(stepped[mask], expected[mask], atol=1e-3)
    if forced.latent and loaded_for is not with_a_residual_z:  # That one holds an offset.
        np.testing.assert_allclose(priors, forced.latent.prior.mean[:, :2], atol=1e-4)


def test_every_weight_learns_and_the_frozen_softmax_gives_the_plain_gradient(base):
    own = loaded(base)
    spec = own.description.spec
    frozen = jax.device_put(spec.frozen_params("float32"))
    batch = forced_batch(own.description, [own.encode(STORY)], 2)

    def gradient(execution):
        def loss(params):
            model, noise = build(spec, execution), np.ones((2, 3, 3), "f4")
            return loss_sums(model, params | frozen, batch, noise, free_bits=1e4).total(1, 1)

        return jax.jit(jax.grad(loss))(random_params(spec, 0.1))

    fast, plain = (
        gradient(dataclasses.replace(FAST, block_rows=0, softmax_words=200)),
        gradient(PLAIN),
    )
    for (path, a), b in zip(jax.tree.leaves_with_path(fast), jax.tree.leaves(plain), strict=True):
        is_unused = path[0].key == "reranker"  # The prior learns, though all of the KL is free.
        assert is_unused or 0 <= np.linalg.norm(a - b) < 1e-2 * np.linalg.norm(b), path


def test_a_merged_adapter_scores_as_one_beside_the_base_does(base):
    merged = loaded(base)
    spec = merged.description.spec
    apart = random_params(spec, 0.1) | spec.frozen_params("float32")
    scores = (
        StoryModel(x).score(STORY).log_likelihood
        for x in (merged, LoadedModel(merged.description, apart, PLAIN))
    )
    assert "lora" not in params_of(merged)
    np.testing.assert_allclose(*scores, rtol=1e-4)


def test_a_batch_whose_rows_take_turns_writes_what_one_row_does(base):
    own = loaded(base)
    brief = params_of(own) | with_eos_bias(own, 8)
    fast = dataclasses.replace(PLAIN, kv_block=4, decoder_rows=16)
    titles = ["A", "The dog had a very long day"] * 20
    stories = StoryModel(LoadedModel(own.description, brief, fast)).generate_many(titles)
    alone = StoryModel(LoadedModel(own.description, brief, PLAIN))
    assert stories == alone.generate_many(titles, batch_size=1)
    assert len({len(story.sentences[0]) for story in stories}) > 5


def test_a_bfloat16_cache_attends_as_plain_attention_does_to_the_rounded_tokens():
    rng, execution = np.random.default_rng(0), Execution("bfloat16", kv_block=4)
    keys, values = rng.normal(size=(2, 7, 2, 3, 8)).astype(jnp.bfloat16).astype("f4")
    queries, last = rng.normal(size=(2, 3, 5, 8)).astype("f4"), np.array([6, 2])
    cache = KeysAndValues.empty((2, 2, 3, 30, 8), execution)
    for t in range(7):
        cache = cache.with_tokens(1, (keys[t], values[t]), np.full(2, t), None, execution)
    read = cache.attend(1, queries.reshape(2, 15, 8), last, None).reshape(queries.shape)
    for row, found in enumerate(read):
        k, v = (x[: last[row] + 1, row].swapaxes(0, 1) for x in (keys, values))
        np.testing.assert_allclose(found, softmax(queries[row] @ k.mT / 8**0.5, -1) @ v, atol=1e-5)


def test_a_packed_storys_loss_and_gradient_are_its_own(base):
    own = loaded(base)
    spec, other = own.description.spec, Story(title="A long day", sentences=("It rained.",))
    stories, frozen = [*map(own.encode, (other, STORY))], spec.frozen_params("float32")
    noise = np.random.default_rng(0).normal(size=(2, 3, 3)).astype("f4")

    @jax.jit
    @jax.value_and_grad
    def loss(params, frozen, batch, noise):
        return loss_sums(build(spec, PLAIN), params | frozen, batch, noise).total(1, 1)

    def of(some, noise):
        batch = forced_batch(own.description, some, 2)._replace(packed=PackedShape(96, 64))
        return loss(random_params(spec, 0.1), frozen, batch, noise)

    apart = jax.tree.map(np.add, of(stories[:1], noise), of(stories[1:], noise[::-1]))
    assert_trees_close(of(stories, noise), apart, rtol=1e-3, atol=1e-2)


def test_the_sampler_returns_the_scorers_log_probabilities(base):
    own = loaded(base, latent_size=0)
    sampler = TokenSampler.of(
        own.description.decoding.changed(best_of=2), own.description.tokenizer
    )
    title = own.encode.title("The dog")
    prompt = writer.Prompt(EncodedStory(title, [[]] * 3, []), 0, 0, 0)
    asked = writer.as_prompts(own.description, [prompt], sampler, 1)
    samples = jax.tree.map(devices.join, own.placed(PLAIN).run(write_stories, sampler, asked))
    drafts = [
        EncodedStory(title, *([x[x != PAD].tolist() for x in part] for part in pair))
        for pair in zip(samples.lines, samples.plan, strict=True)
    ]
    assert drafts[0] != drafts[1]
    expected = [x.words[0] for x in score_stories(own, drafts)]
    np.testing.assert_allclose(samples.word_scores, expected, rtol=1e-4)


def test_int8_is_the_default_for_writing_on_a_cpu_and_scores_nearly_as_float32(base):
    own = loaded(base)
    saved = SavedModel(own.description, random_params(own.description.spec, 0.1), {})
    default, int8 = LoadedModel.of(saved), LoadedModel.of(saved, "int8")
    assert (default.writing.int8, default.scoring.int8) == (True, False)
    exact, rounded = (next(score_stories(x, [own.encode(STORY)], 0)).bound for x in (own, int8))
    assert 0 < abs(rounded / exact - 1).max() < 0.02


def test_a_story_that_outgrows_the_positions_is_refused(base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "base")
    config = llama_base.CONFIG | {"max_position_embeddings": 40}
    (copy / "config.json").write_text(json.dumps(config))
    model = StoryModel(control_of(str(copy)))
    with pytest.raises(UserError, match="40 positions ran out after 2 of 3 sentences"):
        model.generate("A", min_tokens=11)
    assert len(model.generate("A", min_tokens=11, sentences=2).sentences) == 2


def test_training_drops_each_field_at_its_rate():
    lines = np.tile([[7, 3], [8, 3]], (4000, 1, 1))
    stories = StoryBatch(lines[:, 0], lines, lines[..., :1])
    dropout = Dropout(jax.random.split(jax.random.key(0), 4000), 0, 0)
    (title, body, plan, *_), ending, counts = jax.jit(
        lambda: Fields.of(stories).dropped(dropout, takes_ending=True)
    )()
    found = title[:, 0] == UNK, plan[:, 0, 0] == 0, ending[:, 0] == 8
    np.testing.assert_allclose(np.mean(found, 1), [0.1, 0.35, 0.2], atol=0.025)
    assert (body[:, 1] + ending == lines[:, 1]).all()
    assert (counts == 2).all()


def test_what_is_given_is_kept_and_the_rest_is_written(base):
    model = StoryModel(loaded(base))
    given = {"opening": "Zofia woke.", "keywords": ["sad"], "ending": "It was a café."}
    story = model.generate("Xyzzy", **given)
    assert (story.sentences[::2], story.plan[1]) == (("Zofia woke.", "It was a café."), "sad")
    assert (
        model.generate("Xyzzy", **given | {"ending": "He left."}).sentences[1] != story.sentences[1]
    )
    written = model.generate("Xyzzy")
    assert len(written.sentences) == len(set(written.plan)) == 3
    assert all(word.isalpha() for word in written.plan)
    assert model.generate_many(["Xyzzy", "A much longer title"])[0] == written
    with pytest.raises(UserError, match="need 4 sentences"):
        model.generate("A", opening="One. Two.", ending="Four.")
    with pytest.raises(UserError, match="no cache or gate"):
        model.trace("A")
    with pytest.raises(UserError, match="does not know the keyword"):
        model.generate("A", keywords=["qzqzqzqzqzqzqz"])


def test_an_open_ended_story_ends_by_itself_but_not_before_its_last_keyword(base):
    own = loaded(base, open_ended=True, latent_size=0, cache_size=0)
    eager = params_of(own) | with_eos_bias(own, 99)
    model = StoryModel(LoadedModel(own.description, eager, PLAIN))
    assert len(model.generate("A").sentences) == 1
    assert model.generate("A", keywords=",,dog").plan[2] == "dog"


def test_without_its_plan_a_model_writes_as_one_that_has_none(base):
    own = loaded(base, latent_size=0, cache_size=0)
    control = LoadedModel(control_of(base).description, params_of(own), PLAIN)
    story = StoryModel(own).generate("A", opening="It ran.", plan=False)
    assert story == StoryModel(control).generate("A", opening="It ran.")
    with pytest.raises(UserError, match="leave plan on"):
        StoryModel(own).generate("A", keywords="dog", plan=False)


def test_a_run_trains_resumes_exports_and_notices_another_base(cli, refused, base, tmp_path):
    base, run, export = (
        shutil.copytree(base, tmp_path / "base"),
        tmp_path / "run",
        tmp_path / "export",
    )
    (tmp_path / "own.csv").write_text("title,story\nKite,Zed had a kite. It flew.\n")
    cli(
        "prepare",
        *(f"--{x}={tmp_path / 'own.csv'}" for x in ("train", "valid")),
        f"--out={tmp_path / 'data'}",
    )
    fields = f"model.base={base}", "train.learning_rate=0.03", "model.latent_size=2"
    flags = (
        "train",
        "--config=transformer_cvae,tiny",
        *(f"--config.{x}" for x in fields),
        "--noshow_samples",
    )
    flags += f"--data={tmp_path / 'data'}", f"--workdir={run}"
    cli(*flags, "--config.train.steps=20")
    assert "Resuming from step 20" in cli(*flags, "--config.train.steps=150")
    cli("export", f"--model={run}", f"--out={export}")
    assert {path.name for path in export.iterdir()} == {"README.md", "model.json", "weights.npz"}
    assert not any(name.startswith("base") for name in np.load(export / "weights.npz"))
    out = cli(
        "generate",
        f"--model={export}",
        f"--base={base}",
        "--title=Kite",
        "--decoding=paper",
        "--beam_size=2",
        "--best_of=2",
        "--latent_temperature=0",
    )
    assert out.endswith("\nZed had a kite. It flew.\n")

    references = f"--references={tmp_path / 'own.csv'}"
    scores = json.loads(
        cli("evaluate", f"--model={export}", f"--base={base}", references, "--json")
    )
    assert scores["text_perplexity"] < 2 < scores["perplexity_bound"] + 1
    assert scores["text_perplexity"] != scores["perplexity_bound"]
    assert "perplexity" not in scores
    assert "z:1-draws" in scores["signature"]

    writing = "generate", f"--model={export}", "--title=Kite"
    assert "name its folder with --base" in refused(*writing)
    (base / "config.json").write_text(json.dumps(llama_base.CONFIG | {"rope_theta": 9.0}))
    assert "its config.json changed" in refused(*writing, f"--base={base}")
    shard = base / "model-0.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    assert "its weights or tokenizer changed" in refused(*writing, f"--base={base}")
    assert "not the base that" in refused(*flags)
