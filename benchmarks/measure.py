"""Times storyvae once, in a process of its own, and prints one JSON line.

python -m benchmarks.measure --data=PREPARED [--preset=as2s,paper] [--config.FIELD=VALUE ...]
"""

import functools
import itertools
import json
import resource
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

from benchmarks.job import BATCH, PRETRAINED_BATCH, TEMPERATURE, WORDS
from benchmarks.profiling import top_operations
from storyvae.cli.config import read_config, specs
from storyvae.data.corpus import Corpus, Split
from storyvae.inference.generation import Generation, rows_of
from storyvae.inference.loaded import LoadedModel
from storyvae.models.interface import NetworkSpec
from storyvae.models.recurrent.spec import RecurrentSpec
from storyvae.models.registry import build, init_params
from storyvae.runtime import devices, startup
from storyvae.spec.decoding import Decoding, Request
from storyvae.spec.execution import Execution
from storyvae.spec.training import TrainSpec
from storyvae.storage.model_folder import Description
from storyvae.text.tokenizers.words import WordTokenizer
from storyvae.text.vocabulary import Vocabulary
from storyvae.training.loader import DataLoader
from storyvae.training.start import describe
from storyvae.training.step import initial_state, make_train_step

_DATA = flags.DEFINE_string("data", None, "A prepared folder.", required=True)
_PRESET = flags.DEFINE_string("preset", "cvae_cache,paper", "What --config is to `train`.")
_STORY_TOKENS = flags.DEFINE_integer("story_tokens", 0, "Regroup into stories about this long.")
_STEPS = flags.DEFINE_integer("steps", 3, "Timed repeats, after one that compiles.")
_DECODE = flags.DEFINE_bool("decode", True, "Time decoding.")
_TRAIN = flags.DEFINE_bool("train", True, "Time training.")
_PROFILE = flags.DEFINE_bool("profile", False, "Also name the operations that take longest.")


def timed(work: Callable[[int], object]) -> float:
    """The median seconds of `work`, after a first call that warms it up."""
    seconds = []
    for i in range(_STEPS.value + 1):
        start = time.perf_counter()
        jax.block_until_ready(work(i))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def matrix_rate(precision: str) -> float:
    """The best FLOP/s of one large product, times the count of devices."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jnp.ones((size, size), precision)
    product = jax.jit(
        lambda x: jnp.dot(x, x, precision="highest", preferred_element_type="float32")
    )
    seconds = timeit.repeat(lambda: product(matrix).block_until_ready(), number=1, repeat=10)
    return jax.device_count() * 2 * size**3 / min(seconds)


def training_flops(m: RecurrentSpec, lines: np.ndarray) -> float:
    """The products that an exact step needs for real tokens, forward and backward, per story."""
    lengths, hidden = (lines > 0).sum(2), m.hidden_size
    cached = np.minimum(np.cumsum(lengths[:, 1:-2] - 1, 1), m.cache_size).sum()
    gru, sentences = 3 * hidden * (m.embed_size + hidden), lengths[:, 1:].size
    products = (
        2 * gru * (lengths.sum() + cached)
        + 2 * hidden * m.attention_size * (lengths[:, :-1].sum() + cached)
        + (gru + 6 * hidden**2 + hidden * (m.attention_size + m.vocab_size)) * lengths[:, 1:].sum()
        + (10 * hidden**2 + hidden * m.attention_size) * lengths[:, 3:].sum()
        + m.bag_size * m.vocab_size * sentences
    )
    return 6 * float(products) / len(lines)


def filled(words: Vocabulary, size: int) -> Vocabulary:
    """Exactly `size` words, so that a small corpus does not shrink the model."""
    known = words.first(size).words
    return Vocabulary([*known, *(f"<{i}>" for i in range(len(known), size))])


def regrouped(split: Split, tokens: int) -> Split:
    """The same lines, in stories of equal counts of sentences that average `tokens`."""
    lengths = np.diff(split.line_starts)
    lines = 1 + round(tokens / lengths.mean())
    return split._replace(story_starts=np.arange(0, len(lengths) + 1, lines))


def described(model: NetworkSpec, corpus: Corpus) -> Description:
    if model.pretrained_tokenizer():
        return describe(model, Decoding(), corpus)
    return Description(model, WordTokenizer(filled(corpus.vocabulary, model.vocab_size)), 5)


def time_training(
    description: Description, corpus: Corpus, train: TrainSpec, execution: Execution
) -> dict[str, Any]:
    model, width = description.spec, execution.steps_per_dispatch
    split, ids = corpus.for_model("train", description)
    split = regrouped(split, _STORY_TOKENS.value) if _STORY_TOKENS.value else split
    if model.traits.packed:  # Its steps differ in length, so one batch is repeated.
        split = split.first(train.batch_size)
    loader = DataLoader(split, ids, description, train, execution.static_shapes)
    step = make_train_step(build(model, execution), train)
    frozen = model.frozen_params(execution.precision)
    state = devices.replicate(initial_state(model, train)._replace(frozen=frozen))
    # As in training, the next batch is built while an accelerator works on this one.
    dispatches = 1 if jax.default_backend() == "cpu" else 20

    def train_some(i: int) -> object:
        nonlocal state
        for j in range(i * dispatches, (i + 1) * dispatches):
            state, metrics, _ = step(state, loader.training(j * width, width, width))
        return metrics

    jax.block_until_ready(train_some(0))
    startup.return_freed_memory()  # As the training loop does. The next step takes it back.
    speed = train.batch_size * width * dispatches / timed(lambda i: train_some(i + 1))
    lines = split.padded(np.arange(min(1000, split.size)), split.shape, model.vocab_size)
    result: dict[str, Any] = {"train_stories_per_s": speed}
    result["train_tokens_per_s"] = speed * np.count_nonzero(lines[:, 1:]) / len(lines)
    if not train.negatives and isinstance(model, RecurrentSpec) and model.cache_size:
        result["train_gflop_per_s"] = speed * training_flops(model, lines) / 1e9
        result["matrix_gflop_per_s"] = matrix_rate(execution.precision) / 1e9
    if _PROFILE.value:
        result["train_profile"] = top_operations(lambda: train_some(0))
    return result


def time_decoding(description: Description, corpus: Corpus, execution: Execution) -> dict[str, Any]:
    """A pretrained model writes one draft with no plan, as its peers do."""
    traits, params = description.spec.traits, init_params(description.spec, jax.random.key(0))
    model = LoadedModel(description, params, execution)
    batch = PRETRAINED_BATCH if traits.packed else BATCH
    lines = list(itertools.islice(corpus.text("train"), corpus.train.story_starts[batch]))
    rows = rows_of([lines[i] for i in corpus.train.story_starts[:batch]])
    temperature = TEMPERATURE if traits.packed else 0.0
    decoding = Decoding(temperature=temperature, min_tokens=WORDS, max_tokens=WORDS)

    def decode(count: int, seed: int) -> object:
        request = Request(decoding, seed, batch_size=batch, plan=not traits.plan_inline)
        return list(Generation(model, request).batches(rows[:count], count))

    speed = batch / timed(functools.partial(decode, batch))
    result: dict[str, Any] = {"decode_stories_per_s": speed}
    result["decode_tokens_per_s"] = speed * description.sentences * WORDS
    result["one_story_ms"] = 1000 * timed(functools.partial(decode, 1))
    if _PROFILE.value:
        result["decode_profile"] = top_operations(lambda: decode(batch, 0))
    return result


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    startup.keep_freed_memory()
    startup.cache_compiled_programs()
    fields: tuple[str, ...] = f"train.batch_size={BATCH}", "train.negatives=0", "precision=float32"
    if _PRESET.value.startswith("cvae_cache"):  # As the baseline has it.
        fields += ("model.title_in_cache=False",)
    config = read_config(_PRESET.value, [*(f"--config.{x}" for x in fields), *argv[1:]])
    model, train, execution, _ = specs(config, jax.default_backend())
    corpus = Corpus.open(_DATA.value)
    description = described(model, corpus)
    result = time_training(description, corpus, train, execution) if _TRAIN.value else {}
    startup.return_freed_memory()
    result |= time_decoding(description, corpus, execution) if _DECODE.value else {}
    result["peak_rss_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    if memory := jax.local_devices()[0].memory_stats():
        result["peak_device_mb"] = memory["peak_bytes_in_use"] / 2**20
    print(json.dumps(result))


if __name__ == "__main__":
    app.run(main, flags_parser=lambda argv: flags.FLAGS(argv, known_only=True))
