"""How often `check` is wrong, either way, on sound fits and on planted faults.

    python -m benchmarks.checking [CASE ...] [encoder] [modes]

A fit counts as wrong if, against exact draws, a static site's mean is over 0.3 sd off or its sd is outside 0.65 to 1.35
of the truth, or a path's mean is over 0.1 sd off, as an RMS, or its sd is outside 0.88 to 1.12.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pandas as pd
from numpyro import sample
from numpyro.infer import SVI, Trace_ELBO

from benchmarks.cases import CASES
from benchmarks.cold_start import Fitted, fit_and_refine
from numpyro_vkf import AutoVKF, InferenceError, ObservationLSTM, check, compare, models

KEY = jax.random.key(0)

Row = tuple[str, str, bool, bool]  # the case, the fit, whether it is wrong, and whether `check` says so


def is_wrong(guide: AutoVKF, params: dict, data: tuple, exact: dict[str, Any]) -> bool:
    try:
        draws = jax.device_get(guide.sample_posterior(KEY, params, *data, sample_shape=(1, 4000)))
    except InferenceError:
        return True
    for site, (found,) in draws.items():
        if guide.roles.get(site, "path") == "path":
            error, ratio, _ = compare({site: found}, exact).loc[site]
            is_right = error < 0.1 and 0.88 < ratio < 1.12
        else:
            error, ratio = (found.mean(0) - exact[site].mean(0)) / exact[site].std(0), found.std(0) / exact[site].std(0)
            is_right = np.all(np.abs(error) < 0.3) and np.all(np.abs(ratio - 1) < 0.35)
        if not is_right:
            return True
    return False


def judge(case: str, fit: str, guide: AutoVKF, params: dict, data: tuple, exact: dict[str, Any]) -> Row:
    report = check(guide, KEY, params, model_args=data)
    row = case, fit, is_wrong(guide, params, data, exact), not report.ok
    print(*row, f"k {report.pareto_k:.2f}", *(problem[:60] for problem in report.problems), sep=" | ", flush=True)
    return row


def judge_case(name: str, fitted: Fitted) -> Iterator[Row]:
    guide, params, data, _, refined = fitted
    svi, root = SVI(guide.model, guide, optax.adam(0.01), Trace_ELBO()), params["auto_scale_tril"]
    fits = {
        "trained": params,
        "stopped before the first step": svi.get_params(svi.init(KEY, *data)),
        "globals moved by 0.5 sd": params | {"auto_loc": params["auto_loc"] + 0.5 * root[:, 0]},
        "globals' sds halved": params | {"auto_scale_tril": 0.5 * root},
    }
    return (judge(name, fit, guide, each, data, refined.pooled) for fit, each in fits.items())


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
        draws = exact.sample_posterior(KEY, exact_params, x, y, sample_shape=(4000,))
        return judge("regression", fit, guide, svi.get_params(state), (x, y), draws)

    for step in range(3000):
        if step in (0, 10, 30, 100, 300, 1000):
            yield on("ObservationLSTM, stopped early" if step else "ObservationLSTM, untrained", *unseen[:2])
        state = update(state, x, y)[0]
    yield on("trained", *unseen[:2])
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
        yield "wave", "wrong mode", True, not report.ok


def summarise(rows: list[Row]) -> str:
    table = pd.DataFrame(rows, columns=["case", "fit", "wrong", "failed"])
    counts = {
        "fits": 1,
        "wrong": table["wrong"],
        "wrong, but passed": table["wrong"] & ~table["failed"],
        "right, but failed": ~table["wrong"] & table["failed"],
    }
    return pd.DataFrame(counts).groupby(table["fit"], sort=False).sum().to_string()


def main() -> None:
    others, rows = {"encoder": encoder, "modes": modes}, []
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*CASES, *others])
    for name in parser.parse_args().parts:
        rows += others[name]() if name in others else judge_case(name, fit_and_refine(name))
        jax.clear_caches()
    print(summarise(rows))


if __name__ == "__main__":
    main()
