import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.tokenize import NLTKWordTokenizer

from storyvae.text.display import readable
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
    st.lists(st.sampled_from(sorted({w for s in HARD for w in tokenize(s)} - {"u.s"})), max_size=6)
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
