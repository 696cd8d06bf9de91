"""How a run begins: the model that fits the corpus, and weights taken from another model."""

import dataclasses
import logging
from typing import Any

import numpy as np
from flax import traverse_util

from storyvae.data.corpus import Corpus, Split
from storyvae.errors import UserError
from storyvae.models.interface import NetworkSpec
from storyvae.models.registry import param_shapes
from storyvae.spec.checks import MAX_LINE_TOKENS
from storyvae.spec.decoding import Decoding
from storyvae.storage.checkpoints import checksum
from storyvae.storage.model_folder import Description, SavedModel
from storyvae.storage.workdir import Run
from storyvae.text.tokenizers.words import WordTokenizer
from storyvae.text.vocabulary import SPECIALS, Vocabulary
from storyvae.types import UNK, Params

_LOG = logging.getLogger(__name__)
_FIXED_SHARE = 0.9  # If so many stories have one count of sentences, a model need not learn to end.


def describe(
    spec: NetworkSpec,
    decoding: Decoding,
    corpus: Corpus,
    source: SavedModel | None = None,
    **options: Any,
) -> Description:
    """The corpus decides the words, unless a base does, and the length of stories and sentences.

    Its words are added to a source's. A source's decoding is kept, but for the user's `options`.
    """
    spec = spec.for_run(source.description.spec if source else None)
    tokenizer = spec.pretrained_tokenizer()
    if not tokenizer:
        words = corpus.vocabulary.first(spec.vocab_size)
        if source and (known := source.description.tokenizer.vocabulary):
            new = [x for x in words.words[len(SPECIALS) :] if x not in known]
            words = Vocabulary([*known.words, *new])
        tokenizer = WordTokenizer(words)
    counts = np.bincount(np.diff(corpus.train.story_starts) - 2).tolist()
    open_ended = bool(tokenizer.vocabulary) and max(counts) < _FIXED_SHARE * sum(counts)
    spec = dataclasses.replace(spec, vocab_size=len(tokenizer.tokens), open_ended=open_ended)
    limit = _max_tokens(corpus.tokenized("train", tokenizer, spec.traits.outlined)[0])
    if source:
        _check_fit(dataclasses.replace(spec, vocab_size=source.description.spec.vocab_size), source)
    if source and source.description.spec.traits.outlined == spec.traits.outlined:
        decoding = source.description.decoding.changed(None, **options)
        limit = max(limit, decoding.max_tokens)
    decoding = decoding.changed(max_tokens=options.get("max_tokens", limit))
    varied = tuple(counts) if max(counts) < sum(counts) else ()
    return Description(spec, tokenizer, len(counts), decoding, varied)


def _max_tokens(split: Split) -> int:
    """A tenth more than the longest sentence has."""
    longest = np.delete(np.diff(split.line_starts), split.story_starts[:-1]).max() - 1
    return int(np.clip(longest + longest // 10, Decoding.max_tokens, MAX_LINE_TOKENS))


def with_weights_of(source: SavedModel, fresh: Params) -> Params:
    """`fresh`, with each weight that the source also has taken from there.

    A new word starts with the vectors of UNK, as which it was read, and as unlikely as the rarest.
    """

    def widened(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        if old.ndim == 1:
            return np.pad(old, (0, len(new) - len(old)), "minimum")
        places = (
            np.where(np.arange(n) < m, np.arange(n), UNK)
            for m, n in zip(old.shape, new.shape, strict=True)
        )
        return np.asarray(old)[np.ix_(*places)]

    theirs, ours = map(traverse_util.flatten_dict, (source.params, fresh))
    return traverse_util.unflatten_dict(
        {name: widened(theirs[name], w) if name in theirs else w for name, w in ours.items()}
    )


def _check_fit(spec: NetworkSpec, source: SavedModel) -> None:
    old, new = dataclasses.asdict(source.description.spec), dataclasses.asdict(spec)
    changes = ", ".join(
        f"model.{name}={old[name]}"
        for name in sorted(old.keys() & new.keys() - {"open_ended"})
        if old[name] != new[name]
    )
    if not isinstance(source.description.spec, type(spec)):
        raise UserError("--init_from is another kind of model; use the preset that it had.")
    theirs, ours = map(traverse_util.flatten_dict, (source.params, param_shapes(spec)))
    if any(theirs[name].shape != ours[name].shape for name in theirs.keys() & ours.keys()):
        raise UserError(f"--init_from has other sizes ({changes}); use its preset and scale.")
    if changes:
        _LOG.warning("--init_from differs from this config: it has %s.", changes)


def new_run(
    config: Any, specs: Any, chosen: dict[str, Any], corpus: Corpus, source: SavedModel | None
) -> tuple[Description, Run]:
    """What a workdir records of a config's `specs`, of which the user has `chosen` some fields."""
    description = describe(specs.model, specs.decoding, corpus, source, **chosen["decoding"])
    spec = description.spec
    train, has_trained_latent = specs.train, source and source.description.spec.traits.latent_size
    if has_trained_latent and not chosen["train"].keys() & {"kl_anneal_fraction", "kl_cycles"}:
        train = dataclasses.replace(train, kl_anneal_fraction=0.0)
    data = corpus.fingerprint, corpus.text_fingerprint(description.tokenizer, spec.traits.outlined)
    weights = f"{checksum(source.params):08x}" if source else ""
    origin = weights, config.get("preset", "")
    precision, is_default = specs.execution.precision, config.precision is None
    return description, Run(train, precision, train.steps, *data, *origin, is_default)
