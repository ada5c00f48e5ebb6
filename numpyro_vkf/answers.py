"""Draws, filters and forecasts for a data set, a chunk at a time where it is large."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_vkf.chain import is_plain
from numpyro_vkf.chunks import plan_chunks
from numpyro_vkf.datasets import DataSet, DataSets
from numpyro_vkf.eager import at_once, is_concrete, is_spread, require
from numpyro_vkf.encoders.base import Encoder
from numpyro_vkf.filtering.mixing import Extent, filter_chain
from numpyro_vkf.filtering.results import Filtered, series_axes
from numpyro_vkf.filtering.strain import raise_for_strain
from numpyro_vkf.inference.posterior import Posterior
from numpyro_vkf.inference.sampling import finite_draws
from numpyro_vkf.params import is_for_a_path_alone, mark_name, posterior_from
from numpyro_vkf.progress import with_progress
from numpyro_vkf.reading.arguments import Arguments
from numpyro_vkf.reading.refusals import check_filter
from numpyro_vkf.reading.tracing import TracedModel

Sites = dict[str, Any]
Job = Callable[[int, Arguments, TracedModel], Any]  # on a chunk, from the index of its first series

_DRAWN_AT_ONCE, _FILTERED_AT_ONCE = 2**18, 2**16  # latent values in a chunk of series
_NUMBERS_AT_ONCE = 2**26  # in a batch of draws
_SUMMARY_DRAWS, _FEWEST_SUMMARY_DRAWS, _SUMMARY_NUMBERS = 4000, 200, 2**28


def _numbers_in_a_draw(traced: TracedModel) -> int:
    shapes, names = traced.program.graph.output_shapes.values, traced.survey.named
    return sum(x.size for x in jax.tree.leaves([shapes[name] for name in names("latent") + names("deterministic")]))


class Answers(NamedTuple):
    """A guide together with its params."""

    data_sets: DataSets
    params: Mapping[str, Any]
    encoder: Encoder
    prefix: str

    def _posterior(self, data: DataSet, first_series: int) -> Posterior:
        posterior = posterior_from(data, self.params, self.encoder, self.prefix)
        return dataclasses.replace(posterior, first_series=first_series)

    def _by_chunk(self, job: Job, arguments: Arguments, limit: int, also_given: Any = None, axes_of: Any = None) -> Any:
        """`job` on all the series. By default its results are sites, each with one axis before its own."""
        arguments, traced = self.data_sets.identify(arguments, mark=self.params.get(mark_name(self.prefix)))
        given = self.params, also_given, traced.program
        with at_once(given):  # results are gathered on the host, also under a caller's `jax.jit`
            chunks = plan_chunks(self.data_sets, arguments, traced, limit) if is_concrete(given) else None
            if chunks is None:
                return job(0, arguments, traced)

            def with_axes(first: int, arguments: Arguments) -> tuple[Any, Any]:
                result = job(first, arguments, self.data_sets.trace(arguments))
                if axes_of is not None:
                    return result, axes_of(result, chunks.chain)
                return result, {name: jax.tree.map(lambda axis: 1 + axis, chunks.site_axes[name]) for name in result}

            return chunks.join(with_axes)

    def _draw(self, data: DataSet, first: int, key: Array, count: int, keep: Callable, mirrored: bool = False) -> Sites:
        """`keep` takes what is wanted from a batch of draws. Several batches are gathered on the host."""
        posterior = self._posterior(data, first)
        start = data.checked_start(posterior)
        # Every chunk has the same shape, so each takes the same keys, and with them the same draws of the globals.
        batches = -(-count * _numbers_in_a_draw(data.traced) // _NUMBERS_AT_ONCE)
        if min(batches, count) <= 1 or mirrored or not is_concrete((posterior, key)) or is_spread(posterior):
            return keep(finite_draws(posterior, start, key, count, mirrored=mirrored))
        size, joined = -(-count // batches), None
        for done in with_progress(range(0, count, size), " batches of draws"):
            batch = jax.device_get(keep(finite_draws(posterior, start, jax.random.fold_in(key, done), size)))
            joined = joined or jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), batch)
            for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(batch)):
                whole[done : done + size] = part[: count - done]
        return joined or {}

    def sample(self, arguments: Arguments, key: Array, count: int) -> Sites:
        def job(first: int, arguments: Arguments, traced: TracedModel) -> Sites:
            return self._draw(self.data_sets.data_set(arguments, traced), first, key, count, lambda draws: draws)

        return self._by_chunk(job, arguments, _DRAWN_AT_ONCE, key)

    def quantiles(self, arguments: Arguments, levels: Any) -> Sites:
        def summarise(draws: Sites) -> Sites:
            return jax.tree.map(lambda x: jnp.quantile(x.astype(float), jnp.asarray(levels), axis=0), draws)

        def job(first: int, arguments: Arguments, traced: TracedModel) -> Sites:
            data = self.data_sets.data_set(arguments, traced)
            affordable = _SUMMARY_NUMBERS // int(np.prod(data.reading.chain.shape)) // 2 * 2
            count = min(_SUMMARY_DRAWS, max(_FEWEST_SUMMARY_DRAWS, affordable))
            return self._draw(data, first, jax.random.key(0), count, summarise, mirrored=True)

        return self._by_chunk(job, arguments, _DRAWN_AT_ONCE, levels)

    def forecast(self, arguments: Arguments, key: Array, count: int, num_observed: int) -> Sites:
        def job(first: int, arguments: Arguments, traced: TracedModel) -> Sites:
            data, later = self.data_sets.split(arguments, num_observed, self.encoder.inputs)

            def keep(draws: Sites) -> Sites:
                return {name: jax.tree.map(lambda x, i=index: x[:, *i], draws[name]) for name, index in later.items()}

            return self._draw(data, first, key, count, keep)

        return self._by_chunk(job, arguments, _DRAWN_AT_ONCE, key)

    def filter(self, arguments: Arguments, levels: tuple[float, ...]) -> Filtered:
        def job(_: int, arguments: Arguments, traced: TracedModel) -> Filtered:
            data = self.data_sets.data_set(arguments, traced)
            posterior, reading = self._posterior(data, 0), data.reading
            check_filter(reading.chain)
            smoothed = None
            if not is_plain(posterior.chain):
                smoothed, live = data.checked_start(posterior).reference.path, posterior.chain.live
                smoothed = smoothed if live is None else jnp.where(live[..., None], smoothed, jnp.nan)
            extent = Extent(reading.observed_rows, reading.series_shape, levels)
            filtered, strain = filter_chain(posterior.for_filter(), None, extent, smoothed)
            require(raise_for_strain, strain)
            return filtered

        is_one_filter = is_for_a_path_alone(self.params, self.encoder, self.prefix)  # or else a bank of 64 or more
        return self._by_chunk(job, arguments, _FILTERED_AT_ONCE * (16 if is_one_filter else 1), axes_of=series_axes)
