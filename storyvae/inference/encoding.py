"""Stories in one model's token ids, checked against its limits."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from storyvae.data.limits import checked_words
from storyvae.data.stories import GAP, Story
from storyvae.errors import UserError
from storyvae.spec.checks import MAX_LINE_TOKENS, MAX_SENTENCES
from storyvae.storage.model_folder import Description
from storyvae.text.keywords import is_word
from storyvae.text.tokenizers.interface import Ids
from storyvae.types import EOS, UNK


class EncodedStory(NamedTuple):
    """Each line ends with EOS. An empty line or keyword is a gap, for the sampler to fill."""

    title: Ids
    lines: Sequence[Ids]
    plan: Sequence[Ids]  # Empty if the model has no planner.


class StoryEncoder:
    def __init__(self, description: Description) -> None:
        self._spec, self._tokenizer, *_ = description
        self._traits = self._spec.traits

    def line(self, text: str, what: str) -> list[int]:
        _check_characters(text, what)
        checked_words(text, what)
        if len(ids := self._tokenizer.encode(text)) > MAX_LINE_TOKENS + 1:
            raise UserError(f"{what} is over the limit of {MAX_LINE_TOKENS} tokens; shorten it.")
        return ids

    def title(self, title: str, where: str = "") -> list[int]:
        """A missing title reads as one unknown word."""
        return self.line(title, f"{where}the title") if title.strip() else [UNK, EOS]

    def __call__(self, story: Story, where: str = "") -> EncodedStory:
        """A story that has no plan of its own gets RAKE's, as in training."""
        if not 0 < len(story.sentences) <= MAX_SENTENCES:
            raise UserError(
                f"{where}the story has {len(story.sentences)} sentences; give it from 1 to "
                f"{MAX_SENTENCES:,}."
            )
        title = self.title(story.title, where)
        lines = [self.line(s, f"{where}sentence {i}") for i, s in enumerate(story.sentences, 1)]
        if self._traits.has_plan and len(story.plan) == len(lines):
            plan = [*map(self._tokenizer.encode_keyword, story.plan)]
        else:
            plan = self.plan_of(title, lines)
        return self._fitting(EncodedStory(title, lines, plan), where)

    def _fitting(self, story: EncodedStory, where: str = "") -> EncodedStory:
        title, lines, plan = story
        tokens, sentences = sum(map(len, lines)), sum(map(bool, lines))
        counts = tokens + self._spec.open_ended, sentences + self._spec.open_ended
        needed = self._spec.positions_of(len(title), *counts, sum(map(len, plan)))
        if needed > self._traits.max_length:
            raise UserError(
                f"{where}the story needs {needed:,} of this model's {self._traits.max_length:,} "
                "positions; shorten it."
            )
        return story

    def plan_of(self, title: Ids, lines: Sequence[Ids]) -> list[list[int]]:
        """The keywords of these sentences. With none, a planner may start from the title's."""
        if self._traits.title_starts_plan and not lines:
            return self._tokenizer.title_keywords(title)
        return self._tokenizer.keywords(title, lines) if self._traits.has_plan else []

    def with_gaps(self, title: Ids, texts: Sequence[str]) -> EncodedStory:
        """Each `GAP` is an empty line, with an empty keyword."""
        lines = [[] if x == GAP else self.line(x, f"sentence {i}") for i, x in enumerate(texts, 1)]
        keywords = iter(self.plan_of(title, [*filter(None, lines)]) if any(lines) else [])
        plan = [next(keywords, []) if line else [] for line in lines]
        return self._fitting(EncodedStory(title, lines, plan if self._traits.has_plan else []))

    def gapped(self, story: Story) -> EncodedStory:
        """A gap takes its keyword from the story's plan, which may be shorter than the story."""
        given = self.with_gaps(self.title(story.title), story.sentences)
        if len(story.plan) > len(given.lines):
            raise UserError(
                f"the plan has {len(story.plan)} keywords for {len(given.lines)} sentences; give "
                "each sentence at most one."
            )
        plan = [*given.plan]
        for i, word in enumerate(story.plan):
            if word.strip() and not given.lines[i]:
                plan[i] = self.keyword(word)
            elif word.strip() and plan:
                plan[i] = self._tokenizer.encode_keyword(word)
        return given._replace(plan=plan)

    def keyword(self, word: str) -> list[int]:
        """A user's. A blank is a gap."""
        if not self._traits.has_plan:
            raise UserError("this model has no planner, so it takes no keywords; train plan_cvae.")
        if (word := " ".join(word.split())) and not is_word(word):
            raise UserError(f"the keyword {word!r} is no word; give one, or leave a blank.")
        _check_characters(word, "a keyword")
        ids = self._tokenizer.encode_keyword(word) if word else []
        if UNK in ids or self._tokenizer.decode_keyword(ids).lower() != word.lower():
            raise UserError(
                f"the model does not know the keyword {word!r}; give single, commoner "
                "words, separated by commas."
            )
        return ids

    def decode(
        self, lines: Iterable[Ids], plan: Iterable[Ids]
    ) -> tuple[list[str], tuple[str, ...]]:
        """The text of each line, and the keywords."""
        keywords = filter(None, map(self._tokenizer.decode_keyword, plan))
        return [*map(self._tokenizer.decode, lines)], tuple(keywords)


def _check_characters(text: str, what: str) -> None:
    if re.search("[\ud800-\udfff]", text):  # Python's stand-ins for bytes that did not decode.
        raise UserError(f"{what} is not UTF-8 text; type it again, or set the terminal to UTF-8.")
