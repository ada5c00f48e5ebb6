"""Whether one-step predictions cover the data as often as they claim."""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, bdtrc

from numpyro_vkf.chain import Chain
from numpyro_vkf.gaussian.linalg import leading

_EVENTS = {"in the 50% interval": (0.25, 0.75), "in the 90% interval": (0.05, 0.95), "below the median": (0.0, 0.5)}
_ALLOWED = np.array([0.2, 0.06, 0.15])  # no model is true, and these are departures that a user would not mind
_FALSE_ALARMS = 0.002  # the chance of each, over all the series


class Coverage(NamedTuple):
    shares: dict[str, float]  # of all the site's observations
    is_off: bool
    is_series_off: np.ndarray


def _is_off(hits: np.ndarray, counts: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A step's observations share its state, so only `steps` of the `counts` are independent."""
    claimed, tail = np.array([high - low for low, high in _EVENTS.values()]), _FALSE_ALARMS / len(counts)
    share, steps = hits / np.maximum(counts, 1)[:, None], steps[:, None]
    too_few = bdtr(np.ceil(share * steps), steps, claimed - _ALLOWED) < tail
    too_many = bdtrc(np.floor(share * steps) - 1, steps, np.minimum(claimed + _ALLOWED, 1)) < tail
    return (too_few | too_many).any(1)


def measure_coverage(chain: Chain, name: str, ranks: np.ndarray) -> Coverage:
    term, (steps, series, _) = chain.terms[name], chain.shape
    cells = np.asarray(term.placement.gather(np.arange(steps * series).reshape(steps, series)))  # type: ignore[arg-type]
    cells = np.broadcast_to(leading(cells, ranks), ranks.shape)
    cells, ranks = cells[np.isfinite(ranks)], ranks[np.isfinite(ranks)]
    events = [(low <= ranks) & (ranks < high) for low, high in _EVENTS.values()]
    hits = np.stack([np.bincount(cells % series, event, series) for event in events], 1)
    by_series = hits, *(np.bincount(x % series, minlength=series) for x in (cells, np.unique(cells)))
    pooled = [x.sum(0, keepdims=True) for x in by_series]
    shares = dict(zip(_EVENTS, pooled[0][0] / max(1, len(ranks))))
    return Coverage(shares, bool(_is_off(*pooled)[0]), _is_off(*by_series))
