"""What a dense path costs, by its size.

    python -m benchmarks.dense

Both models have counts and one unknown scale. The first is a walk less its mean, and the second a Python loop with a
site for each step. The first training step includes compiling.
"""

import time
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

KEY, DRAWS = jax.random.key(0), 20


def centred_walk(counts: Any) -> None:
    walk = numpyro.sample("walk", dist.GaussianRandomWalk(numpyro.sample("step_sd", dist.HalfNormal(0.3)), len(counts)))
    numpyro.sample("counts", dist.Poisson(10 * jnp.exp(walk - walk.mean())), obs=counts)


def python_loop(counts: Any) -> None:
    step_sd, level = numpyro.sample("step_sd", dist.HalfNormal(0.3)), 0.0
    for step, count in enumerate(counts):
        level = numpyro.sample(f"level_{step}", dist.Normal(level, step_sd))
        numpyro.sample(f"count_{step}", dist.Poisson(10 * jnp.exp(level)), obs=count)


def measure(model: Any, size: int) -> list[float]:
    counts = np.random.default_rng(0).poisson(10 * np.exp(np.sin(np.arange(size) / 10)))
    svi, start = SVI(model, guide := AutoVKF(model), optax.adam(0.01), Trace_ELBO()), time.perf_counter()
    state, update = svi.init(KEY, counts), jax.jit(lambda state: svi.update(state, counts))
    params = jax.block_until_ready(svi.get_params(update(state)[0]))
    first = time.perf_counter() - start
    jobs = {
        "step": lambda: update(state),
        "draws": lambda: guide.sample_posterior(KEY, params, counts, sample_shape=(DRAWS,)),
    }
    seconds = race(jobs, rounds=1)[1]
    return [first, 1e3 * seconds["step"], 1e3 * seconds["draws"] / DRAWS]


def main() -> None:
    print("| model | steps | s to the first training step | ms a step | ms a draw |\n" + "|---" * 5 + "|")
    for model, size in [(centred_walk, 100), (centred_walk, 700), (python_loop, 100)]:
        print(f"| {model.__name__} | {size} | {' | '.join(f'{x:.0f}' for x in measure(model, size))} |", flush=True)


if __name__ == "__main__":
    main()
