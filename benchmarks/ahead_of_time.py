"""Compiles one preset's train step or sampler for GPUs that are not present, and prints its counts.

`benchmarks.compile_check` runs it, with JAX's CUDA plugin on the path and as many CPU devices as
there are to be GPUs.
"""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from absl import app, flags
from jax.experimental import topologies
from jax.extend.core import subjaxprs

from benchmarks import hlo
from benchmarks.gpus import GPUS
from storyvae.cli.config import read_config, specs
from storyvae.data.corpus import Corpus
from storyvae.inference import writer
from storyvae.inference.generation import Generation, rows_of
from storyvae.inference.loaded import LoadedModel
from storyvae.inference.sampler import write_stories
from storyvae.models.batch import StoryBatch
from storyvae.models.registry import build, param_shapes
from storyvae.nn.staged_scan import stage_starts
from storyvae.runtime import devices
from storyvae.spec.decoding import Request
from storyvae.spec.execution import Execution
from storyvae.spec.training import TrainSpec
from storyvae.storage.model_folder import Description
from storyvae.training.estimate import estimate
from storyvae.training.loader import DataLoader
from storyvae.training.start import describe
from storyvae.training.step import initial_state, make_train_step
from storyvae.types import PAD

_DATA = flags.DEFINE_string("data", None, "Prepared data.", required=True)
_PRESET = flags.DEFINE_string("preset", None, "As `train --config` takes it.", required=True)
_SET = flags.DEFINE_multi_string("set", [], "A field of the config, as FIELD=VALUE.")
_GPU = flags.DEFINE_enum("gpu", "H100", GPUS, "What to compile for.")
_PROGRAM = flags.DEFINE_enum("program", "train", ["train", "sampler"], "What to compile.")
# Autotuning needs a device. Without it, Triton finds no tiling for LoRA's thin products.
_OPTIONS = {"xla_gpu_autotune_level": "0", "xla_gpu_enable_triton_gemm": False}
_TITLES, _STEPS = 10_000, 64


class Program(NamedTuple):
    function: Any
    arguments: tuple[Any, Any]
    figures: Mapping[str, float]


def train_step(
    model: Description, train: TrainSpec, execution: Execution, corpus: Corpus
) -> Program:
    """For the longest kind of batch. The shares of real tokens are over the run's first steps."""
    spec, split = model.spec, corpus.for_model("train", model)
    loader = DataLoader(*split, model, train, execution.static_shapes)
    batches = [loader.training(step).stories for step in range(_STEPS)]
    real, read, targets, scored = np.sum([_tokens(model, x) for x in batches], 0)
    state = jax.eval_shape(lambda: initial_state(spec, train))
    state = state._replace(frozen=spec.frozen_shapes(execution.precision))
    figures = {
        "stories": train.batch_size,
        "real_tokens": round(real / read, 3),
        "real_tokens_scored": round(targets / scored, 3),
        "shapes": len({(jax.tree.structure(x), x.lines.shape) for x in batches}),
    }
    if jax.device_count() == 1:
        guess = estimate(model, train, execution, corpus)
        figures["dry_run_gb"] = round((guess.state_bytes + guess.activation_bytes) / 1e9, 2)
    step = make_train_step(build(spec, execution), train)
    return Program(step, (state, loader.training(loader.longest_step())), figures)


def _tokens(model: Description, stories: StoryBatch) -> tuple[int, int, int, int]:
    """The real tokens and all that the decoder steps; and the same for the output layer."""
    parts, rows, _, sentences, width = stories.lines.shape
    real = targets = int((stories.lines != PAD).sum())
    read = scored = stories.lines.size
    if bounds := stories.bounds:
        scored = min(scored, parts * bounds.tokens)
    if stories.packed:
        found = stories.title, stories.lines, stories.lines[..., 0], stories.plan
        title, tokens, lines, plan = ((x > PAD).reshape(parts * rows, -1).sum(1) for x in found)
        real = model.spec.positions_of(title, tokens, lines, plan)[lines > 0].sum()
        read = parts * stories.packed.total
    elif bounds and model.spec.family == "recurrent":
        steps = np.diff([*stage_starts(width), width])
        read = parts * int(steps @ np.minimum(bounds.longer, rows * sentences))
    return real, read, targets, scored


def sampler(model: Description, train: TrainSpec, execution: Execution, corpus: Corpus) -> Program:
    """For a full batch of a long file of titles, with the preset's own decoding."""
    shapes, frozen = param_shapes(model.spec), model.spec.frozen_shapes(execution.precision)
    params = {name: x for name, x in shapes.items() if name != "lora"} | frozen
    asked = Generation(LoadedModel(model, params, execution), Request(model.decoding))
    size = writer.stories_at_once(model, asked.sampler, _TITLES, model.sentences)
    prompts = [asked.prompt(row, i, 0) for i, row in enumerate(rows_of(["Title"] * size))]
    arrays = writer.as_prompts(model, prompts, asked.sampler, size)
    network = build(model.spec, execution)
    function = devices.data_parallel(
        lambda shared, shard: write_stories(network, shared[0], shared[1], shard), same_result=False
    )
    figures = {"stories": size * asked.sampler.drafts, "sentences": arrays.lines.shape[1]}
    return Program(function, ((params, asked.sampler), devices.deal(arrays)), figures)


def product_flops(jaxpr: Any) -> int:
    """Of one device's matrix products. As in `hlo.counts`, a loop of unknown length is left out."""
    total = 0
    for x in jaxpr.eqns:
        if x.primitive.name == "dot_general":
            (summed, _), shape = x.params["dimension_numbers"][0], x.invars[0].aval.shape
            total += 2 * x.outvars[0].aval.size * math.prod(shape[i] for i in summed)
        elif x.primitive.name != "while":
            inner = sum(map(product_flops, subjaxprs(jaxpr.replace(eqns=[x]))))
            total += inner * (x.params["length"] if x.primitive.name == "scan" else 1)
    return total


def main(argv: list[str]) -> None:
    gpu, topology = GPUS[_GPU.value], f"1x1x{jax.device_count()}"
    gpus = topologies.get_topology_desc(
        _GPU.value, "cuda", target_config=gpu.target_config(), topology=topology
    ).devices
    with (
        mock.patch("jax.default_backend", lambda: "gpu"),
        mock.patch("jax.local_devices", lambda: [mock.Mock(compute_capability=gpu.capability)]),
        mock.patch("jax.pmap", functools.partial(jax.pmap, devices=gpus)),
    ):
        config = read_config(_PRESET.value, [f"--config.{x}" for x in _SET.value])
        (spec, train, execution, decoding), corpus = specs(config, "gpu"), Corpus.open(_DATA.value)
        make = train_step if _PROGRAM.value == "train" else sampler
        function, arguments, figures = make(
            describe(spec, decoding, corpus), train, execution, corpus
        )
        shapes = jax.eval_shape(lambda x: x, arguments)
        jaxpr = jax.make_jaxpr(function)(*shapes).jaxpr
        compiled = function.lower(*shapes).compile(_OPTIONS)
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    figures = (
        {**figures}
        | hlo.counts(compiled.as_text())
        | {
            "gflops": round(product_flops(jaxpr) / 1e9),
            "peak_gb": round((held + memory.temp_size_in_bytes) / 1e9, 2),
        }
    )
    print(json.dumps({"precision": execution.precision} | figures))


if __name__ == "__main__":
    app.run(main)
