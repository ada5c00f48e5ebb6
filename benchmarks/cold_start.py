"""From a cold process to a posterior, compiling included: the guide and `refine` against NUTS.

    python -m benchmarks.cold_start [--jobs 2] [CASE ...]

Each side runs in a process of its own, on one core. The clock starts once the imports are done and the data loaded.
Errors are against `refine`'s draws: the RMS error of a site's mean, in posterior sds, for the worst site.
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
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO

from benchmarks.cases import CASES
from benchmarks.marginalised import MARGINALISED
from numpyro_vkf import AutoVKF, compare, refine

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


def run_guide(name: str) -> tuple[Run, Run]:
    """The guide's own draws, and `refine`'s."""
    model, data = CASES[name].model, CASES[name].load()
    start, key, guide = time.perf_counter(), jax.random.key(0), AutoVKF(model)
    params = SVI(model, guide, optax.adam(0.01), Trace_ELBO()).run(key, 1000, *data, progress_bar=False).params
    draws = jax.device_get(guide.sample_posterior(key, params, *data, sample_shape=(1, 4000)))
    fitted = time.perf_counter()
    exact = refine(guide, key, params, model_args=data)["posterior"]
    refined = Run(time.perf_counter() - fitted, {site: exact[site].values for site in draws})
    return Run(fitted - start, draws), refined


def run_nuts(name: str, is_marginalised: bool) -> Run:
    """One chain of 1,000 + 1,000, in one compilation. Its time is split by the leapfrog steps that each part took."""
    model, data = MARGINALISED[name] if is_marginalised else CASES[name].model, CASES[name].load()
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
    return Run(seconds, draws, (seconds - covered) * steps[1000:].sum() / steps.sum())


def on_one_core(cores: Any, job: Any, *args: Any) -> Any:
    os.sched_setaffinity(0, [core := cores.get()])
    try:
        return job(*args)
    finally:
        cores.put(core)


def print_tables(results: dict[str, tuple[Run, Run, Run, Run | None]]) -> None:
    ratios = []
    print(
        "| Case | Guide, s | Error | NUTS, s | Error | Effective draws | NUTS to 400, s | Marginalised NUTS to 400, s |"
    )
    for name, (guide, refined, nuts, expert) in results.items():
        cells = [f"{guide.seconds:.1f}", f"{guide.error(refined):.2f}", f"{nuts.seconds:.1f}"]
        cells += [f"{nuts.error(refined):.2f}", f"{nuts.effective_draws:.0f}", f"{nuts.seconds_to_enough:,.0f}"]
        cells += [f"{expert.seconds_to_enough:.1f}" if expert else ""]
        print("| " + " | ".join([name, *cells]) + " |")
    print("\n| Case | `refine`, s | Effective draws | Per second | Per second, with the fit | NUTS, per second |")
    for name, (guide, refined, nuts, _) in results.items():
        count, theirs = refined.effective_draws, nuts.effective_draws / nuts.seconds
        alone, whole = count / refined.seconds, count / (refined.seconds + guide.seconds)
        print(f"| {name} | {refined.seconds:.1f} | {count:.0f} | {alone:.0f} | {whole:.0f} | {theirs:.2f} |")
        ratios.append(
            [nuts.seconds_to_enough / guide.seconds, nuts.seconds / guide.seconds, alone / theirs, whole / theirs]
        )
    labels = ["guide, NUTS to 400", "guide, one NUTS chain", "refine, NUTS", "fit and refine, NUTS"]
    print("\nHow many times faster: geometric mean, and worst case")
    for label, column in zip(labels, np.transpose(ratios)):
        print(f"  {label}: {np.exp(np.log(column).mean()):.2f}, {column.min():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time, each on its own core")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    cores = context.Manager().Queue()
    for core in sorted(os.sched_getaffinity(0)):
        cores.put(core)
    with ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool:
        started = {
            name: [
                pool.submit(on_one_core, cores, run_guide, name),
                pool.submit(on_one_core, cores, run_nuts, name, False),
                pool.submit(on_one_core, cores, run_nuts, name, True) if name in MARGINALISED else None,
            ]
            for name in options.cases
        }
        print_tables({name: (*a.result(), b.result(), c and c.result()) for name, (a, b, c) in started.items()})


if __name__ == "__main__":
    main()
