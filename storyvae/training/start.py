"""How a run begins: the model that fits the corpus, and weights taken from another model."""

import dataclasses
import logging

import numpy as np
from flax import traverse_util

from storyvae.data.corpus import Corpus
from storyvae.errors import UserError
from storyvae.models.interface import NetworkSpec
from storyvae.models.registry import param_shapes
from storyvae.spec.decoding import Decoding
from storyvae.storage.model_folder import Description, SavedModel
from storyvae.text.tokenizers.words import WordTokenizer
from storyvae.types import Params

_LOG = logging.getLogger(__name__)


def describe(
    spec: NetworkSpec, decoding: Decoding, corpus: Corpus, source: SavedModel | None = None
) -> Description:
    """The corpus decides the words, unless a model does, and whether stories end by themselves."""
    spec = spec.for_run(source.description.spec if source else None)
    tokenizer = spec.pretrained_tokenizer() or (
        source.description.tokenizer
        if source
        else WordTokenizer(corpus.vocabulary.first(spec.vocab_size))
    )
    counts = np.diff(corpus.train.story_starts) - 1
    open_ended = bool(counts.min() < counts.max())
    spec = dataclasses.replace(spec, vocab_size=len(tokenizer.tokens), open_ended=open_ended)
    if source:
        _check_fit(spec, source)
    return Description(spec, tokenizer, int(counts.max()), decoding)


def with_weights_of(source: SavedModel, fresh: Params) -> Params:
    """`fresh`, with each weight that the source also has taken from there."""
    theirs, ours = map(traverse_util.flatten_dict, (source.params, fresh))
    return traverse_util.unflatten_dict({name: theirs.get(name, w) for name, w in ours.items()})


def _check_fit(spec: NetworkSpec, source: SavedModel) -> None:
    old, new = dataclasses.asdict(source.description.spec), dataclasses.asdict(spec)
    changes = ", ".join(
        f"model.{name}={old[name]}"
        for name in sorted(old.keys() & new.keys() - {"open_ended"})
        if old[name] != new[name]
    )
    if spec.family != source.description.spec.family:
        raise UserError("--init_from is another kind of model; use the preset that it had.")
    theirs, ours = map(traverse_util.flatten_dict, (source.params, param_shapes(spec)))
    if any(theirs[name].shape != ours[name].shape for name in theirs.keys() & ours.keys()):
        raise UserError(f"--init_from has other sizes ({changes}); use its preset and scale.")
    if changes:
        _LOG.warning("--init_from differs from this config: it has %s.", changes)
