"""RAKE (Rose et al. 2010) over word ids: one keyword for each sentence of a story."""

import collections
import itertools
from collections.abc import Sequence

from storyvae.text.vocabulary import Vocabulary
from storyvae.types import EOS, UNK

_STOP_WORDS = """
a an the this that these those some any each every all both either neither no another other such
i me my mine myself we us our ours ourselves you your yours yourself he him his himself she her
hers herself it its itself they them their theirs themselves who whom whose which what one ones
someone something anyone anything everyone everything nobody nothing
am is are was were be been being have has had having do does did doing done
will would shall should can could may might must ca wo n't not 's 'm 'd 'll 're 've
about above across after against along among around as at before behind below beside between by
down during for from in inside into near of off on onto out outside over since through to toward
towards under until up upon with within without
and but or nor so yet because although though if unless while when where why how than then
again almost already also always even ever finally here however instead just later many more most
much never now often once only own quite rather really same several soon still suddenly there
today too very well yesterday eventually luckily unfortunately away back few lot lots next last
get gets got getting go goes went going gone make makes made take takes took came come comes put
say says said decide decides decided want wants wanted began started day mr mrs ms
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())


def is_word(token: str) -> bool:
    """Or a number: anything but punctuation."""
    return any(map(str.isalnum, token))


class Rake:
    """Extracts keywords that a model's vocabulary holds."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._is_name = [word[0].isupper() for word in vocabulary.words]
        self._is_word = [*map(is_word, vocabulary.words)]
        self._is_content = [
            i == UNK or (i > EOS and word.lower() not in STOP_WORDS and any(map(str.isalpha, word)))
            for i, word in enumerate(vocabulary.words)
        ]

    def of_title(self, title: Sequence[int]) -> list[int]:
        """The title's known content words, in order, each once."""
        return list(dict.fromkeys(w for w in title if w != UNK and self._is_content[w]))

    def of_story(self, title: Sequence[int], sentences: Sequence[Sequence[int]]) -> list[int]:
        """Each sentence's best unused word; failing that a used one, and then any token.

        A word scores its degree over its frequency, in runs between stop words. Ties go to a word
        that is no name, then to the most mentioned, then to the last.
        """
        degree: collections.Counter[int] = collections.Counter()
        frequency: collections.Counter[int] = collections.Counter()
        for sentence in sentences:
            for is_content, group in itertools.groupby(sentence, self._is_content.__getitem__):
                run = list(group) if is_content else []
                frequency.update(run)
                for word in run:
                    degree[word] += len(run)

        plan: list[int] = []

        def merit(word: int) -> tuple[float, ...]:
            if word <= EOS or not self._is_content[word]:
                return (0, word > EOS and self._is_word[word], word == UNK, word > EOS)
            score, mentions = degree[word] / frequency[word], frequency[word] + (word in title)
            return (1, word not in plan, score, not self._is_name[word], mentions)

        for sentence in sentences:  # The last of equals wins: a phrase ends with its head word.
            plan.append(max(reversed(sentence), key=merit))
        return plan
