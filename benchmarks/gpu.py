"""The experiment of examples/tvr.py on every device that JAX has: accuracy against float64 Kalman, and time per step.

    python benchmarks/gpu.py [--series 40 40000]

Accuracy is the filter's mean KL divergence from Kalman's on unseen series. The LSTM is trained once per device, on
40 series. Each size is then timed and scored with those weights. ArviZ is not needed. 40,000 series take about
20 GB of memory. One long series times the sequential and the parallel-in-time passes.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from numpyro import sample
from numpyro.infer import SVI, Trace_ELBO

from numpyro_vkf import AutoVKF, CorrectionLSTM, ObservationLSTM, compare
from numpyro_vkf.models import INITIAL_MEAN, INITIAL_VARIANCE, Regression, simulate_regression
from numpyro_vkf.models import time_varying_regression as model
from numpyro_vkf.reference import kalman_filter
from numpyro_vkf.solvers.parallel import forcing

KEY = jax.random.key(0)
ENCODERS = {"default": CorrectionLSTM(), "ObservationLSTM": ObservationLSTM(lambda x, y: jnp.stack([y, x], -1))}


def filter_kl(guide: AutoVKF, params: dict, data: Regression) -> float:
    now = guide.filter(params, data.x, data.y)
    return kl_to_kalman(now.mean["z"], now.sd["z"], data)


def kl_to_kalman(mean: jax.Array, sd: jax.Array, data: Regression) -> float:
    exact = kalman_filter(
        data.y[..., None],
        initial_mean=INITIAL_MEAN,
        initial_covariance=INITIAL_VARIANCE,
        transition_matrix=1.0,
        transition_covariance=0.1,
        observation_matrix=data.x[..., None, None],
        observation_covariance=0.1,
    )
    return compare((mean, sd), exact, sites="z").loc["z", "kl"]


def median_seconds(job: Callable[[], Any]) -> float:
    """Over about two seconds of calls, and at least three, after one that compiles."""
    jax.block_until_ready(job())
    times: list[float] = []
    while len(times) < 3 or sum(times) < 2:
        start = time.perf_counter()
        jax.block_until_ready(job())
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def seconds_per_step(svi: SVI, params: dict, data: Regression) -> float:
    state = svi.init(KEY, data.x, data.y, init_params=params)
    return median_seconds(partial(jax.jit(svi.update), state, data.x, data.y))


def long_series(steps: int) -> None:
    """The Riccati, filter and sampling passes in both forms, on one series. Its walk has no scan for NumPyro to run."""

    def walk(y: jax.Array) -> None:
        sample("y", dist.Normal(sample("z", dist.GaussianRandomWalk(0.3, len(y))), 0.5), obs=y)

    random = np.random.default_rng(0)
    y = jnp.asarray(np.cumsum(0.3 * random.normal(size=steps)) + 0.5 * random.normal(size=steps))
    svi = SVI(walk, guide := AutoVKF(walk, filter_quantiles=()), optax.adam(0.01), Trace_ELBO())
    params, system = svi.get_params(svi.init(KEY, y[:10])), {"transition_matrix": 1.0, "observation_matrix": 1.0}
    variances = {"initial_covariance": 0.0, "transition_covariance": 0.09, "observation_covariance": 0.25}
    exact = kalman_filter(np.asarray(y)[:, None], initial_mean=0.0, **system, **variances)
    for name, is_parallel in {"sequential": False, "parallel": True}.items():
        with forcing(is_parallel):
            jobs = {
                "filter": partial(jax.jit(lambda y: guide.filter(params, y)), y),
                "draw": partial(jax.jit(lambda y: guide.sample_posterior(KEY, params, y)), y),
            }
            seconds, kl = list(map(median_seconds, jobs.values())), compare(jobs["filter"](), exact).loc["z", "kl"]
        print(f"| {name} | {1e3 * seconds[0]:.1f} | {1e3 * seconds[1]:.1f} | {kl:.1e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--series", type=int, nargs="+", default=[40, 40_000], help="the sizes to time")
    parser.add_argument("--training-steps", type=int, default=4000)
    parser.add_argument("--long", type=int, default=100_000, help="steps in the one long series")
    options = parser.parse_args()
    devices = list(dict.fromkeys([jax.devices()[0], jax.devices("cpu")[0]]))
    if len(devices) == 1:
        print("JAX has no GPU here, so only the CPU is measured.")
    print(f"One series of {options.long} steps on {devices[0].device_kind}")
    print("| form | ms per filter | ms per search and draw | KL to Kalman |\n|---|---|---|---|")
    long_series(options.long)
    print("\n| device | encoder | series | ms per SVI step | KL to Kalman |\n|---|---|---|---|---|")
    for device in devices:
        with jax.default_device(device):
            training = simulate_regression(KEY)
            for name, encoder in ENCODERS.items():
                optimiser = optax.adam(optax.cosine_decay_schedule(0.02, options.training_steps))
                steps = 1 if name == "default" else options.training_steps  # the default has nothing to learn here
                svi = SVI(model, AutoVKF(model, encoder=encoder), optimiser, Trace_ELBO())
                params = svi.run(KEY, steps, training.x, training.y, progress_bar=False).params
                for series in options.series:
                    data, guide = simulate_regression(jax.random.key(1), series), AutoVKF(model, encoder=encoder)
                    seconds = seconds_per_step(SVI(model, guide, optimiser, Trace_ELBO()), params, data)
                    kl = filter_kl(guide, params, data)
                    print(f"| {device.device_kind} | {name} | {series} | {1e3 * seconds:.1f} | {kl:.1e} |", flush=True)


if __name__ == "__main__":
    main()
