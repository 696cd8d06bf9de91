"""The worked example of docs/extending.md, in a copy of the package."""

import json
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
from scipy import stats

from storyvae.nn.gaussian import Gaussian
from tests.helpers import QUICK, ROOT, losses

PRIOR = (ROOT / "docs" / "mixture.py").read_text()
(ROW,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text())
PROGRAM = """
import json, sys, storyvae
from storyvae.cli.main import run
assert run(sys.argv[1:]) == 0
model = storyvae.load("run")
story = model.generate("The dog")
print(json.dumps([len(story.sentences), model.score(story).perplexity]))
"""


def test_one_file_and_one_row_add_a_prior(data, tmp_path):
    package = shutil.copytree(ROOT / "storyvae", tmp_path / "storyvae")
    presets = shutil.copytree(ROOT / "configs", package / "configs") / "presets.py"
    (package / "models" / "priors" / "mixture.py").write_text(PRIOR)
    presets.write_text(presets.read_text().replace('    "cvae":', f'    {ROW}    "cvae":'))
    flags = "--config=cvae_mixture,tiny", "--config.train.steps=40", "--noshow_samples", *QUICK
    command = sys.executable, "-c", PROGRAM, "train", *flags, f"--data={data}", "--workdir=run"
    out = subprocess.check_output(command, cwd=tmp_path, text=True)
    sentences, perplexity = json.loads(out.splitlines()[-1])
    first, *_, last = losses(tmp_path / "run")
    assert json.loads((tmp_path / "run" / "model.json").read_text())["model"]["prior"] == "mixture"
    assert last["reconstruction"] < 0.9 * first["reconstruction"]
    assert sentences == 5
    assert 1 < perplexity < last["valid_perplexity"]


def test_the_mixture_is_the_distribution_that_it_claims_to_be():
    exec(PRIOR, page := {})
    weights, means, stds, draws = np.array([0.3, 0.7]), np.array([-2, 1]), np.array([1, 0.5]), 9000
    components = Gaussian(means[:, None], np.log(stds[:, None] ** 2))
    mixture = page["Mixture"](np.tile(np.log(weights), (draws, 1)), components)
    noise = np.random.default_rng(0).normal(size=(draws, 1))
    z = np.asarray(mixture.sample(noise, jax.random.split(jax.random.key(0), draws)))
    density = stats.norm.pdf(z, means, stds) @ weights
    np.testing.assert_allclose(mixture.log_density(z), np.log(density), rtol=1e-4)
    assert (
        stats.kstest(z[:, 0], lambda x: stats.norm.cdf(x[:, None], means, stds) @ weights)[1] > 0.01
    )
    mean, log_variance = mixture.moments()
    np.testing.assert_allclose(
        [mean[0, 0], np.exp(log_variance[0, 0])], [z.mean(), z.var()], atol=0.1
    )
