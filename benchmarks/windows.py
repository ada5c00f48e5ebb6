"""How the cost of a reporting delay grows with the length of the series.

    python -m benchmarks.windows [STEPS]

Counts follow a random walk in the log rate, spread over 14 steps by `jnp.convolve`. Each call is timed on a series of
STEPS and on one ten times longer, in turns, after it has compiled.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, Trace_ELBO

from benchmarks.timing import race
from numpyro_vkf import AutoVKF

DELAY = np.arange(1, 15) ** 2 * np.exp(-np.arange(1, 15) / 2)
DELAY /= DELAY.sum()
KEY = jax.random.key(0)


def model(counts: Any) -> None:
    step_sd = numpyro.sample("step_sd", dist.HalfNormal(0.1))
    log_rate = numpyro.sample("log_rate", dist.GaussianRandomWalk(step_sd, len(counts) + len(DELAY) - 1))
    numpyro.sample("counts", dist.Poisson(jnp.convolve(50 * jnp.exp(log_rate), DELAY, "valid")), obs=counts)


def calls(steps: int) -> dict[str, Callable[[], Any]]:
    random, times = np.random.default_rng(0), np.arange(steps + len(DELAY) - 1)
    counts = random.poisson(np.convolve(50 * np.exp(np.sin(times / 25)), DELAY, "valid"))
    svi = SVI(model, guide := AutoVKF(model), optax.adam(0.01), Trace_ELBO())
    state = svi.init(KEY, counts)
    params, update = svi.get_params(state), jax.jit(lambda state: svi.update(state, counts))
    return {
        "a training step": lambda: update(state),
        "100 draws": lambda: guide.sample_posterior(KEY, params, counts, sample_shape=(100,)),
        "the filter": lambda: guide.filter(params, counts),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="?", type=int, default=100)
    steps = parser.parse_args().steps
    short, long = calls(steps), calls(10 * steps)
    print(f"| call | s at {steps} steps | s at {10 * steps} | ratio |\n" + "|---" * 4 + "|")
    for name in short:
        seconds = race({"short": short[name], "long": long[name]}, rounds=3)[1]
        ratio = seconds["long"] / seconds["short"]
        print(f"| {name} | {seconds['short']:.3f} | {seconds['long']:.3f} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
