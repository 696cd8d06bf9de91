"""hf:// names, against a hub that is a folder."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub import ModelCard

from storyvae.storage.hub import model_card
from storyvae.storage.model_folder import read_model
from tests.helpers import RELEASED, assert_trees_close


@pytest.fixture
def uploaded(tmp_path, monkeypatch):
    """The folder of ann/tales, in the client's own cache. The client is kept offline."""
    repository, commit = tmp_path / "hub" / "models--ann--tales", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repository / "snapshots" / commit


def test_an_export_has_a_card_and_opens_by_its_name_on_the_hub(cli, refused, uploaded):
    cli("export", f"--model={RELEASED / 'workdir'}", f"--out={uploaded}")
    card = ModelCard.load(uploaded / "README.md")
    assert (card.data.library_name, card.data.license) == ("storyvae", "unknown")
    assert "| steps | 200 |" in card.text
    for name in ("hf://ann/tales", "hf://ann/tales@main"):
        assert_trees_close(read_model(name).params, read_model(RELEASED / "workdir").params)

    def refusal(name):
        return refused("generate", f"--model={name}", "--title=A")

    assert "did not download" in refusal("hf://ann/tales@v2")
    assert "hf://OWNER/NAME" in refusal("hf://tales")
    shutil.move(uploaded / "model.json", uploaded / "config.json")
    assert "holds no storyvae model" in refusal("hf://ann/tales")


def test_a_card_names_a_base_that_is_on_the_hub_and_no_other():
    def base_model(base):
        record = {"model": {"family": "transformer", "base": base}, "decoding": {}}
        return ModelCard(model_card(record | {"training": None})).data.base_model

    assert (base_model("ann/base"), base_model("./base")) == ("ann/base", None)
