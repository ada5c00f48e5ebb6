"""The linear cases as an expert would write them for NUTS: a Kalman filter integrates the path out.

They give only the globals. Drawing the paths afterwards would add to their time.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro import factor, sample


def log_likelihood(first: tuple, transition: Any, step_sd: Any, loadings: Any, y: Any, variances: Any) -> Any:
    """`first` is the state's mean and sd. Each step has k independent observations: `loadings` is (time, k, n)."""

    def observe(belief: tuple, row: tuple) -> tuple:
        (mean, covariance), (loading, y, variance) = belief, row
        towards, residual = covariance @ loading, y - loading @ mean
        total = loading @ towards + variance
        belief = mean + towards * residual / total, covariance - jnp.outer(towards, towards) / total
        return belief, -0.5 * (residual**2 / total + jnp.log(total))

    def step(belief: tuple, rows: tuple) -> tuple:
        predicted = transition @ belief[0], transition @ belief[1] @ transition.T + jnp.diag(step_sd**2)
        return lax.scan(observe, predicted, rows, unroll=True)

    rows = jnp.broadcast_to(loadings, (*y.shape, len(transition))), y, jnp.broadcast_to(variances, y.shape)
    return lax.scan(step, (jnp.asarray(first[0]), jnp.diag(jnp.asarray(first[1]) ** 2)), rows)[1].sum()


def nile(flow: Any) -> None:
    step_sd, noise_sd = sample("step_sd", dist.HalfNormal(100.0)), sample("noise_sd", dist.HalfNormal(300.0))
    factor("flow", log_likelihood(([1000.0], [500.0]), jnp.eye(1), step_sd[None], 1.0, flow[:, None], noise_sd**2))


def ames(month: Any, log_area: Any, log_price: Any) -> None:
    """A month's sales reduce to two rows and a sum of squares."""
    step_sd, noise_sd = sample("step_sd", dist.HalfNormal(0.05).expand([2])), sample("noise_sd", dist.Exponential(1.0))
    sales = np.column_stack([np.ones(len(month)), log_area, log_price])
    upper = np.stack([np.linalg.qr(sales[month == t], mode="r") for t in range(55)])
    rest = -0.5 * np.sum(upper[:, 2, 2] ** 2) / noise_sd**2 - (len(month) - 110) * jnp.log(noise_sd)
    rows = upper[:, :2, :2], upper[:, :2, 2], noise_sd**2
    factor("log_price", rest + log_likelihood(([12.0, 1.0], [1.0, 0.5]), jnp.eye(2), step_sd, *rows))


def co2(ppm: Any, seen: Any) -> None:
    step_sd = sample("step_sd", dist.HalfNormal(jnp.array([0.5, 0.1])).to_event(1))
    noise_sd = sample("noise_sd", dist.HalfNormal(1.0))
    rows = seen[:, None, None] * np.array([1.0, 0.0]), ppm[:, None], jnp.where(seen, noise_sd**2, 1.0)[:, None]
    factor("ppm", log_likelihood(([315.0, 0.0], [10.0, 0.5]), jnp.array([[1.0, 1.0], [0.0, 1.0]]), step_sd, *rows))


def seatbelts(covariates: Any, log_deaths: Any) -> None:
    sds = sample("sds", dist.HalfNormal(jnp.array([0.1, 0.05, 0.2])))
    residual = log_deaths - covariates @ sample("effects", dist.Normal().expand([2]))
    transition = jax.scipy.linalg.block_diag(jnp.eye(1), jnp.eye(11, k=-1).at[0].set(-1))
    first, rows = ([7.0] + [0.0] * 11, [2.0] + [0.3] * 11), (1.0 * (np.arange(12) < 2), residual[:, None], sds[2] ** 2)
    factor("log_deaths", log_likelihood(first, transition, jnp.pad(sds[:2], (0, 10)), *rows))


MARGINALISED = {model.__name__: model for model in (nile, ames, co2, seatbelts)}
