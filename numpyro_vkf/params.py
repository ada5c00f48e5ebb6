"""How what a guide learns is named in SVI's `params`, and the values that training starts from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from numpyro_vkf.datasets import DataSet
from numpyro_vkf.eager import at_once, is_concrete
from numpyro_vkf.encoders.base import Encoder, Scales
from numpyro_vkf.errors import InferenceError, ModelError
from numpyro_vkf.inference.expansion import Target
from numpyro_vkf.inference.globals import GlobalPosterior, trainable
from numpyro_vkf.inference.likelihood import find_observed, observed_factors
from numpyro_vkf.inference.posterior import Learned, Posterior
from numpyro_vkf.inference.startup import fit_start
from numpyro_vkf.reading.arguments import Arguments
from numpyro_vkf.reading.model import Reading
from numpyro_vkf.reading.refusals import check_globals, check_supports
from numpyro_vkf.weights import constant

Params = Mapping[str, Any]


def global_sites(reading: Reading) -> dict[str, Any]:
    return {name: value for name, value in reading.start.items() if reading.layout.roles.get(name) == "global"}


def _weight_names(reading: Reading, encoder: Encoder) -> tuple[str, ...]:
    return encoder.weight_names(has_coefficients=bool(reading.layout.coefficients))


def _global_names(reading: Reading, prefix: str) -> list[str]:
    return [f"{prefix}_{field}" for field in GlobalPosterior._fields] if global_sites(reading) else []


def mark_name(prefix: str) -> str:
    """Of a constant that says which data the globals were trained on. Any guide can then tell them from new ones."""
    return f"{prefix}_data_mark"


def support_name(prefix: str, site: str) -> str:
    """Of a constant that holds a global site's support mark. From these, any guide knows what was trained."""
    return f"{prefix}_support_of_{site}"


def _trained_supports(params: Params, prefix: str) -> dict[str, Any]:
    stem = support_name(prefix, "")
    return {name.removeprefix(stem): x for name, x in params.items() if name.startswith(stem) and x is not None}


def is_for_a_path_alone(params: Params, encoder: Encoder, prefix: str) -> bool:
    """Whether they are for a model with neither global sites nor per-series coefficients."""
    own = {name.removeprefix(f"{prefix}_") for name in params if name.startswith(f"{prefix}_")}
    return own <= set(encoder.weight_names(has_coefficients=False))


def param_names(reading: Reading, encoder: Encoder, prefix: str) -> list[str]:
    own = _global_names(reading, prefix) + [f"{prefix}_{name}" for name in _weight_names(reading, encoder)]
    constants = [support_name(prefix, site) for site in global_sites(reading)]
    return own + constants + [mark_name(prefix)] * bool(constants) + reading.survey.named("param")


@dataclass(frozen=True)
class _Names:
    globals_: tuple[str, ...]
    model_params: tuple[str, ...]
    weights: tuple[str, ...]
    prefix: str

    def __call__(self, params: Params) -> Learned:
        return Learned(
            GlobalPosterior(*(params[name] for name in self.globals_)) if self.globals_ else None,
            {name: params[name] for name in self.model_params},
            {name: params[f"{self.prefix}_{name}"] for name in self.weights},
        )


def learned_from(reading: Reading, encoder: Encoder, prefix: str) -> Callable[[Params], Learned]:
    """Equal for readings of one model, so that it can be a static argument."""
    names = _global_names(reading, prefix), reading.survey.named("param"), _weight_names(reading, encoder)
    return _Names(tuple(names[0]), tuple(names[1]), names[2], prefix)


def _posterior(arguments: Arguments, reading: Reading, encoder: Encoder, learned: Learned) -> Posterior:
    chain, shapes = reading.chain, {name: np.shape(value) for name, value in global_sites(reading).items()}
    size, trained = sum(map(math.prod, shapes.values())), 0 if learned.globals_ is None else len(learned.globals_.loc)
    if size != trained:
        raise ModelError(
            f"The global sites of these data, {shapes}, hold {size} numbers, but `params` were trained with {trained}. "
            "Globals keep their training posterior, so their shapes cannot change. Sample what belongs to one series "
            "inside the series' plate, or train on these data."
        )
    inputs = encoder.inputs(chain, arguments)
    observed = None if inputs is None else find_observed(Target(chain, reading.start))
    return Posterior(chain, learned, inputs, observed, encoder, tuple(shapes.items()))


def posterior_from(data: DataSet, params: Params, encoder: Encoder, prefix: str) -> Posterior:
    posterior = posterior_of(data.arguments, data.reading, params, encoder, prefix)
    if data.traced.is_concrete and is_concrete(supports := _trained_supports(params, prefix)):
        check_supports(data.support_marks, supports)
    return posterior


def posterior_of(arguments: Arguments, reading: Reading, params: Params, encoder: Encoder, prefix: str) -> Posterior:
    check_globals(_trained_supports(params, prefix), reading.survey)
    if missing := [name for name in param_names(reading, encoder, prefix) if params.get(name) is None]:
        raise ModelError(
            f"`params` lack {missing}. Pass the `params` that SVI returned for a guide with the same model, encoder "
            "and prefix, and give the model the options that it was trained with."
        )
    if is_concrete(params) and not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        raise InferenceError(
            "`params` hold NaN: training diverged. Lower the learning rate, or pass `stable_update=True`."
        )
    learned = learned_from(reading, encoder, prefix)(params)
    with at_once((reading.chain, arguments)):
        return _posterior(arguments, reading, encoder, learned)


def starting_params(
    data: DataSet, given: Mapping[str, Any], encoder: Encoder, prefix: str
) -> dict[str, tuple[Any, Mapping[str, Any]]]:
    """Each param's starting value and its options for `numpyro.param`. What is not in `given` is fitted."""
    reading = data.reading
    options = {name: reading.survey.sites[name].options for name in reading.survey.named("param")}
    fixed = {name: given[name] for name in options if given[name] is not None}
    found = [given[name] for name in _global_names(reading, prefix)]
    globals_ = GlobalPosterior(*found) if found else None
    if any(value is None for value in found) or len(fixed) < len(options):
        free = {name: reading.start[name] for name in options if name not in fixed}
        transforms = {name: biject_to(options[name].get("constraint", constraints.real)) for name in free}
        fitted, params = fit_start(reading.chain, global_sites(reading), free, transforms, fixed)
        fixed |= params
        globals_ = fitted if any(value is None for value in found) else globals_

    own = {} if globals_ is None else trainable(globals_, reading.chain.scale)
    posterior = _posterior(data.arguments, reading, encoder, Learned(globals_, fixed, {}))
    target, start = posterior.at_centre(), data.checked_start(posterior).reference
    scales = None
    if posterior.inputs is not None:
        sd = np.zeros(0) if globals_ is None else globals_.sd
        scales = Scales(
            *jax.device_get((posterior.inputs, posterior.centre, sd, start.path, observed_factors(target, start)))
        )
    weights = {name: given[f"{prefix}_{name}"] for name in _weight_names(reading, encoder)}
    own |= encoder.initial_weights(scales, weights)
    own = {f"{prefix}_{name}": weight for name, weight in own.items()}
    if globals_ is not None:
        own[mark_name(prefix)] = constant(data.arguments.mark())
        own |= {support_name(prefix, site): constant(marks) for site, marks in data.support_marks.items()}
    own_params = {name: (value, {"constraint": constraint}) for name, (value, constraint) in own.items()}
    return own_params | {name: (fixed[name], options[name]) for name in options}
