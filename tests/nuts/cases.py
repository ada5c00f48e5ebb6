"""The models that the tests hold against NUTS, and their data."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import init_to_value

from tests.diagnostics.models import COUNTS, counts
from tests.helpers import noisy_walk, simulate

GIVEN_STEP_SD = 0.4


def volatility_levels(y):
    with plate("series", y.shape[1]):
        level = sample("level", dist.Normal(0.0, 2.0))
        walk = sample("walk", dist.GaussianRandomWalk(0.1, len(y)))
    sample("y", dist.Normal(0.0, jnp.exp(level + walk.T)), obs=y)


def hierarchy(y):
    centre = sample("centre", dist.Normal(0.5, 0.5))
    with plate("series", y.shape[1]):
        mean, memory = sample("mean", dist.Normal(0.0, 2.0)), sample("memory", dist.Normal(centre, 0.15))
        noise = sample("noise", dist.LogNormal(-1.0, 0.3))

    def step(z, y):
        with plate("series", len(y)):
            z = sample("z", dist.Normal(mean + memory * (z - mean), 1.0))
            sample("y", dist.Normal(z, noise), obs=y)
        return z, None

    scan(step, mean, y)


def hierarchy_data():
    random, y = np.random.default_rng(0), np.zeros((41, 5))
    for step in range(40):
        y[step + 1] = np.linspace(0.3, 0.8, 5) * y[step] + random.normal(size=5)
    return [np.arange(5) - 2 + y[1:] + 0.4 * random.normal(size=(40, 5))]


def constrained_globals(x, y):
    shares = sample("shares", dist.Dirichlet(jnp.full(3, 2.0)))
    season = sample("season", dist.ZeroSumNormal(1.0, (4,)))
    correlation = sample("correlation", dist.LKJCholesky(2, 2.0))

    def step(z, inputs):
        x, y, quarter = inputs
        z = sample("z", dist.MultivariateNormal(0.8 * z, scale_tril=0.5 * correlation))
        sample("y", dist.Normal(z + x @ shares + season[quarter], 0.5).to_event(1), obs=y)
        return z, None

    scan(step, jnp.zeros(2), (x, y, jnp.arange(len(y)) % 4))


def constrained_globals_data():
    random = np.random.default_rng(0)
    x = random.normal(size=(60, 3))
    return [x, random.normal(size=(60, 1)) * 0.5 + random.normal(size=(60, 2)) * 0.6 + (x @ [0.6, 0.3, 0.1])[:, None]]


def mean_and_volatility(y):
    scale = sample("scale", dist.HalfNormal(0.3))
    with plate("time", len(y)):
        mean = deterministic("mean", scale * jnp.cumsum(sample("pushes", dist.Normal())))
        log_sd = deterministic("log_sd", 0.1 * jnp.cumsum(sample("shocks", dist.Normal())))
        sample("y", dist.Normal(mean, jnp.exp(log_sd)), obs=y)


def lorenz_flow(state):
    x, y, z = state
    return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def lorenz(y, steps=300):
    def step(state, y):
        state = sample(
            "state", dist.Normal(state + 0.02 * lorenz_flow(state + 0.01 * lorenz_flow(state)), 0.1).to_event(1)
        )
        sample("y", dist.Normal(state[0], 2.0), obs=y)
        return state, None

    scan(step, sample("start", dist.Normal(jnp.array([0.0, 0.0, 25.0]), 8.0).to_event(1)), y, length=steps)


def innovations(y):
    def step(z, y):
        z = deterministic("z", z + 0.3 * jnp.sin(z) - 0.1 * z + 0.3 * sample("noise", dist.Normal()))
        sample("y", dist.Normal(jnp.exp(z / 3), 0.2), obs=y)
        return z, None

    scan(step, 2.0, y, length=60)


def laplace_scales(y):
    with plate("series", y.shape[1]):
        scale = sample("scale", dist.HalfNormal(0.5))
        walk = sample("walk", dist.GaussianRandomWalk(1.0, len(y)))
    sample("y", dist.Laplace(deterministic("z", scale * walk.T), 0.7), obs=y)


def thinned_counts(counts):
    start = sample("start", dist.Normal())
    links = [dist.transforms.AffineTransform(start + jnp.zeros(len(counts)), 1.0), dist.transforms.SigmoidTransform()]
    detection = sample("detection", dist.TransformedDistribution(dist.GaussianRandomWalk(0.1, len(counts)), links))
    rate = 30 * jnp.exp(sample("log_rate", dist.GaussianRandomWalk(0.1, len(counts))))
    sample("counts", dist.Poisson(detection * rate), obs=counts)


class Case(NamedTuple):
    model: Callable
    data: Callable[[], list]
    options: Callable[[], dict] = dict  # for NUTS


CASES = {
    "volatility_levels": Case(
        volatility_levels, lambda: [np.random.default_rng(0).normal(size=(40, 3)) * [0.1, 1, 10]]
    ),
    "hierarchy": Case(hierarchy, hierarchy_data),
    "constrained_globals": Case(constrained_globals, constrained_globals_data),
    "mean_and_volatility": Case(mean_and_volatility, lambda: [noisy_walk(100, 0.2, np.exp(np.linspace(0, 0.8, 100)))]),
    "lorenz": Case(
        lorenz,
        lambda: [simulate(lorenz, None)["y"]],
        lambda: {"init_strategy": init_to_value(values=simulate(lorenz, None))},  # from elsewhere it finds a false mode
    ),
    "innovations": Case(innovations, lambda: [simulate(innovations, None)["y"]]),
    "counts": Case(counts, lambda: [COUNTS]),
    "counts_given_their_step": Case(
        handlers.condition(counts, {"step_sd": GIVEN_STEP_SD}), lambda: [COUNTS[::-1] // 3]
    ),
    "thinned_counts": Case(thinned_counts, lambda: [np.round(15 * np.exp(noisy_walk(50, 0.1, 0.25))).astype(int)]),
    "laplace_scales": Case(laplace_scales, lambda: [noisy_walk((12, 3), 0.4, 0.9)]),
}
