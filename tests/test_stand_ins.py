"""The stand-ins. Those that need the extra and its two downloads run under `make stand-ins`."""

import importlib.util
import json
import sys

import numpy as np
import pytest
from scipy import stats

from storyvae.cli.scoring import EMBEDDER, LANGUAGE_MODEL
from storyvae.data.readers import read_stories
from storyvae.evaluation.stand_ins import StandIns, chance_of_winning
from tests.helpers import DEMO

needs_extra = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs the stand-ins extra"
)
ROWS = list(read_stories(str(DEMO)))


def test_the_chance_of_beating_99_drawn_titles_is_hypergeometric():
    beaten = np.array([0, 98, 99, 290, 299, 300])
    np.testing.assert_allclose(
        chance_of_winning(beaten, 300), stats.hypergeom.pmf(99, 300, beaten, 99)
    )


def test_without_the_extra_the_message_names_it(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "[stand-ins]" in refused(
        "evaluate", f"--stories={DEMO}", f"--references={DEMO}", "--stand_ins"
    )


@needs_extra
def test_batches_give_each_text_what_it_gets_alone():
    import transformers

    texts, stand_ins = (
        [" ".join(ROWS[0].sentences), "", "A dog ran."],
        StandIns(LANGUAGE_MODEL, EMBEDDER),
    )
    nats, tokens = stand_ins.surprise(texts)
    assert (nats[1], tokens[1]) == (0, 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    ids = tokenizer(tokenizer.eos_token + texts[2], return_tensors="pt")["input_ids"]
    loss = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)(ids, labels=ids).loss
    assert nats[2] / tokens[2] == pytest.approx(loss.item(), rel=1e-4)
    np.testing.assert_allclose(stand_ins.embed(texts)[2], stand_ins.embed(texts[2:])[0], atol=1e-5)


@needs_extra
def test_scrambled_stories_are_less_fluent_and_swapped_ones_off_title(cli, tmp_path):
    sentences = [sentence for row in ROWS for sentence in row.sentences][:110]
    table = tmp_path / "references.jsonl"
    records = ({"title": " ".join(s.split()[-3:]), "story": s} for s in sentences)
    table.write_text("\n".join(map(json.dumps, records)))

    def scores(stories):
        (tmp_path / "stories").write_text("\n".join(stories))
        flags = f"--stories={tmp_path / 'stories'}", f"--references={table}", "--stand_ins"
        return json.loads(cli("evaluate", *flags, "--json"))

    good, bad = scores(sentences), scores(" ".join(s.split()[::-1]) for s in sentences[::-1])
    assert bad["stand_in_perplexity"] > 5 * good["stand_in_perplexity"]
    assert good["stand_in_on_title"] > 70 > 10 > bad["stand_in_on_title"]
