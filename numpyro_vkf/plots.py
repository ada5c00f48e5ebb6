"""Plots in matplotlib. Each draws on `ax`, or on new axes, and returns them.

A fit is anything that `compare` takes. `index` picks one line from a site that has more axes than time, as
`np.s_[:, 0]` picks the first series of (time, series). It applies to every array of the site's shape.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from numpyro_vkf.diagnostics.marginals import marginal_of
from numpyro_vkf.online.results import Filtered

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["plot_filter", "plot_forecast", "plot_path", "plot_training"]

_DOTS: dict[str, Any] = {"linestyle": "", "marker": ".", "markersize": 3, "color": "0.35"}


def _axes(ax: "Axes | None") -> "Axes":
    import matplotlib.pyplot as plt  # slow to import

    return ax or plt.subplots(figsize=(9, 3.5), layout="constrained")[1]


def _line(array: ArrayLike, index: Any) -> np.ndarray:
    if (array := np.asarray(array)).ndim == 0:
        raise ValueError("These plots need a site with a time axis. For a global, use ArviZ's plots on `to_arviz`.")
    line = np.atleast_1d(np.squeeze(array if array.ndim == 1 else array[index]))
    if line.ndim != 1:
        raise ValueError(f"An array of shape {array.shape} has more than one line. Pick one, as `index=np.s_[:, 0]`.")
    return line


def _band(fit: Any, site: str, index: Any, level: float) -> tuple[np.ndarray, ...]:
    """Its lower edge, middle and upper edge: quantiles where the fit has them, and a Gaussian's otherwise."""
    (mean, sd, draws), levels = marginal_of(fit, site), np.array([1 - level, 1, 1 + level]) / 2
    known = {round(q, 6): x for q, x in getattr(fit, "quantiles", {}).get(site, {}).items()}
    if draws is not None:
        return tuple(np.quantile([_line(draw, index) for draw in draws], levels, axis=0))
    return tuple(_line(known.get(round(q, 6), mean + ndtri(q) * sd), index) for q in levels)


def _times(time: ArrayLike | None, fit: Any, length: int) -> np.ndarray:
    if time is None and hasattr(fit, "groups") and fit["posterior"].sizes.get("time") == length:
        time = fit["posterior"]["time"]
    return np.arange(length) if time is None else np.asarray(time)


def _plot(ax: "Axes", time: np.ndarray, line: np.ndarray, what: str, **style: Any) -> Any:
    """Returns the colour."""
    if len(time) != len(line):
        raise ValueError(
            f"The {what} has {len(line)} steps, but there are {len(time)} times. Give them the same steps."
        )
    return ax.plot(time, line, **{"marker": "o" * (len(line) == 1), **style})[0].get_color()


def _labelled(ax: "Axes", site: str, time: np.ndarray) -> "Axes":
    from matplotlib.dates import ConciseDateFormatter

    if time.dtype.kind == "M":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.set_ylabel(site)
    ax.legend(ncols=4)
    return ax


def plot_path(
    fit: Any,
    site: str,
    *,
    index: Any = ...,
    time: ArrayLike | None = None,
    data: ArrayLike | None = None,
    truth: ArrayLike | None = None,
    references: Mapping[str, Any] | None = None,
    level: float = 0.9,
    label: str = "posterior",
    ax: "Axes | None" = None,
) -> "Axes":
    """A site's median and central band over time, with the edges of each named reference dashed.

    `data` and `truth` are (time,), or have the site's shape. `time` defaults to a tree's own coordinate.

    Example::

        plot_path(tree, "z", index=np.s_[:, 0], truth=z, references={"NUTS": mcmc})
    """
    ax, (low, middle, high) = _axes(ax), _band(fit, site, index, level)
    time = _times(time, fit, len(middle))
    color = _plot(ax, time, middle, label, linewidth=1.2)
    ax.fill_between(time, low, high, color=color, alpha=0.3, linewidth=0, label=f"{label}, {level:.0%}")
    for name, reference in (references or {}).items():
        low, _, high = _band(reference, site, index, level)
        color = _plot(ax, time, low, "reference", linestyle="--", linewidth=1, label=f"{name}, {level:.0%}")
        ax.plot(time, high, "--", linewidth=1, color=color)
    if data is not None:
        _plot(ax, time, _line(data, index), "data", label="data", **_DOTS)
    if truth is not None:
        _plot(ax, time, _line(truth, index), "truth", color="black", linewidth=1, label="truth")
    return _labelled(ax, site, time)


def plot_filter(filtered: Any, smoothed: Any, site: str, *, filter_index: Any = None, **options: Any) -> "Axes":
    """The filter's band, from the past alone, under the smoother's, from the whole series. Options are `plot_path`'s.

    A filter is (time, ...). Where the site is not, as with a walk in a plate, `filter_index` replaces `index` for it.

    Example::

        plot_filter(guide.filter(params, x, y), draws, "z", index=np.s_[:, 0])
    """
    if isinstance(smoothed, Filtered):
        raise TypeError("`plot_filter` takes the filter first, and then the smoother.")
    index = options.get("index", ...) if filter_index is None else filter_index
    time = _times(options.get("time"), smoothed, len(_band(filtered, site, index, 0.5)[0]))
    shared = {name: value for name, value in options.items() if name in ("level", "ax")}
    ax = plot_path(filtered, site, index=index, time=time, label="filter", **shared)
    return plot_path(smoothed, site, **{"label": "smoother", **options, "time": time, "ax": ax})


def plot_forecast(
    ahead: Mapping[str, Any],
    site: str,
    *,
    index: Any = ...,
    time: ArrayLike | None = None,
    history: ArrayLike | None = None,
    truth: ArrayLike | None = None,
    levels: Sequence[float] = (0.5, 0.8, 0.95),
    ax: "Axes | None" = None,
) -> "Axes":
    """A fan of central intervals for what `forecast` returned, after the `history`.

    `ahead[site]` is (draws, later steps, ...), and `history` (earlier steps, ...). `time` covers both. `truth` is what
    came to pass in the later steps.

    Example::

        plot_forecast(ahead, "y", history=y, time=dates)
    """
    ax, past = _axes(ax), np.zeros(0) if history is None else _line(history, index)
    bands = {level: _band(ahead, site, index, level) for level in sorted(levels)}
    middle = next(iter(bands.values()))[1]
    if len(times := _times(time, None, steps := len(past) + len(middle))) != steps:
        raise ValueError(f"`time` must cover the history and the forecast, {steps} steps, but has {len(times)}.")
    before, after = np.split(times, [len(past)])
    if history is not None:
        ax.plot(before, past, label="history", **_DOTS)
    label = "forecast: " + ", ".join(f"{level:.0%}" for level in bands)
    color = _plot(ax, after, middle, "forecast", linewidth=1.2, label=label)
    for low, _, high in bands.values():
        ax.fill_between(after, low, high, color=color, alpha=0.2, linewidth=0)
    if truth is not None:
        _plot(ax, after, _line(truth, index), "truth", color="black", linewidth=1, label="truth")
    return _labelled(ax, site, after)


def plot_training(losses: ArrayLike, *, log_evidence: float | None = None, ax: "Axes | None" = None) -> "Axes":
    """The ELBO at each step, from SVI's `losses` (steps,), and its running mean. The axis leaves out the first steps.

    Example::

        plot_training(svi.run(key, 1000, x, y).losses, log_evidence=report.log_evidence)
    """
    ax, elbo = _axes(ax), -np.asarray(losses, float)
    window = max(1, len(elbo) // 40)
    running = np.convolve(elbo, np.ones(window) / window, "valid")
    ax.plot(elbo, linewidth=0.4, alpha=0.5, label="ELBO")
    ax.plot(np.arange(len(running)) + (window - 1) / 2, running, label=f"mean of {window} steps")
    shown = list(np.nanquantile(elbo[len(elbo) // 10 :], [0.01, 0.999]))
    if log_evidence is not None:
        ax.axhline(log_evidence, color="black", linestyle="--", linewidth=1, label="log evidence")
        shown.append(log_evidence)
    margin = 0.2 * np.ptp(shown) + 0.01
    ax.set(xlabel="SVI step", ylabel="nats", ylim=(min(shown) - 2 * margin, max(shown) + margin))
    ax.legend(loc="lower right", ncols=3)
    return ax
