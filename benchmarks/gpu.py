"""Accuracy and speed on JAX's default device, which should be a GPU, against Kalman's filter and the machine's CPU.

    python benchmarks/gpu.py [--results FILE] [--shrink 100]

Each result is printed, and added to the file, as soon as it is known. No part starts after 7 minutes. ArviZ is not
needed. The million series take about 15 GB on the host. `--shrink` divides the sizes, to try the script on a CPU.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO

from numpyro_vkf import AutoVKF, compare, load, save
from numpyro_vkf.models import INITIAL_MEAN, INITIAL_VARIANCE, Regression, simulate_regression
from numpyro_vkf.models import time_varying_regression as regression
from numpyro_vkf.reference import kalman_filter, kalman_smoother
from numpyro_vkf.solvers.parallel import forcing

KEY, STEPS, LAST_START = jax.random.key(0), 200, 7 * 60
ROTATION = 0.95 * np.linalg.qr(np.random.default_rng(0).normal(size=(12, 12))).Q
LOADINGS = np.random.default_rng(1).normal(size=(3, 12))

Results = Iterator[tuple[str, str]]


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
    """Over about a second of calls, and at least three, after one that compiles."""
    jax.block_until_ready(job())
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1:
        start = time.perf_counter()
        jax.block_until_ready(job())
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def trained(model: Callable, *data: Any, steps: int = 0) -> tuple[AutoVKF, dict]:
    svi = SVI(model, guide := AutoVKF(model, filter_quantiles=()), optax.adam(0.01), Trace_ELBO())
    if steps:
        return guide, svi.run(KEY, steps, *data, progress_bar=False).params
    return guide, svi.get_params(svi.init(KEY, *data))


def accuracy(_: int) -> Results:
    guide, params = trained(regression, *simulate_regression(KEY)[:2])
    yield "Filter's KL to Kalman's", f"{filter_kl(guide, params, simulate_regression(jax.random.key(1))):.1e}"


def matrix_products(_: int) -> Results:
    """An accelerator rounds these to TF32 unless it is told not to. The ELBO would then miss the log evidence."""

    def model(y: Any) -> None:
        def step(z: jax.Array, y: jax.Array) -> tuple[jax.Array, None]:
            z = sample("z", dist.Normal(jnp.dot(ROTATION, z), 0.01).to_event(1))
            sample("y", dist.Normal(jnp.dot(LOADINGS, z), 0.1).to_event(1), obs=y)
            return z, None

        scan(step, jnp.full(12, 10.0), y)

    states = [np.linalg.matrix_power(ROTATION, t + 1) @ np.full(12, 10.0) for t in range(STEPS)]
    y = states @ LOADINGS.T + 0.1 * np.random.default_rng(0).normal(size=(STEPS, 3))
    system = {"initial_mean": np.full(12, 10.0), "transition_matrix": ROTATION, "observation_matrix": LOADINGS}
    exact = kalman_smoother(
        y, initial_covariance=0.0, transition_covariance=1e-4, observation_covariance=0.01, **system
    )
    guide, params = trained(model, y)
    error = compare(guide.sample_posterior(KEY, params, y, sample_shape=(2000,)), exact, sites="z").loc[
        "z", "mean_error"
    ]
    yield "Matrix products: error of 2,000 draws' mean, in sds (chance gives 0.022)", f"{error:.3f}"
    elbo = -jax.jit(lambda: Trace_ELBO().loss(KEY, params, model, guide, y))()
    yield "Matrix products: ELBO less the log evidence", f"{elbo - exact.log_likelihood:.3f}"


def counts(y: Any) -> None:
    step_sd = sample("step_sd", dist.HalfNormal(1.0))
    with plate("series", len(y)):
        z = sample("z", dist.GaussianRandomWalk(step_sd, y.shape[1]))
        sample("y", dist.Poisson(jnp.exp(z)).to_event(1), obs=y)


def saved_on_the_cpu(_: int) -> Results:
    random = np.random.default_rng(0)
    y = random.poisson(np.exp(0.05 * random.normal(size=(2, 1000)).cumsum(1)))
    with tempfile.TemporaryDirectory() as folder:
        with jax.default_device(jax.devices("cpu")[0]):
            save(path := Path(folder) / "guide.npz", *(on_cpu := trained(counts, y, steps=300)))
            expected = on_cpu[0].sample_posterior(KEY, on_cpu[1], y, sample_shape=(200,))["z"]
        found = (guide := AutoVKF(counts)).sample_posterior(KEY, load(path, guide), y, sample_shape=(200,))["z"]
    error = np.sqrt(np.mean(((np.asarray(found) - np.asarray(expected)) / np.std(np.asarray(expected), 0)) ** 2))
    yield "A file from the CPU: RMS change in the same key's draws, in sds", f"{error:.1e}"


def training_step(shrink: int) -> Results:
    seconds, series = [], 40_000 // shrink
    for device in (jax.devices()[0], jax.devices("cpu")[0]):
        with jax.default_device(device):
            x, y, _ = simulate_regression(KEY, series)
            svi = SVI(regression, AutoVKF(regression), optax.adam(0.01), Trace_ELBO())
            seconds.append(median_seconds(partial(jax.jit(svi.update), svi.init(KEY, x, y, Q=None), x, y, Q=None)))
        yield f"An SVI step on {series:,} series, on the {device.platform.upper()}", f"{1e3 * seconds[-1]:.1f} ms"
    yield "Times faster than the CPU (the aim is 30)", f"{seconds[1] / seconds[0]:.1f}"


def long_series(shrink: int) -> Results:
    """Its walk has no scan for NumPyro to run."""

    def walk(y: jax.Array) -> None:
        sample("y", dist.Normal(sample("z", dist.GaussianRandomWalk(0.3, len(y))), 0.5), obs=y)

    random, steps, seconds = np.random.default_rng(0), 100_000 // shrink, []
    y = jnp.asarray(np.cumsum(0.3 * random.normal(size=steps)) + 0.5 * random.normal(size=steps))
    (guide, params), system = trained(walk, y[:10]), {"transition_matrix": 1.0, "observation_matrix": 1.0}
    variances = {"initial_covariance": 0.0, "transition_covariance": 0.09, "observation_covariance": 0.25}
    exact = kalman_filter(np.asarray(y)[:, None], initial_mean=0.0, **system, **variances)
    for name, is_parallel in {"parallel": True, "sequential": False}.items():
        with forcing(is_parallel):
            filtered = partial(jax.jit(lambda y: guide.filter(params, y)), y)
            drawn = partial(jax.jit(lambda y: guide.sample_posterior(KEY, params, y)), y)
            seconds.append(np.array([median_seconds(filtered), median_seconds(drawn)]))
            kl = compare(filtered(), exact).loc["z", "kl"]
        yield f"{steps:,} steps, {name}: ms to filter and to draw, and KL", f"{(1e3 * seconds[-1]).round(1)}, {kl:.1e}"
    yield "Times faster in parallel (the aim is 10)", f"{(seconds[1] / seconds[0]).round(1)}"


def million_series(shrink: int) -> Results:
    (guide, params), series = trained(regression, *simulate_regression(KEY)[:2]), 1_000_000 // shrink
    data = Regression(*map(np.asarray, simulate_regression(jax.random.key(1), series)))
    for name, job in {"drawn": partial(guide.sample_posterior, KEY), "filtered": guide.filter}.items():
        start = time.perf_counter()
        found = jax.block_until_ready(job(params, data.x, data.y))
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9
        used = f"{time.perf_counter() - start:.1f} s; peak {host:.1f} GB on the host and {device:.1f} on the device"
        yield f"{series:,} series {name}, compiling included", used
    last = Regression(*(x[:, -100:] for x in data))
    yield (
        "KL to Kalman's in the last 100",
        f"{kl_to_kalman(found.mean['z'][:, -100:], found.sd['z'][:, -100:], last):.1e}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, help="a file to add each result to")
    parser.add_argument("--shrink", type=int, default=1)
    options, start = parser.parse_args(), time.perf_counter()

    def report(what: str, found: str) -> None:
        print(line := f"| {time.perf_counter() - start:3.0f} s | {what} | {found} |", flush=True)
        if options.results:
            with options.results.open("a") as file:
                print(line, file=file)

    report("Device", f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for part in (accuracy, matrix_products, saved_on_the_cpu, training_step, million_series, long_series):
        is_late = time.perf_counter() - start > LAST_START
        for result in [(part.__name__, "left out, for lack of time")] if is_late else part(options.shrink):
            report(*result)


if __name__ == "__main__":
    main()
