"""`check`: whether a fit can be trusted, with no reference to hold it against."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.diagnostics.fit import Fit, find_fit
from numpyro_vkf.diagnostics.modes import wrong_modes
from numpyro_vkf.diagnostics.pit import can_predict, measure_coverage, pit_values
from numpyro_vkf.diagnostics.report import Report
from numpyro_vkf.diagnostics.weights import PSIS, weigh, which_series
from numpyro_vkf.errors import InferenceError, NotConvergedError, SeveralModesError
from numpyro_vkf.guide import AutoVKF
from numpyro_vkf.runtime.progress import working
from numpyro_vkf.variational.family import Stored
from numpyro_vkf.variational.params import Params

Row = tuple[str, str, bool]


class Judgement(NamedTuple):
    report: Report
    is_tight: bool  # whether the guide's draws are about as good as exact ones
    about_the_model: list[str]  # those of the problems that exact draws would have too


def _search_row(has_converged: bool, have_agreed: bool) -> Row:
    found = "did not converge" if not has_converged else f"converged; starts {'agreed' if have_agreed else 'disagreed'}"
    return "Mode search", found, has_converged and have_agreed


def _weights_row(what: str, psis: PSIS, count: int, is_fine: bool) -> Row:
    k, effective, shift = psis.pareto_k.max(), psis.effective_draws.min(), psis.shift.max()
    found = f"Pareto k {k:.2f}, {effective:.0f} of {count} effective, means move {shift:.2f} sd"
    return what, found if psis.pareto_k.any() else "constant", is_fine


def _predictions(fit: Fit, approximation: Approximation, key: Array) -> tuple[dict, list[Row], list[str], np.ndarray]:
    """The ranks by site, the table's rows, the problems, and which series have one."""
    ssm, rows, problems = fit.q.ssm, [], []
    is_off = np.zeros(ssm.shape[1], bool)
    if not can_predict(ssm):
        return {}, [("One-step predictions", "not made: the model does not draw step by step", True)], [], is_off
    try:
        ranks = jax.device_get(
            pit_values(
                replace(fit.q, stored=Stored(response=fit.posterior.proposal[0].stored.response)), approximation, key
            )
        )
    except NotImplementedError:
        return {}, [("One-step predictions", "not made: a distribution has no sampler", True)], [], is_off
    for name in (name for name in ranks if np.isfinite(ranks[name]).any()):
        shares, is_site_off, is_series_off = measure_coverage(ssm, name, ranks[name])
        found, is_off = ", ".join(f"{share:.0%} {event}" for event, share in shares.items()), is_off | is_series_off
        rows.append((f"Predictions of '{name}'", found, not (is_site_off or is_series_off.any())))
        if not rows[-1][2]:
            where = "" if is_site_off else f" for {which_series(np.flatnonzero(is_series_off), len(is_off))}"
            remedy = "If the weights are fine, the model does not suit the data: revise it."
            if fit.keeps_globals:
                remedy = "These data may be unlike those that the globals were trained on: train on data like them."
            problems.append(f"One-step predictions of '{name}' are miscalibrated{where}. {remedy}")
    return ranks, rows, problems, is_off


def judge(fit: Fit, rng_key: Array, num_draws: int) -> Judgement:
    import pandas

    try:
        approximation = fit.approximation()
    except InferenceError as error:
        search = not isinstance(error, NotConvergedError), not isinstance(error, SeveralModesError)
        rows = [_search_row(*search), *[("The path's posterior", "refused", False)] * all(search)]
        return Judgement(Report([str(error)], fit.keeps_globals, *search, rows=rows), False, [])

    mode_key, weight_key, prediction_key = jax.random.split(rng_key, 3)
    modes = wrong_modes(fit, approximation, mode_key)
    diagnostics, _ = weigh(fit, weight_key, num_draws)
    ranks, prediction_rows, miscalibrated, is_miscalibrated = _predictions(fit, approximation, prediction_key)

    series, rows = diagnostics.series, [_search_row(True, not modes)]
    is_poor, parts = series.is_uneven | series.is_shifted, [series]
    if diagnostics.globals_ is not None:
        parts.append(diagnostics.globals_)
        rows.append(
            _weights_row("Weights of the globals", diagnostics.globals_, num_draws, not diagnostics.globals_problem)
        )
    elif fit.keeps_globals:
        has_agreed = not diagnostics.globals_problem
        rows.append(("Trained globals", f"these data {'agree with' if has_agreed else 'contradict'} them", has_agreed))
    what = "Weights of the path" if len(is_poor) == 1 else f"Weights, worst of {len(is_poor)} series"
    gap = float(sum(part.gap.sum() for part in parts))
    rows.append(_weights_row(what, series, num_draws, not is_poor.any()))
    rows.append(("ELBO", f"{diagnostics.elbo:.2f}, which is {gap:.2f} below the estimated log evidence", True))
    columns = dict(zip(["pareto_k", "effective_draws", "elbo_gap", "mean_shift"], series))
    report = Report(
        problems=modes + diagnostics.problems + miscalibrated,
        is_new_data=fit.keeps_globals,
        search_converged=True,
        starts_agreed=not modes,
        pareto_k=float(max(part.pareto_k.max() for part in parts)),
        effective_draws=float(min(part.effective_draws.min() for part in parts)),
        elbo=diagnostics.elbo,
        elbo_gap=gap,
        series=pandas.DataFrame(columns | {"ok": ~(is_poor | is_miscalibrated)}).rename_axis("series"),
        prediction_ranks=ranks,
        rows=rows + prediction_rows,
    )
    return Judgement(report, diagnostics.is_tight, miscalibrated)


@working("checking the fit")
def check(
    guide: AutoVKF,
    rng_key: Array,
    params: Params,
    /,
    *,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
    num_draws: int = 2000,
    new_data: bool | None = None,
) -> Report:
    """Judge a fit by its importance weights, by searches for other modes, and by its one-step predictions.

    On new data the globals keep their training posterior, and the rest is judged given them. The report also says
    if the data contradict them. `params` know which data they were trained on, from the arrays that `svi.init` saw.
    Pass `new_data=False` if training saw more than those, as when you feed it batches yourself.

    Example::

        report = check(guide, key, params, model_args=(x, y))
        print(report)
        report.ok, report.series  # a table with a row for each series
    """
    if num_draws < 200:
        raise ValueError(f"Pareto k needs 200 draws or more, not {num_draws}.")
    fit = find_fit(guide, params, model_args, model_kwargs, new_data, num_draws, keeps_draws=False)
    return judge(fit, rng_key, num_draws).report
