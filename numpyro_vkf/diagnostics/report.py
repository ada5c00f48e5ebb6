"""What `check` returns."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_WIDTH = 100


@dataclass(frozen=True, repr=False)
class Report:
    """Whether a fit can be trusted. It prints as a table and a verdict. A figure that was not reached is NaN.

    Attributes:
        problems: What is wrong, each with what to do next. `ok` says that there are none.
        is_new_data: If so, the globals were only held against these data, and not against their own posterior.
        search_converged, starts_agreed: Of the searches for the path's mode, and for the globals'.
        pareto_k, effective_draws: The worst of the globals' weights and each series'. Constant weights have k = 0.
        elbo, elbo_gap: In nats. Their sum, `log_evidence`, is the importance estimate. On new data it is a mean over
            the globals.
        series: A `pandas.DataFrame` with a row for each series, in flat order.
        prediction_ranks: By observed site, and in its shape: the share of one-step predictions that fall below each
            observation. Calibrated ranks are uniform.

    Example::

        report = check(guide, key, params, model_args=(x, y))
        print(report)
        report.ok, report.pareto_k, report.series.query("not ok")
    """

    problems: list[str]
    is_new_data: bool
    search_converged: bool
    starts_agreed: bool
    pareto_k: float = np.nan
    effective_draws: float = np.nan
    elbo: float = np.nan
    elbo_gap: float = np.nan
    series: Any = None
    prediction_ranks: dict[str, np.ndarray] = field(default_factory=dict)
    rows: list[tuple[str, str, bool]] = field(default_factory=list)  # of the table: what, the finding, whether fine

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def log_evidence(self) -> float:
        return self.elbo + self.elbo_gap

    def __repr__(self) -> str:
        widths = max(len(row[0]) for row in self.rows), max(len(row[1]) for row in self.rows)
        lines = [f"{what:{widths[0]}}  {found:{widths[1]}}  {'ok' if ok else 'FAIL'}" for what, found, ok in self.rows]
        verdict = "Verdict: do not trust this fit." if self.problems else "Verdict: no fault found. Use the draws."
        if self.is_new_data:
            verdict += " These are new data, so the globals were taken as given."
        advice = [textwrap.fill(text, _WIDTH, initial_indent="- ", subsequent_indent="  ") for text in self.problems]
        return "\n".join([*lines, "", textwrap.fill(verdict, _WIDTH), *advice])
