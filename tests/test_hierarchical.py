"""The Hierarchical network against its reference, and its cached steps against teacher forcing."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from storyvae.models.batch import StoryBatch
from storyvae.models.convolutional.network import Hierarchical
from storyvae.models.convolutional.spec import ConvSpec
from storyvae.nn.dropout import HashedDropout
from storyvae.nn.multiscale import SelfAttention
from storyvae.spec.execution import Execution
from storyvae.types import BOS, EOS, PAD
from tests import reference_hierarchical as reference

# Each stack has a block that keeps its width and one that changes it.
PLAIN = ConvSpec(23, 12, (7, 9), (10, 14), heads=3, positions=13)
FUSED = ConvSpec(23, 12, (7,), (10,), heads=2, positions=13, fusion=True)
both = pytest.mark.parametrize("spec", [PLAIN, FUSED], ids=["plain", "fused"])

TITLES = [[5, 9, 17, 4, EOS], [11, EOS], [], [8, 6, EOS]]
STORIES = [
    [BOS, 7, 12, 4, EOS, 19, 22, 7, 5, 13, 10],
    [BOS, 6, 6, 20, 15, EOS, 9],
    [BOS, 14, 8],
    [BOS],
]


def pad(rows, width):
    return np.array([row + [PAD] * (width - len(row)) for row in rows], np.int32)


TITLE, WORDS = pad(TITLES, 5), pad(STORIES, 11)
REAL = WORDS != PAD
PULL = np.random.default_rng(0).normal(size=(*WORDS.shape, 23)) * REAL[..., None]


def random_weights(module, *inputs, method=None):
    """Unlike fresh weights, these have no zero bias or unit scale to hide a mistake behind."""
    rng = np.random.default_rng(1)

    def draw(path, leaf):
        deviation = len(leaf.shape) > 1 and "kernel" in path[-1].key and leaf.shape[0] ** -0.5
        return rng.normal(path[-1].key == "scale", 1.5 * deviation or 0.5, leaf.shape).astype("f4")

    shapes = jax.eval_shape(
        functools.partial(module.init, method=method), jax.random.key(0), *inputs
    )["params"]
    return jax.tree.map_with_path(draw, shapes)


@functools.cache
def weights(spec):
    return random_weights(Hierarchical(spec), TITLE, WORDS, method="features")


def exact(tree):
    return jax.tree.map(np.float64, tree)


@functools.partial(jax.jit, static_argnames=("spec", "dropout", "precision"))
def forward(spec, params, title, words, dropout=0.0, keys=None, precision="float32"):
    model = Hierarchical(spec, Execution(precision)).bind({"params": params})
    return model.features(title, words, dropout, keys)


def forced(spec, title=TITLE, words=WORDS, **options):
    return np.asarray(forward(spec, weights(spec), title, words, **options))


@functools.cache
def gradient(spec):
    def objective(params):
        model = Hierarchical(spec).bind({"params": params})
        return jnp.sum(
            PULL * (model.features(TITLE, WORDS) @ model.output.table.T + model.output.bias)
        )

    return jax.device_get(jax.jit(jax.grad(objective))(weights(spec)))


def close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)


@both
def test_features_match_the_reference(spec):
    for row, title, story in zip(forced(spec), TITLES, STORIES, strict=True):
        close(row[: len(story)], reference.features(exact(weights(spec)), spec, title, story))


@both
def test_gradients_match_finite_differences(spec):
    params, rng, step = exact(weights(spec)), np.random.default_rng(2), 1e-6

    def objective(model, part, direction, distance):
        moved = jax.tree.map(lambda p, d: p + distance * d, params[model][part], direction)
        changed = {**params, model: {**params[model], part: moved}}
        return sum(
            np.sum(pull[: len(story)] * reference.logits(changed, spec, title, story))
            for pull, title, story in zip(PULL, TITLES, STORIES, strict=True)
        )

    for model in ["second", "fusion"] if spec.fusion else ["first"]:
        for part, slopes in gradient(spec)[model].items():
            direction = jax.tree.map(lambda x: rng.normal(size=x.shape), slopes)
            up, down = (objective(model, part, direction, d) for d in (step, -step))
            along = sum(jax.tree.leaves(jax.tree.map(np.vdot, slopes, direction)))
            close(along, (up - down) / (2 * step), 2e-3)


def test_fusion_freezes_a_first_model_of_the_usual_shape():
    alone = weights(dataclasses.replace(FUSED, fusion=False))
    assert set(alone) == {"first"}
    assert set(weights(FUSED)) == {"first", "second", "fusion"}
    assert jax.tree.map(np.shape, gradient(FUSED)["first"]) == jax.tree.map(
        np.shape, alone["first"]
    )
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient(FUSED)["first"]))


@pytest.mark.parametrize(
    ("spec", "precision"), [(PLAIN, "float32"), (FUSED, "float32"), (FUSED, "bfloat16")]
)
def test_cached_steps_equal_teacher_forcing_through_pauses_and_reordering(spec, precision):
    rng, moments = np.random.default_rng(3), 19
    fed = np.full((len(STORIES), moments), PAD, np.int32)
    for row, story in zip(fed, STORIES, strict=True):
        row[np.sort(rng.choice(moments, len(story), replace=False))] = story

    @jax.jit
    def run(params):
        model = Hierarchical(spec, Execution(precision)).bind({"params": params})

        def step(carry, word):
            state, context, order = carry
            state, logits = model.step(state, word[order], context)
            rolled = jax.tree.map(lambda x: jnp.roll(x, 1, 0), (state, context, order))
            return rolled, logits[jnp.argsort(order)]

        start = (
            *model.begin_story(StoryBatch(TITLE, None, None), WORDS.shape[1]),
            jnp.arange(len(fed)),
        )
        return lax.scan(step, start, fed.T)[1].swapaxes(0, 1)

    stepped = np.asarray(run(weights(spec)))[fed != PAD]
    last = weights(spec)["second" if spec.fusion else "first"]
    expected = forced(spec)[REAL] @ last["output_table"].T + last["output_bias"]
    if precision == "float32":
        close(stepped, expected)
    else:
        assert 1e-3 < np.abs(stepped - expected).max() < 0.2


def test_padding_and_neighbours_change_nothing_even_under_dropout():
    keys, story = jax.random.split(jax.random.key(0), len(WORDS)), STORIES[1]
    together = forced(PLAIN, dropout=0.3, keys=keys)
    alone = forced(PLAIN, np.array([TITLES[1]]), np.array([story]), dropout=0.3, keys=keys[1:2])
    close(alone[0], together[1, : len(story)])


@both
def test_no_position_sees_the_future(spec):
    for t in range(WORDS.shape[1]):
        words = WORDS.copy()
        words[0, t] = 21
        moved = (forced(spec, words=words) != forced(spec))[0].any(-1)
        assert moved.tolist() == [u >= t for u in range(len(moved))]


def test_each_head_sees_only_its_own_earlier_positions():
    heads, size, length = 4, 3, 10
    attention, positions = SelfAttention(heads, size, "float32"), np.arange(length)[None]
    x = np.random.default_rng(4).normal(size=(1, length, heads * size)).astype("f4")
    params = random_weights(attention, x, positions)
    params["out"]["kernel"] = np.eye(heads * size, dtype="f4")  # Keeps the heads apart.
    attend = jax.jit(lambda x: attention.apply({"params": params}, x, positions)[0])
    for u in range(length):
        moved = attend(x + (positions == u)[..., None]) != attend(x)
        moved = np.asarray(moved).reshape(length, heads, size).any(-1)
        for t, head in np.ndindex(length, heads):
            asks, is_seen = t == u and t > 0, u < t and u % (head + 1) == 0
            assert moved[t, head] == (asks or is_seen), (t, u, head)


def test_a_saturated_head_gives_its_query_no_gradient_in_bfloat16():
    """The exact gradient is zero. Rounding left there feeds on itself until training diverges."""
    module, positions = SelfAttention(3, 4, "bfloat16"), np.arange(9)[None]
    x, pull = np.random.default_rng(0).normal(size=(2, 1, 9, 6)).astype("f4")
    params = random_weights(module, x, positions)
    params["kernel_2"][:, :3] *= 1e6  # The last layer of the three query networks.

    def loss(params):
        return (module.apply({"params": params}, x, positions)[0] * pull).sum()

    queries, others = np.split(np.abs(jax.jit(jax.grad(loss))(params)["bias_2"]), [3])
    assert queries.max() < 1e-5 < others.max()


def test_dropout_is_decided_by_each_rows_key():
    keys = jax.random.split(jax.random.key(0), len(WORDS))
    dropped = forced(PLAIN, dropout=0.3, keys=keys)
    other = forced(PLAIN, dropout=0.3, keys=keys.at[2].set(jax.random.key(1)))
    assert (dropped != other).any((1, 2)).tolist() == [False, False, True, False]


def test_the_frozen_model_has_no_dropout():
    params, keys = weights(FUSED), jax.random.split(jax.random.key(0), len(WORDS))
    silenced = {**params, "second": jax.tree.map(np.zeros_like, params["second"])}
    dropped = functools.partial(forward, FUSED, title=TITLE, words=WORDS, dropout=0.3, keys=keys)
    close(dropped(silenced), forward(FUSED, silenced, TITLE, WORDS))
    assert np.abs(dropped(params) - forced(FUSED)).max() > 0.1


def test_dropout_masks_are_unbiased_and_independent():
    @jax.jit
    def masks(keys):
        return jnp.stack(
            [d(jnp.ones((3, 200, 256))) for d in HashedDropout.from_keys(0.1, keys).fork(2)]
        )

    drawn = np.asarray(masks(jax.random.split(jax.random.key(0), 3))).reshape(6, 200, 256)
    close((drawn == 0).mean((1, 2)), 0.1, 0.005)
    close(drawn.mean((1, 2)), 1, 0.005)
    shifted = np.concatenate([drawn, np.roll(drawn, 1, 1), np.roll(drawn, 1, 2)]).reshape(18, -1)
    close(np.corrcoef(shifted), np.eye(18), 0.02)


def test_more_words_than_positions_are_refused():
    with pytest.raises(ValueError, match="14 words do not fit in 13 positions"):
        forced(PLAIN, words=pad(STORIES, 14))
    with pytest.raises(ValueError, match="14 words do not fit in 13 positions"):
        Hierarchical(PLAIN).bind({"params": weights(PLAIN)}).begin_story(
            StoryBatch(TITLE, None, None), 14
        )
