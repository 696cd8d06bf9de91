"""Reading a pretrained base. Tests against transformers run under `make stand-ins`."""

import functools
import importlib.util
import json
import pathlib
import shutil
from unittest import mock

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy

from storyvae.errors import MissingBaseError, UserError
from storyvae.models.transformer import weights
from storyvae.models.transformer.base import open_base
from storyvae.models.transformer.decoder import decode
from storyvae.models.transformer.legacy import LegacySpec
from storyvae.models.transformer.spec import TransformerSpec
from storyvae.nn.quantization import Quantized
from tests import llama_base
from tests.helpers import FAST, PLAIN

needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs the stand-ins extra"
)
IDS = np.random.default_rng(0).integers(0, 600, 40)


def weights_of(base, stacked=True, precision="float32"):
    if stacked:
        return weights.for_training(base, 0, precision)
    lora = {}
    for name, (outputs, inputs) in base.config.matrices().items():
        lora[f"{name}_a"] = np.zeros((base.config.layers, inputs, 1), "f4")
        lora[f"{name}_b"] = np.zeros((base.config.layers, 1, outputs), "f4")
    return weights.merged(base, 0, lora, precision)


def our_logits(name, ids, stacked=True):
    own, places = weights_of(base := open_base(str(name)), stacked), np.arange(len(ids))
    run = jax.jit(functools.partial(decode, base.config, PLAIN, shape=(1, len(ids))))
    states, _ = run(own, own["embedding"][ids + 4], places, 0 * places)
    return states @ own.get("output", own["embedding"])[4:].T


def their_logits(base, ids):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base).float()
    return model(torch.tensor(ids)[None]).logits[0].detach().numpy()


@pytest.mark.parametrize("stacked", [True, False])
def test_logits_are_the_references(base, stacked):
    np.testing.assert_allclose(
        our_logits(base, IDS, stacked), llama_base.logits(IDS)[:, :600], atol=1e-3
    )


def test_packing_prefill_stepping_and_split_layers_all_give_the_references_states(base):
    own, config = weights_of(open_base(base), stacked=False), open_base(base).config
    run = functools.partial(decode, config, FAST, own)
    stories = IDS[:9], IDS[9:14], IDS[14:25]
    expected = np.concatenate([llama_base.states(ids) for ids in stories])
    positions = np.concatenate([*(np.arange(len(ids)) for ids in stories), [0, 0]])
    segments, x = np.repeat([0, 1, 2, 3], [9, 5, 11, 2]), own["embedding"][IDS[:27] + 4]

    packed, _ = run(x, positions, segments, shape=(3, 12))
    lower, _ = run(x, positions, segments, shape=(3, 12), layers=slice(1))
    split, _ = run(lower, positions, segments, shape=(3, 12), layers=slice(1, None))
    cached, cache = np.zeros_like(packed), config.empty_cache(3, 12, FAST)
    for some in (positions < 4, *(positions == t for t in range(4, 11))):  # A prefill, then steps.
        at = np.resize(np.flatnonzero(some), 14)
        cached[at], cache = run(x[at], positions[at], segments[at], cache)
    for found in (packed, split, cached):
        np.testing.assert_allclose(found[:25], expected, atol=2e-4)


def test_an_int8_product_survives_a_channel_far_larger_than_the_rest():
    rng = np.random.default_rng(0)
    matrix, x = rng.normal(size=(50, 96)).astype("f4"), rng.normal(size=(7, 96)).astype("f4")
    x[:, 5], matrix[:, 5] = 100, 0
    rounded, exact = Quantized.of(matrix), x @ matrix.T
    levels = np.abs(x).max(1, keepdims=True) / 127
    plain = np.round(x / levels) * levels @ matrix.T
    found = rounded.times(Quantized.of(x))
    assert np.abs(found - exact).mean() < np.abs(plain - exact).mean() / 2
    np.testing.assert_allclose(rounded.times(Quantized.of(x[:1])), found[:1], rtol=1e-5)
    np.testing.assert_allclose(rounded.rows(np.array([3, 1])), matrix[[3, 1]], atol=0.03)


def test_a_base_is_read_whole_and_converted_only_once(base, tmp_path, monkeypatch):
    copy = shutil.copytree(base, tmp_path / "base")
    checksum, first = open_base(str(copy)).checksum, weights_of(open_base(str(copy)), False, "int8")
    with monkeypatch.context() as patch:
        patch.setattr(weights, "TensorReader", None)
        patch.setattr("storyvae.models.transformer.base.open", None, raising=False)
        again = weights_of(open_base(str(copy)), False, "int8")
    jax.tree.map(np.testing.assert_array_equal, first, again)
    shard = copy / "model-0.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    assert open_base(str(copy)).checksum != checksum


@pytest.mark.parametrize(
    "kept", [["lm_head"], ["model.embed_tokens"], ["lm_head", "model.embed_tokens"]]
)
def test_a_tied_table_has_either_name_and_two_that_differ_both_count(base, tmp_path, kept):
    copy, tensors = shutil.copytree(base, tmp_path / "base"), llama_base.tensors()
    tables = {x: tensors.pop(f"{x}.weight") for x in ("lm_head", "model.embed_tokens")}
    tensors |= {f"{name}.weight": tables[name] for name in kept}
    safetensors.numpy.save_file(tensors, copy / "model.safetensors")
    (copy / "config.json").write_text(json.dumps(llama_base.CONFIG | {"tie_word_embeddings": True}))
    own = weights_of(open_base(str(copy)))
    np.testing.assert_array_equal(own["embedding"][4:], tables[kept[-1]][:600])
    np.testing.assert_array_equal(own.get("output", own["embedding"])[4:], tables[kept[0]][:600])


@needs_transformers
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_the_logits_of_a_random_qwen_are_transformers(base, tmp_path, kind):
    import torch
    import transformers

    fields = {k: x for k, x in llama_base.CONFIG.items() if k not in ("model_type", "rope_scaling")}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **fields)
    )
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, float("norm" in name), 0.3)
    model.save_pretrained(tmp_path)
    shutil.copy(f"{base}/tokenizer.json", tmp_path)
    expected = their_logits(tmp_path, IDS)[:, :600]
    np.testing.assert_allclose(our_logits(tmp_path, IDS), expected, atol=1e-3)


@needs_transformers
def test_shards_untied_outputs_and_rope_scaling_are_read_as_transformers_reads_them(base):
    np.testing.assert_allclose(our_logits(base, IDS), their_logits(base, IDS)[:, :600], atol=1e-3)


@needs_transformers
def test_the_logits_of_smollm2_are_transformers():
    base = "HuggingFaceTB/SmolLM2-135M"
    try:
        open_base(base)
    except MissingBaseError as error:
        pytest.skip(str(error))
    ids = np.array(
        open_base(base).tokenizer.base_ids("Title: Lake fun\nZofia rowed out, and sang.")
    )
    np.testing.assert_allclose(our_logits(base, ids), their_logits(base, ids), atol=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type=gpt2"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding_window=True"),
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
        weights_of(open_base(str(copy)))


def test_a_base_on_disk_needs_no_network_and_a_missing_one_is_named(base, monkeypatch):
    online, revisions = [], []

    def download(repo, name, revision, local_files_only):
        online.extend([] if local_files_only else [repo])
        revisions.append(revision)
        if repo != "kept/base" or not pathlib.Path(base, name).exists():
            raise OSError
        return pathlib.Path(base, name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    found = open_base("kept/base", "abc")
    assert (found.checksum, online) == (open_base(base).checksum, [])
    assert (revisions[0], {*revisions[1:]}) == ("abc", {found.revision})
    with pytest.raises(UserError, match="the base no/base is not a folder"):
        open_base("no/base")
    assert online == ["no/base"]


def test_a_gated_base_says_how_to_get_it(monkeypatch):
    refusal = huggingface_hub.errors.GatedRepoError("gated", response=mock.MagicMock())
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=refusal))
    with pytest.raises(MissingBaseError, match="accept its terms"):
        open_base("gated/base")


def test_a_llama_that_names_no_bos_gets_1_except_under_a_model_trained_without_it(base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "base")
    config = {name: x for name, x in llama_base.CONFIG.items() if name != "bos_token_id"}
    (copy / "config.json").write_text(json.dumps(config))
    fields, title = (
        (604, str(copy), 2, 3, 7, True, 0, 4),
        TransformerSpec(604, base, 2, 3, 7, True, 0, 4).prefix[1:],
    )
    assert TransformerSpec(*fields).prefix == [1 + 4, *title]
    assert LegacySpec(*fields, bag_size=4).prefix == title


@pytest.mark.parametrize("text", ["Zofia's café 🍰 cost $5.", "a <|endoftext|> b", '"Hi," I said.'])
def test_any_text_is_read_and_written_as_typed(base, text):
    tokenizer = open_base(base).tokenizer
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert min(tokenizer.encode(text)[:-1]) > 4  # Neither our special ids nor the base's.


def test_keywords_are_rakes_among_the_words_of_few_tokens(base):
    tokenizer = open_base(base).tokenizer
    title, *lines = map(
        tokenizer.encode, ["A day", "Xyzzyq had a dog.", "It was the dog and a car!"]
    )
    assert [*map(tokenizer.decode, tokenizer.keywords(title, lines))] == ["dog", "car"]
