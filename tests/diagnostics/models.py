"""Small models that the diagnostics' tests share, so that they share compiled code too."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy.stats import norm

from tests.helpers import fit, local_level, noisy_walk

Y = noisy_walk(40)
COUNTS = np.random.default_rng(3).poisson(np.exp(noisy_walk((15, 3), 0.5, 0.0, seed=1) - 0.5))


def level(y):
    step_sd = sample("step_sd", dist.LogNormal(-1.0, 1.0))

    def step(previous, y):
        z = sample("z", dist.Normal(previous, step_sd))
        sample("y", dist.Normal(z, 0.5), obs=y)
        return z, None

    scan(step, 0.0, y)


def exact_level(y):
    """The log evidence of `level`, and the mean and sd of its step_sd, on a grid."""
    grid = np.linspace(-7, 2, 300)
    log_joint = np.array([local_level(y, np.exp(x), 0.5).log_likelihood for x in grid]) + norm.logpdf(grid, -1)
    weights = np.exp(log_joint - log_joint.max())
    mean = np.average(np.exp(grid), weights=weights)
    sd = np.average((np.exp(grid) - mean) ** 2, weights=weights) ** 0.5
    return log_joint.max() + np.log(weights.sum() * (grid[1] - grid[0])), mean, sd


def counts(y):
    """Non-centred, so that NUTS can be its reference."""
    step_sd = sample("step_sd", dist.LogNormal(-1.0, 0.6))
    with plate("series", y.shape[1]):
        start = sample("start", dist.Normal())

    def step(previous, y):
        with plate("series", len(y)):
            z = numpyro.deterministic("z", previous + step_sd * sample("step", dist.Normal()))
            sample("y", dist.Poisson(jnp.exp(z)), obs=y)
        return z, None

    scan(step, start, y)


@cache
def fitted_level():
    return fit(level, Y, steps=500)


@cache
def untrained_counts():
    return fit(counts, COUNTS)
