"""What a diagnostic looks at: a fitted guide on one data set."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from numpyro_vkf.datasets import DataSet
from numpyro_vkf.errors import ModelError
from numpyro_vkf.guide import AutoVKF
from numpyro_vkf.inference.posterior import Posterior
from numpyro_vkf.inference.startup import find_rival
from numpyro_vkf.params import Params, global_sites, mark_name, posterior_from
from numpyro_vkf.reading.arguments import Arguments
from numpyro_vkf.reading.model import prior_centres

_MOST_NUMBERS = 2**29  # latent values in all the draws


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

    def missed_mode(self) -> str | None:
        """What to say of a mode of the globals that the guide misses, if a wider search finds one."""
        reading, (globals_, params, _) = self.data.reading, self.posterior.learned
        if globals_ is None or self.keeps_globals:
            return None
        centres = prior_centres(self.data.traced, global_sites(reading))
        if (point := find_rival(reading.chain, centres, params, globals_)) is None:
            return None
        values = reading.constrained(self.posterior.named(point))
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
) -> Subject:
    arguments, traced = guide.data_sets.identify(Arguments(tuple(model_args), dict(model_kwargs or {})))
    numbers = sum(x.size for x in traced.program.graph.output_shapes.unconstrained.values())
    if numbers * num_draws > _MOST_NUMBERS:
        raise ModelError(
            f"{num_draws:,} draws of {numbers:,} latent values are more than the {_MOST_NUMBERS:,} numbers that a "
            "diagnostic takes. Pass some of the series at a time, or ask for fewer draws."
        )
    data = guide.data_sets.data_set(arguments, traced)
    posterior = posterior_from(data, params, guide.encoder, guide.prefix)
    if not posterior.centre.size:
        return Subject(data, posterior, False)
    is_batch = posterior.chain.scale != 1
    if new_data is None:
        trained_on = guide.data_sets.training_arguments
        marks = [params[mark_name(guide.prefix)], *([] if trained_on is None else [trained_on.mark()])]
        new_data = is_batch or not any(np.array_equal(arguments.mark(), mark) for mark in marks)
    elif is_batch and not new_data:
        raise ModelError("A minibatch cannot judge the globals. Pass all the series, or leave `new_data` out.")
    return Subject(data, posterior, new_data)
