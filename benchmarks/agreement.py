"""One train step and one decode of each family in float32, as a JSON line to compare by.

python -m benchmarks.agreement --data=PREPARED --base=FOLDER --settings=gpu
"""

import json
from typing import Any

import jax
from absl import app, flags, logging

from storyvae.cli.config import read_config, specs
from storyvae.data.corpus import Corpus
from storyvae.inference.generation import Generation, rows_of
from storyvae.inference.loaded import LoadedModel
from storyvae.models.registry import build, init_params
from storyvae.runtime import devices
from storyvae.spec.decoding import Decoding, Request
from storyvae.training.loader import DataLoader
from storyvae.training.start import describe
from storyvae.training.step import initial_state, make_train_step

_DATA = flags.DEFINE_string("data", None, "A prepared folder.", required=True)
_BASE = flags.DEFINE_string("base", None, "A tiny base.", required=True)
_SETTINGS = flags.DEFINE_enum("settings", "cpu", ["cpu", "gpu"], "Whose `execution` to use.")
_STORIES = 8


def outcome(corpus: Corpus, preset: str, *fields: str) -> dict[str, Any]:
    fields += f"train.batch_size={_STORIES}", "precision=float32"
    overrides = [f"--config.{x}" for x in fields]
    model, train, execution, _ = specs(read_config(f"{preset},tiny", overrides), _SETTINGS.value)
    description = describe(model, Decoding(), corpus)
    state = initial_state(model := description.spec, train)

    titles = rows_of(corpus.vocabulary.words[20 : 20 + _STORIES])
    request = Request(Decoding(max_tokens=8, block_ngrams=1))
    params = init_params(model, jax.random.key(0))  # A run's Zipf biases would decide every word.
    generation = Generation(LoadedModel(description, params, execution), request)
    (stories,) = generation.batches(titles, _STORIES)

    split = corpus.for_model("valid", description)
    batch = DataLoader(*split, description, train, execution.static_shapes).training(0)
    state = devices.replicate(state._replace(frozen=model.frozen_params("float32")))
    _, metrics, _ = make_train_step(build(model, execution), train)(state, batch)
    figures = {name: jax.device_get(metrics[name]).item() for name in ("loss", "gradient_norm")}
    return figures | {"stories": [story.story for story in stories]}


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    corpus, pretrained = (
        Corpus.open(_DATA.value),
        (f"model.base={_BASE.value}", "model.latent_size=8"),
    )
    presets = {"cvae_cache": (), "hierarchical": (), "transformer_cvae": pretrained}
    print(json.dumps({name: outcome(corpus, name, *fields) for name, fields in presets.items()}))


if __name__ == "__main__":
    app.run(main)
