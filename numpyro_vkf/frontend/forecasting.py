"""Splits a forecast's data into the history, which is inferred, and the later steps, which the model draws."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from jax import Array
from jax.experimental import checkify

from numpyro_vkf.errors import ModelError
from numpyro_vkf.frontend.arguments import MODEL_COMPLAINTS, Arguments, Features
from numpyro_vkf.frontend.audit import check_data
from numpyro_vkf.frontend.feedback import Holder, fed_back, find_holders, with_plausible_placeholders
from numpyro_vkf.frontend.future import with_future
from numpyro_vkf.frontend.horizon import Horizon, find_horizon
from numpyro_vkf.frontend.in_order import check_forecast, check_inferred_future
from numpyro_vkf.frontend.parser import DataSet, Parser
from numpyro_vkf.frontend.parsing import Hints
from numpyro_vkf.frontend.perturbation import nudged
from numpyro_vkf.frontend.placeholders import check_placeholders, count_lead_in
from numpyro_vkf.frontend.tracing import TracedModel
from numpyro_vkf.outputs import Globals
from numpyro_vkf.program.program import Program
from numpyro_vkf.runtime.compiling import jit_once
from numpyro_vkf.ssm import StateSpaceModel

Split = tuple[DataSet, dict[str, tuple]]  # the history, and the index of each site's later elements


def split(
    parser: Parser,
    parse: Callable[[TracedModel], DataSet],
    hints: Hints,
    arguments: Arguments,
    num_observed: int,
    features: Features,
) -> Split:
    """The later observations in `arguments` are placeholders. Where the model reads those, it is fed its own draws."""

    def trace(arguments: Arguments) -> TracedModel:
        return parser.trace(arguments, has_placeholders=True)

    traced = trace(arguments)
    try:
        return _split(trace, parse(traced), num_observed, features, {})
    except ModelError:
        with suppress(*MODEL_COMPLAINTS):
            horizon, inputs = _horizon(parser.structure(traced, hints), num_observed)
            if holders := find_holders(traced, horizon, inputs):
                data = parse(trace(with_plausible_placeholders(arguments, holders, horizon)))
                return _split(trace, data, num_observed, features, holders)
        raise


def _horizon(data: DataSet, num_observed: int) -> tuple[Horizon, dict[str, Any]]:
    """Also returns typical inputs for the model's program."""
    check_forecast(data.parsed, num_observed)
    inputs = _typical_inputs(data.ssm, data.initial_globals)
    lead_in = count_lead_in(data.traced, data.parsed, inputs)
    return find_horizon(data.parsed, num_observed, lead_in), inputs


def _split(
    trace: Callable[[Arguments], TracedModel],
    data: DataSet,
    num_observed: int,
    features: Features,
    holders: Mapping[str, Holder],
) -> Split:
    traced, parsed, ssm = data.traced, data.parsed, data.ssm
    horizon, inputs = _horizon(data, num_observed)
    check_data(traced, data.initial_inputs, horizon.observed)
    if message := _index_errors(ssm.program, inputs).get():  # JAX repeats the last entry of an array instead
        raise ModelError(
            f"The model reads past the end of an array ({message.strip()}) Give each covariate an entry for every "
            "step of the history and of the forecast."
        )
    live: Any = horizon.live if ssm.live is None else horizon.live & ssm.live
    if ssm.has_priors_as_densities:
        check_inferred_future(parsed, live)

    def continued(varied: TracedModel) -> tuple[StateSpaceModel, Any]:
        run = fed_back(varied, holders, horizon) if holders else None
        whole = with_future(varied, ssm, live, horizon.observed, run).counting(horizon.counted)
        return whole, features(ssm, varied.arguments)

    whole = continued(traced)
    tainted = check_placeholders(traced, whole, lambda varied: continued(trace(varied)), inputs, horizon)
    kept = (horizon.observed.keys() | set(ssm.reported)) - tainted
    history = DataSet(traced, parsed._replace(ssm=whole[0]), data.key and (data.key, num_observed))
    return history, {name: index for name, index in horizon.later.items() if name in kept}


@jit_once
def _typical_inputs(ssm: StateSpaceModel, initial: Globals) -> dict[str, Any]:
    globals_ = nudged(initial, 1e-3)
    return ssm.inputs(globals_, ssm.prior_path(globals_))


@jit_once
def _index_errors(program: Program, inputs: dict[str, Array]) -> checkify.Error:
    return checkify.checkify(lambda: program.run(inputs, lambda out: out.densities), checkify.index_checks)()[0]
