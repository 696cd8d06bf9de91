"""Small models, stories and child processes."""

import dataclasses
import json
import os
import pathlib
import subprocess
import sys
import time

import jax
import numpy as np

from storyvae.configs.presets import SWITCHES
from storyvae.inference.token_sampler import TokenSampler
from storyvae.models.batch import arrange, padded
from storyvae.models.convolutional.spec import ConvSpec
from storyvae.models.recurrent.spec import RecurrentSpec
from storyvae.models.registry import param_shapes
from storyvae.spec.decoding import Decoding
from storyvae.spec.execution import Execution
from storyvae.spec.training import TrainSpec
from storyvae.storage.model_folder import Description
from storyvae.text.tokenizers.words import WordTokenizer
from storyvae.text.vocabulary import SPECIALS, Vocabulary
from storyvae.training.loader import DataLoader
from storyvae.training.optimizer import init_optimizer
from storyvae.training.step import TrainState

ROOT = pathlib.Path(__file__).parent.parent
DEMO = ROOT / "storyvae" / "data" / "demo.csv"
RELEASED = ROOT / "tests" / "released"

# No two sizes are equal, so that a swapped axis cannot pass.
SPEC = RecurrentSpec(
    vocab_size=23,
    embed_size=5,
    hidden_size=6,
    attention_size=4,
    latent_size=3,
    prior_size=8,
    bag_size=9,
    cache_size=7,
)
TIED = dataclasses.replace(SPEC, embed_size=6, bag_size=6, tie_embeddings=True, title_in_cache=True)
PRESETS = {
    name: dataclasses.replace(
        SPEC, history_size=17, guide_size=11 * ("pointer" in switches), **switches
    )
    for name, switches in SWITCHES.items()
}
CONV = ConvSpec(23, embed_size=8, encoder_widths=(5,), decoder_widths=(6,), heads=2, positions=36)
WORDS = Vocabulary([*SPECIALS, "the", "a", *(f"w{i}" for i in range(6, 23))])
TOKENIZER = WordTokenizer(WORDS)
PLAIN = Execution()
# Nothing divides evenly: groups, chunks and tiles all end ragged.
FAST = Execution(block_rows=4, softmax_rows=16, softmax_words=7, kv_block=4, decoder_rows=16)
QUICK = "--config.execution.block_rows=0", "--config.execution.softmax_rows=0"  # To compile.


def random_params(spec, scale=0.5):
    """Weights large enough that every part matters, and biases that are not zero."""
    rng = np.random.default_rng(0)
    shapes = param_shapes(spec)
    return jax.tree.map(lambda x: rng.normal(0, scale, x.shape).astype(np.float32), shapes)


def state_of(params, spec=TrainSpec(1, 1)):  # noqa: B008
    return TrainState(
        np.int32(0), np.int32(0), params, jax.device_get(init_optimizer(spec, params))
    )


def in_float64(params):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), params)


def random_stories(seed, line_counts, longest=6):
    rng = np.random.default_rng(seed)
    return [
        [
            [*rng.integers(4, SPEC.vocab_size, rng.integers(1, longest + 1)).tolist(), 3]
            for _ in range(count)
        ]
        for count in line_counts
    ]


def pad(stories, lines=6, tokens=7):
    return padded(stories, len(stories), lines, tokens)


def batch(stories, spec, lines=6, tokens=7):
    plans = [TOKENIZER.keywords(s[0], s[1:]) if s and spec.traits.has_plan else [] for s in stories]
    width = (lines - 1) * tokens * spec.traits.one_pass
    return arrange(pad(stories, lines, tokens), pad(plans, lines - 1, 1), spec.open_ended, width)


def loader_of(split, model, spec, static_shapes=False):
    ids, description = np.arange(23, dtype=np.int32), Description(model, TOKENIZER, 5)
    return DataLoader(split, ids, description, spec, static_shapes)


def token_sampler(kind=TokenSampler, **options):
    return kind.of(Decoding(**options), TOKENIZER)


def assert_trees_close(a, b, **tolerance):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, **tolerance), a, b)


def read_jsonl(path):
    return [json.loads(line) for line in pathlib.Path(path).read_text().splitlines()]


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def losses(workdir):
    """The log of a run, without what depends on the clock."""
    rows = read_jsonl(workdir / "metrics.jsonl")
    return [{name: x for name, x in row.items() if "per_second" not in name} for row in rows]


def last_checksums(workdir):
    record = max((workdir / "checkpoints").glob("*.json"), key=lambda path: int(path.stem))
    return record.stem, json.loads(record.read_text())["checksums"]


def start(*argv, devices=1, prefix=()):
    """A real `python -m storyvae`."""
    return subprocess.Popen(
        [*prefix, sys.executable, "-m", "storyvae", *map(str, argv)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, out + err
    return out, err


def wait_for(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.001)
