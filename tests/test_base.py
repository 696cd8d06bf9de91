"""Reading a pretrained base. Tests against transformers run under `make stand-ins`."""

import functools
import importlib.util
import json
import pathlib
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest

from storyvae.errors import UserError
from storyvae.models.transformer import llama
from storyvae.models.transformer.base import (
    MissingBaseError,
    base_checksum,
    read_llama_config,
    read_llama_weights,
    read_tokenizer,
)
from tests import llama_base

needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs the stand-ins extra"
)
IDS = np.random.default_rng(0).integers(0, 600, 40)


def our_logits(base, ids, stacked=True):
    config, weights = read_llama_config(base), read_llama_weights(base, "float32", stacked)
    forward = jax.jit(functools.partial(llama.forward, config, "float32"))
    states = forward(weights, {}, weights["embedding"][ids][None])[0]
    return states @ weights.get("output", weights["embedding"]).T


def their_logits(base, ids):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base).float()
    return model(torch.tensor(ids)[None]).logits[0].detach().numpy()


@pytest.mark.parametrize("stacked", [True, False])
def test_logits_are_the_references(base, stacked):
    np.testing.assert_allclose(our_logits(base, IDS, stacked), llama_base.logits(IDS), atol=1e-3)


@needs_transformers
def test_shards_untied_outputs_and_rope_scaling_are_read_as_transformers_reads_them(base):
    np.testing.assert_allclose(our_logits(base, IDS), their_logits(base, IDS), atol=1e-3)


@needs_transformers
def test_the_logits_of_smollm2_are_transformers():
    base = "HuggingFaceTB/SmolLM2-135M"
    try:
        base_checksum(base)
    except MissingBaseError as error:
        pytest.skip(str(error))
    ids = np.array(read_tokenizer(base).base_ids("Title: Lake fun\nZofia rowed out, and sang."))
    np.testing.assert_allclose(our_logits(base, ids), their_logits(base, ids), atol=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type=gpt2"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type=yarn"),
        ({"rope_scaling": None, "rope_parameters": {"rope_type": "linear"}}, "rope_type=linear"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"intermediate_size": 41}, "do not fit its config"),
        ({"num_hidden_layers": 3}, "do not fit its config"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(base, tmp_path, change, message):
    copy = shutil.copytree(base, tmp_path / "base")
    (copy / "config.json").write_text(json.dumps(llama_base.CONFIG | change))
    with pytest.raises(UserError, match=message):
        read_llama_weights(str(copy), "float32", False)


def test_a_base_on_disk_needs_no_network_and_a_missing_one_is_named(base, monkeypatch):
    online = []

    def download(repo, name, local_files_only):
        online.extend([] if local_files_only else [repo])
        if repo != "kept/base" or not pathlib.Path(base, name).exists():
            raise OSError
        return pathlib.Path(base, name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert (base_checksum("kept/base"), online) == (base_checksum(base), [])
    with pytest.raises(UserError, match="the base no/base is not a folder"):
        read_llama_config("no/base")
    assert online == ["no/base"]


@pytest.mark.parametrize("text", ["Zofia's café 🍰 cost $5.", "a <|endoftext|> b", '"Hi," I said.'])
def test_any_text_is_read_and_written_as_typed(base, text):
    tokenizer = read_tokenizer(base)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert min(tokenizer.encode(text)[:-1]) > 4  # Neither our special ids nor the base's.


def test_keywords_are_rakes_among_the_words_of_few_tokens(base):
    tokenizer = read_tokenizer(base)
    title, *lines = map(
        tokenizer.encode, ["A day", "Xyzzyq had a dog.", "It was the dog and a car!"]
    )
    assert [*map(tokenizer.decode, tokenizer.keywords(title, lines))] == ["dog", "car"]
