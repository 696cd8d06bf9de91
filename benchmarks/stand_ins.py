"""How well the model-made stand-ins follow human ratings.

    python -m benchmarks.stand_ins --ratings=mans_roc.json

The file is OpenMEVA's (Guan et al. 2021): 200 openings, each continued by five systems, with five
people's overall ratings of each story. The opening stands for the title.
"""

import json
import pathlib

import numpy as np
from absl import app, flags
from scipy import stats

from storyvae.cli.scoring import EMBEDDER, LANGUAGE_MODEL
from storyvae.data.readers import Row
from storyvae.evaluation.openmeva import NAMES, unmasked
from storyvae.evaluation.stand_ins import StandIns, chance_of_winning
from storyvae.evaluation.uniform import Speller
from storyvae.metrics import resampling

_RATINGS = flags.DEFINE_string("ratings", None, "OpenMEVA's mans_roc.json.", required=True)


def main(_: list[str]) -> None:
    items = list(json.loads(pathlib.Path(_RATINGS.value).read_bytes()).values())
    systems = sorted(items[0]["gen"])
    ratings = np.array([[item["gen"][name]["score"] for name in systems] for item in items])
    spell = Speller([Row("", "", (" ".join(["Dear", *NAMES.values()]),), "")])
    openings = [spell([unmasked(item["prompt"])]) for item in items]
    endings = [spell([unmasked(item["gen"][name]["text"])]) for item in items for name in systems]
    own = np.arange(len(items)).repeat(len(systems))

    stand_ins = StandIns(LANGUAGE_MODEL, EMBEDDER)
    nats, tokens = stand_ins.surprise(
        [f"{openings[i]} {x}" for i, x in zip(own, endings, strict=True)]
    )
    nearness = stand_ins.embed(endings) @ stand_ins.embed(openings).T
    fit = nearness[np.arange(len(own)), own]
    scores = {
        "minus log perplexity": -nats / tokens,
        "title similarity": fit,
        "on title": chance_of_winning((nearness < fit[:, None]).sum(1), len(items) - 1),
    }
    human = ratings.mean(2)
    print("Spearman's correlation with the mean rating: over stories, and over the systems' means")
    for name, values in scores.items():
        ours = values.reshape(human.shape)
        rho, *draws = (
            stats.spearmanr(ours[kept].ravel(), human[kept].ravel()).statistic
            for kept in resampling.halves(len(items)) > 0
        )
        by_system = stats.spearmanr(ours.mean(0), human.mean(0)).statistic
        print(f"{name:<22}{rho:6.2f} ±{resampling.margin(np.array(draws)):.2f}{by_system:8.2f}")


if __name__ == "__main__":
    app.run(main)
