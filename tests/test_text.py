import csv
import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.tokenize import NLTKWordTokenizer

from storyvae.text.display import readable
from storyvae.text.sentences import spaced, split_sentences
from storyvae.text.tokens import split_words, tokenize
from storyvae.text.vocabulary import Vocabulary
from tests.helpers import DEMO

SENTENCES = [
    cell for row in list(csv.reader(DEMO.read_text().splitlines()))[1:] for cell in row[2:]
]
HARD = [
    "Josh's bird can't fly, and I'm sure it won't!",
    'She said, "We cannot go." Then she left.',
    "Mr. Lee paid $1,200.50 (about 10%) at 6:30.",
    '"Help!" she cried.',
    "She was 'bad' at it.",
    "The boys' dog waited... and waited.",
    "They're gonna visit the U.S. in May; I'd stay.",
]
HALVES = "n't", "'s", "'m", "'d", "ca", "wo", "'re", "gon", "na"


def test_tokens_are_nltks():
    plain = [s for s in SENTENCES if '"' not in s and "." not in s[:-1]]
    assert len(plain) > 200
    for sentence in plain:
        assert tokenize(sentence) == NLTKWordTokenizer().tokenize(sentence.lower())


def test_raw_and_already_tokenised_text_agree():
    for sentence in SENTENCES + HARD:
        assert tokenize(" ".join(NLTKWordTokenizer().tokenize(sentence.lower()))) == tokenize(
            sentence
        )


def test_typographic_marks_are_plain_ones():
    assert tokenize("\u201cIt\u2019s\u00a0late\u2026\u201d") == [
        '"',
        "it",
        "'s",
        "late",
        "...",
        '"',
    ]


def test_display_restores_the_sentence():
    for sentence in SENTENCES + HARD:
        assert readable(split_words(sentence)) == sentence


@given(
    st.lists(
        st.sampled_from(sorted({w for s in HARD for w in tokenize(s)} - {"u.s", *HALVES})),
        max_size=6,
    )
)
def test_display_keeps_the_letters_of_any_tokens(words):
    assert "".join(readable(words).lower().split()) == "".join(words)


def test_vocabulary_is_ordered_by_count_and_learns_case():
    sentences = ["The dog saw Tom.", "Zed saw the dog.", "the dog saw tom .", "the dog saw tom ."]
    vocabulary = Vocabulary.build([["Big", "Dog"]], map(split_words, sentences))
    assert vocabulary.words[4:] == ("dog", ".", "saw", "the", "Tom", "big", "Zed")
    assert vocabulary.encode(["THE", "cat", "<pad>", "tom"]) == [7, 1, 1, 8, 3]
    assert readable(vocabulary.decode([7, 4, 6, 8, 5, 3, 0])) == "The dog saw Tom."


@pytest.mark.parametrize("text", ["", " \t", "\u200b"])
def test_blank_text_has_no_tokens(text):
    assert tokenize(text) == []


@given(
    st.lists(st.sampled_from(["can", "not", "Gon", "na", "wanna", "a", "7", "-"]), max_size=4),
    st.sampled_from(["", *".,;:!?"]),
)
def test_words_that_are_two_tokens_agree_with_nltk(parts, mark):
    assert split_words("".join(parts) + mark) == NLTKWordTokenizer().tokenize("".join(parts) + mark)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("He said, 'Pay the toll.' 'Never.'", "he said , ' pay the toll . ' ' never . '"),
        ("\u201cIt's fine.\u201d", '" it \'s fine . "'),
        ("The <UNK>, or <unk>'s.", "the <unk> , or <unk> 's ."),
        ("I'd've paid $1,200--or 5:30's...", "i'd 've paid $ 1,200 -- or 5:30 's ..."),
    ],
)
def test_tokens_that_may_never_change(text, tokens):
    assert tokenize(text) == tokens.split()


def test_unk_in_a_corpus_is_the_unknown_word():
    vocabulary = Vocabulary.build((), [split_words("A <unk> <UNK>")])
    assert (vocabulary.words[4:], vocabulary.encode(["<unk>"])) == (("A",), [1, 3])


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        ("he needed n't go", "He needed not go"),
        ("i 'd n't have", "I'd not have"),
        ("she ca go , and wo n't", "She can go, and won't"),
        ("they 'm gon home n't n't", "They am going home not not"),
        ("the 's did n't 's Tom 's", "The is didn't is Tom's"),
        ("the twins ' rabbit bit Marcus ' hat", "The twins' rabbit bit Marcus' hat"),
        ("an ' 80s shelf is 30 \" long", "An '80s shelf is 30\" long"),
    ],
)
def test_display_makes_no_word_up(tokens, text):
    assert readable(tokens.split()) == text


def test_a_speech_that_began_in_an_earlier_line_closes():
    assert readable(split_words('So we left."')) == 'So we left."'


STORIES = [
    "Mr. Lee met Dr. Patel at 5 p.m. on Friday.|They paid $3.50.|Was it enough?|No!",
    "She moved to the U.S.|It was cold.|J. K. Smith lives at No. 7 on Elm St.|He is old.",
    'She said, "Stop. Do not go."|He went.|"Help!" she cried.|"Why?" Tom asked.|"No."|The end.',
    '"Is it far?"|The driver said nothing.|(It was.)|So was I.|Bob waited... and waited...|Rain.',
    "1. Buy eggs, milk, etc. for the cake.|2. Bake it!!|It's the boys'.|Done. :)",
    '"Hold it still!" Petra gasped.|It swayed.|"Is it safe?" Jun wondered.|"Run!"|Tom ran.',
    "At 4 p.m. I made tea.|Nobody came by 5 p.m.|I left at 6 p.m.|Ann came at 7 p.m. Monday.",
]


@pytest.mark.parametrize("story", STORIES)
def test_sentences_respect_abbreviations_and_quotes(story):
    curly = re.sub(r'"(.*?)"', "\u201c\\1\u201d", story)
    tokenised = "|".join(" ".join(NLTKWordTokenizer().tokenize(s)) for s in story.split("|"))
    for text in (story, curly, tokenised):
        assert split_sentences(text.replace("|", " ")) == text.split("|")


@pytest.mark.parametrize(
    "story",
    [
        "'Wait. The latch is stuck,' said Fen.|We climbed over.|'It's Al's. Go!' he cried.",
        "\u2018Wait. Don\u2019t go.\u2019|The boys\u2019 dog sat.|We fed 'em.|They ate.",
        "The miller owed a sack of barley to old Brannock, who lived by the weir with Mr. Oak and "
        'Ann.|One frosty day he said that I should carry it to Leeds, and Ann said, "It is too '
        'far. Stay here."|So on Sunday I stayed, and Brannock came for it.|He was cross.',
    ],
)
def test_sentences_survive_hard_wrapping_at_any_width(story):
    for width in (*range(32, 100), 1000):
        assert split_sentences(textwrap.fill(story.replace("|", " "), width)) == story.split("|")


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("It bent.Rain came!We hid.I slept.", ["It bent.", "Rain came!", "We hid.", "I slept."]),
        ("Mrs.Lee saw www.foo.Bar and Shop.Com.", ["Mrs.Lee saw www.foo.Bar and Shop.Com."]),
        ("I typed System.Out.Println today.", ["I typed System.Out.Println today."]),
        ("a heron stood\nthe fish hid\nhe left", ["a heron stood", "the fish hid", "he left"]),
        (
            "The Heron Who Stood in the Reeds\nHerons wait all day in the reeds.",
            ["The Heron Who Stood in the Reeds", "Herons wait all day in the reeds."],
        ),
    ],
)
def test_sentences_with_no_space_or_no_stop(text, sentences):
    assert split_sentences(spaced(text)) == sentences


@pytest.mark.parametrize("name", ["System.Out.Println", "Console.Write"])
def test_a_writers_sentence_stays_as_typed(name):
    assert split_sentences(f"I typed {name} today.") == [f"I typed {name} today."]


def test_lines_paragraphs_and_long_speeches_are_split():
    assert split_sentences("Rain\n\nit fell\nall day\nWe hid. we slept") == [
        "Rain",
        "it fell all day",
        "We hid.",
        "we slept",
    ]
    speech = ['"Listen.', *["It goes on."] * 30, 'Stop."', "He did."]
    assert split_sentences(" ".join(speech)) == speech


@given(st.text("aA .!?\"'`\n\u201c\u201d)1"))
def test_splitting_changes_only_white_space(text):
    sentences = split_sentences(text)
    assert all(sentences)
    assert "".join(sentences).replace(" ", "") == "".join(text.split())
