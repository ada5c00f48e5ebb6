"""From a cold process to a posterior, compiling included: the guide against one chain of NUTS.

    python -m benchmarks.cold_start [--jobs 2] [--also PART ...] [--wide | CASE ...]

Each side runs in a process of its own, on one core. The clock starts once the imports are done and the data loaded.
`--also` times a first `check`, `forecast` or `refine` after the guide's draws; `fit` in a process of its own; and for
the linear cases, `marginalised` NUTS, which gives the globals only. Errors are against `refine`'s draws: the RMS error
of a site's mean, in posterior sds, for the worst site.
"""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import pandas
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO

from benchmarks.cases import CASES
from benchmarks.marginalised import MARGINALISED
from benchmarks.wide_cases import WIDE_CASES
from numpyro_vkf import AutoVKF, check, compare, fit, refine

ALL_CASES = CASES | WIDE_CASES
NO_FORECAST = ("ames", "league", "profile")  # their arguments do not begin with an axis of time
WANTED_DRAWS = 400


class Run(NamedTuple):
    seconds: float
    draws: dict[str, np.ndarray]  # (chains, draws, ...)
    sampling_seconds: float = np.nan  # the part that more draws would repeat

    @property
    def effective_draws(self) -> float:
        """Of the worst element, from split chains. One is the least that a chain can give."""
        halves = [x.reshape(2 * len(x), x.shape[1] // 2, -1).astype(float) for x in self.draws.values()]
        with np.errstate(all="ignore"):
            sizes = np.nan_to_num(np.concatenate([effective_sample_size(x) for x in halves]), nan=1.0)
        return max(1.0, sizes[sizes > 0].min())

    @property
    def seconds_to_enough(self) -> float:
        return self.seconds + self.sampling_seconds * (WANTED_DRAWS / self.effective_draws - 1)

    @property
    def pooled(self) -> dict[str, np.ndarray]:
        return {name: x.reshape(-1, *x.shape[2:]) for name, x in self.draws.items()}

    def error(self, reference: "Run") -> float:
        return compare(self.pooled, reference.pooled)["mean_error"].max()


def run_guide(name: str, also: list[str]) -> dict[str, Run]:
    """The stock SVI and the guide's own draws, and then the calls that are asked for."""
    model, data = ALL_CASES[name].model, ALL_CASES[name].load()
    key, guide, params, runs = jax.random.key(0), AutoVKF(model), {}, {}

    def draw() -> dict:
        params.update(
            SVI(model, guide, optax.adam(0.01), Trace_ELBO()).run(key, 1000, *data, progress_bar=False).params
        )
        return guide.sample_posterior(key, params, *data, sample_shape=(1, 4000))

    def exact() -> dict:
        posterior = refine(guide, key, params, model_args=data)["posterior"]
        return {site: posterior[site].values for site in runs["guide"].draws}

    def forecast() -> dict:
        """Of 12 more steps, for a case whose arguments all run over time."""
        longer = [np.concatenate([x, x[-12:]]) for x in data]
        return guide.forecast(key, params, *longer, num_observed=len(data[0]), sample_shape=(1000,))

    calls = {
        "check": lambda: {"ok": check(guide, key, params, model_args=data).ok},
        "forecast": forecast,
        "refine": exact,
    }
    also = [part for part in also if part != "forecast" or name not in NO_FORECAST]
    for part, call in {"guide": draw, **{part: calls[part] for part in calls if part in also}}.items():
        start = time.perf_counter()
        draws = jax.device_get(call())
        runs[part] = Run(time.perf_counter() - start, draws)
    return runs


def run_fit(name: str) -> dict[str, Run]:
    data, start = ALL_CASES[name].load(), time.perf_counter()
    fit(ALL_CASES[name].model, jax.random.key(0), model_args=data, progress_bar=False)
    return {"fit": Run(time.perf_counter() - start, {})}


def run_nuts(name: str, is_marginalised: bool) -> dict[str, Run]:
    """One chain of 1,000 + 1,000, in one compilation. Its time is split by the leapfrog steps that each part took."""
    model, data = MARGINALISED[name] if is_marginalised else ALL_CASES[name].model, ALL_CASES[name].load()
    compiling: list[tuple[float, float]] = []
    jax.monitoring.register_event_time_span_listener(lambda _, *span, **__: compiling.append(span))
    start, mcmc = time.perf_counter(), MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
    mcmc._set_collection_params(0, 2000, 2000, "warmup")  # keep the warm-up's step counts too
    mcmc.run(jax.random.key(0), *data, extra_fields=["num_steps"])
    draws, steps = jax.device_get((mcmc.get_samples(group_by_chain=True), mcmc.get_extra_fields()["num_steps"]))
    seconds, covered, end = time.perf_counter() - start, 0.0, 0.0
    for first, last in sorted(compiling):
        covered, end = covered + max(0, last - max(first, end)), max(end, last)
    draws = {site: x[:, 1000:] for site, x in draws.items()}
    sampling = (seconds - covered) * steps[1000:].sum() / steps.sum()
    return {"marginalised" if is_marginalised else "NUTS": Run(seconds, draws, sampling)}


def on_one_core(cores: Any, job: Any, *args: Any) -> Any:
    os.sched_setaffinity(0, [core := cores.get()])
    try:
        return job(*args)
    finally:
        cores.put(core)


def figures(runs: dict[str, Run]) -> dict[str, float]:
    """One row of the table. Those with a slash are ratios."""
    guide, nuts = runs["guide"], runs["NUTS"]
    row = {part: run.seconds for part, run in runs.items() if part != "marginalised"}
    row |= {"effective": nuts.effective_draws, "NUTS to 400": nuts.seconds_to_enough}
    row |= {"guide / NUTS": guide.seconds / nuts.seconds}
    row |= {f"{part} / NUTS to 400": row[part] / nuts.seconds_to_enough for part in ("guide", "fit") if part in runs}
    row |= {f"{part} / guide": row[part] / guide.seconds for part in ("check", "forecast") if part in runs}
    if exact := runs.get("refine"):
        speeds = [run.effective_draws / run.seconds for run in (exact, nuts)]
        row |= {
            "guide's error": guide.error(exact),
            "NUTS's error": nuts.error(exact),
            "refine's effective": exact.effective_draws,
        }
        row |= {"effective draws a second, refine / NUTS": speeds[0] / speeds[1]}
    return row | ({"marginalised to 400": runs["marginalised"].seconds_to_enough} if "marginalised" in runs else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--wide", action="store_true", help="the four cases with wide states or pooled series")
    parser.add_argument("--also", nargs="+", default=[], choices=["check", "forecast", "refine", "fit", "marginalised"])
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time, each on its own core")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    cores, rows = context.Manager().Queue(), {}
    for core in sorted(os.sched_getaffinity(0)):
        cores.put(core)

    def jobs(name: str) -> list[tuple]:
        expert = [(run_nuts, name, True)] * ("marginalised" in options.also and name in MARGINALISED)
        return [
            (run_guide, name, options.also),
            (run_nuts, name, False),
            *[(run_fit, name)] * ("fit" in options.also),
            *expert,
        ]

    with ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool:
        names = WIDE_CASES if options.wide else options.cases
        started = {name: [pool.submit(on_one_core, cores, *job) for job in jobs(name)] for name in names}
        for name, futures in started.items():
            rows[name] = figures({part: run for future in futures for part, run in future.result().items()})
            print(name, "; ".join(f"{label} {value:.3g}" for label, value in rows[name].items()), flush=True)
    ratios = pandas.DataFrame(rows).filter(like="/", axis=0)
    print(
        pandas.DataFrame(
            {
                "geometric mean": np.exp(np.log(ratios).mean(axis=1)),
                "least": ratios.min(axis=1),
                "most": ratios.max(axis=1),
            }
        ).round(2)
    )


if __name__ == "__main__":
    main()
