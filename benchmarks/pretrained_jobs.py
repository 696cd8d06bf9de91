"""Times one of storyvae's jobs on a pretrained model once, and prints one JSON line.

python -m benchmarks.pretrained_jobs JOB JOB.json
"""

import functools
import json
import pathlib
import statistics
import sys
import time
from typing import Any

import jax
import numpy as np

import storyvae
from benchmarks.job import PRETRAINED_TRAIN_BATCH
from benchmarks.profiling import top_operations
from storyvae.cli.config import read_config, specs
from storyvae.data.corpus import Corpus
from storyvae.models.registry import build
from storyvae.runtime import devices, startup
from storyvae.storage.model_folder import read_model
from storyvae.training.loader import DataLoader
from storyvae.training.start import describe
from storyvae.training.step import initial_state, make_train_step


def _steps(stories: list[storyvae.Story]) -> list[int]:
    """The tokens that the decoder steps through: two separators and the words of each sentence."""
    encode = read_model("smol-360m").description.tokenizer.encode
    return [sum(1 + len(encode(x)) for x in story.sentences) for story in stories]


def lengths(job: dict[str, Any]) -> dict[str, Any]:
    """Of some drafts, with a profile."""
    stories: list[storyvae.Story] = []
    write = functools.partial(storyvae.load().generate_many, samples=job["drafts"], best_of=1)
    profile = top_operations(lambda: stories.extend(write(job["titles"][:25])))
    return {"lengths": _steps(stories), "decode_profile": profile}


def one_story(job: dict[str, Any]) -> dict[str, Any]:
    """With the length of each story, for the peer to write as many tokens."""
    (model := storyvae.load()).generate("A first call", best_of=1)
    start = time.perf_counter()
    stories = [model.generate(x, best_of=1) for x in job["titles"][: job["single_stories"]]]
    seconds = time.perf_counter() - start
    return {"one_story_ms": 1000 * seconds / len(stories), "lengths": _steps(stories)}


def train(job: dict[str, Any]) -> dict[str, Any]:
    """LoRA alone, as the peer trains it. A step that compiles is not counted."""
    fields = f"train.batch_size={PRETRAINED_TRAIN_BATCH}", f"precision={job['precision']}"
    config = read_config("transformer_lm,small", [f"--config.{x}" for x in fields])
    model, settings, execution, decoding = specs(config, jax.default_backend())
    description = describe(model, decoding, corpus := Corpus.open(job["data"]))
    model = description.spec
    rates: list[float] = []
    seen: set[object] = set()
    loader = DataLoader(*corpus.for_model("valid", description), description, settings)
    step = make_train_step(build(model, execution), settings)
    frozen = model.frozen_params(execution.precision)
    state = devices.replicate(initial_state(model, settings)._replace(frozen=frozen))

    def take(batch: Any) -> object:
        nonlocal state
        state, metrics, _ = step(state, batch)
        return jax.block_until_ready(metrics)

    while len(rates) < len(job["stories"]) // PRETRAINED_TRAIN_BATCH - 1:
        start, batch = time.perf_counter(), loader.training(len(rates) + len(seen))
        take(batch)
        title, lines, _, shape, _ = batch.stories
        counts = (
            (title > 0).sum(-1).ravel(),
            (lines > 0).sum((-2, -1)).ravel(),
            (lines[..., 0] > 0).sum(-1).ravel(),
        )
        if shape in seen:
            rates.append(np.sum(model.positions_of(*counts, 0)) / (time.perf_counter() - start))
        seen.add(shape)
    profile = {"train_profile": top_operations(lambda: take(batch))} if job["profile"] else {}
    return {"train_tokens_per_s": statistics.median(rates)} | profile


if __name__ == "__main__":
    startup.keep_freed_memory()
    startup.cache_compiled_programs()
    jobs = {work.__name__: work for work in (lengths, one_story, train)}
    print(json.dumps(jobs[sys.argv[1]](json.loads(pathlib.Path(sys.argv[2]).read_text()))))
