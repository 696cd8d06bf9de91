"""One long story: what its model reads, when each part begins, and when the story is over."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Generator, Iterable

import numpy as np

from storyvae.data.stories import Story
from storyvae.inference.line_sampler import MANY_LINES, TRIES, Script, Turn, Written
from storyvae.inference.rerank import Draft
from storyvae.spec.brief import Brief
from storyvae.storage.model_folder import Description
from storyvae.text import layout
from storyvae.text.outline import PART_SLACK, count_words, parts_for, topics
from storyvae.text.phrases import folded, mentioned
from storyvae.text.tokenizers.interface import Ids
from storyvae.types import EOS

_COUNTDOWN_LINES = 3  # A model is told of so many last lines.
_MOST_EXTRA_LINES = 3  # To finish a last sentence or its quotation.
_NAMED_BY, _SECOND_HALF = 0.6, 0.55  # Shares of a half, and of the story.
_PREMISE_WEIGHT = 2.0  # Nats a token, for an outline that has all of its topics.
_UNLIKELY_SPELLING = -5.0  # Nats, for a later token of a word.
_TOKENS_A_WORD, _CUE_TOKENS = 1.9, 12  # With room to spare.
_ENDS_WHOLE = re.compile(r"""[.!?\u2026][)"'\u201d\u2019]*$|["\u201d]$""")
_QUOTES = re.compile('["\u201c\u201d]')
# Where a story is over, a base would sign it off, even with a made-up author and copyright.
_SIGN_OFF = re.compile(
    r"^\W*(?:The End|Copyright)\b|\xa9|^- [A-Z]\w*$"
    r"|(?i:^\W*(?:the end\W*$|end of (?:the )?story\b|this story was written by))"
)


class _Transcript:
    """The lines that a model has been given or has written, and its turns at new ones."""

    def __init__(self, description: Description, title: Ids, brief: Brief, longest: int) -> None:
        self.brief, self._tokenizer, self._longest = brief, description.tokenizer, longest
        self._unread = [*description.spec.first_tokens(title)]
        self._history, self._index, self._draws = [*title[:-1]], 0, itertools.count()
        self.positions = len(self._unread)

    def ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)[:-1]

    def give(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._unread += [EOS, *(ids := self.ids(line))]
            self._history += [] if line.startswith(layout.CUE) else ids
            self.positions += 1 + len(ids)

    def write(
        self, turn: Turn, is_new: Callable[[str], bool]
    ) -> Generator[Turn, Written, tuple[str, Written] | None]:
        """One line. A faulty one is drawn again, and a repeat with another first token.

        The last try stands, unless it too is a repeat. Then the result is None.
        """
        read, index, self._unread = self._unread, self._index, []
        self._index += read.count(EOS)
        turn = turn._replace(history=self._history, start=turn.start[: self._longest - 1])
        first = turn._replace(read=read, number=index)
        again = turn._replace(number=self._index, again=True)
        for attempt in range(TRIES):
            own = yield (again if attempt else first)._replace(draw=next(self._draws))
            text = self._tokenizer.decode(own.ids)
            is_usable = is_new(text) and not (text.startswith(layout.CUE) or _SIGN_OFF.search(text))
            if is_usable and not (own.is_cut or self._dodges_a_ban(own)):
                break
            if not is_usable:
                again = again._replace(not_first=[*again.not_first, *own.ids[:1]])
        if not is_usable:
            yield again._replace(writes=False)
            return None
        self._history += own.ids
        self._index, self.positions = self._index + 1, self.positions + 1 + len(own.ids)
        return text, own

    def _dodges_a_ban(self, line: Written) -> bool:
        """A word that the ban stopped halfway is finished as one that the model did not mean."""
        tokens = (self._tokenizer.tokens[i] for i in line.ids)
        return bool(self.brief.ban) and any(
            a[-1:].isalpha() and b[:1].isalpha() and score < _UNLIKELY_SPELLING
            for (a, b), score in zip(itertools.pairwise(tokens), line.scores[1:], strict=False)
        )


class OutlineDraft:
    def __init__(self, description: Description, title: Ids, brief: Brief, longest: int) -> None:
        self._lines = lines = _Transcript(description, title, brief, longest)
        lines.give([*layout.characters_cue(brief.characters), layout.outline_cue(brief.words)])
        self._parts = parts_for(brief.words)
        self._topics = topics(description.tokenizer.decode(title))
        self.positions = lines.positions + self._parts * (longest + 1) + 1
        self.points: list[str] = []
        self._written: list[Written] = []

    def script(self) -> Script:
        def is_new(text: str) -> bool:
            point = folded(text.partition(":")[2]).strip()
            return point not in ("", *(folded(x).strip() for x in self.points))

        for part in range(self._parts):
            start = self._lines.ids(layout.label(part, self._parts))
            if line := (yield from self._lines.write(Turn(start=start), is_new)):
                self.points.append(line[0].partition(":")[2].strip())
                self._written.append(line[1])

    def rank(self) -> tuple[int, float]:
        """A whole outline comes first.

        Then it counts as any draft does, and by how much it holds of the premise's topics, and of
        the characters in each of its halves.
        """
        half, names = len(self.points) // 2, self._lines.brief.names
        halves = self.points[: -half or None], self.points[half:]
        named = sum(len(mentioned(" ".join(x), names)) for x in halves) / (2 * len(names) or 1)
        kept = len(self._topics & topics(" ".join(self.points))) / (len(self._topics) or 1)
        lines, scores = [x.ids for x in self._written], [x.scores.sum() for x in self._written]
        draft = Draft(lines, [], np.array(scores), np.zeros(len(lines)), False, False)
        return len(self.points), draft.merit(None) + _PREMISE_WEIGHT * kept + named


class LongStory:
    """`story` is as much of it as is written. It starts with its outline and any opening."""

    def __init__(
        self,
        description: Description,
        title: Ids,
        brief: Brief,
        longest: int,
        story: Story,
        allows_repeats: bool,
    ) -> None:
        self._lines = lines = _Transcript(description, title, brief, longest)
        self._words, self._outline, self._longest = brief.words, story.outline, longest
        self._parts, self._part = len(story.outline) or parts_for(brief.words), 0
        self._allows_repeats, self._after_break = allows_repeats, False
        lines.give(layout.characters_cue(brief.characters))
        lines.give(layout.outline_lines(story.outline, brief.words))
        self.story = dataclasses.replace(story, sentences=(), paragraphs=())
        for i, sentence in enumerate(story.sentences):
            if i in story.paragraphs:
                lines.give([""])
                self._add("")
            self._begin_part_if_due()
            lines.give([sentence])
            self._add(sentence)
        cues = len(lines.ids(" ".join(story.outline))) + self._parts * _CUE_TOKENS
        room = cues + round(_TOKENS_A_WORD * self._words_left) + 2 * longest
        self.positions = min(lines.positions + room, description.spec.traits.max_length)
        self.is_crowded = lines.positions + room > self.positions

    def script(self) -> Script:
        left, failures = MANY_LINES, 0
        while left > -_MOST_EXTRA_LINES and failures < TRIES:
            is_cued = self._begin_part_if_due()
            if (room := self.positions - self._lines.positions) <= self._longest + 1:
                return
            if room <= 2 * self._longest:  # Rare words may use up the positions early.
                left = min(left, _COUNTDOWN_LINES)
            if left == MANY_LINES and self._part == self._parts and self.story.sentences:
                left = due if (due := self._sentences_left) <= _COUNTDOWN_LINES else left
            may_break = not (is_cued or self._after_break or failures) and self._may_break(left)
            turn = Turn(left=max(left, 1), may_be_empty=may_break, start=self._missing_name())
            if not (line := (yield from self._lines.write(turn, self._is_new))):
                failures += 1
                continue
            self._add(line[0])
            left, failures = left - (left < MANY_LINES), 0
            if left <= 0 and _ENDS_WHOLE.search(line[0]) and not self._is_in_quotation:
                return

    @property
    def _words_left(self) -> int:
        return self._words - count_words(*self.story.sentences)

    @property
    def _sentences_left(self) -> int:
        """If they are as long as those so far."""
        written = max(self._words - self._words_left, 1)
        return max(round(self._words_left * len(self.story.sentences) / written), 1)

    @property
    def _is_in_quotation(self) -> bool:
        start = len(self.story.sentences) if self._after_break else max((0, *self.story.paragraphs))
        return len(_QUOTES.findall("".join(self.story.sentences[start:]))) % 2 == 1

    def _may_break(self, left: int) -> bool:
        """A new paragraph in the last lines would start something new, unless it answers speech."""
        return left > (
            1 if _QUOTES.search("".join(self.story.sentences[-1:])) else _COUNTDOWN_LINES
        )

    def _begin_part_if_due(self) -> bool:
        """As in training, a part begins with a paragraph if one begins near its share of words."""
        late = self._parts * (1 - self._words_left / self._words) - self._part
        slack = -0.5 if self._after_break else 2 if self._is_in_quotation else 1
        if self._part == self._parts or (self._part and late < slack * PART_SLACK):
            return False
        self._lines.give(
            [layout.part_cue(self._part, self._parts, self._outline, self._words_left)]
        )
        self._part += 1
        return True

    def _missing_name(self) -> Ids:
        """To start the next sentence, late in a half of the story that has not named them."""
        half, through = divmod(min(2 - 2 * self._words_left / self._words, 1.99), 1)
        if through < _NAMED_BY or self._is_in_quotation:
            return ()
        # Halves of the finished story may differ from those of the length that was asked for.
        since = self.story.story.split()[round(half * _SECOND_HALF * self._words) :]
        names = self._lines.brief.names
        absent = [x for x in names if x not in mentioned(" ".join(since), names)]
        return self._lines.ids(absent[0]) if absent else ()

    def _is_new(self, text: str) -> bool:
        written = (folded(x).strip() for x in self.story.sentences)
        return self._allows_repeats or not text or folded(text).strip() not in written

    def _add(self, line: str) -> None:
        if line:
            sentences, paragraphs = self.story.sentences, self.story.paragraphs
            paragraphs += (len(sentences),) * (self._after_break and bool(sentences))
            self.story = dataclasses.replace(
                self.story, sentences=(*sentences, line), paragraphs=paragraphs
            )
        self._after_break = not line
