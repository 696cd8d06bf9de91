"""Every score that needs only the text of the stories."""

from collections.abc import Sequence

import numpy as np

from storyvae.evaluation.results import Result
from storyvae.evaluation.systems import System, fingerprint
from storyvae.evaluation.training_set import TrainingSet
from storyvae.metrics import overlap, repetition, resampling
from storyvae.metrics.grams import ORDERS, grams_of
from storyvae.text.tokens import tokenize
from storyvae.version import __version__

_EXAMPLES = 10


def score_text(system: System, training: TrainingSet | None = None) -> Result:
    stories = [_tokens(story.sentences) for story in system.stories]
    each = [_tokens(row.sentences) for row in system.references]
    references = [each[i] for i in system.titles]
    kept = resampling.halves(len(each))[:, system.titles]  # A title's samples stay together.

    grams, result = grams_of(stories), Result(system.name)
    bleu = overlap.bleu(stories, references, kept)
    result.add({f"bleu_{n}": values for n, values in zip(ORDERS, bleu, strict=True)})
    result.add({f"distinct_{n}": 100 * grams[n].distinct_share(kept) for n in ORDERS})
    result.add(repetition.between_stories(grams[3], kept))
    result.add(repetition.inside_stories(grams[3], kept))
    result.add({"repeated_trigrams": repetition.repeated_trigrams(grams[3], kept)})
    if training:
        result.add({"copied": overlap.copied(training.encode(stories), training.pieces(), kept)})
    plans = [_tokens(story.plan) for story in system.stories]
    if any(plans):
        result.add(overlap.keyword_use(stories, plans, kept))

    lengths = grams[1].per_story(len(stories))
    result.add({"length": resampling.ratio(kept, lengths, np.ones(()))})
    result.scores |= {
        "reference_length": sum(len(line) for story in references for line in story) / len(stories),
        "stories": len(stories),
        "empty_stories": int((lengths == 0).sum()),
    }
    result.signature = {
        "storyvae": __version__,
        "references": fingerprint(system.references),
        "titles": str(len(each)),
        "stories": str(len(stories)),
        "tokens": "nltk,lower",
        "bleu": "corpus,story,cumulative,unsmoothed",
        "draws": f"{len(kept) - 1}-halves",
    } | ({"data": training.fingerprint} if training else {})
    first = system.first_samples()
    result.examples = {row.id: first[row.id].story for row in system.references[:_EXAMPLES]}
    return result


def _tokens(sentences: Sequence[str]) -> list[list[str]]:
    return [tokenize(sentence) for sentence in sentences]
