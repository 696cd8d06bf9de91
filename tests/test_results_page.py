import numpy as np
import pytest

from launch.results_page import page
from storyvae.errors import UserError
from storyvae.evaluation.results import Result

NOISE = np.random.default_rng(0).normal(size=(3, 200))


def keep(folder, name, own_noise, data="a", **scores):
    """Most of each score's spread is shared between runs, so only a paired test sees past it."""
    result = Result(name, signature={"references": "r", "data": data})
    result.add({key: np.array([x, *(9 * NOISE[0] + 0.1 * own_noise)]) for key, x in scores.items()})
    result.write(str(folder / f"{name}.json"))


def test_each_claim_gets_its_verdict_from_the_result_files(tmp_path):
    keep(tmp_path, "unrelated", NOISE[0], bleu_2=7)
    keep(tmp_path, "as2s", NOISE[1], distinct_2=5, inter_repetition=80, intra_repetition=3)
    keep(tmp_path, "cvae", NOISE[2], distinct_2=6, inter_repetition=81, intra_repetition=2.9)
    keep(tmp_path, "cvae_cache", NOISE[1], distinct_2=5.9)
    rows = [
        [*map(str.strip, line.split("|")[1:-1])]
        for line in page(tmp_path).splitlines()
        if " less " in line
    ]
    verdicts = {(row[0].replace("`", ""), row[1]): row[-1] for row in rows}
    assert [verdicts["cvae less as2s", key] for key in ("D-2", "inter", "intra")] == [
        "holds",
        "fails",
        "not shown",
    ]
    assert verdicts["cvae_cache less cvae", "D-2"] == "no loss shown"
    assert verdicts["cont_cvae less s2s", "D-2"] == "not measured"
    assert ("plan_cvae less cont_cvae", "D-2") not in verdicts
    assert "| `cvae` | Li 2019: CVAE |  |  |  |  |  | 36 |  |  |" in page(tmp_path)  # 6 of 16.8.

    keep(tmp_path, "s2s", NOISE[1], data="b", distinct_2=1)
    with pytest.raises(UserError, match="not scored with these data"):
        page(tmp_path)
