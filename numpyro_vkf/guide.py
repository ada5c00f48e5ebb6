"""`AutoVKF`: NumPyro's contract for a guide. The numerics are in `inference`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.infer.autoguide import AutoGuide

from numpyro_vkf.answers import Answers
from numpyro_vkf.datasets import Batch, DataSet, DataSets
from numpyro_vkf.eager import at_once, is_concrete
from numpyro_vkf.encoders.base import Encoder
from numpyro_vkf.encoders.correction import CorrectionLSTM
from numpyro_vkf.errors import ModelError
from numpyro_vkf.filtering.results import Filtered
from numpyro_vkf.inference.posterior import Posterior, draw
from numpyro_vkf.inference.start import Start, find_start
from numpyro_vkf.params import Params, mark_name, param_names, posterior_from, starting_params
from numpyro_vkf.reading.arguments import Arguments
from numpyro_vkf.slips import count_draws, require_levels, require_params
from numpyro_vkf.streaming.forms import form_of
from numpyro_vkf.streaming.stream import Stream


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
        create_plates: A function of the model's arguments that creates plates. The model follows their subsampling.
        filter_quantiles: The levels of the quantiles that `filter` and `update` give. `()` saves their time.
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
        filter_quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    ) -> None:
        super().__init__(model, prefix=prefix, init_loc_fn=init_loc_fn, create_plates=create_plates)
        self.encoder = CorrectionLSTM() if encoder is None else encoder
        self.filter_quantiles = tuple(map(float, filter_quantiles))
        if not all(0 < level < 1 for level in self.filter_quantiles):
            raise ValueError(f"filter_quantiles must lie strictly between 0 and 1, but are {self.filter_quantiles}.")
        self._streams: dict[tuple, Stream] = {}
        self.data_sets = DataSets(
            model, init_loc_fn, (local_sites,) if isinstance(local_sites, str) else tuple(local_sites)
        )

    @property
    def roles(self) -> dict[str, str]:
        """Each latent site's role: "global", "series", "initial" or "path".

        Example::

            guide.roles  # {"Q": "global", "z0": "initial", "z": "path"}
        """
        if not (roles := self.data_sets.roles):
            raise ModelError("This guide has seen no data, so it has no roles yet. Run `svi.init` or `svi.run` first.")
        return dict(roles)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        predicting = numpyro.get_mask() is False
        arguments = Arguments(args, kwargs)
        if predicting:
            mark = numpyro.param(mark_name(self.prefix)) if self.data_sets.training_mark is not None else None
            data = self.data_sets.data_set(*self.data_sets.identify(arguments, mark=mark, predicting=True))
        else:
            data = read_batch(self, arguments)
        posterior = posterior_from(data, self._declare_params(data, predicting), self.encoder, self.prefix)
        values, log_density = draw(posterior, self._start(data, posterior, predicting), numpyro.prng_key())

        # As `numpyro.factor` does, which fails if ArviZ 1 was imported first and has loaded NumPyro lazily.
        unit = dist.Unit(log_density)
        numpyro.sample(f"{self.prefix}_log_density", unit, obs=unit.sample(None), infer={"is_auxiliary": True})
        sites = data.reading.survey.sites
        return {
            name: numpyro.sample(name, dist.Delta(values[name], event_dim=sites[name].event_dim, validate_args=False))
            for name in data.reading.roles
        }

    def _declare_params(self, data: DataSet, predicting: bool) -> Params:
        """Declare every param. Those that a handler does not supply come from the start-up fit."""
        given = {name: numpyro.param(name) for name in param_names(data.reading, self.encoder, self.prefix)}
        is_new = any(value is None for value in given.values())
        if data.traced.is_concrete and (self.data_sets.training is None or (is_new and not predicting)):
            self.data_sets.training = data
        if is_new and not predicting and not data.traced.is_concrete:
            raise ModelError("AutoVKF fits its starting point to real data. Call `svi.init` outside `jax.jit`.")
        if predicting or not is_concrete((given, data.reading.chain)):
            return given
        with at_once(given):
            starting = starting_params(data, given, self.encoder, self.prefix)
        return {name: numpyro.param(name, value, **options) for name, (value, options) in starting.items()}

    def _start(self, data: DataSet, posterior: Posterior, predicting: bool) -> Start:
        """A posterior for globals near those that will be drawn."""
        target = posterior.at_centre()
        if predicting or is_concrete(target):
            return data.checked_start(posterior)
        # In training the ELBO is valid wherever a search ends, and one search per data set is enough.
        if data.searched:
            return data.searched[1]
        target, training = lax.stop_gradient(target), self.data_sets.training
        is_training = self.data_sets.is_training(data)
        if is_training is False or training is None or training.searched is None:
            return find_start(target)[0]
        return lax.cond(is_training, lambda known=training.searched[1]: known, lambda: find_start(target)[0])

    def _answers(self, params: Params) -> Answers:
        require_params(params)
        return Answers(self.data_sets, params, self.encoder, self.prefix)

    def sample_posterior(
        self, rng_key: Array, params: Params, /, *args: Any, sample_shape: tuple[int, ...] = (), **kwargs: Any
    ) -> dict[str, Array]:
        """Independent draws of every latent and deterministic site, each of shape (*sample_shape, *site's shape).

        Example::

            z = guide.sample_posterior(key, params, x, y, sample_shape=(1000,))["z"]  # (1000, time, ...)
        """
        draws = self._answers(params).sample(Arguments(args, kwargs), rng_key, count_draws(sample_shape))
        return _shaped(draws, sample_shape)

    def quantiles(self, params: Params, quantiles: Sequence[float], /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """Elementwise quantiles of every site, of shape (len(quantiles), *site's shape), from fixed draws.

        There are 4,000, or as few as 200 where more would take over a gigabyte.

        Example::

            low, high = guide.quantiles(params, [0.05, 0.95])["z"]
        """
        answers = self._answers(params)
        require_levels(quantiles)
        return answers.quantiles(Arguments(args, kwargs), quantiles)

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
            now.mean["z"], now.sd["z"], now.log_predictive  # each (time, series)
        """
        return self._answers(params).filter(Arguments(args, kwargs), self.filter_quantiles)

    def update(self, params: Params, now: Filtered, /, *args: Any, **kwargs: Any) -> Filtered:
        """Continue `now` with one step or many. The arguments and the results are for the new steps only.

        The first call for each shape checks that the model can be read in pieces, and compiles. Outside `jax.jit`,
        results of up to 256 kB usually come as read-only NumPy arrays, which are quicker to fetch and index.

        Example::

            now = guide.update(params, now, x[t : t + 1], y[t : t + 1])
            now.mean["z"]  # (1, series)
        """
        require_params(params)
        if not isinstance(now, Filtered):
            raise ModelError("After `params`, `update` takes what `filter` or `update` returned, then the new data.")
        piece = Arguments(args, kwargs)
        form, numbers = form_of(piece)
        if (stream := self._streams.get(form := (form, now.state.beliefs.pair.shape))) is None:
            stream = Stream(
                self.data_sets, self.encoder, self.prefix, self.filter_quantiles, (params, now.state, piece)
            )
            self._streams[form] = stream
        return stream.update(params, now.state, piece, numbers)

    def forecast(
        self,
        rng_key: Array,
        params: Params,
        /,
        *args: Any,
        num_observed: int,
        sample_shape: tuple[int, ...] = (),
        **kwargs: Any,
    ) -> dict[str, Array]:
        """Draws of every site, the observed ones included, at the steps after the first `num_observed`.

        The arguments cover the history and the future together. `num_observed` counts along the argument that holds
        the observations, whose later entries are placeholders and may be anything. Where the observations index the
        path, as in `level[month]`, it counts the path's steps.

        Each result is (*sample_shape, *site's shape) with only the later steps on its time axis.
        Sites that have no time axis, such as the globals, come whole.

        Example::

            y_padded = jnp.concatenate([y, jnp.zeros(12)])
            guide.forecast(key, params, x_all, y_padded, num_observed=len(y), sample_shape=(1000,))["y"]  # (1000, 12)
        """
        draws = self._answers(params).forecast(
            Arguments(args, kwargs), rng_key, count_draws(sample_shape), num_observed
        )
        return _shaped(draws, sample_shape)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_streams": {}}


def read_batch(guide: AutoVKF, arguments: Arguments) -> DataSet:
    """The series of one training step. The guide emits each subsampled plate, so that the model takes the same."""
    plates = [] if guide.create_plates is None else guide.create_plates(*arguments.args, **arguments.kwargs)
    plates = [plates] if isinstance(plates, numpyro.plate) else plates
    indices = {plate.name: _indices(plate) for plate in plates if plate.subsample_size != plate.size}
    return guide.data_sets.resolve(arguments, Batch(indices, lambda *plate: _indices(numpyro.plate(*plate))))


def _indices(plate: numpyro.plate) -> Array:
    with plate as indices:
        return indices


def _shaped(draws: dict[str, Array], sample_shape: tuple[int, ...]) -> dict[str, Array]:
    return jax.tree.map(lambda x: x.reshape((*sample_shape, *x.shape[1:])), draws)
