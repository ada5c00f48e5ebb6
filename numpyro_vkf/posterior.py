"""Draws, quantiles and filters for one data set."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.approximation.gaussian import Approximation, approximate
from numpyro_vkf.approximation.validation import smoother_info, validate_smoother
from numpyro_vkf.frontend.in_order import check_filter
from numpyro_vkf.frontend.parser import DataSet
from numpyro_vkf.online.filtering import gaussian_sum_filter
from numpyro_vkf.online.regimes import regime_filter
from numpyro_vkf.online.results import Extent, Filtered
from numpyro_vkf.online.validation import validate_filter
from numpyro_vkf.runtime.cache import Cache
from numpyro_vkf.runtime.eager import eagerly, is_concrete, is_on_host, require
from numpyro_vkf.runtime.progress import with_progress
from numpyro_vkf.variational.family import Variational, global_directions
from numpyro_vkf.variational.sampling import finite_draws

Sites = dict[str, Any]

_NUMBERS_AT_ONCE = 2**26  # in a batch of draws
_SUMMARY_DRAWS, _FEWEST_SUMMARY_DRAWS, _SUMMARY_NUMBERS = 4000, 200, 2**28


@dataclass(frozen=True)
class Posterior:
    """A parsed model together with params. What it returns depends on nothing else."""

    data: DataSet
    q: Variational
    cache: Cache[Approximation]

    def of_chunk(self, first_series: int) -> "Posterior":
        """For data that are part of a panel, and begin at this series of it."""
        return replace(self, q=replace(self.q, first_series=first_series))

    def approximation(self) -> Approximation:
        """The Gaussian approximation at the globals' median. Raises if it cannot be trusted."""
        target, key = self.q.at_centre(), None
        # Only the search for jumps looks at the globals' uncertainty.
        flow = self.q.learned.globals_ if target.ssm.thresholded else None
        if self.data.key and is_concrete(depends_on := (target.globals_, flow)):
            key = self.data.key, *(np.asarray(x).tobytes() for x in jax.tree.leaves(depends_on))

        def search() -> Approximation:
            with eagerly(target):
                approximation, disagreement = approximate(target)
            with eagerly((target, flow)):
                lines = {} if flow is None else global_directions(self.q)
                validate_smoother(target, smoother_info(target, approximation, disagreement, lines))
            return approximation

        return self.cache.get(key, search)

    def sample(self, key: Array, count: int, keep: Callable[[Sites], Sites] = lambda draws: draws) -> Sites:
        """What `keep` takes from `count` draws of every site. Many draws come in batches, gathered on the host."""
        approximation, shapes = self.approximation(), self.data.traced.program.shapes.values
        numbers = sum(x.size for x in jax.tree.leaves([shapes[name] for name in self.data.ssm.reported]))
        # Every chunk has the same shape, so each takes the same keys, and with them the same draws of the globals.
        batches = -(-count * numbers // _NUMBERS_AT_ONCE)
        if min(batches, count) <= 1 or not is_on_host((self.q, key)):
            return keep(finite_draws(self.q, approximation, key, count))
        size, joined = -(-count // batches), None
        for done in with_progress(range(0, count, size), " batches of draws"):
            batch = jax.device_get(keep(finite_draws(self.q, approximation, jax.random.fold_in(key, done), size)))
            joined = joined or jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), batch)
            for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(batch)):
                whole[done : done + size] = part[: count - done]
        return joined or {}

    def quantiles(self, levels: Any) -> Sites:
        """From fixed draws in antithetic pairs."""
        affordable = _SUMMARY_NUMBERS // int(np.prod(self.data.ssm.grid) * self.data.ssm.shape[2]) // 2 * 2
        count = min(_SUMMARY_DRAWS, max(_FEWEST_SUMMARY_DRAWS, affordable))
        draws = finite_draws(self.q, self.approximation(), jax.random.key(0), count, antithetic=True)
        return jax.tree.map(lambda x: jnp.quantile(x.astype(float), jnp.asarray(levels), axis=0), draws)

    def filter(self, levels: tuple[float, ...]) -> Filtered:
        ssm, parsed = self.data.ssm, self.data.parsed
        check_filter(parsed)
        smoothed = None
        # Only where the path enters nonlinearly can a filter go astray in a way that the smoother would show.
        if ssm.is_curved or ssm.scaled_latents or ssm.thresholded or ssm.is_tied is not None:
            smoothed = self.approximation().point.path
            smoothed = smoothed if ssm.live is None else jnp.where(ssm.live[..., None], smoothed, jnp.nan)
        extent = Extent(parsed.observed_times, parsed.series_shape, levels)
        q = self.q.for_filter()
        filtered, info = regime_filter(q, None, extent) if ssm.hmm else gaussian_sum_filter(q, None, extent, smoothed)
        require(validate_filter, info)
        return filtered
