"""Every score that needs a model's weights: what it makes of human stories."""

import collections
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from storyvae.data.entries import Entry, ReadOptions
from storyvae.data.readers import Row, read_entries
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.evaluation.results import Result
from storyvae.inference.encoding import EncodedStory
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.scorer import score_stories
from storyvae.inference.scores import StoryScores, in_units_of
from storyvae.inference.token_sampler import TokenSampler
from storyvae.inference.writer import Prompt, write_all
from storyvae.metrics import latent, resampling
from storyvae.metrics.resampling import Values
from storyvae.spec.decoding import Decoding
from storyvae.types import EOS, UNK

_RIVAL_TITLES = 9


def read_cloze(path: str, encoding: str) -> list[tuple[Entry, Entry]]:
    """Each story with its right ending, and with its wrong one."""
    readings = [ReadOptions(encoding, needs_title=False, wrong_endings=x) for x in (False, True)]
    pairs = list(zip(*(read_entries(path, reading) for reading in readings), strict=True))
    if all(right == wrong for right, wrong in pairs):
        raise UserError(
            f"{path} has no RandomFifthSentenceQuiz1 and 2; give --cloze a Story Cloze Test file."
        )
    return pairs


class Evaluator:
    def __init__(self, model: LoadedModel, seed: int) -> None:
        self._model, self._description, self._seed = model, model.description, seed
        # Stories are compared by their text's exact likelihood if there is one, else by a bound.
        self._is_exact = model.description.spec.traits.optional_latent

    def add_to(self, result: Result, rows: Sequence[Row], draws: int) -> int:
        """Returns the draws of z that it took. Beside an exact likelihood, one gives the bound."""
        rows = sorted(rows, key=lambda row: len(row.sentences))  # So that batches are full.
        stories = [self._encode(row.title, row.sentences, row.where) for row in rows]
        scored = self._score(stories, "perplexity", draws := 1 if self._is_exact else draws)
        tokens, own = [s.tokens.sum() for s in scored], self._compared(stories, "titles")
        nats = {"perplexity_bound": [s.bound.sum() for s in scored]}
        if self._is_exact:
            nats["text_perplexity"] = [s.bound.sum() for s in own]
        else:
            nats["perplexity"] = [s.weighted.sum() for s in scored]
        result.add({name: np.exp(-_pooled(x, tokens)) for name, x in nats.items()})
        unknown = sum(line.count(UNK) for story in stories for line in story.lines)
        result.scores["unknown_words"] = 100 * unknown / sum(tokens)
        if self._description.spec.traits.latent_size:
            self._add_latent_use(result, stories, scored)
            result.add(self._recovery(stories, scored))
        result.add(self._title_ranking(rows, stories, [s.bound.sum() for s in own]))
        return draws

    def cloze(self, pairs: Sequence[tuple[Entry, Entry]]) -> Values:
        """How often the right ending has the higher bound for each token. Ties lose."""

        def endings(entries: Sequence[Entry]) -> np.ndarray:
            stories = [self._encode(e.title, e.sentences(), e.where) for e in entries]
            scored = zip(stories, self._compared(stories, "Story Cloze"), strict=True)
            return np.array([(s.bound / s.tokens)[len(story.lines) - 1] for story, s in scored])

        right, wrong = map(endings, zip(*pairs, strict=True))
        return 100 * _pooled(right > wrong, 1)

    def _add_latent_use(
        self, result: Result, stories: Sequence[EncodedStory], scored: Sequence[StoryScores]
    ) -> None:
        at_prior = self._score(stories, "the prior", at_prior=True)
        gaps = [(s.words.mean(0) - p.words).sum() for s, p in zip(scored, at_prior, strict=True)]
        sentences = [len(s.tokens) for s in scored]
        kl = _pooled([s.kl.sum() for s in scored], sentences)
        result.add({"kl": kl, "reconstruction_gap": _pooled(gaps, sentences)})

        means, stds = np.concatenate([in_units_of(s.posterior, s.prior) for s in scored], 1)
        by_dimension = np.concatenate([s.posterior.kl(s.prior) for s in scored]).mean(0)
        result.scores |= {
            "kl_by_dimension": by_dimension.round(4).tolist(),
            "mutual_information": latent.mutual_information(means, stds),
            "mutual_information_limit": np.log(min(len(means), latent.MIXED_SENTENCES)),
            "active_units": latent.active_units(means),
        }

    def _recovery(
        self, stories: Sequence[EncodedStory], scored: Sequence[StoryScores]
    ) -> dict[str, Values]:
        """The share of a sentence's tokens that greedy decoding writes, from each Gaussian's mean.

        Each story gives one sentence, taking the positions in turn. Its context is the true one.
        """
        at = [i % len(story.lines) for i, story in enumerate(stories)]
        gapped = [
            story._replace(lines=[*story.lines[:k], *[[]] * (len(story.lines) - k)])
            for story, k in zip(stories, at, strict=True)
        ]
        lost = [story.lines[k] for story, k in zip(stories, at, strict=True)]
        decoding, shares = Decoding(max_tokens=self._description.decoding.max_tokens), {}
        sampler = TokenSampler.of(decoding, self._description.tokenizer)
        for side in ("posterior", "prior"):
            means = [getattr(s, side).mean[: k + 1] for s, k in zip(scored, at, strict=True)]
            prompts = [Prompt(x, self._seed, i, 0, means[i]) for i, x in enumerate(gapped)]
            written = write_all(self._model, prompts, sampler)
            found = [
                (_words(story.lines[k]) & _words(line)).total()
                for story, k, line in zip(written, at, lost, strict=True)
            ]
            shares[f"recovery_{side}"] = 100 * _pooled(found, [len(line) - 1 for line in lost])
        return shares

    def _title_ranking(
        self, rows: Sequence[Row], stories: Sequence[EncodedStory], own: list[float]
    ) -> dict[str, Values]:
        """How often a story's bound is higher under its title than under nine others. Ties lose.

        Titles count as different if the model reads them differently. Too few give no score.
        """
        titles = {tuple(story.title): row.title for story, row in zip(stories, rows, strict=True)}
        if len(titles) <= _RIVAL_TITLES:
            return {}
        keys, rng, rivals = list(titles), np.random.RandomState(self._seed), []
        for story in stories:
            drawn = (keys[i] for i in rng.choice(len(keys), _RIVAL_TITLES + 1, replace=False))
            rivals.append([titles[key] for key in drawn if key != tuple(story.title)])

        def bounds(some: Sequence[EncodedStory], label: str) -> list[float]:
            return [s.bound.sum() for s in self._compared(some, label)]

        others = [
            bounds(
                [
                    self._encode(r[k], row.sentences, row.where)
                    for r, row in zip(rivals, rows, strict=True)
                ],
                f"other titles {k + 1}/{_RIVAL_TITLES}",
            )
            for k in range(_RIVAL_TITLES)
        ]
        return {"title_ranking": 100 * _pooled(own > np.max(others, 0), 1)}

    def _encode(self, title: str, sentences: Sequence[str], where: str) -> EncodedStory:
        return self._model.encode(Story(title=title, sentences=tuple(sentences)), f"{where}: ")

    def _compared(self, stories: Sequence[EncodedStory], label: str) -> list[StoryScores]:
        return self._score(stories, label, 0 if self._is_exact else 1)

    def _score(
        self, stories: Sequence[EncodedStory], label: str, draws: int = 1, at_prior: bool = False
    ) -> list[StoryScores]:
        scored = score_stories(self._model, stories, draws, self._seed, at_prior)
        return list(tqdm(scored, label, len(stories), leave=False, unit=" stories", disable=None))


def _pooled(parts: ArrayLike, wholes: ArrayLike) -> Values:
    """One sum over another: for all the stories, and then for each draw."""
    parts = np.asarray(parts, float)
    return resampling.ratio(resampling.halves(len(parts)), parts, np.asarray(wholes))


def _words(line: Sequence[int]) -> collections.Counter[int]:
    return collections.Counter(word for word in line if word > EOS)
