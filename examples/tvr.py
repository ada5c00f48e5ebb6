"""Time-varying regression with a variational Kalman filter.

A coefficient z drifts, z[t] ~ N(z[t-1], Q), and is seen through y[t] ~ N(z[t] x[t], R). An LSTM learns from raw
(y, x) what each observation says about z. The model is linear-Gaussian, so the Kalman filter gives the exact answer
to hold it against. The script then fits the model again with Q and R unknown, beside NUTS.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy.special import ndtri

from numpyro_vkf import AutoVKF, FilterLoss, ObservationLSTM, to_arviz
from numpyro_vkf.models import INITIAL_MEAN, INITIAL_VARIANCE, Regression, simulate_regression
from numpyro_vkf.models import time_varying_regression as model
from numpyro_vkf.reference import KalmanResult, kalman_filter, kalman_smoother

Q = R = 0.1
KEY = jax.random.key(1)
LOSSES = {"elbo": Trace_ELBO, "filter": FilterLoss}


class Sizes(NamedTuple):
    series: int = 40
    steps: int = 200
    unseen_series: int = 5
    training_steps: int = 4000
    draws: int = 2000


QUICK = Sizes(series=8, steps=40, unseen_series=2, training_steps=200, draws=100)


class Band(NamedTuple):
    """The mean and sd of z, as (time, series), and the seconds that they took."""

    mean: np.ndarray
    sd: np.ndarray
    seconds: float


def timed(compute: Callable[[], tuple[Any, Any]], *, warm_up: bool = False) -> Band:
    if warm_up:
        jax.block_until_ready(compute())
    start = time.perf_counter()
    mean, sd = (np.asarray(x, float) for x in compute())
    return Band(mean.reshape(mean.shape[:2]), sd.reshape(sd.shape[:2]), time.perf_counter() - start)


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


def mean_and_sd(draws: Any) -> tuple[Any, Any]:
    return draws.mean(0), draws.std(0)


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


def compare(guides: dict[str, tuple[AutoVKF, dict]], data: Regression, sizes: Sizes) -> tuple[dict, dict]:
    """Each method's filter and smoother on `data`, which no guide was trained on."""

    def exact(solve: Callable[..., KalmanResult]) -> tuple[Any, Any]:
        result = kalman(solve, data)
        return result.mean, result.sd

    def fit_auto_normal() -> tuple[Any, Any]:
        guide, steps = AutoNormal(model), sizes.training_steps
        svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.05, steps)), Trace_ELBO())
        params = svi.run(KEY, steps, data.x, data.y, progress_bar=False).params
        return params["z_auto_loc"], params["z_auto_scale"]

    def filter_and_smooth(guide: AutoVKF, params: dict) -> tuple[Band, Band]:
        def filtered() -> tuple[Any, Any]:
            now = guide.filter(params, data.x, data.y)
            return now.mean["z"], now.sd["z"]

        def smoothed() -> tuple[Any, Any]:
            return mean_and_sd(guide.sample_posterior(KEY, params, data.x, data.y, sample_shape=(sizes.draws,))["z"])

        return timed(filtered, warm_up=True), timed(smoothed, warm_up=True)

    filters, smoothers = (
        {"Kalman": timed(lambda: exact(kalman_filter))},
        {"Kalman": timed(lambda: exact(kalman_smoother))},
    )
    for name, (guide, params) in guides.items():
        filters[name], smoothers[name] = filter_and_smooth(guide, params)
    smoothers["AutoNormal, fitted to these"] = timed(fit_auto_normal)
    smoothers["NUTS"] = timed(lambda: mean_and_sd(run_nuts(data, sizes.draws).get_samples()["z"]))
    return filters, smoothers


def print_table(filters: dict[str, Band], smoothers: dict[str, Band], truth: np.ndarray) -> None:
    def distance(band: Band | None, exact: Band) -> str:
        if band is None:
            return f"{'-':>10}{'-':>10}{'-':>10}"
        error, ratio = (band.mean - exact.mean) / exact.sd, band.sd / exact.sd
        kl = np.mean((error**2 + ratio**2 - 1) / 2 - np.log(ratio))
        return f"{np.sqrt(np.mean(error**2)):10.3f}{np.exp(np.log(ratio).mean()):10.3f}{max(kl, 0):10.1e}"

    def fit(band: Band | None) -> str:
        if band is None:
            return f"{'-':>10}{'-':>9}"
        return f"{np.mean(np.abs(truth - band.mean) < ndtri(0.95) * band.sd):10.1%}{band.seconds:9.2f}"

    columns = f"{'mean err':>10}{'sd ratio':>10}{'KL':>10}"
    for title, bands, references in [
        ("Filter", filters, {"Kalman filter": filters["Kalman"]}),
        ("Smoother", smoothers, {"Kalman smoother": smoothers["Kalman"], "NUTS": smoothers["NUTS"]}),
    ]:
        print(f"\n{title:28}" + "".join(f"{'against ' + name:>30}" for name in references))
        print(f"{'':28}{columns * len(references)}{'90% cover':>10}{'seconds':>9}")
        for name, band in bands.items():
            print(f"{name:28}" + "".join(distance(band, exact) for exact in references.values()) + fit(band))


def plot_filter(data: Regression, exact: Band, learned: Band, path: Path) -> None:
    figure, (inputs, state) = plt.subplots(2, 1, figsize=(10, 6), sharex=True, layout="constrained")
    inputs.plot(data.x[:, 0], color="C2", label="x")
    inputs.plot(data.y[:, 0], ".-", color="0.35", linewidth=0.5, markersize=3, label="y")
    inputs.set(title="A series that the network never saw", ylabel="inputs")
    steps = np.arange(len(data.x))
    low, high = (exact.mean[:, 0] + side * exact.sd[:, 0] for side in (-2, 2))
    state.fill_between(steps, low, high, color="C0", alpha=0.3, linewidth=0, label="Kalman filter ± 2 sd")
    for side, label in [(-2, "LSTM filter ± 2 sd"), (2, None)]:
        state.plot(learned.mean[:, 0] + side * learned.sd[:, 0], "--", color="C3", linewidth=1, label=label)
    state.plot(data.z[:, 0], color="black", linewidth=1, label="true z")
    state.set(xlabel="step", ylabel="coefficient")
    inputs.legend(ncols=2)
    state.legend(ncols=3)
    figure.savefig(path, dpi=120)


def plot_training(losses: np.ndarray, log_evidence: float, path: Path) -> None:
    figure, (whole, gap) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    whole.plot(-losses, linewidth=0.5, label="objective")
    whole.axhline(log_evidence, color="black", linestyle="--", label="exact log evidence")
    margin = 0.1 * abs(log_evidence)
    whole.set(
        xlabel="SVI step",
        ylabel="nats",
        ylim=(min(log_evidence - margin, -losses[-1] - margin), log_evidence + margin / 5),
    )
    whole.legend(loc="lower right")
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
    filters, smoothers = compare(guides, unseen, sizes)
    print_table(filters, smoothers, np.asarray(unseen.z))
    print(
        "\nMean errors are RMS, in the reference's sds. KL is the mean over steps, between Gaussian marginals.\n"
        f"Smoother rows from {sizes.draws} draws carry Monte Carlo error: about {sizes.draws**-0.5:.3f} sd, and "
        f"{1 / sizes.draws:.0e} in KL.\nSeconds for AutoNormal and NUTS include fitting and compiling; the guides are "
        "already trained and compiled.\n"
        "The default encoder is exact on this model without any training: it reads the likelihood from the model.\n"
        "Its LSTM adds nothing here, and helps only where the model is not linear-Gaussian."
    )
    plot_filter(unseen, filters["Kalman"], filters["LSTM, trained"], options.out / "filter.png")

    print(f"\n3. Q and R unknown, on those series (both are truly {Q})", flush=True)
    infer_variances(unseen, sizes, options.out)
    print(f"\nSaved filter.png, training.png, variances.png, autovkf.nc and nuts.nc in {options.out}")


if __name__ == "__main__":
    main()
