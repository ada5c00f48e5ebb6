"""Refuses observations that NumPyro would silently broadcast, or fill out with its own draws."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from numpyro_vkf.densities import unwrap
from numpyro_vkf.errors import ModelError

PARTLY_OBSERVED = (
    "A mask covers whole vectors only. Observe the numbers one by one, with the mask inside `to_event`: "
    "`dist.Normal(mean, scale).mask(seen).to_event(1)`. If their noise is correlated, sample its shared part as a "
    "latent site, and add that to `mean`."
)


class ShortObservationsError(ModelError):
    """A site in a scan is conditioned on fewer values than there are steps."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(
            f"Site '{name}' is conditioned on {len(value)} values, fewer than its scan has steps, so NumPyro would "
            "treat its own draws as data. Scan over the observed steps only, or pad the data and mask the padding. "
            "`Predictive` can forecast this way from the training data alone."
        )
        self.name, self.value = name, value


def check_shapes(msg: dict, value: Array) -> None:
    """Refuses a column for a vector of distributions, and a mask on the numbers of one multivariate draw."""
    name, fn = msg["name"], msg["fn"]
    if "_control_flow_done" not in msg and value.size > 1 and not fn.event_dim and value.shape == (*fn.batch_shape, 1):
        raise ModelError(
            f"The data for site '{name}' are a column, {value.shape}, but its distribution has shape "
            f"{fn.batch_shape}, so every observation would be paired with every step. Pass `y[..., 0]`."
        )
    is_repeated = value.ndim < 2 or value.shape[-2] == 1
    has_vector_as_batch = fn.event_dim == 1 and is_repeated and fn.batch_shape[-1:] == fn.event_shape != (1,)
    if has_vector_as_batch and fn.event_shape[0] in jnp.shape(unwrap(fn)[1])[-2:]:
        raise ModelError(f"Site '{name}' has a mask with an entry for each number of one vector. {PARTLY_OBSERVED}")


def with_length_check(data: Any, length: int) -> Any:
    """`data`, as a function of the site that refuses a series shorter than the scan."""
    if not isinstance(data, dict):
        return data

    def lookup(site: dict) -> Array | None:
        if data.get(site["name"]) is None:
            return None
        value = jnp.asarray(data[site["name"]])
        if value.ndim > len(site["fn"].shape(site["kwargs"]["sample_shape"])) and len(value) < length:
            raise ShortObservationsError(site["name"], data[site["name"]])
        return value

    return lookup
