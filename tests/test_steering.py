"""Gaps, moves, moods and lists, and what the Python methods refuse."""

import dataclasses
import json
import math

import jax
import numpy as np
import pytest
from etils import epath
from scipy.special import softmax

import storyvae
from storyvae import Story, StoryModel, UserError
from storyvae.inference import writer
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.logit_bias import toward_keyword
from storyvae.inference.token_sampler import TokenSampler
from storyvae.spec.decoding import Decoding
from storyvae.storage.directions import Directions
from storyvae.storage.model_folder import SavedModel, export_model
from storyvae.text.keywords import Rake
from storyvae.text.tokenizers.words import WordTokenizer
from storyvae.text.vocabulary import SPECIALS, Vocabulary
from storyvae.types import EOS
from tests.helpers import PLAIN, PRESETS, SPEC
from tests.test_probing import STORY, model_of, parts

OTHER = Story(title="w20", sentences=STORY.sentences[::-1])


def test_counterfactual_words_follow_the_gumbel_max_model():
    """The reference draws plain Gumbel noise, and keeps the draws that write the old word."""
    tokenizer, count = WordTokenizer(Vocabulary([*SPECIALS, *"abcd"])), 4000
    sampler = TokenSampler.of(Decoding(temperature=0.5), tokenizer)
    old, new = np.array([[0.5, -0.4, 0.0, 0.3], [0.0, -0.6, 0.7, 0.2]])
    noise = np.random.default_rng(0).gumbel(size=(400_000, 4))
    kept = noise[(old / 0.5 + noise).argmax(1) == 1]
    expected = np.bincount((new / 0.5 + kept).argmax(1)) / len(kept)
    assert abs(expected - softmax(new / 0.5)).max() > 0.2

    logits = np.pad(np.tile([old, new], (count, 1)), ((0, 0), (4, 0)))
    keys, forced = jax.random.split(jax.random.key(0), 2 * count), np.tile([5, -1], count)
    words = sampler.counterfactual(logits, keys, forced, np.zeros(2 * count, bool))[1::2]
    np.testing.assert_allclose(np.bincount(words - 4, minlength=4) / count, expected, atol=0.025)


@pytest.mark.parametrize("preset", ["cvae_cache", "plan_cvae"])
def test_a_small_move_keeps_the_words_and_a_large_one_changes_the_sentence_it_is_for(preset):
    model, way = model_of(PRESETS[preset]), np.ones(3)
    stories = [STORY, OTHER] * 4
    assert [x.sentences for x in model.move(stories, way, 1e-4)] == [x.sentences for x in stories]
    moved = model.move(stories, way, 50, index=2)
    for x, y in zip(moved, stories, strict=True):
        assert (*x.sentences[:2], x.sentences[3]) == (*y.sentences[:2], y.sentences[3])
    typed = Story(title="w6", sentences=("Zorblax!", "W8  w9?", "They slept."))
    assert model.move(typed, way, 0.0, index=1) == model.move(typed, way, 0, temperature=0) == typed
    assert model.move(typed, way, 50, index=1, temperature=0).sentences[::2] == typed.sentences[::2]
    assert any(x.sentences[2] != y.sentences[2] for x, y in zip(moved, stories, strict=True))


def test_fill_keeps_the_draft_under_which_the_later_sentences_are_likeliest(monkeypatch):
    """With no latent and no plan, `score` is exact."""
    model = model_of(PRESETS["s2s"])
    seen, choose = [], writer.best_draft

    def spy(tokenizer, given, drafts, reranker):
        own = [tokenizer.decode(x.lines[1]) for x in drafts]
        seen.append([(STORY.sentences[0], text, *STORY.sentences[2:]) for text in own])
        return choose(tokenizer, given, [x._replace(is_cut=False) for x in drafts])

    monkeypatch.setattr(writer, "best_draft", spy)
    sentences = [STORY.sentences[0], None, *STORY.sentences[2:]]
    gapped = Story(title=STORY.title, sentences=sentences)
    assert model.fill(gapped, temperature=1).sentences[2:] == STORY.sentences[2:]
    drafts = [dataclasses.replace(STORY, sentences=texts) for texts in seen[0]]
    best = np.argmax([x.log_likelihood[2:].sum() for x in model.score(drafts)])
    assert len({*drafts}) == 4
    assert model.fill(gapped, temperature=1) == drafts[best]
    assert model.fill(sentences, title=STORY.title, temperature=1) == drafts[best]
    assert (
        model.fill(Story(title="", sentences=sentences), title=STORY.title, temperature=1)
        == drafts[best]
    )
    assert model.redraw(STORY, 1, best_of=4, temperature=1) == drafts[best]


def test_a_keyword_is_given_read_and_preferred():
    model = model_of(PRESETS["plan_cvae"])
    assert model.keywords(STORY) == ("w9", "w13", "w14", "w6")
    assert model.redraw(STORY, 1, keyword="w22").plan == ("w9", "w22", "w14", "w6")
    gapped = Story(title="w6", sentences=("w8", None, None), plan=("", "w22", ""))
    assert model.fill(gapped).plan[:2] == ("w8", "w22")
    assert model.fill(dataclasses.replace(gapped, plan=("", "w22"))).plan[1] == "w22"
    assert model.redraw(
        dataclasses.replace(STORY, plan=("w9", "w22", "w14", "w6")), 1
    ) == model.redraw(STORY, 1)
    with pytest.raises(UserError, match=r"keyword '.' is no word"):
        model.generate("w6", keywords=["$", "w22"])
    drafts = model.generate_many(["w6"], samples=64, keywords=["w22"], temperature=9, sentences=1)
    assert 0 < sum("w22" in x.sentences[0].lower() for x in drafts) < 32
    best = model.generate("w6", best_of=100, keywords=["w22"], temperature=9, sentences=1)
    assert "w22" in best.sentences[0].lower()


@pytest.mark.parametrize(
    ("line", "keyword", "favoured"),
    [
        ([], [7, 8], {}),
        ([5, 6], [7, 8], {7: 1.8}),
        ([5, 7], [7, 8], {8: 10}),
        ([7, 5], [7, 8], {7: 1.8}),
        ([7, 8, 5], [7, 8], {}),
        ([5, 7], [7, 0], {}),
        ([5], [0, 0], {}),
    ],
)
def test_a_keywords_next_token_is_favoured_until_it_is_written(line, keyword, favoured):
    arrays = np.array([keyword]), np.array([line + [0] * (5 - len(line))])
    (bonus,) = toward_keyword(jax.numpy.zeros((1, 9)), *arrays).tolist()
    assert {i: x for i, x in enumerate(bonus) if x} == pytest.approx(favoured)


def test_a_plan_holds_no_punctuation():
    words = Vocabulary([*SPECIALS, ".", "it", "was"])
    assert Rake(words).of_story([], [words.encode(["it", "was", "."])]) == [6]
    sampler = TokenSampler.of(Decoding(), WordTokenizer(words)).for_keywords()
    logits, plan = jax.numpy.array([[0, 0, 0, 0, 9.0, 1, 2]]), np.zeros((1, 1), int)
    assert sampler(logits, None, plan, np.array([False])) == 6
    assert sampler(logits + 5 * np.eye(7)[EOS], None, plan, np.array([True])) == EOS


def test_a_story_with_unknown_words_survives_its_own_plan_and_a_move_of_its_ending():
    model = model_of(PRESETS["plan_cvae"])
    story = Story(title="w6", sentences=("Zorblax!", "w8 w9"), plan=("<unk>", "w9"))
    assert model.rewrite(story, story.plan) == story
    assert model.move(story, np.ones(3), np.array(50.0), index=-1).sentences[0] == "Zorblax!"


def test_lists_give_what_single_calls_give():
    model, stories = model_of(SPEC), [STORY, "w8 w9", OTHER]
    for method in (model.encode, model.prior):
        for found, story in zip(method(stories), stories, strict=True):
            np.testing.assert_allclose(found.mean, method(story).mean, atol=1e-5)
    np.testing.assert_allclose(model.score(stories)[0].bound, model.score(STORY).bound, rtol=1e-5)
    latents = model.encode(stories)
    assert model.decode(["w6"] * 3, latents) == [model.decode("w6", z.mean) for z in latents]
    assert model.interpolate(STORY, OTHER, [0, 0.7]) == [
        model.interpolate(STORY, OTHER, x) for x in (0, 0.7)
    ]
    assert model.interpolate([STORY, OTHER], [OTHER] * 2, 0.2)[0] == model.interpolate(
        STORY, OTHER, 0.2
    )
    assert model.encode([]) == model.score([]) == model.decode([], []) == model.fill([]) == []


def test_a_saved_direction_is_a_mood_in_python_and_on_the_command_line(cli, refused, tmp_path):
    export, out, way = tmp_path / "export", tmp_path / "out.jsonl", np.array([9.0, -9, 9])
    export_model(SavedModel(*parts(SPEC), {}), str(export))
    model = storyvae.load(export)
    model.save_direction(way, export / "directions/wistful.json")
    plain, moody = model.generate("w6"), model.generate("w6", mood="Wistful")
    assert moody == model.generate("w6", mood=way / 2, mood_amount=2)
    assert moody.sentences[0] == plain.sentences[0]
    assert moody.sentences[1:] != plain.sentences[1:]

    cli("generate", f"--model={export}", "--title=w6", "--mood=wistful", f"--out={out}")
    record = json.loads(out.read_text())
    assert record["story"] == moody.story
    assert (
        record["written_by"].items() >= {"model": "recurrent", "seed": 0, "mood": "wistful"}.items()
    )
    assert record["written_by"]["decoding"]["max_tokens"] == 6
    assert "give wistful, or a file" in refused(
        "generate", f"--model={export}", "--title=a", "--mood=x"
    )
    nan = f"--model={export}", "--title=w6", "--mood=wistful", "--mood_amount=nan"
    assert "not finite" in refused("generate", *nan)
    other = f"--mood={export}/directions/wistful.json"
    assert "of another model" in refused("generate", "--model=embedded", "--title=Lake", other)
    with pytest.raises(UserError, match="already exists"):
        model.save_direction(-way, export / "directions/wistful.json")

    filled = cli("generate", f"--model={export}", "--title=w6", "--fill=W8 w9. ___ W10. _ W11.")
    assert filled.startswith("W8 w9. ")
    assert filled.endswith(" W11.\n")
    assert " W10. " in filled
    assert "_" not in filled


def test_an_unknown_name_in_the_opening_is_warned_of():
    with pytest.warns(UserWarning, match="cannot write 'Zofia' again"):
        model_of(SPEC).generate("w6", opening="Zofia w7")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate(None), "the title is None"),
        (lambda m: m.generate_many(["w6", math.nan]), r"titles\[1\] is nan"),
        (lambda m: m.generate_many(None), "give a list"),
        (lambda m: m.generate_many(["w6"], batch_size=10**6), "from 1 to 65536"),
        (lambda m: m.generate("w6", seed=None), "seed is None"),
        (lambda m: m.generate("w6", seed=1.5), "seed is 1.5; give a whole"),
        (lambda m: m.generate("w6", temprature=1), "'temprature'; choose from"),
        (lambda m: m.generate("w6", temperature=1e-40), "temperature is 1e-40"),
        (lambda m: m.generate("w6", beam_size="2"), "beam_size is '2'"),
        (lambda m: m.generate("w6", decoding=3), "decoding is 3"),
        (lambda m: m.generate("w6", opening=None), "opening is None"),
        (lambda m: m.generate("w6", keywords=[3]), r"keywords\[0\] is 3"),
        (lambda m: m.generate("w6", mood=[1, 2]), "direction has the shape"),
        (lambda m: m.generate("w6", mood_amount=2), "nothing without a mood"),
        (lambda m: m.generate("w6", mood=""), "no direction ''"),
        (lambda m: m.generate("caf\udce9"), "the title is not UTF-8"),
        (lambda m: m.fill("W6 w7. ___, he said."), "inside a sentence"),
        (lambda m: m.fill("Tom had a ___ dog."), "inside a sentence"),
        (lambda m: m.fill(["Tom had a ___ dog.", None]), "inside a sentence"),
        (lambda m: m.fill(Story(title="", sentences=[None], plan=["w6"])), "no planner"),
        (lambda m: m.fill(Story(title="", sentences=[None], plan=["", ""])), "2 keywords for 1"),
        (lambda m: storyvae.load("embedded", precision="int8"), "only a pretrained base"),
        (lambda m: m.redraw(STORY, 1.5), "index is 1.5"),
        (lambda m: m.redraw(None, 1), "give a Story"),
        (lambda m: m.fill(STORY), "needs a gap"),
        (lambda m: m.decode("w6", np.full((1, 3), 1e39)), "ordinary numbers"),
        (lambda m: m.decode("w6", "z"), "give numbers"),
        (lambda m: m.decode(["w6"], []), "1 titles for 0"),
        (lambda m: m.interpolate(STORY, STORY, math.nan), "at is not finite"),
        (lambda m: m.move(STORY, np.ones(3), "far"), "amount is a str"),
        (lambda m: m.move(STORY, np.ones(3), index=4), "no sentence 4"),
        (lambda m: m.score(STORY, draws=2.5), "draws is 2.5"),
        (lambda m: m.direction(["w8"], ["w8"]), "the same mean"),
        (lambda m: m.encode([STORY, 3]), "the story is 3"),
        (lambda m: Story(title="a", sentences="Hello"), "must be a list"),
        (lambda m: dataclasses.replace(STORY, title=None), "holds None"),
        (lambda m: storyvae.load(3), "path is 3"),
    ],
)
def test_a_bad_call_is_a_user_error(call, message):
    with pytest.raises(UserError, match=message):
        call(StoryModel(LoadedModel(*parts(SPEC), PLAIN), Directions(epath.Path("none"), {})))
