"""Draws, quantiles and filters for one data set."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.approximation.gaussian import Approximation, approximate
from numpyro_vkf.approximation.validation import smoother_info, validate_smoother
from numpyro_vkf.errors import SeveralModesError
from numpyro_vkf.frontend.in_order import check_filter
from numpyro_vkf.frontend.parser import DataSet
from numpyro_vkf.online.filtering import gaussian_sum_filter
from numpyro_vkf.online.regimes import regime_filter
from numpyro_vkf.online.results import Extent, Filtered
from numpyro_vkf.online.splitting import can_split
from numpyro_vkf.online.validation import validate_filter
from numpyro_vkf.runtime.cache import Cache
from numpyro_vkf.runtime.eager import eagerly, is_concrete, require
from numpyro_vkf.variational.family import ResamplingPlan, Stored, Variational, global_directions, with_noise_shape
from numpyro_vkf.variational.planning import planned
from numpyro_vkf.variational.sampling import Sites, finite_draws
from numpyro_vkf.variational.storing import with_stored

SUMMARY_DRAWS, _FEWEST_SUMMARY_DRAWS, _SUMMARY_NUMBERS = 4000, 200, 2**28


@dataclass(frozen=True)
class Posterior:
    """A parsed model together with params. What it returns depends on nothing else."""

    data: DataSet
    q: Variational
    cache: Cache[Any]
    is_new_data: bool = False  # so that the paths' errors, however many series there are, cannot bias the globals
    may_store: bool = True  # otherwise every draw refits all that depends on the globals

    def of_chunk(self, first_series: int) -> "Posterior":
        """For data that are part of a panel, and begin at this series of it."""
        return replace(self, q=replace(self.q, first_series=first_series))

    def _key(self, depends_on: Any) -> tuple | None:
        """For the cache: of the data, and of these arrays."""
        if not (self.data.key and is_concrete(depends_on)):
            return None
        return self.data.key, *(np.asarray(x).tobytes() for x in jax.tree.leaves(depends_on))

    def approximation(self) -> Approximation:
        """The Gaussian approximation at the globals' median. Raises if it cannot be trusted."""
        target = self.q.at_centre()
        # Only the search for jumps looks at the globals' uncertainty.
        flow = self.q.learned.globals_ if target.ssm.thresholded else None

        def search() -> Approximation:
            with eagerly(target):
                approximation, disagreement = approximate(target)
            with eagerly((target, flow)):
                lines = {} if flow is None else global_directions(self.q)
                validate_smoother(target, smoother_info(target, approximation, disagreement, lines))
            return approximation

        return self.cache.get(self._key((target.globals_, flow)), search)

    @cached_property
    def proposal(self) -> tuple[Variational, Approximation]:
        """What draws are made from: q with any stored Gaussian and its plan for resampling, and the `approximation`."""
        approximation = self.approximation()

        def prepare() -> tuple[ResamplingPlan | None, Stored]:
            with eagerly((self.q, approximation)):
                q = with_stored(self.q, approximation, is_new_data=self.is_new_data) if self.may_store else self.q
                q = with_noise_shape(q)
            return planned(q, approximation, self.is_new_data).plan, q.stored

        key = self._key((self.q.learned, self.q.first_series, self.is_new_data, self.may_store))
        plan, stored = self.cache.get(key and (*key, "proposal"), prepare)
        return replace(self.q, plan=plan, stored=stored), approximation

    def sample(self, key: Array, count: int, keep: Callable[[Sites], Sites] = dict) -> Sites:
        """What `keep` takes from `count` draws of every site."""
        return finite_draws(*self.proposal, key, count, keep)

    def quantiles(self, levels: Any) -> Sites:
        """From fixed draws in antithetic pairs."""
        affordable = _SUMMARY_NUMBERS // int(np.prod(self.data.ssm.grid) * self.data.ssm.shape[2]) // 2 * 2
        count = min(SUMMARY_DRAWS, max(_FEWEST_SUMMARY_DRAWS, affordable))
        draws = finite_draws(*self.proposal, jax.random.key(0), count, dict, antithetic=True)
        return jax.tree.map(lambda x: jnp.quantile(x.astype(float), jnp.asarray(levels), axis=0), draws)

    def filter(self, levels: tuple[float, ...], splits: bool) -> Filtered:
        """With `splits`, it starts with many Gaussians, where the model allows that."""
        ssm, parsed = self.data.ssm, self.data.parsed
        check_filter(parsed)
        smoothed, splits = None, splits and can_split(ssm)
        # Only where the path enters nonlinearly can a filter go astray in a way that the smoother would show.
        if ssm.is_curved or ssm.scaled_latents or ssm.thresholded or ssm.is_tied is not None:
            with suppress(*[SeveralModesError] * splits):  # many Gaussians can hold what the smoother cannot
                smoothed = self.approximation().point.path
                smoothed = smoothed if ssm.live is None else jnp.where(ssm.live[..., None], smoothed, jnp.nan)
        extent = Extent(parsed.observed_times, parsed.series_shape, levels)
        q = self.q.for_filter()
        if ssm.hmm:
            filtered, info = regime_filter(q, None, extent)
        else:
            filtered, info = gaussian_sum_filter(q, None, extent, smoothed, splits)
        require(validate_filter, info)
        return filtered
