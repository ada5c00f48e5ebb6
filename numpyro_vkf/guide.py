"""`AutoVKF`: NumPyro's contract for a guide. The numerics are in `inference`."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.infer.autoguide import AutoGuide

from numpyro_vkf.datasets import Arguments, DataSet, DataSets
from numpyro_vkf.eager import at_once, is_concrete
from numpyro_vkf.encoders.base import Encoder
from numpyro_vkf.encoders.correction import CorrectionLSTM
from numpyro_vkf.errors import ModelError
from numpyro_vkf.inference.expansion import Target
from numpyro_vkf.inference.filtering import Filtered, filter_chain
from numpyro_vkf.inference.newton import Reference
from numpyro_vkf.inference.posterior import Posterior, draw, finite_draws
from numpyro_vkf.inference.search import search
from numpyro_vkf.params import param_names, posterior_from, starting_params

Params = Mapping[str, Any]

_SUMMARY_DRAWS, _FEWEST_SUMMARY_DRAWS, _SUMMARY_NUMBERS = 4000, 200, 2**28


class AutoVKF(AutoGuide):
    """An amortized guide for state-space models: a Kalman smoother read off the model, corrected by an LSTM.

    Example::

        guide = AutoVKF(model)
        params = SVI(model, guide, optax.adam(0.01), Trace_ELBO()).run(key, 1000, x, y).params
        draws = guide.sample_posterior(key, params, x_new, y_new, sample_shape=(1000,))

    Its methods take the model's arguments after their own. On new data the globals keep their training posterior,
    and the other sites are inferred given them. With no arguments, or with the observations set to None, the guide
    answers for the data that it was initialised on.

    Args:
        model: A NumPyro model with a latent chain.
        encoder: `CorrectionLSTM()` by default, or an `ObservationLSTM`.
        local_sites: Sites to infer afresh for each series, in a model with no series plate.
        prefix: Starts the name of each of the guide's params.
        init_loc_fn: A NumPyro init strategy for the globals. By default they start at their priors' centres.
        create_plates: A function of the model's arguments that creates plates. They may not be subsampled.
    """

    def __init__(
        self,
        model: Callable,
        *,
        encoder: Encoder | None = None,
        local_sites: Collection[str] = (),
        prefix: str = "auto",
        init_loc_fn: Callable | None = None,
        create_plates: Callable | None = None,
    ) -> None:
        super().__init__(model, prefix=prefix, init_loc_fn=init_loc_fn, create_plates=create_plates)
        self.encoder = CorrectionLSTM() if encoder is None else encoder
        self.data_sets = DataSets(
            model, init_loc_fn, (local_sites,) if isinstance(local_sites, str) else tuple(local_sites)
        )

    @property
    def roles(self) -> dict[str, str]:
        """Each latent site's role: "global", "series", "initial" or "path"."""
        if (data := self.data_sets.known) is None:
            raise ModelError("This guide has seen no data, so it has no roles yet. Run `svi.init` or `svi.run` first.")
        return dict(data.reading.roles)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        predicting = numpyro.get_mask() is False
        data = self.data_sets.resolve(Arguments(args, kwargs), predicting=predicting)
        if self.create_plates is not None:
            self.create_plates(*args, **kwargs)
        posterior = posterior_from(data, self._declare_params(data, predicting), self.encoder, self.prefix)
        values, log_density = draw(posterior, self._start(data, posterior, predicting), numpyro.prng_key())

        numpyro.factor(f"{self.prefix}_log_density", log_density)
        sites = data.reading.survey.sites
        return {
            name: numpyro.sample(name, dist.Delta(values[name], event_dim=sites[name].event_dim, validate_args=False))
            for name in data.reading.roles
        }

    def _declare_params(self, data: DataSet, predicting: bool) -> Params:
        """Declare every param. Those that a handler does not supply come from the start-up fit."""
        given = {name: numpyro.param(name) for name in param_names(data.reading, self.encoder, self.prefix)}
        is_new = any(value is None for value in given.values())
        if data.digest and (self.data_sets.training is None or (is_new and not predicting)):
            self.data_sets.training = data
        if is_new and not predicting and not data.digest:
            raise ModelError("AutoVKF fits its starting point to real data. Call `svi.init` outside `jax.jit`.")
        if predicting or not is_concrete((given, data.reading.chain)):
            return given
        with at_once(given):
            starting = starting_params(data, given, self.encoder, self.prefix)
        return {name: numpyro.param(name, value, **options) for name, (value, options) in starting.items()}

    def _start(self, data: DataSet, posterior: Posterior, predicting: bool) -> Reference:
        """A posterior of the path for globals near those that will be drawn."""
        with at_once(posterior):
            target = Target(posterior.chain, posterior.named(posterior.centre))
        if predicting or is_concrete(target):
            return data.checked_start(target)
        # In training the ELBO is valid wherever a search ends, and one search per data set is enough.
        if data.searched:
            return data.searched[1]
        target, training = lax.stop_gradient(target), self.data_sets.training
        is_training = self.data_sets.is_training(data.arguments)
        if is_training is False or training is None or training.searched is None:
            return search(target).best
        return lax.cond(is_training, lambda known=training.searched[1]: known, lambda: search(target).best)

    def _checked_posterior(self, params: Params, args: tuple, kwargs: dict) -> tuple[DataSet, Posterior, Reference]:
        data = self.data_sets.resolve(Arguments(args, kwargs))
        posterior = posterior_from(data, params, self.encoder, self.prefix)
        return data, posterior, self._start(data, posterior, predicting=True)

    def sample_posterior(
        self, rng_key: Array, params: Params, /, *args: Any, sample_shape: tuple[int, ...] = (), **kwargs: Any
    ) -> dict[str, Array]:
        """Independent draws of every latent and deterministic site, each of shape (*sample_shape, *site's shape).

        Example::

            z = guide.sample_posterior(key, params, x, y, sample_shape=(1000,))["z"]  # (1000, time, ...)
        """
        _, posterior, start = self._checked_posterior(params, args, kwargs)
        draws = finite_draws(posterior, start, rng_key, math.prod(sample_shape), mirrored=False)
        return jax.tree.map(lambda x: x.reshape((*sample_shape, *x.shape[1:])), draws)

    def quantiles(self, params: Params, quantiles: Sequence[float], /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """Elementwise quantiles of every site, of shape (len(quantiles), *site's shape), from fixed draws.

        There are 4,000, or as few as 200 where more would take over a gigabyte.

        Example::

            low, high = guide.quantiles(params, [0.05, 0.95])["z"]
        """
        _, posterior, start = self._checked_posterior(params, args, kwargs)
        count = min(_SUMMARY_DRAWS, max(_FEWEST_SUMMARY_DRAWS, _SUMMARY_NUMBERS // start.path.size // 2 * 2))
        draws = finite_draws(posterior, start, jax.random.key(0), count, mirrored=True)
        return jax.tree.map(lambda x: jnp.quantile(x.astype(float), jnp.asarray(quantiles), axis=0), draws)

    def median(self, params: Params, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """The elementwise median of every site, in the site's own shape.

        Example::

            z = guide.median(params, x_new, y_new)["z"]
        """
        return jax.tree.map(lambda x: x[0], self.quantiles(params, [0.5], *args, **kwargs))

    def filter(self, params: Params, /, *args: Any, **kwargs: Any) -> Filtered:
        """The posterior of each step given the observations up to it, mixed over draws of the globals.

        The draws are never reweighted. On the training data they have seen the whole series.

        Example::

            now = guide.filter(params, x, y)
            now.mean["z"], now.sd["z"], now.log_predictive  # time on axis 0
        """
        data, posterior, _ = self._checked_posterior(params, args, kwargs)
        filtered = filter_chain(posterior, data.reading.observed_rows)
        return filtered._replace(log_predictive=filtered.log_predictive.reshape(-1, *data.reading.series_shape))
