"""`calibrate`: simulation-based calibration of the guide on a model."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpyro import handlers

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.argument_checks import require_model_args
from numpyro_vkf.diagnostics.trees import as_tree
from numpyro_vkf.errors import InferenceError, ModelError, PoorFitWarning
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.parser import DataSet
from numpyro_vkf.frontend.parsing import Hints
from numpyro_vkf.frontend.simulation import data_sites, log_likelihoods, simulator
from numpyro_vkf.guide import AutoVKF
from numpyro_vkf.initialisation import initialise
from numpyro_vkf.outputs import KEY
from numpyro_vkf.posterior import Posterior
from numpyro_vkf.runtime.cache import Cache
from numpyro_vkf.runtime.compiling import jit_for
from numpyro_vkf.runtime.loops import map_in_chunks
from numpyro_vkf.runtime.progress import with_progress, working
from numpyro_vkf.training import ADAM, Start, train_parsed
from numpyro_vkf.variational.encoders.observation import ObservationLSTM
from numpyro_vkf.variational.family import path_of, sampler, standard_noise
from numpyro_vkf.variational.params import ParamNames, from_params
from numpyro_vkf.variational.resampling import resample
from numpyro_vkf.variational.sampling import count_nans, require_numbers

_DRAWS = 199
_SMALL_SITE = 8  # elements
_MOST_REFUSED = 0.5


@jit_for(1e4, static_argnums=[4])
def _quantities(
    q: Any, approximation: Approximation, truth: dict[str, Array], key: Array, ranks: tuple
) -> dict[str, Array]:
    """Each latent site and the log likelihood: first at the truth, and then at each draw."""
    ssm, sample = q.ssm, sampler(q, approximation)

    def of(inputs: dict[str, Any]) -> dict[str, Array]:
        total = sum(x.sum() for x in log_likelihoods(ssm.program, inputs, dict(ranks)).values())
        return ssm.program.run(inputs, lambda out: {n: out.values[n] for n in truth}) | {"log_likelihood": total}

    def of_draw(key: Array) -> dict[str, Array]:
        draw = resample(q, sample(standard_noise(q, key)), key).draw
        return of(ssm.continued_inputs(draw.target(q).globals_, path_of(q, draw).path, key))

    draws = map_in_chunks(of_draw, jax.random.split(key, _DRAWS), q.chunk(_DRAWS))
    at_truth = of(truth | {KEY: jnp.zeros(2, jnp.uint32)})
    return jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), at_truth, draws)


def _rank(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Of the first value among the others, spread evenly over (0, 1). A large site gives one element, at random."""
    if values[0].size > _SMALL_SITE:
        values = values.reshape(len(values), -1)[:, random.integers(values[0].size)]
    below, ties = (values[1:] < values[0]).sum(0), (values[1:] == values[0]).sum(0)
    return (below + random.random(np.shape(below)) * (ties + 1)) / len(values)


def fit_afresh(guide: AutoVKF, data: DataSet, key: Array, optimiser: Any, num_steps: int | None) -> Posterior:
    """A guide like this one, trained on `data`. Data of the same shapes compile nothing more."""
    names, cache = ParamNames(guide.encoder, guide.prefix), Cache[Approximation](1)
    weights, _, approximation, stored = initialise(data, dict.fromkeys(names.required(data.parsed)), names, cache)
    params = {name: weight.value for name, weight in weights.items()}
    if num_steps != 0:
        start = Start(data, names, params, {name: x.steps() for name, x in weights.items()}, approximation, stored)
        *_, (params, _) = train_parsed(start, key, optimiser, num_steps)
    q = from_params(data, params, names)
    return Posterior(data, q, cache)


@working("calibrating")
def calibrate(
    guide: AutoVKF,
    rng_key: Array,
    /,
    *,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
    num_simulations: int = 100,
    num_steps: int | None = 1000,
    optimiser: optax.GradientTransformation = ADAM,
) -> Any:
    """Simulation-based calibration: draw from the model's prior, fit a guide like `guide`, and rank the truth.

    Pass the model's arguments with their observations. Those give only shapes and masks: each simulation puts its own
    in their place. `guide` is left as it is, and need not be trained. Each fit takes `num_steps` of `optimiser`.
    With `num_steps=None` it trains as `fit` does, at a decaying rate until the loss has converged.

    Returns a tree whose group `prior_sbc` has a rank in (0, 1) for each latent site and for the log likelihood, with
    dimensions (chain, draw, ...): one chain, and a draw for each simulation. A site of more than 8 elements gives one,
    at random. Ranks are uniform if the guide is right. Simulations that the guide refuses are left out, with a warning.

    Example::

        ranks = calibrate(AutoVKF(model), key, model_args=(x, y))
        arviz.plot_ecdf_pit(ranks)
    """
    import xarray

    require_model_args(model_args)
    arguments = Arguments.of(model_args, model_kwargs)

    def read(model: Callable) -> DataSet:
        parser = dataclasses.replace(guide.parser, model=model)
        return parser.parse(parser.trace(arguments), Hints())

    traced = guide.parser.trace(arguments)
    if not (sites := data_sites(traced)):
        raise ModelError("`calibrate` needs to know what is observed. Pass observations of the right shape.")
    if params := traced.metadata.named("param"):
        raise ModelError(f"`calibrate` draws the truth from the prior, and params {params} have none. Sample them.")
    if isinstance(guide.encoder, ObservationLSTM):
        raise ModelError("`calibrate` cannot put simulated data into an encoder's features. Use the default encoder.")

    simulate, ranks = simulator(traced), []
    refusals: list[Exception] = []
    for key in with_progress(list(jax.random.split(rng_key, num_simulations)), "simulation"):
        prior_key, training_key, draw_key, tie_key = jax.random.split(key, 4)
        truth, observations = simulate(prior_key)
        try:
            data = read(handlers.condition(guide.model, observations))
            posterior = fit_afresh(guide, data, training_key, optimiser, num_steps)
            found = _quantities(*posterior.proposal, truth, draw_key, tuple(sites.items()))
            found = jax.device_get(found)
            require_numbers(count_nans(found))
        except (InferenceError, ModelError) as error:
            refusals.append(error)
            if len(refusals) > _MOST_REFUSED * num_simulations:
                raise InferenceError(
                    f"Most draws from the prior give data that the guide refuses. Tighten it. The last: {error}"
                ) from error
            continue
        random = np.random.default_rng(np.asarray(jax.random.bits(tie_key, (2,))))
        ranks.append({name: _rank(values, random) for name, values in found.items()})
    if refusals:
        message = f"The guide refused {len(refusals)} of {num_simulations} simulations. The first: {refusals[0]}"
        warnings.warn(message, PoorFitWarning, stacklevel=3)

    stacked = jax.tree.map(lambda *each: np.stack(each)[None], *ranks)
    dims = {name: ["chain", "draw", *(f"{name}_dim_{i}" for i in range(x.ndim - 2))] for name, x in stacked.items()}
    dataset = xarray.Dataset({name: (dims[name], x) for name, x in stacked.items()}, attrs={"refused": len(refusals)})
    return as_tree({"prior_sbc": dataset.assign_coords({dim: np.arange(n) for dim, n in dataset.sizes.items()})})
