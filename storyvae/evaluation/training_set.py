"""The training stories of prepared data, for the copying score and the look-up baseline."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from storyvae.data.corpus import Corpus
from storyvae.metrics.grams import Sentences
from storyvae.metrics.overlap import Stream
from storyvae.text.tokens import tokenize
from storyvae.types import EOS, PAD, UNK

_TOKENS_AT_ONCE, _TITLES_AT_ONCE = 2**23, 128


class TrainingSet:
    def __init__(self, path: str) -> None:
        corpus = Corpus.open(path)
        self.fingerprint, self._vocabulary = corpus.fingerprint, corpus.vocabulary
        self._text = corpus.text
        self._tokens, self._lines, self._stories = map(np.asarray, corpus.train)

    def encode(self, stories: Sequence[Sentences]) -> Stream:
        """Other stories in this corpus's ids. An unknown word becomes PAD, to match nothing."""
        ids = [self._vocabulary.encode(w for line in story for w in line)[:-1] for story in stories]
        words = np.fromiter((word for story in ids for word in story), np.int32)
        places = np.arange(len(ids)).repeat([len(story) for story in ids])
        return np.where(words == UNK, PAD, words), places

    def pieces(self) -> Iterator[Stream]:
        """The words of every story, without titles, a few million at a time."""
        starts, ends = self._lines[self._stories[:-1] + 1], self._lines[self._stories[1:]]
        for piece in np.array_split(np.arange(len(starts)), -(-ends[-1] // _TOKENS_AT_ONCE)):
            words = np.concatenate([self._tokens[starts[i] : ends[i]] for i in piece])
            yield words[words != EOS], piece.repeat((ends - starts)[piece])[words != EOS]

    def look_up(self, titles: Sequence[str]) -> list[tuple[str, ...]]:
        """The sentences, as they were typed, of the story with the nearest title to each."""
        found = [range(self._stories[i] + 1, self._stories[i + 1]) for i in self._nearest(titles)]
        wanted = {line for lines in found for line in lines}
        text = {i: line for i, line in enumerate(self._text("train")) if i in wanted}
        return [tuple(text[i] for i in lines) for lines in found]

    def _nearest(self, titles: Sequence[str]) -> Iterator[int]:
        """For each title, the story whose title is nearest by Jaccard's index. Ties are drawn."""
        known = self._word_sets([self._line(line) for line in self._stories[:-1]])
        sizes, by_word, rng = known.sum(1), known.T.tocsr(), np.random.RandomState(0)
        for first in range(0, len(titles), _TITLES_AT_ONCE):
            some = [set(tokenize(title)) for title in titles[first : first + _TITLES_AT_ONCE]]
            shared = self._word_sets([self._vocabulary.encode(words) for words in some]) @ by_word
            for words, start, end in zip(some, shared.indptr, shared.indptr[1:], strict=False):
                stories, common = shared.indices[start:end], shared.data[start:end]
                nearness = common / (sizes[stories] + len(words) - common)
                best = np.sort(stories[nearness == nearness.max(initial=0)])
                yield rng.choice(best if len(best) else len(sizes))

    def _line(self, line: int) -> list[int]:
        return self._tokens[self._lines[line] : self._lines[line + 1]].tolist()

    def _word_sets(self, lines: Sequence[Sequence[int]]) -> sparse.csr_array:
        cells = [(i, word) for i, line in enumerate(lines) for word in set(line) - {UNK, EOS}]
        rows, words = np.array(cells, int).reshape(-1, 2).T
        return sparse.csr_array(
            (np.ones(len(rows)), (rows, words)), (len(lines), len(self._vocabulary))
        )
