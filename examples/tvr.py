"""Time-varying regression with a variational Kalman filter.

A coefficient z drifts, z[t] ~ N(z[t-1], Q), and is seen through y[t] ~ N(z[t] x[t], R). An LSTM learns from raw
(y, x) what each observation says about z. The model is linear-Gaussian, so the Kalman filter gives the exact answer
to hold it against. The script then fits the model again with Q and R unknown, beside NUTS.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro  # noqa: F401 - ArviZ 1 loads it lazily, and loses any submodule that is imported before it
import optax
import pandas as pd
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from numpyro_vkf import AutoVKF, FilterLoss, ObservationLSTM, compare, plots, to_arviz
from numpyro_vkf.models import INITIAL_MEAN, INITIAL_VARIANCE, Regression, simulate_regression
from numpyro_vkf.models import time_varying_regression as model
from numpyro_vkf.reference import KalmanResult, kalman_filter, kalman_smoother

Q = R = 0.1
TWO_SDS = 0.9545  # the share of a Gaussian within them
KEY = jax.random.key(1)
LOSSES = {"elbo": Trace_ELBO, "filter": FilterLoss}


class Sizes(NamedTuple):
    series: int = 40
    steps: int = 200
    unseen_series: int = 5
    training_steps: int = 4000
    draws: int = 2000


QUICK = Sizes(series=8, steps=40, unseen_series=2, training_steps=200, draws=100)


class Timed(NamedTuple):
    fit: Any  # in any form that `compare` takes
    seconds: float


def timed(compute: Callable[[], Any], *, warm_up: bool = False) -> Timed:
    if warm_up:
        jax.block_until_ready(compute())
    start = time.perf_counter()
    return Timed(jax.block_until_ready(compute()), time.perf_counter() - start)


def kalman(solve: Callable[..., KalmanResult], data: Regression) -> KalmanResult:
    return solve(
        data.y[..., None],
        initial_mean=INITIAL_MEAN,
        initial_covariance=INITIAL_VARIANCE,
        transition_matrix=1.0,
        transition_covariance=Q,
        observation_matrix=data.x[..., None, None],
        observation_covariance=R,
    )


def run_nuts(data: Regression, draws: int, **variances: Any) -> MCMC:
    mcmc = MCMC(
        NUTS(model),
        num_warmup=draws // 4,
        num_samples=draws // 2,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(KEY, data.x, data.y, **variances)
    return mcmc


def run_all(guides: dict[str, tuple[AutoVKF, dict]], data: Regression, sizes: Sizes) -> tuple[dict, dict]:
    """Each method's filter and smoother on `data`, which no guide was trained on."""

    def fit_auto_normal() -> tuple[Any, Any]:
        guide, steps = AutoNormal(model), sizes.training_steps
        svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.05, steps)), Trace_ELBO())
        params = svi.run(KEY, steps, data.x, data.y, progress_bar=False).params
        return params["z_auto_loc"], params["z_auto_scale"]

    filters = {"Kalman": timed(partial(kalman, kalman_filter, data))}
    smoothers = {"Kalman": timed(partial(kalman, kalman_smoother, data))}
    for name, (guide, params) in guides.items():
        filters[name] = timed(partial(guide.filter, params, data.x, data.y), warm_up=True)
        draw = partial(guide.sample_posterior, KEY, params, data.x, data.y, sample_shape=(sizes.draws,))
        smoothers[name] = timed(draw, warm_up=True)
    smoothers["AutoNormal, fitted to these"] = timed(fit_auto_normal)
    smoothers["NUTS"] = timed(lambda: run_nuts(data, sizes.draws).get_samples())
    return filters, smoothers


def print_table(title: str, methods: dict[str, Timed], reference: str, truth: Any) -> None:
    rows = {
        name: compare(fit, methods[reference].fit, sites="z", truth={"z": truth}) for name, (fit, _) in methods.items()
    }
    table = pd.concat(rows).droplevel("site").assign(seconds=[seconds for _, seconds in methods.values()])
    formats = ["{:.3f}", "{:.3f}", "{:.1e}", "{:.1%}", "{:.2f}"]
    print(f"\n{title}, against {reference}\n{table.to_string(formatters=[text.format for text in formats])}")


def plot_filter(data: Regression, exact: Any, learned: Any, path: Path) -> None:
    figure, (inputs, state) = plt.subplots(2, 1, figsize=(10, 6), sharex=True, layout="constrained")
    inputs.plot(data.x[:, 0], color="C2", label="x")
    inputs.plot(data.y[:, 0], ".-", color="0.35", linewidth=0.5, markersize=3, label="y")
    inputs.set(title="A series that the network never saw", ylabel="inputs")
    inputs.legend(ncols=2)
    options = {"index": np.s_[:, 0], "truth": data.z, "level": TWO_SDS, "references": {"LSTM filter": learned}}
    plots.plot_path(exact, "z", label="Kalman filter", ax=state, **options).set(xlabel="step", ylabel="coefficient")
    figure.savefig(path, dpi=120)


def plot_training(losses: np.ndarray, log_evidence: float, path: Path) -> None:
    figure, (whole, gap) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    plots.plot_training(losses, log_evidence=log_evidence, ax=whole)
    window = len(losses) // 40
    gap.semilogy(
        np.arange(window - 1, len(losses)),
        np.abs(np.convolve(log_evidence + losses, np.ones(window) / window, "valid")),
    )
    gap.set(xlabel="SVI step", ylabel=f"log evidence - objective, mean of {window} steps")
    figure.savefig(path, dpi=120)


def infer_variances(data: Regression, sizes: Sizes, out: Path) -> None:
    """The same model with Q and R unknown, by the default guide and by NUTS."""
    unknown, names = {"Q": None, "R": None}, ["Q", "R"]
    guide = AutoVKF(model)
    svi = SVI(model, guide, optax.adam(0.01), Trace_ELBO())
    params = svi.run(KEY, sizes.training_steps // 4, data.x, data.y, progress_bar=False, **unknown).params
    ours = to_arviz(guide, KEY, params, model_args=(data.x, data.y), model_kwargs=unknown, num_draws=sizes.draws)
    nuts = az.from_numpyro(
        run_nuts(data, 2 * sizes.draws, **unknown),
        dims={"z": ["time", "series"], "y": ["time", "series"]},
        log_likelihood=False,
    )

    print("\nAutoVKF (independent draws, so no R-hat):")
    print(az.summary(ours, var_names=names, kind="stats", round_to=4).to_string())
    print("\nNUTS:")
    print(az.summary(nuts, var_names=names, round_to=4).to_string())
    if az.__version__.startswith("0."):
        az.plot_forest([ours, nuts], model_names=["AutoVKF", "NUTS"], var_names=names, combined=True, figsize=(10, 3.5))
    else:
        # ArviZ 1 aligns the models' chains and draws, so NUTS's two chains are thinned into one of the same length.
        pooled = az.from_dict({"posterior": {n: nuts["posterior"][n].values.reshape(1, -1)[:, ::2] for n in names}})
        fits = {"AutoVKF": ours, "NUTS": pooled}
        az.plot_forest(fits, var_names=names, combined=True, figure_kwargs={"figsize": (10, 3.5)}).add_legend("model")
    plt.savefig(out / "variances.png", dpi=120, bbox_inches="tight")
    ours.to_netcdf(str(out / "autovkf.nc"))
    nuts.to_netcdf(str(out / "nuts.nc"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--out", type=Path, default=Path("tvr_output"), help="folder for the results (default: %(default)s)"
    )
    parser.add_argument("--quick", action="store_true", help="a tiny run, too short to train the LSTM well")
    parser.add_argument(
        "--loss",
        choices=LOSSES,
        default="elbo",
        help="train the LSTM on the whole path's ELBO (the default), or on the per-step objective, FilterLoss",
    )
    parser.add_argument("--seed", type=int, default=0, help="seed of the simulated data (default: %(default)s)")
    options = parser.parse_args()
    sizes = QUICK if options.quick else Sizes()
    options.out.mkdir(parents=True, exist_ok=True)
    plt.switch_backend("agg")
    device = jax.devices()[0]
    print(f"Device: {device.platform.upper()} ({device.device_kind})")

    training_key, unseen_key = jax.random.split(jax.random.key(options.seed))
    training = simulate_regression(training_key, sizes.series, sizes.steps, Q=Q, R=R)
    unseen = simulate_regression(unseen_key, sizes.unseen_series, sizes.steps, Q=Q, R=R)

    print(f"\n1. Training the LSTM on {sizes.series} series of {sizes.steps} steps", flush=True)
    guide = AutoVKF(model, encoder=ObservationLSTM(lambda x, y: jnp.stack([y, x], -1), hidden_size=24))
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.02, sizes.training_steps)), LOSSES[options.loss]())
    start = svi.init(KEY, training.x, training.y)
    result = svi.run(KEY, sizes.training_steps, training.x, training.y, init_state=start)
    plot_training(
        np.asarray(result.losses), kalman(kalman_filter, training).log_likelihood.sum(), options.out / "training.png"
    )

    print(f"\n2. The coefficient of {sizes.unseen_series} unseen series", flush=True)
    default = AutoVKF(model)
    default_svi = SVI(model, default, optax.adam(0.01), Trace_ELBO())
    guides = {
        "LSTM, untrained": (guide, svi.get_params(start)),
        "LSTM, trained": (guide, result.params),
        "default encoder, untrained": (default, default_svi.get_params(default_svi.init(KEY, training.x, training.y))),
    }
    filters, smoothers = run_all(guides, unseen, sizes)
    print_table("Filters", filters, "Kalman", unseen.z)
    print_table("Smoothers", smoothers, "Kalman", unseen.z)
    print_table("Smoothers", smoothers, "NUTS", unseen.z)
    print(
        "\nMean errors are RMS, in the reference's sds. KL is the mean over steps, between Gaussian marginals.\n"
        f"Smoother rows from {sizes.draws} draws carry Monte Carlo error: about {sizes.draws**-0.5:.3f} sd, and "
        f"{1 / sizes.draws:.0e} in KL.\nSeconds for AutoNormal and NUTS include fitting and compiling; the guides are "
        "already trained and compiled.\n"
        "The default encoder is exact on this model without any training: it reads the likelihood from the model.\n"
        "Its LSTM adds nothing here, and helps only where the model is not linear-Gaussian."
    )
    plot_filter(unseen, filters["Kalman"].fit, filters["LSTM, trained"].fit, options.out / "filter.png")

    print(f"\n3. Q and R unknown, on those series (both are truly {Q})", flush=True)
    infer_variances(unseen, sizes, options.out)
    print(f"\nSaved filter.png, training.png, variances.png, autovkf.nc and nuts.nc in {options.out}")


if __name__ == "__main__":
    main()
