"""RAKE, against scores worked out by hand."""

from storyvae.text.keywords import Rake
from storyvae.text.vocabulary import SPECIALS, Vocabulary

KNOWN = "the a it was and of . , Ann big red kite wind string tree lake fun"
WORDS = Vocabulary([*SPECIALS, *KNOWN.split()])


def plan(title, *sentences):
    title, *lines = (WORDS.encode(text.split()) for text in (title, *sentences))
    return WORDS.decode(Rake(WORDS).of_story(title, lines))


def test_a_word_scores_its_degree_over_its_frequency():
    # big 3/1, red (3+1)/2, kite (3+2)/2, string 2/1, wind 1/1.
    story = "a big red kite .", "the kite string and the wind .", "the wind was red ."
    assert plan("fun", *story) == ["big", "kite", "red"]


def test_ties_go_to_topic_words_before_names_and_one_off_words():
    assert plan("fun", "the tree and Ann .") == ["tree"]
    assert plan("lake", "the lake and a tree .") == ["lake"]
    assert plan("fun", "the wind and a tree .", "the wind .")[0] == "wind"


def test_a_sentence_with_no_new_word_reuses_one_and_then_takes_any_token():
    story = "a kite .", "it was the zeppelin kite .", "it was"
    assert plan("fun", *story) == ["kite", "kite", "was"]


def test_a_titles_keywords_are_known_content_words_in_order():
    title = WORDS.encode(["the", "lake", "zeppelin", "of", "fun", ",", "lake"])
    assert WORDS.decode(Rake(WORDS).of_title(title)) == ["lake", "fun"]
