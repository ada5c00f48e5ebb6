"""What `filter` and `update` return."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.online.gaussian_sum import Components, Predictions
from numpyro_vkf.outputs import Globals
from numpyro_vkf.ssm import StateSpaceModel
from numpyro_vkf.variational.family import Variational


class Extent(NamedTuple):
    """What a `Filtered` covers."""

    times: range  # the time indices that have observations
    series_shape: tuple[int, ...]
    levels: tuple[float, ...]

    def by_series(self, x: Array) -> Array:
        return x.reshape(len(x), *self.series_shape, *x.shape[2:])

    def mixed_log_predictive(self, each: Array) -> Array:
        """From (draws, steps, series), with what comes before the first observations counted among those."""
        lead_in, is_first = each[:, : self.times.start].sum(1, keepdims=True), np.arange(len(self.times))[:, None] == 0
        each = each[:, self.times.start : self.times.stop] + jnp.where(is_first, lead_in, 0.0)
        return self.by_series(jax.nn.logsumexp(each, 0) - np.log(len(each)) if len(each) > 1 else each[0])


class FilterState(NamedTuple):
    """All that `update` needs of the past."""

    components: Components
    predictions: Predictions
    steps: Array  # so far
    signature: Array  # checksums of the pair's layout and of the params

    def __repr__(self) -> str:
        return f"FilterState(after {self.steps} steps)"

    def of_series(self, index: slice) -> "FilterState":
        own = jax.tree.map(lambda x: np.asarray(x)[:, :, index], (self.components[1:], self.predictions))
        return self._replace(components=Components(self.components.globals_, *own[0]), predictions=own[1])

    def typical(self, q: Variational) -> tuple[Globals, Array]:
        """One filter's globals and nonlinear per-series parameters, and its last pair (series, d)."""
        first = self.components.globals_[0], self.components.nonlinear_params[0, 0], self.predictions.pair[0, 0]
        vector, nonlinear_params, pair = (jnp.asarray(x, float) for x in first)  # float64 may have been turned on since
        pair = pair if q.ssm.hmm is None else jnp.zeros(q.ssm.shape[1:])
        return q.named(vector) | q.ssm.named_nonlinear_params(nonlinear_params), pair


class Filtered(NamedTuple):
    """What is known at each step from the observations up to and including it. It is a pytree of arrays.

    Time is axis 0 of every array, except in `state`.

    Attributes:
        mean, sd: By site, in the site's own units: each path site, and each deterministic site that follows from
            one step's state.
        quantiles: By site and then by level. The guide's `filter_quantiles` sets the levels.
        log_predictive: log p(y[t] | y[:t]), of shape (time, *series). Of several plates, the one that the model
            enters last comes first.
        pair_mean, pair_covariance: The Gaussian over (previous state, the step's latent values), unconstrained, of
            shapes (time, *series, d) and (time, *series, d, d). The state is the linear per-series parameters and
            then the carry, and then any lags that the densities read. Sites are in the order of their names.
        state: What `update` continues from. Its size does not depend on the number of steps.
        probabilities: By discrete site, those of its values: (time, ..., values). A model with regimes has no pair.

    Example::

        now = guide.filter(params, x, y)
        now.mean["z"][-1], now.quantiles["z"][0.95][-1], now.log_predictive.sum()
    """

    mean: dict[str, Array]
    sd: dict[str, Array]
    quantiles: dict[str, dict[float, Array]]
    log_predictive: Array
    pair_mean: Array
    pair_covariance: Array
    state: FilterState
    probabilities: Mapping[str, Array] = {}


def signature(q: Variational) -> Array:
    """Tells whether a state was left by this model and these params."""
    numbers = [jnp.asarray(leaf, jnp.float32).ravel() for leaf in jax.tree.leaves(q.learned)]
    checksum = sum(lax.bitcast_convert_type(x, jnp.uint32).sum(dtype=jnp.uint32) for x in numbers)
    return jnp.array([np.uint32(zlib.crc32(q.ssm.component_names.encode())), checksum], jnp.uint32)


def next_state(
    q: Variational, state: FilterState | None, extent: Extent, components: Components, predictions: Predictions
) -> FilterState:
    """After the steps in `extent`, which went on from `state` if there is one."""
    steps, signed = (jnp.int32(0), signature(q)) if state is None else (state.steps, state.signature)
    return FilterState(components, predictions, steps + len(extent.times), signed)


def series_axes(filtered: Filtered, ssm: StateSpaceModel) -> Any:
    """For each array of `filtered`, the axis that runs over the first plate of series."""
    blocks = {name: block.axes for name, block, _ in ssm.step_sites if name in filtered.mean}
    axes = {name: series[0] + (series[0] < (time or 0)) for name, (time, _, series, _) in blocks.items()}
    quantiles = {name: dict.fromkeys(filtered.quantiles[name], axis) for name, axis in axes.items()}
    state: Any = FilterState(Components(None, 2, 2), Predictions(2, 2, 2, 2), None, None)  # type: ignore[arg-type]
    return Filtered(axes, axes, quantiles, 1, 1, 1, state)  # type: ignore[arg-type]
