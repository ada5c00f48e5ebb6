"""Finds the global sites that are Gaussian, or nearly so, given the others: coefficients, means and effects."""

import math

from numpyro_vkf.frontend.cut_model import CutModel
from numpyro_vkf.frontend.linearity import is_linear
from numpyro_vkf.frontend.parsing import ParsedModel


def globals_to_integrate(parsed: ParsedModel) -> list[str]:
    """The linear sites, where the joint mode would be a poor start: if they are many, or some lie in a funnel."""
    traced, sites = parsed.cut_model.traced, parsed.metadata.sites
    sizes = {name: math.prod(shape) for name, shape in parsed.global_shapes.items()}
    # The largest first: of two sites that multiply each other, only one can be linear.
    candidates = sorted((name for name in sizes if not sites[name].is_positive), key=lambda name: -sizes[name])
    is_many = sum(map(sizes.__getitem__, candidates)) ** 2 > math.prod(parsed.ssm.grid)
    has_regimes = parsed.ssm.hmm is not None and parsed.ssm.hmm.sites
    if has_regimes or not candidates or not (is_many or sizes[candidates[0]] > 1):
        return []

    model = CutModel(traced, list(parsed.cut_model.carries.values()))
    states, local = list(model.carries), [name for name in model.latents if name not in sizes]

    def is_linear_beside(site: str, others: list[str]) -> bool:
        return is_linear(site, [*others, *local, *states], model, traced.families([site, *others, *local]), states)

    linear: list[str] = []
    for name in candidates:
        linear += [name] * is_linear_beside(name, linear)
    rest = [name for name in sizes if name not in linear]
    priors = traced.families(rest)

    def is_in_funnel(site: str) -> bool:
        """Whether another global sets its prior's scale, as when it is centred, or multiplies it, as when it is not."""
        return (site in priors and any(priors[site].is_scale)) or not is_linear_beside(site, rest)

    is_many = sum(map(sizes.__getitem__, linear)) ** 2 > math.prod(parsed.ssm.grid)
    return linear if rest and (is_many or any(is_in_funnel(name) for name in linear if sizes[name] > 1)) else []
