"""A ready-made model, and data simulated from it."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

__all__ = ["Regression", "simulate_regression", "time_varying_regression"]

INITIAL_MEAN, INITIAL_VARIANCE = 1.0, 2.0


def time_varying_regression(x: Any, y: Any = None, Q: Any = 0.1, R: Any = 0.1) -> None:
    """Regression on drifting coefficients: z0 ~ N(1, 2), z[t] ~ N(z[t-1], Q), y[t] ~ N(z[t]·x[t], R).

    The second arguments are variances.

    Args:
        x: (time,) for one series, (time, series), or (time, series, regressors). Site "z" has the same shape.
            One series with several regressors is (time, 1, regressors).
        y: (time,) or (time, series). None simulates it.
        Q: The variance of a step: a number, or one per regressor. None infers it, under a LogNormal(-2, 1.5) prior.
        R: The variance of an observation. None infers it, under the same prior.

    Example::

        svi = SVI(time_varying_regression, AutoVKF(time_varying_regression), optax.adam(0.01), Trace_ELBO())
        params = svi.run(key, 1000, x, y, Q=None, R=None).params
    """
    x = jnp.asarray(x)
    if not 1 <= x.ndim <= 3 or (y is not None and jnp.shape(y) != x.shape[:2]):
        raise ValueError(
            f"x must be (time,), (time, series) or (time, series, regressors), and y its first two axes; got {x.shape} "
            f"and {None if y is None else jnp.shape(y)}. "
            "For one series with several regressors, pass x[:, None] and y[:, None]."
        )
    regressors = x.shape[2:]
    if Q is None:
        Q = numpyro.sample("Q", dist.LogNormal(-2.0, 1.5).expand(regressors).to_event())
    if R is None:
        R = numpyro.sample("R", dist.LogNormal(-2.0, 1.5))
    series = nullcontext() if x.ndim == 1 else numpyro.plate("series", x.shape[1])

    def step(previous: Array, inputs: tuple[Array, Any]) -> tuple[Array, None]:
        x_now, y_now = inputs
        with series:
            z = numpyro.sample("z", dist.Normal(previous, jnp.sqrt(jnp.asarray(Q))).to_event(len(regressors)))
            mean = jnp.sum(z * x_now, -1) if regressors else z * x_now
            numpyro.sample("y", dist.Normal(mean, R**0.5), obs=y_now)
        return z, None

    with series:
        z0 = numpyro.sample("z0", dist.Normal(INITIAL_MEAN, INITIAL_VARIANCE**0.5).expand(regressors).to_event())
    scan(step, z0, (x, None if y is None else jnp.asarray(y)))


class Regression(NamedTuple):
    """Simulated data. `y` is (time, series). So are `x` and the true `z`, unless they have an axis of regressors too.

    Example::

        data = simulate_regression(key)
        data.y[:, 0]  # the first series
    """

    x: Array
    y: Array
    z: Array


def simulate_regression(
    key: Array,
    num_series: int = 40,
    num_steps: int = 200,
    *,
    num_regressors: int | None = None,
    Q: Any = 0.1,
    R: float = 0.1,
) -> Regression:
    """Draw from `time_varying_regression`, with each regressor a sine wave of 3 to 24 cycles per 200 steps.

    `x` and `z` are (time, series), or (time, series, regressors) if `num_regressors` is given. `y` is (time, series).

    Example::

        x, y, z = simulate_regression(jax.random.key(0), num_series=40, num_steps=200)
    """
    cycles_key, phase_key, start_key, step_key, noise_key = jax.random.split(key, 5)
    shape = (num_series, num_regressors or 1)
    cycles = jax.random.randint(cycles_key, shape, 3, 25)
    time = jnp.arange(num_steps)[:, None, None]
    x = jnp.sin(2 * jnp.pi * (cycles * time % 200) / 200 + 2 * jax.random.normal(phase_key, shape))
    z0 = INITIAL_MEAN + INITIAL_VARIANCE**0.5 * jax.random.normal(start_key, shape)
    z = z0 + jnp.cumsum(jnp.sqrt(jnp.asarray(Q)) * jax.random.normal(step_key, x.shape), 0)
    y = jnp.sum(z * x, -1) + R**0.5 * jax.random.normal(noise_key, x.shape[:2])
    return Regression(x, y, z) if num_regressors else Regression(x[..., 0], y, z[..., 0])
