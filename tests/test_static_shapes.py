"""An accelerator's programs, run on the CPU against the CPU's own."""

import dataclasses
import itertools
import re
from unittest import mock

import jax
import numpy as np
import pytest

from storyvae.cli.config import read_config, specs
from storyvae.configs import presets
from storyvae.data.corpus import Split
from storyvae.inference.sampler import Prompts, write_stories
from storyvae.models.registry import build
from storyvae.models.transformer.base import open_base
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.nn.staged_scan import stage_starts
from storyvae.runtime import devices
from storyvae.spec.execution import Execution
from storyvae.spec.training import TrainSpec
from storyvae.training.step import make_train_step
from tests.helpers import (
    FAST,
    PLAIN,
    PRESETS,
    assert_trees_close,
    loader_of,
    pad,
    random_params,
    random_stories,
    state_of,
    token_sampler,
)

STATIC = Execution(unroll=7, softmax_rows=64, static_shapes=True, tokens_per_check=3)
TRAIN = TrainSpec(steps=8, batch_size=16, negatives=3, dropout=0.1)
# Most lines are short, so the second stage steps few of the rows.
STORIES = random_stories(0, [4] * 200) + random_stories(1, [4] * 12, longest=12)


def stepped(spec, execution, batch):
    step = make_train_step(build(spec, execution), TRAIN)
    state, metrics, _ = step(devices.replicate(state_of(random_params(spec, 0.3))), batch)
    return jax.device_get((state.optimizer.mu, metrics))


@pytest.mark.parametrize("preset", ["cvae_cache", "plan_and_write"])
def test_skipping_padding_by_bounds_gives_the_cpus_gradient(preset):
    spec = dataclasses.replace(PRESETS[preset], open_ended=True)
    loader = loader_of(Split.pack(STORIES), spec, TRAIN, static_shapes=True)
    batch = next(x for x in map(loader.training, range(13)) if x.stories.lines[..., 9:].any())
    bounds, rows = batch.stories.bounds, batch.stories.lines[..., 0].size
    assert bounds.tokens < batch.stories.lines.size
    assert bounds.longer[-1] < rows
    whole = batch._replace(stories=batch.stories._replace(bounds=None))
    assert_trees_close(
        stepped(spec, STATIC, batch), stepped(spec, FAST, whole), rtol=2e-4, atol=2e-6
    )


@pytest.mark.parametrize(("preset", "parts"), [("cvae", 1), ("cvae", 4), ("clm", 2)])
def test_bounds_hold_for_each_part_or_are_left_out(preset, parts):
    stories = random_stories(0, [4] * 900, 3) + [[[4, 3]] + [[4] * 45 + [3]] * 3] * 2
    spec = dataclasses.replace(PRESETS[preset], open_ended=preset == "cvae")
    train = TrainSpec(60, 15, accumulate=parts)
    loader = loader_of(Split.pack(stories), spec, train, static_shapes=True)
    batches = [loader.training(step).stories for step in range(61)]
    assert len({x.bounds for x in batches}) == 2
    assert 1 <= sum(x.bounds is None for x in batches) <= 2
    for x in (x for x in batches if x.bounds):
        lengths = (x.lines != 0).sum(-1).reshape(parts, -1)
        assert lengths.sum(1).max() <= x.bounds.tokens
        if preset == "cvae":
            lengths = np.hstack([lengths, (x.title != 0).sum(-1).reshape(parts, -1)])
        longer = (lengths[..., None] > stage_starts(x.lines.shape[-1])).sum(1)
        assert (longer <= x.bounds.longer).all()


def test_no_stage_is_given_more_rows_than_the_one_before():
    rng = np.random.default_rng(0)
    stories = [[[4, 3], *([4] * n + [3] for n in rng.integers(11, 30, 5))] for _ in range(300)]
    loader = loader_of(Split.pack(stories), PRESETS["cvae"], TRAIN, static_shapes=True)
    longer = loader.training(0).stories.bounds.longer
    assert [*longer] == sorted(longer, reverse=True)


@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"beam_size": 2}])
def test_asking_seldom_whether_a_sentence_has_ended_changes_no_story(options):
    spec, titles = PRESETS["plan_cvae"], pad(random_stories(0, [1] * 6), 1, 8)[:, 0]
    gaps = np.zeros((6, 3, 8), np.int32), np.zeros((6, 3, 1), np.int32)
    prompts = Prompts(titles, np.arange(18, dtype=np.int32).reshape(6, 3), *gaps)
    arguments = random_params(spec), token_sampler(max_tokens=7, **options), prompts
    seldom, always = (
        jax.jit(write_stories, static_argnums=0)(build(spec, x), *arguments)
        for x in (STATIC, PLAIN)
    )
    assert_trees_close(seldom, always, rtol=1e-4)
    assert (always.lines[..., 3] != 0).any()


def test_a_step_on_eight_devices_has_one_collective(monkeypatch):
    spec = PRESETS["cont_cvae"]
    batch = loader_of(Split.pack(STORIES), spec, TRAIN).training(0)
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    monkeypatch.setattr(devices, "data_parallel", lambda function, **_: function)
    step, shard = make_train_step(build(spec, STATIC), TRAIN), jax.tree.map(lambda x: x[0], batch)
    with mock.patch("jax.lax.psum", side_effect=lambda x, _: x) as psum:
        jax.eval_shape(step, state_of(random_params(spec)), shard)  # Any other would need the axis.
    assert psum.call_count == 1


@pytest.mark.parametrize("count", [1, 4, 8])
def test_every_presets_batch_is_dealt_whole(count, monkeypatch):
    for name in ("device_count", "local_device_count"):
        monkeypatch.setattr(jax, name, lambda: count)
    each = itertools.product(("rocstories", "writingprompts"), presets.PRESETS, presets.SCALES)
    for size in {read_config("{}:{},{}".format(*x)).train.batch_size for x in each}:
        loader = loader_of(Split.pack(STORIES), PRESETS["cvae"], TrainSpec(1, size), True)
        titles = loader.training(0).stories.title
        assert (len(titles), np.count_nonzero(titles[..., 0])) == (count, size)


@pytest.mark.parametrize(
    ("choice", "platform", "has_it", "expected"),
    [
        ("cvae,tiny", "gpu", True, "bfloat16"),
        ("writingprompts:cvae,paper", "tpu", True, "bfloat16"),
        ("cvae,paper", "gpu", False, "float32"),
        ("transformer_cvae,paper", "gpu", False, "bfloat16"),
        ("cvae,paper", "cpu", True, "bfloat16"),
        ("cvae,paper", "cpu", False, "float32"),
        ("cvae,small", "cpu", True, "float32"),
    ],
)
def test_the_default_precision_is_the_devices_fast_one(choice, platform, has_it, expected):
    with mock.patch("storyvae.cli.config.has_bfloat16", return_value=has_it):
        assert specs(read_config(choice), platform).execution.precision == expected
        asked = read_config(choice, ["--config.precision=float32"])
        assert specs(asked, platform).execution.precision == "float32"


@pytest.mark.parametrize(
    ("capability", "expected"), [("7.5", False), ("8.0", True), ("10.0", True)]
)
def test_a_gpu_has_bfloat16_from_ampere_on(capability, expected, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [mock.Mock(compute_capability=capability)])
    assert devices.has_bfloat16("gpu") == expected


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_bases_shapes_are_those_of_its_weights(base, precision, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    spec = TransformerSpec(len(open_base(base).tokenizer.tokens), base, 2, 3, 7, True, 0, 4)
    merged = spec.for_inference(random_params(spec), Execution(precision))["base"]
    for weights in (spec.frozen_params(precision), {"base": merged}):
        assert jax.eval_shape(lambda x: x, weights) == jax.eval_shape(
            lambda x: x, spec.frozen_shapes(precision)
        )


def test_a_dry_run_tells_what_training_then_does_and_writes_nothing(cli, data, tmp_path):
    flags = "train", "--config=clm,tiny", "--config.train.steps=5", f"--data={data}"
    said = cli(*flags, f"--workdir={tmp_path}/run", "--dry_run")
    assert not [*tmp_path.iterdir()]
    assert "5 of 8 stories, which is 1.00 epochs" in said
    starts, stories = (np.load(data / f"train.{x}_starts.npy") for x in ("line", "story"))
    assert f"about {np.delete(np.diff(starts), stories[:-1]).sum():,}\n" in said
    weights = re.search(r"([\d,]+) trained, 0 frozen", said)[1]
    assert f"Starting: {weights} weights" in cli(
        *flags, f"--workdir={tmp_path}", "--noshow_samples"
    )
