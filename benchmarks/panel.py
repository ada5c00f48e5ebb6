"""Counts with an intercept and a noise scale for each series: train on 200 series, and answer for 1,000 others.

    python -m benchmarks.panel

Coverage is of the true values by 90% intervals. NUTS runs on the training series and a sample of the others together,
so that it has the same evidence on the globals.
"""

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO

from numpyro_vkf import AutoVKF

KEY = jax.random.key(0)
STEPS, TRAINING, UNSEEN, COMPARED, DRAWS = 100, 200, 1000, 20, 300
TRUTH = {"centre": 1.0, "spread": 0.7, "scale_centre": -1.6, "scale_spread": 0.5}
SITES = ("intercept", "scale", "level")


def own_sites(plate: numpyro.plate) -> tuple[jax.Array, jax.Array]:
    centre = numpyro.sample("centre", dist.Normal(0.0, 2.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    scale_centre = numpyro.sample("scale_centre", dist.Normal(-1.5, 1.0))
    scale_spread = numpyro.sample("scale_spread", dist.HalfNormal(0.5))
    with plate:
        intercept = numpyro.sample("intercept", dist.Normal(centre, spread))
        scale = numpyro.sample("scale", dist.LogNormal(scale_centre, scale_spread))
    return intercept, scale


def model(y: Any, series: int | None = None) -> None:
    plate = numpyro.plate("series", series or y.shape[1])
    intercept, scale = own_sites(plate)

    def step(level: jax.Array, y: Any) -> tuple[jax.Array, None]:
        with plate:
            level = numpyro.sample("level", dist.Normal(0.9 * level, scale))
            numpyro.sample("y", dist.Poisson(jnp.exp(intercept + level)), obs=y)
        return level, None

    scan(step, jnp.zeros(plate.size), y, length=STEPS)


def by_innovations(y: Any) -> None:
    """The same model, in the form that NUTS mixes in."""
    intercept, scale = own_sites(numpyro.plate("series", y.shape[1]))
    steps = scale * numpyro.sample("steps", dist.Normal(), sample_shape=y.shape)
    level = jax.lax.scan(lambda level, step: (0.9 * level + step,) * 2, jnp.zeros(y.shape[1]), steps)[1]
    numpyro.sample("y", dist.Poisson(jnp.exp(intercept + numpyro.deterministic("level", level))), obs=y)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    simulate = Predictive(numpyro.handlers.condition(model, TRUTH), num_samples=1)
    truth = {name: np.asarray(value[0]) for name, value in simulate(KEY, None, TRAINING + UNSEEN).items()}
    y, guide = truth["y"], AutoVKF(model)

    start = time.perf_counter()
    params = (
        SVI(model, guide, optax.adam(0.01), Trace_ELBO()).run(KEY, 1000, y[:, :TRAINING], progress_bar=False).params
    )
    jax.block_until_ready(params)
    trained = time.perf_counter()
    draws = jax.device_get(guide.sample_posterior(KEY, params, y[:, TRAINING:], sample_shape=(DRAWS,)))
    print(
        f"Training took {trained - start:.0f} s, and {DRAWS} draws {time.perf_counter() - trained:.0f} s.", flush=True
    )
    ours = guide.sample_posterior(KEY, params, y[:, TRAINING : TRAINING + COMPARED], sample_shape=(2000,))

    mcmc = MCMC(NUTS(by_innovations, max_tree_depth=7), num_warmup=500, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, y[:, : TRAINING + COMPARED])
    print(
        "| site | coverage | RMS mean error | largest | sd ratio | NUTS's fewest effective draws |\n" + "|---" * 6 + "|"
    )
    for name in SITES:
        (low, high), true = np.quantile(draws[name], [0.05, 0.95], axis=0), truth[name][..., TRAINING:]
        exact = np.asarray(mcmc.get_samples()[name][..., TRAINING:])
        error = (ours[name].mean(0) - exact.mean(0)) / exact.std(0)
        cells = [
            f"{np.mean((low < true) & (true < high)):.1%}",
            f"{np.sqrt(np.mean(error**2)):.2f}",
            f"{np.abs(error).max():.2f}",
            f"{np.exp(np.log(ours[name].std(0) / exact.std(0)).mean()):.2f}",
            f"{numpyro.diagnostics.effective_sample_size(exact[None]).min():.0f}",
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
