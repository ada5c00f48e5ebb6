"""`refine`: exact draws, by MCMC in the guide's coordinates."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array

from numpyro_vkf.diagnostics.fit import find_fit
from numpyro_vkf.diagnostics.labels import find_labels
from numpyro_vkf.diagnostics.mcmc import run_chains
from numpyro_vkf.diagnostics.modes import wrong_modes
from numpyro_vkf.diagnostics.trees import build_tree, describer
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.guide import AutoVKF
from numpyro_vkf.runtime.progress import working
from numpyro_vkf.variational.params import Params


@working("refining the draws by MCMC")
def refine(
    guide: AutoVKF,
    rng_key: Array,
    params: Params,
    /,
    *,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
    num_draws: int = 1000,
    num_chains: int = 4,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    new_data: bool | None = None,
) -> Any:
    """Asymptotically exact draws: `num_draws` in each chain, laid out as by `to_arviz`, with real R-hat and ESS.

    The chains run on, and are thinned, until they have mixed. An `InferenceError` says if they do not, or if a search
    finds a mode that they would miss. The model's own params stay where training left them.

    On new data the globals keep their training posterior, and each draw of them is followed by sweeps of the rest,
    until a series has under a 1% chance of not having moved. That is nearly exact given them. `new_data=False` instead
    gives the model's whole posterior for these data alone.

    Example::

        tree = refine(guide, key, params, model_args=(x, y))  # tree["posterior"]["z"] is (4, 1000, time, ...)
        arviz.summary(tree, var_names=["Q", "R"])
    """
    if num_chains < 4 or num_draws < 100:
        raise ValueError(f"To tell that they mix takes 4 chains of 100 draws or more, not {num_chains} of {num_draws}.")
    fit = find_fit(guide, params, model_args, model_kwargs, new_data, num_chains * num_draws, keeps_draws=True)
    labels = find_labels(fit.data.parsed, dims or {}, coords or {})
    approximation = fit.approximation()
    if problems := wrong_modes(fit, approximation, rng_key):
        raise InferenceError(" ".join(problems))
    groups, mixing = run_chains(fit, approximation, rng_key, num_chains, num_draws, describer(fit))
    attrs = {
        "draws": "MCMC" + ", given globals from their training posterior" * fit.keeps_globals,
        "largest_r_hat": mixing.r_hat,
        "fewest_effective_draws": mixing.effective_draws,
    }
    return build_tree(fit, groups, {}, labels, attrs)
