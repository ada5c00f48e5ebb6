"""How what a guide learns is named in SVI's `params`, and the checks that they suit a model and its data."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.errors import InferenceError, ModelError
from numpyro_vkf.frontend.future import observed_cells
from numpyro_vkf.frontend.parser import DataSet
from numpyro_vkf.frontend.parsing import ParsedModel
from numpyro_vkf.runtime.eager import eagerly, is_concrete
from numpyro_vkf.variational.encoders.base import Encoder, Observed
from numpyro_vkf.variational.family import Learned, Variational
from numpyro_vkf.variational.flow import GlobalPosterior

Params = Mapping[str, Any]


@dataclass(frozen=True)
class ParamNames:
    """The names of one guide's params. Besides what is learned, they hold constants that say what was trained."""

    encoder: Encoder
    prefix: str

    @property
    def data_hash(self) -> str:
        return f"{self.prefix}_data_mark"

    @property
    def variance(self) -> str:
        """Of the constant that says how a training step resamples its paths."""
        return f"{self.prefix}_weight_variance"

    @property
    def optional(self) -> list[str]:
        """The constants that params may lack. Each then counts as a plain zero."""
        return [self.data_hash, self.variance, self.flow["funnel"]]

    def support(self, site: str) -> str:
        """Of the constant that holds what a global site is when its unconstrained value is 0.5."""
        return f"{self.prefix}_support_of_{site}"

    @property
    def flow(self) -> dict[str, str]:
        """By field of `GlobalPosterior`."""
        return {field: f"{self.prefix}_{field}" for field in GlobalPosterior._fields}

    def globals_(self, params: Params) -> GlobalPosterior | None:
        """None unless `params` hold one. A funnel that is a plain zero, or left out, is no funnel."""
        flow = GlobalPosterior._make(map(params.get, self.flow.values()))
        if any(part is None for part in flow[:-1]):
            return None
        return flow._replace(funnel=None) if jnp.isscalar(flow.funnel) else flow

    def weights(self, parsed: ParsedModel) -> dict[str, str]:
        """By the encoder's own name."""
        names = self.encoder.weight_names(has_nonlinear_params=bool(parsed.linearity.nonlinear_params))
        return {name: f"{self.prefix}_{name}" for name in names}

    def required(self, parsed: ParsedModel) -> list[str]:
        for_globals = [*self.flow.values(), *map(self.support, parsed.global_shapes)] if parsed.global_shapes else []
        return [*for_globals, *self.weights(parsed).values(), self.variance, *parsed.metadata.named("param")]

    def trained_globals(self, params: Params) -> tuple[str, ...]:
        stem = self.support("")
        return tuple(sorted(n.removeprefix(stem) for n, x in params.items() if n.startswith(stem) and x is not None))

    def trained_hash(self, params: Params) -> np.ndarray | None:
        """None where the params do not say: they hold none, or arithmetic on all of them has spoiled it."""
        if (found := params.get(self.data_hash)) is None or not is_concrete(found):
            return None
        return found if (found := np.asarray(found)).any() and not (found % 1).any() else None

    def learned(self, parsed: ParsedModel, params: Params) -> Learned:
        return Learned(
            self.globals_(params) if parsed.global_shapes else None,
            {name: params[name] for name in parsed.metadata.named("param")},
            {own: params[name] for own, name in self.weights(parsed).items()},
        )

    def params(self, parsed: ParsedModel, learned: Learned) -> dict[str, Any]:
        """The inverse of `learned`."""
        flow = {name: x for name, x in zip(self.flow.values(), learned.globals_ or ()) if x is not None}
        return flow | learned.model_params | {name: learned.encoder[own] for own, name in self.weights(parsed).items()}


def support_marks(data: DataSet) -> dict[str, np.ndarray]:
    """What each global site is when its unconstrained value is 0.5."""
    halves = {name: np.full(shape, 0.5) for name, shape in data.parsed.global_shapes.items()}
    with eagerly(data.ssm):
        return data.constrained(halves) if halves else {}


def from_params(data: DataSet, params: Params, names: ParamNames, components: Any = None) -> Variational:
    """q for these data. Raises unless `params` suit them. `components` are as in `variational`."""
    require_suitable(params, names, names.required(data.parsed), data.parsed.roles)
    learned = names.learned(data.parsed, params)
    if jnp.result_type(float) == np.float64:  # they may have been trained in float32
        learned = jax.tree.map(lambda x: x.astype(float) if jnp.result_type(x) == np.float32 else x, learned)
    return variational(data, learned, names.encoder, components)


def variational(data: DataSet, learned: Learned, encoder: Encoder, components: Any = None) -> Variational:
    """`components` are those that the observations depend on, where these data are too few to show them."""
    ssm, shapes = data.ssm, data.parsed.global_shapes
    size, trained = sum(map(math.prod, shapes.values())), 0 if learned.globals_ is None else len(learned.globals_.loc)
    if size != trained:
        raise ModelError(
            f"The global sites of these data, {shapes}, hold {size} numbers, but `params` were trained with {trained}. "
            "Globals keep their training posterior, so their shapes cannot change. Sample what belongs to one series "
            "inside the series' plate, or train on these data."
        )
    with eagerly((ssm, data.traced.arguments)):
        inputs, observed = encoder.inputs(ssm, data.traced.arguments), None
        if inputs is not None:
            components = data.parsed.observed_components() if components is None else components
            observed = Observed(observed_cells(ssm, data.initial_globals), components)
    return Variational(ssm, learned, inputs, observed, encoder, tuple(shapes.items()))


def require_finite(params: Params) -> None:
    if is_concrete(params) and not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        raise InferenceError(
            "`params` hold NaN: training diverged. Lower the learning rate, or pass `stable_update=True`."
        )


def require_suitable(params: Params, names: ParamNames, required: Collection[str], latent: Collection[str]) -> None:
    """Raises unless `params` are for a model that has these `latent` sites, and has the `required` params."""
    for site in names.trained_globals(params):
        if site not in latent:
            raise ModelError(
                f"`params` were trained with the global site '{site}', which the model does not sample with these "
                "arguments. Pass the options that they were trained with, in every call; or train a new guide."
            )
    if params.get(names.flow["loc"]) is not None and names.flow["loc"] not in required:
        raise ModelError(
            "`params` were trained with global sites, and the model has none with these arguments. Pass the options "
            "that they were trained with, in every call; or train a new guide."
        )
    if missing := [name for name in required if params.get(name) is None and name not in names.optional]:
        raise ModelError(
            f"`params` lack {missing}. Pass the `params` that SVI returned for a guide with the same model, encoder "
            "and prefix, and give the model the options that it was trained with."
        )
    require_finite(params)


def require_same_supports(data: DataSet, params: Params, names: ParamNames) -> None:
    """Globals are learned in unconstrained space, so they keep their meaning only if their supports stay put."""
    trained_on = {site: params[names.support(site)] for site in data.parsed.global_shapes}
    for site, new in support_marks(data).items() if is_concrete((data.ssm, trained_on)) else ():
        if np.shape(new) == np.shape(trained_on[site]) and not np.allclose(new, trained_on[site], rtol=1e-5, atol=0):
            raise ModelError(
                f"The support of global site '{site}' depends on the data, so its training posterior does not carry "
                "over to these. Give its prior fixed bounds, or train a new guide on these data."
            )
