"""What a long series, many lengths of one series, and a second fit cost, each beside its own first case.

    python -m benchmarks.lengths [long] [successive] [refit] [many]

`many` draws for 1,000 different lengths in one process. Memory and its maps are read from Linux's /proc.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO
from scipy.signal import lfilter

from benchmarks.timing import race, run_parts
from numpyro_vkf import AutoVKF, fit

KEY = jax.random.key(0)
LIKELIHOODS = {"linear": lambda z: dist.Normal(z, 0.5), "counts": lambda z: dist.Poisson(jnp.exp(1 + z))}


def model(y: Any, kind: str, width: float = 1.0) -> None:
    step_sd = sample("step_sd", dist.HalfNormal(width))

    def step(previous: Any, y: Any) -> tuple:
        z = sample("z", dist.Normal(0.95 * previous, step_sd))
        sample("y", LIKELIHOODS[kind](z), obs=y)
        return z, None

    scan(step, sample("start", dist.Normal(0.0, width)), y)


def simulate(kind: str, length: int, seed: int = 0) -> np.ndarray:
    random = np.random.default_rng(seed)
    z = lfilter([1], [1, -0.95], 0.3 * random.normal(size=length))
    return random.poisson(np.exp(1 + z)) if kind == "counts" else z + 0.5 * random.normal(size=length)


def seconds_of(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def memory() -> str:
    gigabytes = int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e9
    return f"{gigabytes:.2f} GB in {len(Path('/proc/self/maps').read_text().splitlines()):,} maps"


def long() -> None:
    print("| Model | Steps | ns for each, in a training step | Times that at 5,000 | Resamples |")
    for kind in LIKELIHOODS:
        jobs, resamples = {}, {}
        for length in (5000, 30_000, 100_000):
            svi, y = SVI(model, AutoVKF(model), optax.adam(0.01), Trace_ELBO()), simulate(kind, length)
            jobs[length] = partial(jax.jit(partial(svi.update, y=y, kind=kind)), state := svi.init(KEY, y, kind))
            resamples[length] = bool(np.ndim(svi.get_params(state)["auto_weight_variance"]))
        each = {length: 1e9 * seconds / length for length, seconds in race(jobs, rounds=3, repeats=2)[1].items()}
        for length, cost in each.items():
            print(f"| {kind} | {length:,} | {cost:.0f} | {cost / each[5000]:.1f} | {resamples[length]} |", flush=True)


def draw_for(kind: str, lengths: range, count: int) -> None:
    svi = SVI(model, guide := AutoVKF(model), optax.adam(0.01), Trace_ELBO())
    params, y = svi.run(KEY, 300, simulate(kind, 150), kind, progress_bar=False).params, simulate(kind, lengths[-1], 1)
    seconds = []
    for done, length in enumerate(lengths, 1):
        seconds.append(
            seconds_of(partial(guide.sample_posterior, KEY, params, y[:length], kind, sample_shape=(count,)))
        )
        if done == 1 or done % (len(lengths) // 4) == 0:
            total = f"{sum(seconds):.1f} s, {sum(seconds) / seconds[0]:.1f} times the first"
            print(f"{kind}, {done} lengths from {lengths[0]}: {total}; {memory()}", flush=True)


def successive() -> None:
    draw_for("counts", range(200, 240), 1000)


def many() -> None:
    draw_for("linear", range(100, 1100), 100)


def refit() -> None:
    for kind in LIKELIHOODS:
        first, second = (
            seconds_of(
                partial(fit, model, KEY, model_args=(simulate(kind, 120, seed), kind, width), progress_bar=False)
            )
            for seed, width in enumerate([1.0, 2.0])
        )
        print(
            f"{kind}: a first fit {first:.1f} s, and a second {second:.1f} s, or {second / first:.2f} of it", flush=True
        )


if __name__ == "__main__":
    run_parts(__doc__, long, successive, refit, many)
