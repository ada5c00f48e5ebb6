"""Simulation-based calibration on a linear model and on a count model, with the default settings.

    python -m benchmarks.calibration [--simulations 100] [--out FOLDER]

It prints each quantity's p-value under a Kolmogorov-Smirnov test of uniform ranks, and draws the ranks.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from scipy.stats import kstest

from numpyro_vkf import AutoVKF, calibrate


def walk(steps: int) -> Any:
    return sample("z", dist.GaussianRandomWalk(sample("step_sd", dist.LogNormal(-1.5, 0.5)), steps))


def linear(y: Any) -> None:
    sample("y", dist.Normal(walk(len(y)), sample("noise_sd", dist.LogNormal(-0.5, 0.5))), obs=y)


def counts(y: Any) -> None:
    sample("y", dist.Poisson(jnp.exp(sample("intercept", dist.Normal()) + walk(len(y)))), obs=y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--simulations", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("."))
    options, (figure, axes) = parser.parse_args(), plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
    for ax, model in zip(axes, (linear, counts)):
        tree = calibrate(
            AutoVKF(model), jax.random.key(0), model_args=(np.zeros(40),), num_simulations=options.simulations
        )
        ranks = {name: np.sort(x.values.ravel()) for name, x in tree["prior_sbc"].data_vars.items()}
        count = len(ranks["z"])
        print(model.__name__, count, {name: round(kstest(x, "uniform").pvalue.item(), 3) for name, x in ranks.items()})
        for name, x in ranks.items():
            ax.step(x, np.arange(1, count + 1) / count - x, where="post", linewidth=1, label=name)
        ax.axhspan(-1.36 / count**0.5, 1.36 / count**0.5, color="0.92", zorder=0)
        ax.set(title=model.__name__, xlabel="rank of the truth", ylim=(-2.6 / count**0.5, 1.8 / count**0.5))
        ax.legend(ncols=4, fontsize=8, loc="lower center", columnspacing=1)
    axes[0].set_ylabel("ECDF less uniform")
    figure.savefig(options.out / "calibration.png", dpi=110)


if __name__ == "__main__":
    main()
