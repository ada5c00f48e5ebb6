"""How often `check`, and the verification of draws, are wrong either way, on sound fits and on planted faults.

    python -m benchmarks.checking [MODEL ...] [encoder] [modes]

Each model is fitted to data sets that are simulated from its prior. No threshold was set on any of them.
A fit counts as wrong if, against exact draws, a global's mean is over 0.3 sd off or its sd is outside 0.65 to 1.35 of
the truth, or a path's mean is over 0.1 sd off, as an RMS, or its sd is outside 0.88 to 1.12.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pandas as pd
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, Trace_ELBO

from numpyro_vkf import AutoVKF, InferenceError, ObservationLSTM, check, compare, models
from numpyro_vkf.diagnostics.calibration import fit_afresh
from numpyro_vkf.diagnostics.checking import judge
from numpyro_vkf.diagnostics.fit import Fit
from numpyro_vkf.diagnostics.mcmc import run_chains
from numpyro_vkf.diagnostics.trees import describer
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.parsing import Hints
from numpyro_vkf.posterior import Posterior
from numpyro_vkf.training import ADAM
from numpyro_vkf.variational.sampling import weighted_globals
from numpyro_vkf.verification import DRAWS, find_fault

KEY, STEPS, DATA_SETS, COUNT = jax.random.key(0), 80, 4, 2048


class Row(NamedTuple):
    fit: str
    wrong: bool
    failed: bool  # by `check`
    error: float = np.nan  # of the worst global's mean, in sds
    ratio: float = np.nan  # between its sd and the true one, either way
    refused: bool = False  # by the verification


def autoregression(observation: Callable) -> Callable:
    def model(y: Any) -> None:
        phi, step_sd = sample("phi", dist.Beta(8.0, 2.0)), sample("step_sd", dist.LogNormal(-0.8, 0.4))
        other = sample("other", dist.Normal(0.0, 0.5))

        def step(previous: Any, y: Any) -> tuple[Any, None]:
            z = sample("z", dist.Normal(phi * previous, step_sd))
            sample("y", observation(z, other), obs=y)
            return z, None

        scan(step, 0.0, y, length=STEPS)

    return model


MODELS = {
    "gaussian": autoregression(lambda z, log_sd: dist.Normal(z, 0.5 * jnp.exp(log_sd))),
    "counts": autoregression(lambda z, mean: dist.Poisson(jnp.exp(z + mean))),
    "outliers": autoregression(lambda z, log_sd: dist.StudentT(4.0, z, 0.4 * jnp.exp(log_sd))),
}


def is_path_right(found: Any, exact: Any) -> bool:
    error, ratio, _ = compare({"z": np.asarray(found)}, {"z": np.asarray(exact)}).loc["z"]
    return bool(error < 0.1 and 0.88 < ratio < 1.12)


def measure(fit: str, posterior: Posterior, exact: dict[str, Any]) -> Row:
    draws, names = jax.device_get(posterior.sample(KEY, COUNT)), dict(posterior.q.global_shapes)
    error = max(abs(draws[name].mean() - exact[name].mean()) / exact[name].std() for name in names)
    ratios = np.array([draws[name].std() / exact[name].std() for name in names])
    is_right = error < 0.3 and np.abs(ratios - 1).max() < 0.35 and is_path_right(draws["z"], exact["z"])
    report = judge(Fit(posterior, False), KEY, 2000).report
    fault = find_fault(lambda key: weighted_globals(*posterior.proposal, key, DRAWS, COUNT), posterior.q.global_labels)
    row = Row(fit, not is_right, not report.ok, error, np.exp(np.abs(np.log(ratios)).max()), bool(fault))
    print(row, *(problem[:60] for problem in report.problems), sep=" | ", flush=True)
    return row


def simulated(model: Callable) -> Iterator[Row]:
    """By the internals of `calibrate`, so that the data sets share their compiled code."""
    guide = AutoVKF(model)
    for y in np.asarray(Predictive(model, num_samples=DATA_SETS)(jax.random.key(7), None)["y"]):
        data = guide.parser.parse(guide.parser.trace(Arguments((y,), {})), Hints())
        trained, untrained = (fit_afresh(guide, data, KEY, ADAM, steps) for steps in (1000, 0))
        fit, flow = Fit(trained, False), trained.q.learned.globals_
        chains = run_chains(fit, fit.approximation(), KEY, 4, 1000, describer(fit))[0]["posterior"]
        exact = {name: x.reshape(-1, *x.shape[2:]) for name, x in chains.items()}
        faults = {f"globals moved by {x} sd": flow._replace(loc=flow.loc + x * flow.chol[:, 0]) for x in (0.5, 1.0)}
        faults["globals' sds halved"] = flow._replace(scale_tril=0.5 * flow.scale_tril)
        yield measure("trained", trained, exact)
        yield measure("stopped before the first step", untrained, exact)
        for name, other in faults.items():
            q = replace(trained.q, learned=trained.q.learned._replace(globals_=other))
            yield measure(name, replace(trained, q=q), exact)


def encoder() -> Iterator[Row]:
    model, (x, y, _) = models.time_varying_regression, models.simulate_regression(KEY, 20, 60)
    guide, exact = AutoVKF(model, encoder=ObservationLSTM(lambda x, y: jnp.stack([y, x], -1))), AutoVKF(model)
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.02, 3000)), Trace_ELBO())
    plain, unseen = (
        SVI(model, exact, optax.adam(0.01), Trace_ELBO()),
        models.simulate_regression(jax.random.key(1), 3, 60),
    )
    state, update, exact_params = svi.init(KEY, x, y), jax.jit(svi.update), plain.get_params(plain.init(KEY, x, y))

    def on(fit: str, x: Any, y: Any) -> Row:
        params, draws = svi.get_params(state), exact.sample_posterior(KEY, exact_params, x, y, sample_shape=(4000,))
        try:
            is_right = is_path_right(guide.sample_posterior(KEY, params, x, y, sample_shape=(4000,))["z"], draws["z"])
        except InferenceError:
            is_right = False
        return Row(fit, not is_right, not check(guide, KEY, params, model_args=(x, y)).ok)

    for step in range(3000):
        if step in (0, 10, 30, 100, 300, 1000):
            yield on("ObservationLSTM, stopped early" if step else "ObservationLSTM, untrained", *unseen[:2])
        state = update(state, x, y)[0]
    yield on("ObservationLSTM, trained", *unseen[:2])
    for gain in (3, 10, 30, 100):  # the model still holds for these data
        yield on("ObservationLSTM, out of range", gain * unseen.x, unseen.y + (gain - 1) * unseen.x * unseen.z)


def modes() -> Iterator[Row]:
    """The frequency of a wave has a mode at every side lobe and at every lesser wave."""

    def model(y: Any) -> None:
        wave = jnp.sin(sample("frequency", dist.Uniform(0.0, 2.0)) * jnp.arange(len(y)))
        sample("y", dist.Normal(wave + sample("z", dist.GaussianRandomWalk(0.05, len(y))), 1.0), obs=y)

    for seed, steps in enumerate([30, 30, 30, 100, 100, 100]):
        random = np.random.default_rng(seed)
        strong, weak = random.uniform(0.8, 1.0), random.uniform(1.2, 1.6)
        y = np.sin(strong * np.arange(steps)) + 0.6 * np.sin(weak * np.arange(steps)) + 0.5 * random.normal(size=steps)
        svi = SVI(model, guide := AutoVKF(model), optax.adam(0.01), Trace_ELBO())
        sd = (steps**3 / 6 * 0.6) ** -0.5 * 2 / (weak * (2 - weak))
        planted = {"loc": [np.log(weak / (2 - weak))], "scale_tril": [[sd]], "tails": [[0, 0]], "coupling": [[[0]]] * 2}
        planted = {f"auto_{name}": jnp.array(value, float) for name, value in planted.items()}
        report = check(guide, KEY, svi.get_params(svi.init(KEY, y, init_params=planted)))
        print("wave", steps, *(problem[:60] for problem in report.problems), sep=" | ", flush=True)
        yield Row("wrong mode", True, not report.ok)


def summarise(rows: list[Row]) -> str:
    table = pd.DataFrame(rows)
    counts = {
        "fits": 1,
        "wrong": table["wrong"],
        "wrong, but passed": table["wrong"] & ~table["failed"],
        "right, but failed": ~table["wrong"] & table["failed"],
        "over 0.7 sd off": table["error"] > 0.7,
        "of those, drawn from": (table["error"] > 0.7) & ~table["refused"],
        "refused": table["refused"],
        "right, but refused": ~table["wrong"] & table["refused"],
    }
    return pd.DataFrame(counts).groupby(table["fit"], sort=False).sum().to_string()


def main() -> None:
    others, rows = {"encoder": encoder, "modes": modes}, []
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*MODELS, *others])
    for name in parser.parse_args().parts:
        rows += others[name]() if name in others else simulated(MODELS[name])
        jax.clear_caches()
    print(summarise(rows))


if __name__ == "__main__":
    main()
