"""The dependence analysis on seeded, generated functions, against a dense Jacobian and against finite changes."""

import itertools
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro import sample

from numpyro_vkf.grid import element_times
from numpyro_vkf.program.degrees import Degree
from numpyro_vkf.program.dependence import Analysis, Using
from numpyro_vkf.program.labels import NONE, Dependence
from tests.helpers import parse

pytestmark = [pytest.mark.quick, pytest.mark.small]

STEPS, SERIES = SHAPE = 7, 3
MOVE = 9.0
BAND = np.eye(STEPS) + 0.5 * np.eye(STEPS, k=-2)
ORDER = np.array([3, 3, 0, 6, 1, 5, 2])
IS_KEPT = np.random.default_rng(0).random(SHAPE) < 0.6

# Each maps two arrays of `SHAPE` to a third. Nothing cancels among the first kind, so the analysis must be exact.
SHARP = {
    "sum": lambda a, b: a + 0.7 * b,
    "lag": lambda a, b: jnp.concatenate([jnp.zeros((1, SERIES)), a[:-1]]),
    "roll": lambda a, b: jnp.roll(a, 1, 1),
    "flip": lambda a, b: a[::-1],
    "pad": lambda a, b: jnp.pad(a[2:], ((0, 2), (0, 0))),
    "interleave": lambda a, b: lax.pad(a[:4], 0.0, [(0, 0, 1), (0, 0, 0)]),
    "reshape": lambda a, b: a.T.reshape(SHAPE),
    "stack": lambda a, b: jnp.stack([a[:, 0], b[:, 1], a[:, 2]], 1),
    "split": lambda a, b: jnp.concatenate(jnp.split(a, [3])[::-1]),
    "tile": lambda a, b: jnp.tile(a[:, :1], (1, SERIES)),
    "gather": lambda a, b: a[ORDER],
    "take along": lambda a, b: jnp.take_along_axis(a, (ORDER[:, None] + np.arange(SERIES)) % STEPS, 0),
    "set": lambda a, b: a.at[np.array([1, 4])].set(b[:2]),
    "triangle": lambda a, b: dist.util.vec_to_tril_matrix(a, -1).sum(1),
    "segment sum": lambda a, b: jax.ops.segment_sum(a, ORDER, STEPS),
    "update slice": lambda a, b: lax.dynamic_update_slice(a, lax.dynamic_slice(b, (1, 0), (2, 2)), (4, 1)),
    "mask": lambda a, b: a * IS_KEPT,
    "choose": lambda a, b: jnp.where(IS_KEPT, a, b),
    "band": lambda a, b: BAND @ a,
    "einsum": lambda a, b: jnp.einsum("ts,sr->tr", a, np.tri(SERIES)),
    "mean": lambda a, b: b + a.mean(1, keepdims=True),
    "cumsum": lambda a, b: jnp.cumsum(a, 0),
    "cumsum backwards": lambda a, b: lax.cumsum(a, 1, reverse=True),
    "convolve": lambda a, b: jax.vmap(lambda x: jnp.convolve(x, jnp.array([0.2, 1.0, 0.4]), "same"), 1, 1)(a),
    "window": lambda a, b: lax.reduce_window(a, 0.0, lax.add, (2, 1), (1, 1), ((1, 0), (0, 0))),
    "jit": lambda a, b: jax.jit(lambda x: x * IS_KEPT[::-1])(a),
}
OTHERS = {
    "product": lambda a, b: a * jnp.tanh(b),
    "exp": lambda a, b: jnp.exp(a / 4),
    "sigmoid": lambda a, b: jax.nn.sigmoid(a),
    "softplus": lambda a, b: jax.nn.softplus(a),
    "relu": lambda a, b: a + jax.nn.relu(b - 3),
    "clip": lambda a, b: jnp.clip(a, 2, 3),
    "threshold": lambda a, b: jnp.where(b > 2, a, 0.0),
    "floor": lambda a, b: jnp.floor(a),
    "sign": lambda a, b: a + jnp.sign(b),
    "integer": lambda a, b: 1.0 * a.astype(int),
    "stop gradient": lambda a, b: a + lax.stop_gradient(b),
    "sort": lambda a, b: jnp.sort(a, 0),
    "sort by": lambda a, b: jnp.take_along_axis(a, jnp.argsort(b, 1), 1),
    "argmax": lambda a, b: b + a[jnp.argmax(b[:, 0])],
    "cummax": lambda a, b: lax.cummax(a, 0),
    "max": lambda a, b: b + a.max(1, keepdims=True),
    "softmax": lambda a, b: jax.nn.softmax(a),
    "interpolate": lambda a, b: jnp.interp(a, np.arange(3.0), np.array([1.0, -1.0, 2.0])),
    "scatter by value": lambda a, b: a.at[(b[0, 0] > 0).astype(int)].add(b[3]),
    "slice by value": lambda a, b: a + lax.dynamic_slice(b, ((a[2, 1] > 0).astype(int), 0), (1, SERIES)),
    "cond": lambda a, b: lax.cond(b[0, 0] > 2, lambda: a[::-1], lambda: a),
    "scan": lambda a, b: lax.scan(lambda x, row: (0.5 * x + row, x), b[0], a)[1],
    "while": lambda a, b: lax.while_loop(lambda x: x[1, 1] > 2, lambda x: x / 2, a),
    "while in each element": lambda a, b: jnp.vectorize(lambda x: lax.while_loop(lambda x: x > 2, lambda x: x / 2, x))(
        a
    ),
    "probit": lambda a, b: jax.scipy.special.ndtr(a / 4),
    "solve": lambda a, b: jnp.linalg.solve(4 * np.eye(SERIES) + jnp.tanh(b)[:, None], a[..., None])[..., 0],
    "fft": lambda a, b: jnp.fft.fft(a, axis=1).real,
}


def generated(seed, operations):
    """Four operations, each on the one before and on some earlier result. The seeds take each of them first in turn."""
    random, names = np.random.default_rng(seed), list(operations)
    chosen = [names[seed % len(names)], *random.choice([*names, *SHARP], 3)]
    random.shuffle(chosen)
    others = [random.integers(count + 1) for count in range(4)]

    def function(x):
        results = [x]
        for name, other in zip(chosen, others):
            results.append((SHARP | OTHERS)[name](results[-1], results[other]))
        return results[-1]

    return function, chosen


def analysed(function, axis, using):
    """The lowest and highest index along `axis` that reaches each element, and its degree."""
    analysis = Analysis(lambda given: function(given["x"]), {"x": jax.ShapeDtypeStruct(SHAPE, jnp.float32)})
    found = analysis({"x": Dependence.of(np.indices(SHAPE)[axis])}, using)
    return [np.broadcast_to(x, SHAPE) for x in (found.lowest, found.highest, found.degree)]


def measured(function, seed):
    """Values and derivatives (point, move, *SHAPE of the input, *SHAPE of the output).

    At each of a few points, one input at a time stays put, moves far up, and moves far down.
    """
    points = 2 * np.random.default_rng(seed).normal(size=(3, 1, 1, *SHAPE))
    units = np.eye(STEPS * SERIES).reshape(-1, *SHAPE)
    places = points + np.array([0, MOVE, -MOVE])[:, None, None, None] * units
    flat = (x.reshape(-1, *SHAPE) for x in np.broadcast_arrays(places, units))
    found = jax.jit(jax.vmap(lambda x, unit: jax.jvp(function, (x,), (unit,))))(*flat)
    return [np.reshape(x, (3, 3, *SHAPE, *SHAPE)) for x in found]


def reach(values, slopes):
    """(input's step, input's series, *SHAPE): whether a derivative or a finite change shows a dependence."""
    return (np.abs(values - values[:, :1]) > 1e-4 * (1 + np.abs(values))).any((0, 1)) | (np.abs(slopes) > 1e-5).any(
        (0, 1)
    )


def interval(is_reached, axis):
    index = np.indices(is_reached.shape)[axis]
    highest = np.where(is_reached, index, NONE).max((0, 1))
    return np.where(highest == NONE, NONE, np.where(is_reached, index, STEPS).min((0, 1))), highest


@pytest.mark.parametrize("seed", range(len(SHARP)))
def test_it_is_exact_where_nothing_cancels(seed):
    function, names = generated(seed, SHARP)
    is_reached = reach(*measured(function, seed))
    for axis in (0, 1):
        *found, degree = analysed(function, axis, Using.ZEROS)
        np.testing.assert_array_equal(found, interval(is_reached, axis), str(names))
        np.testing.assert_array_equal(degree, np.where(is_reached.any((0, 1)), Degree.AFFINE, Degree.CONSTANT))


@pytest.mark.parametrize("seed", range(2 * len(OTHERS)))
def test_it_misses_no_dependence_and_no_curvature(seed):
    function, names = generated(seed, OTHERS)
    values, slopes = measured(function, seed)
    is_reached = reach(values, slopes)
    for axis, using in [(0, Using.INDICES), (0, Using.ZEROS), (1, Using.ZEROS)]:
        lowest, highest, degree = analysed(function, axis, using)
        index = np.indices(is_reached.shape)[axis]
        assert ((lowest <= index) & (index <= highest))[is_reached].all(), names
    affine = degree <= Degree.AFFINE
    np.testing.assert_allclose((slopes - slopes[0, 0])[..., affine], 0, atol=1e-4, err_msg=str(names))
    np.testing.assert_allclose((values[:, 1] - values[:, 0] - MOVE * slopes[:, 0])[..., affine], 0, atol=1e-3)

    def model(y):
        walk = sample("walk", dist.GaussianRandomWalk(jnp.ones(SERIES), STEPS).to_event(1))
        sample("y", dist.Normal(function(walk.T), 1.0), obs=y)

    if (is_reached.any(1).sum(0) > 1).any() and not any("while" in name for name in names):
        assert_each_element_reads_one_cell(parse(model, np.zeros(SHAPE)).ssm, seed)


def assert_each_element_reads_one_cell(ssm, seed):
    """And that the cells together give the model's own residuals, once the states are the model's own."""

    @jax.jit
    def measure(path, change):
        path = ssm.replay({}, path)
        own = ssm.program.run(ssm.inputs({}, path), lambda out: out.densities["y"].value)
        moved = jax.vmap(lambda step: ssm.evaluate({}, path.at[step].add(change[step]))[:2])(jnp.arange(len(path)))
        return own, ssm.evaluate({}, path)[:2], moved, element_times(ssm.terms["y"].placement)

    own, (states, at), (moved_states, moved), times = measure(*np.random.default_rng(seed).normal(size=(2, *ssm.shape)))
    np.testing.assert_allclose(at["y"][..., 0], own, rtol=1e-4, atol=1e-4)
    for step in range(ssm.shape[0]):
        elsewhere, other_steps = times != step, np.arange(ssm.shape[0]) != step
        np.testing.assert_allclose(moved["y"][step][elsewhere], at["y"][elsewhere], rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(moved_states[step][other_steps], states[other_steps], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "degree"),
    [
        (lambda x: jnp.ones_like(x), Degree.CONSTANT),
        (lambda x: (3 * x - 1) / 2, Degree.AFFINE),
        (lambda x: jnp.log(2 * jnp.exp(x)), Degree.AFFINE),
        (jnp.nan_to_num, Degree.AFFINE),
        (lambda x: 5 * jnp.sqrt(jnp.exp(x)), Degree.EXPONENTIAL),
        (lambda x: jax.nn.sigmoid(2 * x), Degree.LOGISTIC),
        (lambda x: x * x, Degree.CONTINUOUS),
        (lambda x: 1 / x, Degree.CONTINUOUS),
        (lambda x: 1 + jnp.exp(x), Degree.CONTINUOUS),
        (jnp.abs, Degree.CONTINUOUS),
        (jax.nn.relu, Degree.CONTINUOUS),
        (jax.nn.softplus, Degree.CONTINUOUS),
        (jnp.sort, Degree.CONTINUOUS),
        (lambda x: x + 1.0 * (x > 0), Degree.DISCONTINUOUS),
        (lambda x: jnp.where(x == 0, 1.0, x), Degree.DISCONTINUOUS),
        (lambda x: jnp.nan_to_num(jnp.sqrt(x), nan=5.0), Degree.DISCONTINUOUS),
        (jnp.floor, Degree.DISCONTINUOUS),
        (jnp.sign, Degree.DISCONTINUOUS),
        (lambda x: x % 2, Degree.DISCONTINUOUS),
        (lambda x: jnp.arctan2(x, -1.0), Degree.DISCONTINUOUS),
        (lambda x: jnp.asarray(BAND[0])[x.astype(int)], Degree.DISCONTINUOUS),
        (lambda x: jax.pure_callback(np.sin, x, x), Degree.DISCONTINUOUS),
    ],
)
def test_degrees(function, degree):
    assert analysed(function, 0, Using.INDICES)[2].max() == degree


def elementwise_functions():
    """Those of JAX's public functions that keep the shape of one array, with plain numbers for any other arguments."""
    found = {
        "interp": lambda x: jnp.interp(x, jnp.arange(3.0), jnp.array([0.0, 1.0, 3.0])),
        "searchsorted": lambda x: jnp.searchsorted(jnp.arange(30.0), x),
        "polyval": lambda x: jnp.polyval(jnp.arange(3.0), x),
        "piecewise": lambda x: jnp.piecewise(x, [x < 0], [jnp.sin, jnp.cos]),
    }
    named = [
        (name, getattr(jnp, name)) for name in dir(np) if isinstance(getattr(np, name), np.ufunc) and hasattr(jnp, name)
    ]
    named += [(name, f) for module in (jax.scipy.special, jax.nn) for name, f in vars(module).items() if name[0] != "_"]
    for (name, function), numbers in itertools.product(named, [(), (2.0,), (2.0, 1.5)]):
        with suppress(Exception):
            if jax.eval_shape(partial(function, *numbers), jnp.ones(SHAPE)).shape == SHAPE:
                found.setdefault(name, partial(function, *numbers))
    return found


@pytest.mark.filterwarnings("ignore")
def test_no_elementwise_function_of_jax_ties_elements_together():
    """A new release may build one from an operation that has no rule yet."""
    functions = elementwise_functions()
    tied = {name for name, f in functions.items() if np.not_equal(*analysed(f, 0, Using.ZEROS)[:2]).any()}
    assert len(functions) > 120
    # The inverses iterate until every element has converged.
    assert tied <= {"softmax", "log_softmax", "betaincinv", "gammaincinv", "gammainccinv"}
