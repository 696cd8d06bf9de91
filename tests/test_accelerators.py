"""What a CPU can show of a run on a GPU, a TPU, several hosts or a bucket."""

import dataclasses
import re
import subprocess
import sys
import threading

import fsspec.config
import fsspec.implementations.memory
import jax
import jax.extend
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest
from absl import flags
from etils import epath
from jax import lax

from storyvae.cli import common
from storyvae.cli.config import read_config, specs
from storyvae.data.corpus import Split
from storyvae.errors import UserError
from storyvae.evaluation.results import Result
from storyvae.inference.sampler import Prompts, write_stories
from storyvae.inference.token_sampler import TokenSampler
from storyvae.models.registry import build
from storyvae.models.transformer.base import open_base
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.runtime import devices, startup
from storyvae.spec.decoding import Decoding
from storyvae.spec.execution import Execution
from storyvae.spec.training import TrainSpec
from storyvae.storage import checkpoints, files
from storyvae.storage.checkpoints import Checkpoints
from storyvae.storage.model_folder import Description
from storyvae.training.loader import DataLoader
from storyvae.training.logs import RunLog
from storyvae.training.step import make_train_step
from tests.helpers import (
    CONV,
    PRESETS,
    QUICK,
    ROOT,
    TOKENIZER,
    random_params,
    random_stories,
    read_jsonl,
    state_of,
)

TREES = {"params": {"w": np.arange(3.0)}}


def loops_of_unknown_length(jaxpr):
    """A loop of known length is a scan."""
    inner = sum(map(loops_of_unknown_length, jax.extend.core.subjaxprs(jaxpr)))
    return inner + sum(x.primitive.name == "while" for x in jaxpr.eqns)


def programs(name, base, execution):
    """The traced train step and sampler."""
    spec, tokenizer = PRESETS.get(name, CONV), TOKENIZER
    if name == "transformer_cvae":
        tokenizer = open_base(base).tokenizer
        spec = TransformerSpec(len(tokenizer.tokens), base, 2, 3, 7, True, 5, 4)
    train, model = TrainSpec(8, 4, dropout=0.1), build(spec, execution)
    state = state_of(random_params(spec))._replace(frozen=spec.frozen_params(execution.precision))
    split, description = Split.pack(random_stories(0, [6] * 4)), Description(spec, tokenizer, 5)
    batch = DataLoader(split, np.arange(23, dtype=np.int32), description, train).training(0)
    decoding = Decoding(temperature=1, top_k=5, top_p=0.9, block_ngrams=3, max_tokens=6)
    shared = (
        spec.for_inference(state.params, execution),
        TokenSampler.of(decoding, tokenizer),
    )
    shapes = (8, 7), (8, 3), (8, 5, 7), (8, 5, tokenizer.keyword_length)
    prompts = devices.split(Prompts(*(np.ones(shape, np.int32) for shape in shapes)))
    step, sampler = (
        jax.jit(make_train_step(model, train)),
        jax.jit(devices.sharded(write_stories, model)),
    )
    return step.trace(state, batch), sampler.trace(shared, prompts)


@pytest.mark.parametrize(
    "name", ["cvae_cache", "plan_cvae", "plan_cache_cvae", "hierarchical", "transformer_cvae"]
)
def test_the_step_and_the_sampler_lower_with_no_host_call_and_with_fixed_loops(
    name, base, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    execution = dataclasses.replace(Execution.for_platform("gpu", "bfloat16"), softmax_rows=16)
    step, sampler = programs(name, base, execution)
    assert [loops_of_unknown_length(x.jaxpr.jaxpr) for x in (step, sampler)] == [0, 0]
    for traced in (step, sampler):
        for platform in ("cuda", "tpu"):
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            products = re.findall(r"stablehlo\.dot_general.*", text)
            assert "callback" not in text
            assert any("xbf16>" in x for x in products)


def test_in_float32_an_accelerator_rounds_no_product(base, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for traced in programs("cvae_cache", base, Execution.for_platform("gpu")):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products
        assert all("HIGHEST" in x and "bf16" not in x for x in products)


def test_those_checks_can_fail():
    calls_host = jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).trace(np.ones(2, np.float32))
    with pytest.raises(ValueError, match="platform"):
        calls_host.lower(lowering_platforms=("cuda",))
    loops = jax.jit(lambda n: lax.fori_loop(0, n, jax.numpy.add, 0))
    assert loops_of_unknown_length(jax.make_jaxpr(loops)(3).jaxpr) == 1


def test_every_platform_trains_with_the_configs_softmax():
    config = read_config("cvae_cache,small")
    assert [specs(config, x).train.negatives for x in ("cpu", "gpu", "tpu")] == [2000] * 3


def test_a_save_goes_on_in_the_background_with_the_values_that_it_was_given(tmp_path, monkeypatch):
    store, may_end, plain = (
        Checkpoints(epath.Path(tmp_path)),
        threading.Event(),
        checkpoints.checksum,
    )
    monkeypatch.setattr(checkpoints, "checksum", lambda x: may_end.wait(60) and plain(x))
    trees = jax.tree.map(np.array, TREES)
    store.save(1, trees, {})
    trees["params"]["w"] += 1
    assert store.latest_first() == []
    may_end.set()
    store.wait()
    assert store.restore_first([1], TREES)[1]["params"]["w"].tolist() == [0, 1, 2]


def test_saves_are_no_closer_than_checkpoint_seconds(cli, data, tmp_path):
    fields = "steps=6", "checkpoint_every=1", "validate_every=4", "checkpoint_seconds=9999"
    flags = *(f"--config.train.{x}" for x in fields), f"--data={data}", f"--workdir={tmp_path}"
    cli("train", "--config=clm,tiny", *flags, *QUICK)
    assert Checkpoints(epath.Path(tmp_path)).latest_first() == [6, 4]

    events = next((tmp_path / "tensorboard").iterdir()).read_bytes()
    assert b'"checkpoint_seconds": 9999' in events
    assert events.count(b"samples/text_summary") == 2


@pytest.mark.parametrize(
    "failure", [TimeoutError("timed out"), ValueError("UNAVAILABLE: All 32 retry attempts failed")]
)
def test_storage_that_fails_stops_a_resume_and_is_not_taken_for_damage(
    tmp_path, monkeypatch, failure
):
    store, load = Checkpoints(epath.Path(tmp_path)), ocp.load_checkpointables
    for step in (1, 2):
        store.save(step, TREES, {})
    store.wait()

    def flaky(path, targets):
        if path.name == "2":
            raise RuntimeError("could not load") from failure
        return load(path, targets)

    monkeypatch.setattr(ocp, "load_checkpointables", flaky)
    with pytest.raises(UserError, match="Nothing was changed"):
        store.restore_first([2, 1], TREES)


def test_a_log_in_a_bucket_is_not_written_at_every_step(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "is_local", lambda _: False)
    log = RunLog(epath.Path(tmp_path), 0, 9)
    names = "epoch", "loss", "kl", "plan", "reconstruction", "stories_per_second"
    for step in range(1, 10):
        log.write(step, dict.fromkeys(names, 0.0) | {"steps_per_second": 1.0})
    assert read_jsonl(tmp_path / "metrics.jsonl") == []
    log.close()
    assert len(read_jsonl(tmp_path / "metrics.jsonl")) == 9


def test_stories_and_scores_go_to_a_bucket_and_replace_nothing(cli, refused, data, monkeypatch):
    store = fsspec.implementations.memory.MemoryFileSystem()
    backend = epath.backend.fsspec_backend
    monkeypatch.setattr(
        backend, "fs", lambda path: fsspec.filesystem("file") if files.is_local(path) else store
    )
    titles, stories = f"{data}/test.csv", "gs://bucket/stories.jsonl"
    writing = "generate", "--model=embedded", f"--titles={titles}", f"--out={stories}"
    cli(*writing)
    assert len(epath.Path(stories).read_text().splitlines()) == 5
    assert "already exists" in refused(*writing)

    cli("evaluate", f"--stories={stories}", f"--references={titles}", "--out=gs://bucket/s.json")
    assert Result.read("gs://bucket/s.json", "ours").scores["length"] > 10
    assert not [*files.staging_place(stories).parent.iterdir()]


def test_a_buckets_listings_are_not_kept(monkeypatch):
    import gcsfs

    monkeypatch.setattr(fsspec.config, "conf", {})
    startup.list_buckets_afresh()
    listings = fsspec.dircache.DirCache(**fsspec.config.apply_config(gcsfs.GCSFileSystem, {}))
    listings["bucket/run"] = []
    assert "bucket/run" not in listings


@pytest.mark.parametrize(("host", "bound"), [("127.0.0.1:9", "127.0.0.1:9"), ("node1:9", None)])
def test_several_hosts_share_no_cache_and_only_loopback_is_bound_by_name(monkeypatch, host, bound):
    values, seen = flags.FlagValues(), {}
    common.define_hosts(values)
    values(["train", f"--coordinator={host}", "--num_processes=2", "--process_id=0"])
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **x: seen.update(x))
    monkeypatch.setattr(
        jax, "process_count", lambda: 2 if "coordinator_bind_address" in seen else 1
    )
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
    monkeypatch.setattr(jax.config, "update", seen.__setitem__)
    common.start_jax(values)
    assert seen["coordinator_bind_address"] == bound
    assert "jax_compilation_cache_dir" not in seen


def test_a_checkout_that_is_not_installed_finds_its_configs():
    program = "import storyvae.configs.presets as x; print(x.__file__)"
    found = subprocess.check_output(
        [sys.executable, "-S", "-c", f"import sys; sys.path += {sys.path}; {program}"],
        cwd=ROOT,
        text=True,
    )
    assert found.strip() == str(ROOT / "configs" / "presets.py")
