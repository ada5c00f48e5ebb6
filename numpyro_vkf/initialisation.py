"""The values that training starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from numpyro_vkf.approximation.continuity import raise_for_jumps
from numpyro_vkf.approximation.gaussian import Approximation, approximate
from numpyro_vkf.approximation.laplace import laplace_approximation
from numpyro_vkf.approximation.linearisation import Target
from numpyro_vkf.approximation.marginal import Unknowns
from numpyro_vkf.approximation.validation import smoother_info
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.frontend.data_hash import data_hash
from numpyro_vkf.frontend.linear_globals import globals_to_integrate
from numpyro_vkf.frontend.parser import DataSet
from numpyro_vkf.outputs import Globals
from numpyro_vkf.posterior import Posterior
from numpyro_vkf.runtime.cache import Cache
from numpyro_vkf.variational.encoders.base import Scales
from numpyro_vkf.variational.family import Learned, Stored
from numpyro_vkf.variational.flow import GlobalPosterior, trainable
from numpyro_vkf.variational.likelihood import observed_potentials
from numpyro_vkf.variational.params import ParamNames, Params, support_marks, variational
from numpyro_vkf.variational.planning import plan_training
from numpyro_vkf.variational.storing import with_stored
from numpyro_vkf.variational.whitening import Weight, constant, scaled

_LONG_STEP = 3.0  # of the LSTM's last layer, where training resamples: such a misfit calls for a large correction
_DRIFT = 1.5  # how much wider than the start's the globals' draws may be in training


class Initial(NamedTuple):
    weights: dict[str, Weight]  # the guide's own params, by name
    model_params: dict[str, Any]
    approximation: Approximation  # at the initial globals
    stored: Stored  # what training steps need not refit


@contextmanager
def _naming_the_cause(data: DataSet) -> Iterator[None]:
    """With constant data, or a model that jumps, the search for the globals fails far from the cause."""
    try:
        yield
    except InferenceError as error:
        for name, values in data.observations().items() if data.parsed.global_shapes else ():
            seen = values[np.isfinite(values)]
            if not data.traced.metadata.sites[name].is_discrete and seen.size > 1 and not np.ptp(seen):
                raise InferenceError(
                    f"The data for site '{name}' are constant: all equal {seen[0]:g}. The model then fits them "
                    "exactly with no noise, and its scales have no proper posterior. Check the data; or fix the "
                    "scales, or give them priors that keep away from zero, such as `LogNormal`."
                ) from error
        if data.ssm.thresholded:
            target = Target(data.ssm, data.initial_globals)
            raise_for_jumps(jax.device_get(smoother_info(target, *approximate(target), {}).jumps))
        raise


def unknowns_of(data: DataSet, sites: Globals, model_params: Globals) -> Unknowns:
    """For a search that starts with the global sites at these values."""
    scales = [name for name in sites if data.traced.metadata.sites[name].is_positive]
    return Unknowns(sites, scales, globals_to_integrate(data.parsed), model_params)


def initialise(data: DataSet, given: Params, names: ParamNames, cache: Cache[Approximation]) -> Initial:
    """Each param's initial value. Those that are None in `given` come from a Laplace approximation, or are fresh."""
    parsed, encoder, metadata = data.parsed, names.encoder, data.traced.metadata
    model_params = {name: given[name] for name in metadata.named("param") if given[name] is not None}
    globals_ = names.globals_(given)
    is_fresh = globals_ is None and bool(parsed.global_shapes)
    with _naming_the_cause(data):
        free = [name for name in metadata.named("param") if name not in model_params]
        if free or is_fresh:
            supports = {name: metadata.sites[name].options.get("constraint", constraints.real) for name in free}
            sites, params = ({name: data.initial_inputs[name] for name in x} for x in (parsed.global_shapes, free))
            transforms = {name: biject_to(support) for name, support in supports.items()}
            unknowns = unknowns_of(data, sites, model_params)._replace(params=params, transforms=transforms)
            mode = laplace_approximation(data.ssm, unknowns)
            model_params |= mode.params
            globals_ = GlobalPosterior.gaussian(mode.loc, mode.scale_tril, mode.funnel) if is_fresh else globals_
        q = variational(data, Learned(globals_, model_params, {}), encoder)
        approximation = Posterior(data, q, cache).approximation()

    scales = None
    if q.inputs is not None:
        sd, point = np.zeros(0) if globals_ is None else globals_.sd, approximation.point
        rows = observed_potentials(q.at_centre(), point)
        scales = Scales(*jax.device_get((q.inputs, q.centre, sd, point.path, rows)))
    own_names = names.weights(parsed)
    fresh = encoder.initial_weights(scales, {own: given[name] for own, name in own_names.items()})
    weights = {own_names[own]: weight for own, weight in fresh.items()}
    weights |= {names.support(site): constant(marks) for site, marks in support_marks(data).items()}
    q = replace(q, learned=q.learned._replace(encoder={own: weight.value for own, weight in fresh.items()}))
    if not model_params:  # nothing says how far training will move those
        q = with_stored(q, approximation, is_new_data=False, reach=_DRIFT)
    record, distance = plan_training(q, approximation)
    weights[names.variance] = constant(record)
    if record.ndim:
        name = own_names["lstm_output"]
        weights[name] = scaled(weights[name].value, _LONG_STEP)
    if globals_ is not None:
        weights |= {names.flow[field]: x for field, x in trainable(globals_, data.ssm.scale, distance).items()}
    weights[names.data_hash] = constant(data_hash(data.traced))
    return Initial(weights, model_params, approximation, q.stored if distance < _DRIFT - 1 else Stored())
