"""What a diagnostic looks at: a fitted guide on one data set."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vkf.datasets import DataSet
from numpyro_vkf.errors import ModelError
from numpyro_vkf.guide import AutoVKF
from numpyro_vkf.inference.posterior import Posterior
from numpyro_vkf.inference.start import Start
from numpyro_vkf.inference.startup import find_rival
from numpyro_vkf.params import Params, global_sites, mark_name, posterior_from
from numpyro_vkf.reading.arguments import Arguments
from numpyro_vkf.reading.model import prior_centres
from numpyro_vkf.slips import require_model_args, require_params

_MOST_KEPT, _MOST_DRAWN = 2**30, 2**33  # numbers in all the draws: for memory's sake, and for time's


class Subject(NamedTuple):
    data: DataSet
    posterior: Posterior
    keeps_globals: bool  # as on new data, where they keep their training posterior

    @property
    def infers_globals(self) -> bool:
        return bool(self.posterior.centre.size) and not self.keeps_globals

    @property
    def global_labels(self) -> list[str]:
        """One for each unconstrained coordinate."""
        sizes = {name: math.prod(shape) for name, shape in sorted(self.posterior.global_shapes)}
        return [f"'{name}'" + f"[{i}]" * (size > 1) for name, size in sizes.items() for i in range(size)]

    def checked_start(self) -> Start:
        return self.data.checked_start(self.posterior)

    def missed_mode(self) -> str | None:
        """What to say of a mode of the globals that the guide misses, if a wider search finds one."""
        reading, (globals_, params, _) = self.data.reading, self.posterior.learned
        if globals_ is None or self.keeps_globals:
            return None
        centres = prior_centres(self.data.traced, global_sites(reading))
        if (point := find_rival(reading.chain, centres, params, globals_)) is None:
            return None
        values = reading.constrained(self.posterior.named(jnp.asarray(point)))
        found = ", ".join(f"{name}={np.array2string(np.asarray(values[name]), precision=4)}" for name in centres)
        return (
            f"The globals have another mode, with about as much weight or more, at {found}. Start a new guide there "
            "with `init_loc_fn=init_to_value(values=...)`, or rule it out with tighter priors. If both modes matter, "
            "use NUTS with several chains."
        )


def find_subject(
    guide: AutoVKF,
    params: Params,
    model_args: tuple,
    model_kwargs: Mapping[str, Any] | None,
    new_data: bool | None,
    num_draws: int,
    keeps_draws: bool,
) -> Subject:
    require_params(params)
    require_model_args(model_args)
    mark = params.get(mark_name(guide.prefix))
    arguments, traced = guide.data_sets.identify(Arguments(tuple(model_args), dict(model_kwargs or {})), mark=mark)
    shapes, limit = traced.program.graph.output_shapes, _MOST_KEPT if keeps_draws else _MOST_DRAWN
    counted = (
        (shapes.values, [shapes.values[name] for name in shapes.in_support]) if keeps_draws else shapes.unconstrained
    )
    if (numbers := sum(x.size for x in jax.tree.leaves(counted))) * num_draws > limit:
        raise ModelError(
            f"{num_draws:,} draws of {numbers:,} numbers are over the limit of {limit:,}. Ask for fewer draws, or pass "
            "some of the series at a time. Those count as new data, on which the globals are taken as given."
        )
    data = guide.data_sets.data_set(arguments, traced)
    posterior = posterior_from(data, params, guide.encoder, guide.prefix)
    if not posterior.centre.size:
        return Subject(data, posterior, False)
    is_batch = posterior.chain.scale != 1
    if new_data is None:
        mark, own = np.asarray(mark), guide.data_sets.training_mark
        if own is not None and (mark % 1).any():  # arithmetic on all the params has spoiled it
            mark = own
        new_data = is_batch or not np.array_equal(arguments.mark(), mark)
    elif is_batch and not new_data:
        raise ModelError("A minibatch cannot judge the globals. Pass all the series, or leave `new_data` out.")
    return Subject(data, posterior, new_data)
