"""Times storyvae once, in a process of its own, and prints one JSON line.

python -m benchmarks.measure --data=PREPARED [--preset=as2s,paper] [--config.FIELD=VALUE ...]
"""

import dataclasses
import json
import resource
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

from storyvae.cli.config import read_config, specs
from storyvae.data.corpus import Corpus, Split
from storyvae.models.recurrent.spec import RecurrentSpec
from storyvae.models.registry import build
from storyvae.nn.linear import contract
from storyvae.runtime import devices, startup
from storyvae.sampling.generator import Generator
from storyvae.sampling.prompts import rows_of
from storyvae.spec.decoding import Decoding, Request
from storyvae.storage.model_folder import Description
from storyvae.text.display import readable
from storyvae.text.tokenizers.words import WordTokenizer
from storyvae.text.vocabulary import Vocabulary
from storyvae.training.loader import DataLoader
from storyvae.training.step import initial_state, make_train_step

_DATA = flags.DEFINE_string("data", None, "A prepared folder.", required=True)
_PRESET = flags.DEFINE_string("preset", "cvae_cache,paper", "What --config is to `train`.")
_STORY_TOKENS = flags.DEFINE_integer("story_tokens", 0, "Regroup into stories about this long.")
_STEPS = flags.DEFINE_integer("steps", 3, "Timed repeats, after one that compiles.")
_DECODE = flags.DEFINE_bool("decode", True, "Time decoding too.")
BATCH, WORDS = 80, 12  # As the baseline has them.


def timed(work: Callable[[int], object]) -> tuple[float, float]:
    """The median seconds of `work`, and how many more its first call took."""
    seconds = []
    for i in range(_STEPS.value + 1):
        start = time.perf_counter()
        jax.block_until_ready(work(i))
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[1:])
    return median, seconds[0] - median


def matrix_rate(precision: str) -> float:
    """The FLOP/s of one large product, times the count of devices."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jnp.ones((size, size), precision)
    product = jax.jit(lambda x: contract("ij,jk->ik", x, x, precision))
    return jax.device_count() * 2 * size**3 / timed(lambda _: product(matrix))[0]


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


def main(argv: list[str]) -> None:
    startup.keep_freed_memory()
    config = read_config(_PRESET.value, [f"--config.train.batch_size={BATCH}", *argv[1:]])
    model, train, execution, _ = specs(config, jax.default_backend())
    corpus = Corpus.open(_DATA.value)
    split = regrouped(corpus.train, _STORY_TOKENS.value) if _STORY_TOKENS.value else corpus.train
    description = Description(model, WordTokenizer(filled(corpus.vocabulary, model.vocab_size)), 5)
    loader = DataLoader(
        split, corpus.tokenized("train", description.tokenizer)[1], description, train
    )
    width = execution.steps_per_dispatch
    step = make_train_step(build(model, execution), train)
    state = devices.replicate(initial_state(model, train))
    # As in training, the next batch is built while an accelerator works on this one.
    dispatches = 1 if jax.default_backend() == "cpu" else 20

    def train_some(i: int) -> object:
        nonlocal state
        for j in range(i * dispatches, (i + 1) * dispatches):
            state, metrics, _ = step(state, loader.training(j * width, width, width))
        return metrics

    start = time.perf_counter()
    jax.block_until_ready(train_some(0))
    first_seconds = time.perf_counter() - start
    startup.return_freed_memory()  # As the training loop does.
    seconds, _ = timed(lambda i: train_some(i + 1))
    compile_seconds = first_seconds - seconds
    speed = train.batch_size * width * dispatches / seconds
    lines = split.padded(np.arange(min(1000, split.size)), split.shape, model.vocab_size)
    result = {"train_stories_per_s": speed, "train_compile_s": compile_seconds}
    result["train_tokens_per_s"] = speed * np.count_nonzero(lines[:, 1:]) / len(lines)
    result["peak_rss_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    if memory := jax.local_devices()[0].memory_stats():
        result["peak_device_mb"] = memory["peak_bytes_in_use"] / 2**20
    rate = matrix_rate(execution.precision)
    result["matrix_gflop_per_s"] = rate / 1e9
    if not train.negatives and isinstance(model, RecurrentSpec) and model.cache_size:
        result["train_percent_of_matrix_rate"] = 100 * speed * training_flops(model, lines) / rate

    if _DECODE.value:
        generator = Generator(description, state.params, execution)
        rows = rows_of([readable(corpus.vocabulary.decode(line)) for line in lines[:BATCH, 0]])
        request = Request(Decoding(min_tokens=WORDS, max_tokens=WORDS), batch_size=BATCH)

        def decode(count: int) -> tuple[float, float]:
            seeded = (dataclasses.replace(request, seed=i) for i in range(_STEPS.value + 1))
            return timed(lambda _: list(generator.batches(rows[:count], count, next(seeded))))

        seconds, result["decode_compile_s"] = decode(BATCH)
        result["decode_stories_per_s"] = BATCH / seconds
        result["decode_tokens_per_s"] = BATCH * description.sentences * WORDS / seconds
        result["one_story_ms"] = 1000 * decode(1)[0]
    print(json.dumps(result))


if __name__ == "__main__":
    app.run(main, flags_parser=lambda argv: flags.FLAGS(argv, known_only=True))
