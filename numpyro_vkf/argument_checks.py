"""Names the usual slips in a call, which would otherwise fail far from their cause."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from numpyro_vkf.runtime.eager import is_concrete


def require_params(params: Any) -> None:
    if not isinstance(params, Mapping):
        raise TypeError(
            f"`params` must be a dict, as `svi.run(...).params` is, but is a {type(params).__name__}. A method that "
            "draws takes a random key before `params`, and the others take none."
        )


def require_levels(levels: Any) -> None:
    if is_concrete(levels) and not all(0 <= x <= 1 for x in np.ravel(levels)):
        raise ValueError("After `params`, `quantiles` takes levels between 0 and 1, such as [0.025, 0.975].")


def require_model_args(model_args: Any) -> None:
    if not isinstance(model_args, tuple | list):
        raise TypeError(f"`model_args` must be a tuple, as in `model_args=(y,)`, but is a {type(model_args).__name__}.")


def require_integer(num_observed: Any) -> None:
    if not np.issubdtype(np.asarray(num_observed).dtype, np.integer):
        raise TypeError(f"num_observed must be an integer, the number of steps in the history, not {num_observed!r}.")


def count_draws(sample_shape: Any) -> int:
    if not isinstance(sample_shape, tuple | list):
        raise TypeError(f"`sample_shape` must be a tuple, as in `sample_shape=({sample_shape},)`.")
    return int(np.prod(sample_shape))
