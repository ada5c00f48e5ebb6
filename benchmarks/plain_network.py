"""Three ways to learn the filter of examples/tvr.py with an LSTM(24), against Kalman's on unseen series.

    python -m benchmarks.plain_network

The plain network emits each pair's Gaussian itself: two means and three Cholesky entries. `ObservationLSTM` emits
only an observation factor, and is trained once by `FilterLoss` and once by `Trace_ELBO`.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.stats import norm
from numpyro.infer import SVI, Trace_ELBO

from benchmarks.gpu import ENCODERS, kl_to_kalman
from numpyro_vkf import AutoVKF, FilterLoss
from numpyro_vkf.models import INITIAL_MEAN, INITIAL_VARIANCE, Regression, simulate_regression
from numpyro_vkf.models import time_varying_regression as model
from numpyro_vkf.variational.encoders.lstm import initial_lstm, run_lstm, with_bias

KEY = jax.random.key(0)
HIDDEN, SAMPLES, SD = 24, 50, 0.1**0.5

Filter = Callable[[Regression], tuple[Array, Array]]


def plain_pairs(weights: list[Array], data: Regression) -> tuple[Array, ...]:
    """The means of (z[t-1], z[t]), and the entries of their covariance's Cholesky factor, row by row."""
    hidden, _ = run_lstm(*weights[:2], with_bias(jnp.stack([data.y, data.x], -1)))
    before, now, first, cross, second = jnp.moveaxis(with_bias(hidden) @ weights[2], -1, 0)
    return before, now, jax.nn.softplus(first), cross, jax.nn.softplus(second)  # raw scales train to NaN


def plain_loss(weights: list[Array], data: Regression, key: Array) -> Array:
    before, now, first, cross, second = plain_pairs(weights, data)
    noise = jax.random.normal(key, (2, SAMPLES, *now.shape))
    previous, z = before + first * noise[0], now + cross * noise[0] + second * noise[1]
    earlier_mean = jnp.pad(now[:-1], ((1, 0), (0, 0)), constant_values=INITIAL_MEAN)
    earlier_sd = jnp.pad(jnp.hypot(cross, second)[:-1], ((1, 0), (0, 0)), constant_values=INITIAL_VARIANCE**0.5)
    log_p = norm.logpdf(data.y, z * data.x, SD) + norm.logpdf(z, previous, SD)
    log_q = norm.logpdf(noise).sum(0) - jnp.log(first * second)
    return -jnp.mean(log_p + norm.logpdf(previous, earlier_mean, earlier_sd) - log_q)


def train_plain(data: Regression, steps: int) -> Filter:
    optimiser = optax.chain(optax.clip(1e-3), optax.adam(1e-3))
    output = np.random.default_rng(0).normal(size=(HIDDEN + 1, 5)) / HIDDEN**0.5
    weights = [jnp.asarray(x) for x in (*initial_lstm(2, HIDDEN), output)]

    def step(state: tuple, key: Array) -> tuple[tuple, None]:
        updates, moments = optimiser.update(jax.grad(plain_loss)(state[0], data, key), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    (weights, _), _ = jax.lax.scan(step, (weights, optimiser.init(weights)), jax.random.split(KEY, steps))
    jax.block_until_ready(weights)

    def run(data: Regression) -> tuple[Array, Array]:
        _, now, _, cross, second = plain_pairs(weights, data)
        return now, jnp.hypot(cross, second)

    return run


def train_guide(loss: Callable, data: Regression, steps: int) -> Filter:
    guide = AutoVKF(model, encoder=ENCODERS["ObservationLSTM"])
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.02, steps)), loss())
    params = jax.block_until_ready(svi.run(KEY, steps, data.x, data.y, progress_bar=False).params)

    def run(data: Regression) -> tuple[Array, Array]:
        now = guide.filter(params, data.x, data.y)
        return now.mean["z"], now.sd["z"]

    return run


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    unseen = [simulate_regression(jax.random.key(1), num_steps=length) for length in (200, 2000)]
    print("| network | SVI steps | seconds to train | KL, 200 steps | KL, 2,000 steps |\n|---|---|---|---|---|")
    for name, train, steps in [
        ("ObservationLSTM, FilterLoss", partial(train_guide, FilterLoss), 4000),
        ("ObservationLSTM, Trace_ELBO", partial(train_guide, Trace_ELBO), 4000),
        ("plain, per-step objective", train_plain, 10_000),
    ]:
        start = time.perf_counter()
        run = train(simulate_regression(KEY), steps)
        seconds, divergences = time.perf_counter() - start, [kl_to_kalman(*run(data), data) for data in unseen]
        print(f"| {name} | {steps} | {seconds:.0f} | {' | '.join(f'{kl:.2g}' for kl in divergences)} |", flush=True)


if __name__ == "__main__":
    main()
