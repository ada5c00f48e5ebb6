"""Scalar models that are not Gaussian, with their exact posteriors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive

from benchmarks.grid import OnAGrid, grid_posterior

GRID = np.linspace(-12, 12, 2401)


class Case(NamedTuple):
    """A model of data (time, series), whose state starts from a standard normal."""

    transition: Callable[[Array], dist.Distribution]
    observation: Callable[[Array], dist.Distribution]

    def __call__(self, y: Any, shape: tuple[int, int] | None = None) -> None:
        steps, series = shape or y.shape

        def step(z: Array, y: Array | None) -> tuple[Array, None]:
            with numpyro.plate("series", series):
                z = numpyro.sample("z", self.transition(z))
                numpyro.sample("y", self.observation(z), obs=y)
            return z, None

        with numpyro.plate("series", series):
            start = numpyro.sample("start", dist.Normal())
        scan(step, start, y, length=steps)

    def simulate(self, steps: int, series: int) -> np.ndarray:
        """Two independent data sets: one to train on, and one to keep unseen."""
        return np.asarray(Predictive(self, num_samples=2)(jax.random.key(0), None, (steps, series))["y"])

    def exact(self, y: np.ndarray) -> OnAGrid:
        """With the series on the last axis."""
        with jax.enable_x64():
            log_transition = np.asarray(self.transition(GRID[:, None]).log_prob(GRID))
            log_likelihoods = np.asarray(self.observation(GRID).log_prob(np.float64(y).T[..., None]))
        each = [
            grid_posterior(GRID, lambda z: -0.5 * (z**2 + np.log(2 * np.pi)), lambda *_: log_transition, series)
            for series in log_likelihoods
        ]
        return jax.tree.map(lambda *parts: np.stack(parts, -1), *each)


CASES = {
    "laplace-steps": Case(lambda z: dist.Laplace(0.95 * z, 0.2), lambda z: dist.Normal(z, 0.5)),
    "laplace-observations": Case(lambda z: dist.Normal(0.95 * z, 0.3), lambda z: dist.Laplace(z, 0.35)),
    "student-steps": Case(lambda z: dist.StudentT(3.0, 0.95 * z, 0.15), lambda z: dist.Normal(z, 0.5)),
    "student-observations": Case(lambda z: dist.Normal(0.95 * z, 0.3), lambda z: dist.StudentT(3.0, z, 0.3)),
    "sparse-counts": Case(lambda z: dist.Normal(0.9 * z, 0.6), lambda z: dist.Poisson(jnp.exp(z - 2))),
    "volatility": Case(lambda z: dist.Normal(0.95 * z, 0.3), lambda z: dist.Normal(0.0, jnp.exp(z / 2))),
}
