"""What a diagnostic looks at: a fitted guide on one data set."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.argument_checks import require_model_args
from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.data_hash import has_hash
from numpyro_vkf.frontend.parser import DataSet
from numpyro_vkf.guide import AutoVKF, with_params
from numpyro_vkf.posterior import Posterior
from numpyro_vkf.trained import Trained
from numpyro_vkf.variational.family import Variational
from numpyro_vkf.variational.params import Params

_MOST_KEPT, _MOST_DRAWN = 2**30, 2**33  # numbers in all the draws: for memory's sake, and for time's


class Fit(NamedTuple):
    posterior: Posterior
    keeps_globals: bool  # as on new data, where they keep their training posterior

    @property
    def data(self) -> DataSet:
        return self.posterior.data

    @property
    def q(self) -> Variational:
        return self.posterior.q

    @property
    def infers_globals(self) -> bool:
        return bool(self.q.centre.size) and not self.keeps_globals

    def approximation(self) -> Approximation:
        return self.posterior.approximation()


def find_fit(
    guide: AutoVKF,
    params: Params,
    model_args: tuple,
    model_kwargs: Mapping[str, Any] | None,
    new_data: bool | None,
    num_draws: int,
    keeps_draws: bool,
) -> Fit:
    """With `new_data` left out, the hash in `params` decides whether these are their training data."""
    trained = with_params(guide, params)
    require_model_args(model_args)
    traced = trained.trace(Arguments.of(model_args, model_kwargs))
    shapes, limit = traced.program.shapes, _MOST_KEPT if keeps_draws else _MOST_DRAWN
    kept = shapes.values, [shapes.values[name] for name in shapes.in_support]
    numbers = sum(x.size for x in jax.tree.leaves(kept if keeps_draws else shapes.unconstrained))
    if numbers * num_draws > limit:
        raise ModelError(
            f"{num_draws:,} draws of {numbers:,} numbers are over the limit of {limit:,}. Ask for fewer draws, or pass "
            "some of the series at a time. Those count as new data, on which the globals are taken as given."
        )
    posterior = trained.posterior(trained.parse(traced))
    if not posterior.q.centre.size:
        return Fit(replace(posterior, is_new_data=trained.answering(traced).is_new_data), False)
    is_new = _is_new(trained, posterior.data, new_data)
    return Fit(replace(posterior, is_new_data=is_new), is_new)


def _is_new(trained: Trained, data: DataSet, new_data: bool | None) -> bool:
    is_batch = data.ssm.scale != 1
    if is_batch and new_data is not None and not new_data:
        raise ModelError("A minibatch cannot judge the globals. Pass all the series, or leave `new_data` out.")
    if is_batch or new_data is not None:
        return is_batch or bool(new_data)
    trained_on = trained.names.trained_hash(trained.params)
    if trained_on is None:
        raise ModelError(
            "`params` do not say which data they were trained on: arithmetic on them has spoiled the entry "
            f"'{trained.names.data_hash}'. Pass `new_data=False` for the training data, or `new_data=True`."
        )
    return not has_hash(data.traced, trained_on)
