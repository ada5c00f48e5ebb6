"""How time and memory grow with a panel: train by minibatch from a memory map, then filter every series.

    python -m benchmarks.scaling [SERIESxSTEPS ...]

The model is a local level with two unknown scales. Each size runs in a process of its own, whose peak memory is
reported. Times include compiling.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO

from numpyro_vkf import AutoVKF
from numpyro_vkf.reference import kalman_filter

BATCH, TRAINING_STEPS = 256, 500
STEP_SD, NOISE_SD = 0.3, 0.5


def model(y: Any, total: int) -> None:
    """`y` is (series, time), so that a batch is a few contiguous reads."""
    step_sd = numpyro.sample("step_sd", dist.HalfNormal(1.0))
    noise_sd = numpyro.sample("noise_sd", dist.HalfNormal(1.0))
    series = numpyro.plate("series", total, subsample_size=len(y))

    def step(level: jax.Array, y: jax.Array) -> tuple[jax.Array, None]:
        with series:
            level = numpyro.sample("level", dist.Normal(level, step_sd))
            numpyro.sample("y", dist.Normal(level, noise_sd), obs=y)
        return level, None

    scan(step, jnp.zeros(len(y)), y.T)


def measure(series: int, steps: int, folder: str) -> list[str]:
    random = np.random.default_rng(0)
    y = np.lib.format.open_memmap(Path(folder) / "y.npy", "w+", np.float32, (series, steps))
    for rows in np.array_split(y, 100):
        rows[:] = STEP_SD * random.normal(size=rows.shape).cumsum(1) + NOISE_SD * random.normal(size=rows.shape)

    start, guide = time.perf_counter(), AutoVKF(model)
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.02, TRAINING_STEPS)), Trace_ELBO(), total=series)
    state, update = svi.init(jax.random.key(0), y[:BATCH]), jax.jit(svi.update)
    for _ in range(TRAINING_STEPS):
        state, _ = update(state, y[random.choice(series, BATCH, replace=False)])
    params = jax.block_until_ready(svi.get_params(state))
    trained = time.perf_counter()
    now = jax.block_until_ready(guide.filter(params, y, total=series))
    filtered, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    checked = slice(None, None, series // 100)
    exact = kalman_filter(
        y[checked].T[..., None],
        initial_mean=0.0,
        initial_covariance=0.0,
        transition_matrix=1.0,
        transition_covariance=STEP_SD**2,
        observation_matrix=1.0,
        observation_covariance=NOISE_SD**2,
    )
    error = np.sqrt(np.mean(((now.mean["level"][:, checked] - exact.mean[..., 0]) / exact.sd[..., 0]) ** 2))
    results = sum(x.nbytes for x in jax.tree.leaves(now))
    return [
        f"{trained - start:.0f}",
        f"{filtered - trained:.0f}",
        f"{peak / 1e6:.2f}",
        f"{results / 1e9:.2f}",
        f"{error:.4f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=["10000x200", "100000x200", "10000x2000"])
    print(
        "| series | steps | s to train | s to filter | peak GB | GB of results | error, in sds |\n" + "|---" * 7 + "|"
    )
    for size in parser.parse_args().sizes:
        series, steps = map(int, size.split("x"))
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"| {series} | {steps} | {' | '.join(pool.apply(measure, (series, steps, folder)))} |", flush=True)


if __name__ == "__main__":
    main()
