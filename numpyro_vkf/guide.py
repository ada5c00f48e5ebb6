"""`AutoVKF`: NumPyro's contract for a guide. Its methods are thin wrappers around a `Posterior`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.infer.autoguide import AutoGuide

from numpyro_vkf import verification
from numpyro_vkf.approximation.gaussian import Approximation, approximate
from numpyro_vkf.argument_checks import count_draws, require_integer, require_levels
from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.parser import Batch, DataSet, Parser
from numpyro_vkf.frontend.sites import is_under_renyi_elbo
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.initialisation import initialise
from numpyro_vkf.online.results import Filtered
from numpyro_vkf.posterior import SUMMARY_DRAWS, Posterior
from numpyro_vkf.prototype import Prototype
from numpyro_vkf.runtime.compiling import keep_products_precise
from numpyro_vkf.runtime.eager import eagerly, is_concrete
from numpyro_vkf.runtime.progress import working
from numpyro_vkf.trained import Caches, Trained
from numpyro_vkf.variational.encoders.base import Encoder
from numpyro_vkf.variational.encoders.correction import CorrectionLSTM
from numpyro_vkf.variational.encoders.observation import ObservationLSTM
from numpyro_vkf.variational.family import Stored, Variational, sampler, standard_noise
from numpyro_vkf.variational.params import ParamNames, Params
from numpyro_vkf.variational.planning import planned_for_training
from numpyro_vkf.variational.resampling import resampled_sites


class AutoVKF(AutoGuide):
    """An amortized guide for state-space models: a Kalman smoother read off the model, corrected by an LSTM.

    Example::

        guide = AutoVKF(model)
        params = SVI(model, guide, optax.adam(0.01), Trace_ELBO()).run(key, 1000, x, y).params
        draws = guide.sample_posterior(key, params, x_new, y_new, sample_shape=(1000,))

    Its methods take the model's arguments after their own. On new data the globals keep their training posterior,
    and the other sites are inferred given them. With no arguments, or with the observations set to None, the guide
    answers for the data of its latest `svi.init`.

    Args:
        model: A NumPyro model whose latent sites are continuous, or are globals and a chain of regimes.
        encoder: `CorrectionLSTM()` by default, or an `ObservationLSTM`.
        local_sites: Sites to infer afresh for each series, in a model with no series plate.
        prefix: Starts the name of each of the guide's params.
        init_loc_fn: A NumPyro init strategy for the globals. By default they start at their priors' centres.
        create_plates: A function of the model's arguments that creates plates. The model follows their subsampling.
        filter_quantiles: The levels of the quantiles that `filter` and `update` give. `()` saves their time.
        verify: Draws, quantiles and forecasts on the training data raise an `InferenceError` if their importance
            weights show that a global is over about half an sd off. An `ObservationLSTM` is never verified.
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
        verify: bool = True,
    ) -> None:
        super().__init__(model, prefix=prefix, init_loc_fn=init_loc_fn, create_plates=create_plates)
        self.encoder = CorrectionLSTM() if encoder is None else encoder
        self.verify = verify and not isinstance(self.encoder, ObservationLSTM)
        self.filter_quantiles = tuple(map(float, filter_quantiles))
        if not all(0 < level < 1 for level in self.filter_quantiles):
            raise ValueError(f"filter_quantiles must lie strictly between 0 and 1, but are {self.filter_quantiles}.")
        self.parser = Parser(model, init_loc_fn, (local_sites,) if isinstance(local_sites, str) else tuple(local_sites))
        self.prototype: Prototype | None = None  # written by `svi.init` alone
        self.loaded: dict[str, Any] = {}  # what a saved file says of its training; written by `load`
        self._caches = Caches()

    @property
    def roles(self) -> dict[str, str]:
        """Each latent site's role: "global", "series", "initial" or "path".

        Example::

            guide.roles  # {"Q": "global", "z0": "initial", "z": "path"}
        """
        if self.loaded:
            return dict(self.loaded["roles"])
        for known in [self.prototype] if self.prototype else self.parser.recent:
            return dict(known.roles)
        raise ModelError("This guide has seen no data, so it has no roles yet. Run `svi.init` or `svi.run` first.")

    def _with(self, params: Params) -> Trained:
        names = ParamNames(self.encoder, self.prefix)
        return Trained(self.parser, names, params, self.prototype, self.loaded, self._caches)

    @working("reading the model, and finding where to start")
    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        predicting, arguments = numpyro.get_mask() is False, Arguments.of(args, kwargs)
        trained = self._with(self._training_record(predicting))
        data = trained.parse(trained.trace(arguments, None if predicting else self._batch(arguments), predicting))
        if is_under_renyi_elbo() and (plates := data.traced.metadata.plates_around_everything()):
            raise ModelError(
                f"RenyiELBO weighs each member of plate '{plates[0]}' apart, and the guide has one density for them "
                "all. Use `Trace_ELBO`."
            )
        params, prototype = self._declare_params(trained, data, predicting)
        trained = self._with(params).answering(data.traced) if predicting else self._with(params)
        posterior, key = trained.posterior(data), numpyro.prng_key()
        if predicting:
            self._verify(trained, data.traced, verification.DRAWS)
            q, approximation = posterior.proposal
        else:
            approximation, stored = self._approximation(posterior, prototype)
            q = planned_for_training(replace(posterior.q, stored=stored), params.get(trained.names.variance))
        # Compiled in parts, so that `svi.init` can reuse the Newton iterations that the search compiled.
        draw = sampler(q, approximation)(standard_noise(q.bare, key))
        values, log_density = resampled_sites(replace(q, stored=Stored()), draw, key)
        add_log_density(f"{self.prefix}_log_density", log_density)
        sites = {}
        for name in data.parsed.roles:
            site = data.traced.metadata.sites[name]
            delta = dist.Delta(values[name], event_dim=site.event_dim, validate_args=False)
            with numpyro.handlers.scale(scale=site.scale):  # `TraceMeanField_ELBO` scales the model's term by it
                sites[name] = numpyro.sample(name, delta)
        return sites

    def _training_record(self, predicting: bool) -> Params:
        """The constants among the params that a handler supplies, as far as the guide knows their names."""
        names = ParamNames(self.encoder, self.prefix)
        known = [name for name, role in self.roles.items() if role == "global"] if self.loaded or self.prototype else []
        if predicting:
            wanted = [names.data_hash, names.flow["loc"], *map(names.support, known)]
            return {name: numpyro.param(name) for name in wanted}
        # `svi.init` takes up every param that is asked for, so a fresh fit may ask only for one that it will have.
        is_fresh = numpyro.param(names.data_hash) is None
        return {} if is_fresh else dict.fromkeys(map(names.support, known), True)

    def _batch(self, arguments: Arguments) -> Batch:
        """The series of one training step. The guide emits each subsampled plate, so that the model takes the same."""
        plates = [] if self.create_plates is None else self.create_plates(*arguments.args, **arguments.kwargs)
        plates = [plates] if isinstance(plates, numpyro.plate) else plates
        indices = {plate.name: _indices(plate) for plate in plates if plate.subsample_size != plate.size}
        return Batch(indices, lambda *plate: _indices(numpyro.plate(*plate)))

    def _declare_params(self, trained: Trained, data: DataSet, predicting: bool) -> tuple[Params, Prototype | None]:
        """Declare every param. Those that a handler does not supply get their initial values.

        Also returns the prototype that training goes on from.
        """
        names = trained.names
        given = {name: numpyro.param(name) for name in names.required(data.parsed)}
        if predicting:
            return {**trained.params, **given}, None
        is_missing = [value is None for name, value in given.items() if name not in names.optional]
        if not data.traced.is_concrete and any(is_missing):
            raise ModelError("AutoVKF fits its starting point to real data. Call `svi.init` outside `jax.jit`.")
        if not is_concrete((given, data.ssm)):
            for name in [names.data_hash, *filter(given.__contains__, names.optional)]:
                numpyro.param(name, 0.0)  # params that hold none must not leave a site without a value
            return given, self.prototype
        with eagerly(given):
            initial = initialise(data, given, names, self._caches.approximations)
        prototype = Prototype.of(data, list(given), initial.approximation, initial.stored)
        is_fresh = all(x is None for x in given.values())
        on_init = {names.data_hash: partial(self._keep, prototype, data.traced.program.has_products, is_fresh)}
        options = {name: {"constraint": w.constraint(on_init.get(name))} for name, w in initial.weights.items()}
        options |= {name: dict(data.traced.metadata.sites[name].options) for name in initial.model_params}
        values = {name: weight.value for name, weight in initial.weights.items()} | initial.model_params
        return {name: numpyro.param(name, value, **options[name]) for name, value in values.items()}, prototype

    def _keep(self, prototype: Prototype, has_products: bool, is_fresh: bool) -> None:
        self.prototype, self.loaded = prototype, {} if is_fresh else self.loaded
        if has_products:
            keep_products_precise()

    def _approximation(self, posterior: Posterior, prototype: Prototype | None) -> tuple[Approximation, Stored]:
        """One for globals near those that will be drawn, and what the draws need not refit."""
        # In training the ELBO is valid wherever a search ends, and one search for each data set is enough.
        is_training = prototype is not None and prototype.has_data_of(self.parser, posterior.data.traced)
        if prototype is not None and is_training is True:
            return prototype.approximation, prototype.stored
        if is_concrete((target := posterior.q.at_centre(), posterior.q.learned.globals_)):
            return posterior.approximation(), Stored()
        target = lax.stop_gradient(target)
        if prototype is None or is_training is False:
            return approximate(target)[0], Stored()
        return lax.cond(is_training, lambda: prototype.approximation, lambda: approximate(target)[0]), Stored()

    def _verify(self, trained: Trained, traced: TracedModel, job: int) -> None:
        if self.verify:
            trained.verify(traced, job)

    def _training_step(self, params: Params, args: tuple, kwargs: dict[str, Any]) -> Variational:
        """q on the series of one training step, for a loss that does not draw from it."""
        trained, arguments = self._with(params), Arguments.of(args, kwargs)
        return trained.posterior(trained.parse(trained.trace(arguments, self._batch(arguments)))).q

    @working("drawing")
    def sample_posterior(
        self, rng_key: Array, params: Params, /, *args: Any, sample_shape: tuple[int, ...] = (), **kwargs: Any
    ) -> dict[str, Array]:
        """Independent draws of every latent and deterministic site, each of shape (*sample_shape, *site's shape).

        Example::

            z = guide.sample_posterior(key, params, x, y, sample_shape=(1000,))["z"]  # (1000, time, ...)
        """
        trained, count = self._with(params), count_draws(sample_shape)
        self._verify(trained, traced := trained.trace(Arguments.of(args, kwargs)), count)
        draws = trained.by_site(lambda posterior: posterior.sample(rng_key, count), traced, rng_key)
        return _shaped(draws, sample_shape)

    @working("drawing for quantiles")
    def quantiles(self, params: Params, quantiles: Sequence[float], /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """Elementwise quantiles of every site, of shape (len(quantiles), *site's shape), from fixed draws.

        There are 4,000, or as few as 200 where more would take over a gigabyte.

        Example::

            low, high = guide.quantiles(params, [0.05, 0.95])["z"]
        """
        trained = self._with(params)
        require_levels(quantiles)
        self._verify(trained, traced := trained.trace(Arguments.of(args, kwargs)), SUMMARY_DRAWS)
        return trained.by_site(lambda posterior: posterior.quantiles(quantiles), traced, quantiles)

    def median(self, params: Params, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """The elementwise median of every site, in the site's own shape.

        Example::

            z = guide.median(params, x_new, y_new)["z"]
        """
        return jax.tree.map(lambda x: x[0], self.quantiles(params, [0.5], *args, **kwargs))

    @working("filtering")
    def filter(self, params: Params, /, *args: Any, **kwargs: Any) -> Filtered:
        """The posterior of each step given the observations up to it, mixed over draws of the globals.

        The draws are never reweighted. On the training data they have seen the whole series. If the data allow the
        state several modes, the filter holds them with many Gaussians, or else it raises.

        Example::

            now = guide.filter(params, x, y)
            now.mean["z"], now.sd["z"], now.log_predictive  # each (time, series)
        """
        return self._with(params).filter(Arguments.of(args, kwargs), self.filter_quantiles)

    def update(self, params: Params, now: Filtered, /, *args: Any, **kwargs: Any) -> Filtered:
        """Continue `now` with one step or many. The arguments and the results are for the new steps only.

        The first call for each shape checks that the model can be read in pieces, and compiles. Outside `jax.jit`,
        results of up to 256 kB usually come as read-only NumPy arrays, which are quicker to fetch and index.

        Example::

            now = guide.update(params, now, x[t : t + 1], y[t : t + 1])
            now.mean["z"]  # (1, series)
        """
        trained = self._with(params)
        if not isinstance(now, Filtered):
            raise ModelError("After `params`, `update` takes what `filter` or `update` returned, then the new data.")
        return trained.update(now.state, Arguments(args, kwargs), self.filter_quantiles)

    @working("forecasting")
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
        path, as in `level[month]`, it counts the path's steps, unless each reads several of them. If the model takes
        its length from another argument, the observations may be None: the history is then the training data.

        Each result is (*sample_shape, *site's shape) with only the later steps on its time axis.
        Sites that have no time axis, such as the globals, come whole.

        Example::

            y_padded = jnp.concatenate([y, jnp.zeros(12)])
            guide.forecast(key, params, x_all, y_padded, num_observed=len(y), sample_shape=(1000,))["y"]  # (1000, 12)
        """
        trained, arguments, count = self._with(params), Arguments.of(args, kwargs), count_draws(sample_shape)
        if not is_concrete((arguments, num_observed)):
            raise ModelError("`forecast` checks its data. Call it outside `jax.jit`, or close over the data.")
        require_integer(num_observed)

        def job(traced: TracedModel, first: int) -> dict[str, Array]:
            with jax.core.eval_context():
                history, later = trained.split_forecast(traced.arguments, int(num_observed))

            def keep(draws: dict[str, Array]) -> dict[str, Array]:
                return {name: jax.tree.map(lambda x, i=index: x[:, *i], draws[name]) for name, index in later.items()}

            return replace(trained, is_new_data=True).posterior(history, first).sample(rng_key, count, keep)

        arguments = trained.with_history(arguments, num_observed)
        draws = trained.by_chunk(job, trained.trace(arguments), rng_key)
        if self.verify and trained.hints.globals_ and (history := trained.history_of(arguments, int(num_observed))):
            trained.verify(history, count)
        return _shaped(draws, sample_shape)


def with_params(guide: AutoVKF, params: Params) -> Trained:
    """For the functions that take a guide and its params."""
    if not isinstance(guide, AutoVKF):
        raise TypeError(f"Pass a guide, such as `AutoVKF(model)`, and not a {type(guide).__name__}.")
    return guide._with(params)


def add_log_density(name: str, log_density: Array) -> None:
    """As `numpyro.factor` does, which fails if ArviZ 1 was imported first and has loaded NumPyro lazily."""
    unit = dist.Unit(log_density)
    numpyro.sample(name, unit, obs=unit.sample(None), infer={"is_auxiliary": True})


def _indices(plate: numpyro.plate) -> Array:
    with plate as indices:
        return indices


def _shaped(draws: dict[str, Array], sample_shape: tuple[int, ...]) -> dict[str, Array]:
    return jax.tree.map(lambda x: x.reshape((*sample_shape, *x.shape[1:])), draws)
