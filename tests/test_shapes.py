"""The shape annotations hold. They are checked while each network's loss and sampler are traced."""

import functools
import os
import subprocess
import sys

import beartype
import jax
import jaxtyping
import numpy as np
import pytest


def check(function):
    """Not constructors, as JAX builds pytrees with placeholders for leaves."""
    return function if function.__name__ == "__init__" else beartype.beartype(function)


def trace_everything(base):
    checked = ["storyvae.nn", "storyvae.models", "storyvae.inference"]
    jaxtyping.install_import_hook(checked, "tests.test_shapes.check")

    from storyvae.inference.sampler import write_stories
    from storyvae.inference.scorer import forced_batch
    from storyvae.inference.token_sampler import TokenSampler
    from storyvae.models.loss import loss_sums
    from storyvae.models.parts.cache import push
    from storyvae.models.registry import build, param_shapes
    from tests.helpers import CONV, FAST, PLAIN, PRESETS, batch, random_stories, token_sampler
    from tests.test_sampler import prompts
    from tests.test_transformer import STORY, loaded

    for spec in (CONV, *map(PRESETS.get, ("plan_cache_cvae", "plan_cvae", "plan_and_write"))):
        model, params = build(spec, FAST), param_shapes(spec)
        stories = batch(random_stories(0, [6, 4]), spec)
        noise = np.zeros((*stories.lines.shape[:2], spec.traits.latent_size), np.float32)
        jax.eval_shape(functools.partial(loss_sums, model), params, stories, noise)
        write = functools.partial(write_stories, model, sampler=token_sampler(temperature=1))
        jax.eval_shape(write, params, prompts=prompts(2))

    own = loaded(base)
    model, params = own.placed(PLAIN)
    sampler = TokenSampler.of(own.description.decoding, own.description.tokenizer)
    stories = forced_batch(own.description, [own.encode(STORY)], 2)
    jax.eval_shape(functools.partial(loss_sums, model), params, stories, np.zeros((2, 3, 3), "f4"))
    write = functools.partial(write_stories, model, sampler=sampler)
    jax.eval_shape(write, params, prompts=prompts(2))

    with pytest.raises(jaxtyping.TypeCheckError):
        jax.eval_shape(push, np.ones((1, 5), int), np.ones((2, 5), int))


def test_arrays_have_their_annotated_shapes(base):
    """In a new process, as the hook must come before the imports."""
    command = sys.executable, "-c", f"import {__name__} as this; this.trace_everything({base!r})"
    root = os.path.dirname(os.path.dirname(__file__))
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
