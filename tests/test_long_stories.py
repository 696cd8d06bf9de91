"""Long stories: their layout, the line sampler against teacher forcing, and the brief."""

import dataclasses
import functools
import json
import re

import jax
import numpy as np
import pytest

from storyvae import Story, StoryModel
from storyvae.data.corpus import Corpus
from storyvae.data.outlined import training_lines
from storyvae.data.prepare import prepare
from storyvae.data.readers import read_titles
from storyvae.errors import UserError
from storyvae.inference.encoding import EncodedStory
from storyvae.inference.line_sampler import ScriptedRow, Turn, Written, write_lines
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.long_story import LongStory
from storyvae.inference.scorer import score_stories
from storyvae.inference.token_sampler import TokenSampler
from storyvae.models.transformer.base import open_base
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.nn.causal_attention import causal_attention
from storyvae.spec.brief import Brief
from storyvae.spec.decoding import Decoding
from storyvae.storage.model_folder import Description
from storyvae.text.layout import story_lines
from storyvae.text.outline import count_words, part_starts
from storyvae.text.untokenize import untokenize
from storyvae.types import EOS
from tests import llama_base
from tests.helpers import PLAIN, QUICK, random_params, read_jsonl

OUTLINE = ("Tom lost his dog.", "He looked for it.", "It came home.")


@pytest.fixture(scope="module")
def long_base(tmp_path_factory):
    base = llama_base.write_base(folder := tmp_path_factory.mktemp("base"))
    config = llama_base.CONFIG | {"max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(config))
    return base


@functools.cache
def loaded(base):
    tokenizer = open_base(base).tokenizer
    spec = TransformerSpec(len(tokenizer.tokens), base, 2, 4, 7, False, 0, 4, outline=True)
    decoding = Decoding(1, plan_temperature=1, latent_temperature=0, max_tokens=12, dry=1)
    execution = dataclasses.replace(PLAIN, kv_block=16, decoder_rows=20)
    return LoadedModel(
        Description(spec, tokenizer, 9, decoding), random_params(spec, 0.1), execution
    )


@pytest.mark.parametrize(
    ("stored", "text"),
    [
        ("`` I ca n't go , '' she said . ", '"I can\'t go," she said. '),
        ("It 's $ 5 ( or 10 % ) , is n't it ? !", "It's $5 (or 10%), isn't it?!"),
        ("The boys ' dog was gon na run .", "The boys' dog was gonna run."),
        ("\u201c It \u2019 s late , \u201d he said", "\u201cIt\u2019s late,\u201d he said"),
    ],
)
def test_tokenised_text_gets_its_spacing_back(stored, text):
    assert untokenize(stored) == text == untokenize(text)


def test_a_part_starts_with_a_paragraph_if_one_is_near():
    sentences = ["one two three four five"] * 30
    assert part_starts(sentences, [0], 3) == [0, 10, 20]
    assert part_starts(sentences, [0, 8, 25], 3) == [0, 8, 20]
    assert part_starts(["a", "b " * 99, "c"], [], 8) == [0, 1, 2]


def test_paragraphs_dialogue_and_the_brief_survive_prepare(tmp_path):
    story = " <newline> <newline> ".join(
        ["Tom woke .", "`` Where is Rex ? '' he asked . He ran .", "Rex barked ."]
    )
    rows = [
        {
            "Premise": f"Dog {i}",
            "story": story,
            "Characters": "Tom (a boy, six); Rex",
            "outline": OUTLINE,
        }
        for i in range(3)
    ]
    rows.append({"Premise": "Cut", "story": "It went on. " * 400})
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prepare({"train": [str(path)], "valid": [str(path)]}, str(tmp_path / "out"), cut=True)
    stories = Corpus.open(str(tmp_path / "out"))._laid_out("train")
    assert len(stories) == 3
    assert stories[0] == [
        "Dog 0",
        "[Characters: Tom (a boy, six), Rex]",
        "[Outline of 10 words]",
        "Start: Tom lost his dog.",
        "Then: He looked for it.",
        "End: It came home.",
        "[10 words left. Start: Tom lost his dog.]",
        "Tom woke.",
        "",
        "[10 words left. Then: He looked for it.]",
        '"Where is Rex?" he asked.',
        "[10 words left. End: It came home.]",
        "He ran.",
        "",
        "Rex barked.",
    ]


def test_a_story_with_no_outline_gets_its_own_most_topical_sentences():
    sentences = [
        "The dog dug a hole.",
        "It rained.",
        "So?",
        "The hole hid the dog.",
        "Oh.",
        "A dog won.",
    ]
    lines = training_lines("Dog", *sentences, paragraphs=[0], characters=[], outline=[])
    assert lines[2:5] == [
        "Start: The dog dug a hole.",
        "Then: The hole hid the dog.",
        "End: A dog won.",
    ]


def test_attention_in_blocks_has_the_value_and_gradient_of_the_plain_one():
    rng = np.random.default_rng(0)
    q, k, v, dy = (rng.normal(size=(2, 391, heads, 4)).astype("f4") for heads in (6, 2, 2, 6))

    def both(attend):
        y, pull = jax.vjp(attend, q, k, v)
        return y, *pull(dy)

    plain = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    for a, b in zip(
        *(jax.jit(both, static_argnums=0)(x) for x in (causal_attention, plain)), strict=True
    ):
        np.testing.assert_allclose(a, b, atol=2e-5)


def test_lines_that_are_read_written_and_taken_back_score_as_in_training(long_base):
    model = loaded(long_base)
    spec, tokenizer, _, decoding, _ = model.description
    title, cue = tokenizer.encode("A dog"), tokenizer.encode("[90 words left]")
    given = [tokenizer.encode(f"Tom had {i} dogs, and they all ran. " * 3) for i in range(7)]
    kept = {}

    def script(row, lines):
        read = [*spec.first_tokens(title), *(x for line in lines for x in (EOS, *line[:-1]))]
        yield Turn(read, left=3)
        first = yield Turn(number=len(lines), left=3, again=True, draw=1)
        second = yield Turn(number=len(lines) + 1, left=2, draw=2)
        kept[row] = first, second, (yield Turn(number=len(lines) + 2, left=1, draw=3))

    each = [[*given, [EOS], cue], [cue]]
    assert sum(map(len, given)) > 256  # So it takes two reads.
    rows = [ScriptedRow(script(i, x), 600, title, (0, i, 0), ()) for i, x in enumerate(each)]
    list(write_lines(model, TokenSampler.of(decoding, tokenizer), rows, 2))
    whole = [
        EncodedStory(title, [*x, *([*y.ids, EOS] for y in kept[i])], []) for i, x in enumerate(each)
    ]
    for i, forced in enumerate(score_stories(model, whole, 0)):
        np.testing.assert_allclose(
            [x.scores.sum() for x in kept[i]], forced.words[0, -3:], rtol=1e-4
        )


def played(base, lines, words=100, outline=OUTLINE, positions=2048, **brief):
    """Runs a story's script against a model that writes these lines. Returns all that it read."""
    description = loaded(base).description
    tokenizer, lines, said = description.tokenizer, iter(lines), []
    start = Story(title="A", sentences=(), outline=outline)
    story = LongStory(
        description, tokenizer.encode("A"), Brief(words=words, **brief), 60, start, False
    )
    story.positions = positions
    turn, turns = next(script := story.script()), []
    while True:
        said = said[: -1 if turn.again else None]
        text = "".join("\n" if x == EOS else tokenizer.tokens[x] for x in turn.read)
        said += [x.strip() for x in text.split("\n")[1:]]
        while not (line := next(lines)) and not turn.may_be_empty:
            pass
        said.append(line), turns.append(turn)
        ids = tokenizer.encode(line)[:-1]
        try:
            turn = script.send(Written(ids, np.zeros(len(ids) + 1), False))
        except StopIteration:
            return story.story, said, turns


def test_a_story_is_written_in_the_layout_that_training_gives_it(long_base):
    lines = [x for i in range(99) for x in (f"Tom saw dog {i} run by the old red barn.", "")]
    story, said, turns = played(long_base, lines, 120, characters=("Tom",))
    assert count_words(story.story) == 120
    assert said == [*story_lines(story.sentences, story.paragraphs, ["Tom"], OUTLINE)]
    assert [turn.left for turn in turns[-3:]] == [3, 2, 1] and turns[-4].left > 3


def test_a_story_that_runs_short_of_positions_is_told_to_end(long_base):
    story, _, turns = played(
        long_base, (f"Tom saw dog {i}." for i in range(99)), 300, positions=400
    )
    assert count_words(story.story) < 200
    assert [turn.left for turn in turns[-3:]] == [3, 2, 1]


@pytest.mark.parametrize(("length", "words"), [(5, 200), (20, 200), (25, 300)])
def test_the_countdown_fits_the_length_of_the_sentences(long_base, length, words):
    lines = (x for i in range(99) for x in (f"{i} " + "a " * (length - 2) + "dog.", ""))
    story, said, turns = played(long_base, lines, words)
    assert count_words(story.story) == words
    assert [turn.left for turn in turns[-3:]] == [3, 2, 1] and all(said[-3:])


@pytest.mark.parametrize("line", ["The End", "the end.", "End of the story.", "\xa9 1997 by Joe."])
def test_a_sign_off_is_drawn_again(long_base, line):
    lines = [f"The end of dog {i} lay by the red barn." for i in range(10)]
    assert played(long_base, [*lines[:9], line, lines[9]])[0].sentences == tuple(lines)


def test_a_character_who_is_missing_from_a_half_starts_a_sentence_late_in_it(long_base):
    lines = [
        f"{'Ann' if i == 4 else 'Tom'} saw dog {i} run by the old red barn." for i in range(20)
    ]
    _, _, turns = played(long_base, lines, 120, characters=("Tom", "Ann (his aunt)"))
    decode = loaded(long_base).description.tokenizer.decode
    assert [decode(x.start) for x in turns[:11]] == [*[""] * 4, "Ann", *[""] * 5, "Ann"]


def test_a_repeat_is_drawn_again_and_the_last_quotation_is_closed(long_base):
    lines = [f"Tom saw dog {i} run by the old red barn." for i in range(9)]
    story, _, turns = played(
        long_base, [lines[0], lines[0].upper(), *lines[1:], '"Stop.', 'Now!"', "No."]
    )
    assert story.sentences == (*lines, '"Stop.', 'Now!"')
    assert turns[2].again and len(turns[2].not_first) == 1


def test_the_stream_the_batch_and_the_given_outline_all_give_one_story(long_base):
    model, brief = (
        StoryModel(loaded(long_base)),
        {"words": 100, "characters": "Tom", "ban": ["the"]},
    )
    brief["opening"] = "Tom had a dog. " * 12 + "\n\nIt ran."
    story = model.generate(premise="A dog runs", **brief)
    assert (story.title, len(story.outline), story.paragraphs[0]) == ("A dog runs", 3, 12)
    assert 75 <= count_words(story.story) <= 140
    assert not re.search(r"(?i)\bthe\b", " ".join([story.story, *story.outline]))

    stream = model.stream("A dog runs", **brief)
    assert (stream.story.outline, len(stream.story.sentences)) == (story.outline, 13)
    assert "".join(stream) == str(story) and stream.story == story
    assert model.generate("A dog runs", outline=story.outline, **brief) == story
    assert model.generate("A dog runs", outline=OUTLINE, **brief).sentences != story.sentences
    assert model.generate_many(["A dog runs", "A cat"], **brief)[0] == story


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"words": 5}, "words is '5'; give a whole number from 100"),
        ({"words": 1500}, "2,048 positions"),
        ({"characters": [3]}, "characters is"),
        ({"ban": "tom", "characters": "Tom (a boy)"}, "'tom' is banned, and is in the characters"),
        ({"ban": ["?!"]}, "no word"),
        ({"sentences": 9}, "takes no sentences"),
        ({"outline": OUTLINE, "plan": False}, "plan turned off"),
        ({"opening": "It ran. " * 60, "words": 100}, "set words to 121"),
    ],
)
def test_a_bad_brief_is_refused(long_base, asked, message):
    with pytest.raises(UserError, match=message):
        StoryModel(loaded(long_base)).generate("A dog", **asked)


def test_a_brief_reads_the_same_however_it_is_typed():
    clean = Brief("", ("Mara (a keeper, old)", "Tom"), 1000, ("One, two.", "Three."), ("a b", "c"))
    typed = {"characters": " Mara (a keeper, old);Tom, ", "words": "1,000 words", "ban": "a  b\nc"}
    assert Brief.of(typed | {"outline": "1. One, two.\r\n\r\n2) Three."}) == clean
    assert Brief.of(dataclasses.asdict(clean) | {"words": 1000.0}) == clean
    assert Brief.of({"premise": "A\xa0dog\nran", "words": "1\xa0200"}) == Brief(
        "A dog ran", words=1200
    )


def test_a_model_is_trained_and_then_takes_each_rows_brief(cli, long_base, data, tmp_path):
    fields = (
        f"model.base={long_base}",
        "model.latent_size=4",
        "train.steps=1",
        "decoding.max_tokens=9",
    )
    flags = "--config=transformer_outline,tiny", *(f"--config.{x}" for x in fields), *QUICK
    cli("train", *flags, f"--data={data}", f"--workdir={tmp_path}/run", "--noshow_samples")
    (briefs := tmp_path / "briefs.csv").write_text(
        "Premise;Words;Outline;Ban\nA dog;100;It ran. | It sat.;\nA cat;160;It hid.;a, the\n"
    )
    flags = "generate", f"--model={tmp_path}/run", f"--titles={briefs}"
    cli(*flags, f"--out={tmp_path}/out.jsonl")
    dog, cat = read_jsonl(tmp_path / "out.jsonl")
    assert [dog["outline"], cat["outline"]] == [["It ran.", "It sat."], ["It hid."]]
    assert count_words(dog["story"]) <= 125 < count_words(cat["story"]) <= 200
    assert not re.search(r"(?i)\b(a|the)\b", cat["story"])
    assert cli(*flags).startswith(f"A dog\nOutline: It ran. | It sat.\n\n{dog['story']}\n\nA cat\n")


def test_a_model_with_no_outline_names_the_one_that_has(refused):
    assert "name smol-360m-long" in refused("generate", "--model=embedded", "--premise=A dog")


def test_columns_that_describe_a_story_ask_for_nothing_and_stop_nothing(tmp_path):
    (path := tmp_path / "a.csv").write_text("title,story,words,characters\nA,It ran.,250,523\n")
    assert [row.brief for row in read_titles(str(path))] == [""]
    record = prepare({"train": [str(path)], "valid": [str(path)]}, str(tmp_path / "out"))
    assert any("characters takes a short list" in note["what"] for note in record["notes"])
    path.write_text("title,words,characters\nA,250,[]\n")
    assert [Brief.from_cells(x.brief, "") for x in read_titles(str(path))] == [Brief(words=250)]
