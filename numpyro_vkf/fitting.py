"""`fit`: from a model and its data to draws that can be trusted, with no decision left to the user."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer.svi import SVIState

from numpyro_vkf.argument_checks import require_model_args, require_params
from numpyro_vkf.diagnostics.checking import judge
from numpyro_vkf.diagnostics.fit import Fit, find_fit
from numpyro_vkf.diagnostics.importance import Latents
from numpyro_vkf.diagnostics.labels import find_labels
from numpyro_vkf.diagnostics.mcmc import run_chains
from numpyro_vkf.diagnostics.report import Report
from numpyro_vkf.diagnostics.tails import has_long_tail
from numpyro_vkf.diagnostics.trees import Groups, build_tree, describer
from numpyro_vkf.diagnostics.weights import weigh
from numpyro_vkf.errors import InferenceError
from numpyro_vkf.frontend.parser import DataSet
from numpyro_vkf.guide import AutoVKF, with_params
from numpyro_vkf.runtime.progress import working
from numpyro_vkf.training import Start, Trainer, is_worth_storing, train_parsed
from numpyro_vkf.variational.matching import matched_to
from numpyro_vkf.variational.params import Params
from numpyro_vkf.variational.sampling import count_nans, require_numbers
from numpyro_vkf.variational.whitening import whitening_from

_CHECKED_DRAWS = 1000
_CHAINS, _SHORTEST_CHAIN = 4, 500
_MOST_ROWS = 8  # of one site, in the summary


@dataclass(frozen=True, repr=False)
class FitResult:
    """What `fit` returns. It prints as a summary of the globals, the verdict, and how the draws were made.

    Attributes:
        draws: By latent or deterministic site: (num_draws, *site's shape).
        guide, params: For `filter`, `forecast`, new series, `save`, and `fit(..., init_params=params)`.
        report: What `check` found. After MCMC its verdict is on the chains' draws, and no longer on the weights.
        losses: The negative ELBO at each training step.
        method: "guide" for the guide's own independent draws, or "MCMC".

    Example::

        result = fit(model, key, model_args=(x, y))
        print(result)
        result.draws["z"].mean(0), result.guide.filter(result.params, x_new, y_new)
    """

    draws: dict[str, Any]
    guide: AutoVKF
    params: dict[str, Any]
    report: Report
    losses: np.ndarray
    method: str
    _fit: Fit = field(compare=False)
    _groups: Groups = field(compare=False)  # (chain, draw, ...)
    _attrs: dict[str, Any] = field(compare=False)

    def to_arviz(
        self, *, coords: Mapping[str, Any] | None = None, dims: Mapping[str, Sequence[str]] | None = None
    ) -> Any:
        """The draws in the groups that `numpyro_vkf.to_arviz` gives: one chain from the guide, or four from MCMC.

        Example::

            arviz.summary(result.to_arviz(coords={"time": dates}), var_names=["Q", "R"])
        """
        labels = find_labels(self._fit.data.parsed, dims or {}, coords or {})
        return build_tree(self._fit, self._groups, {}, labels, self._attrs)

    def __repr__(self) -> str:
        import pandas

        rows, left_out = {}, 0
        for name in (name for name, role in self._fit.data.parsed.roles.items() if role == "global"):
            draws = np.asarray(self.draws[name], float)
            left_out += max(0, draws[0].size - _MOST_ROWS)
            for index in list(np.ndindex(draws.shape[1:]))[:_MOST_ROWS]:
                x = draws[:, *index]
                rows[f"{name}{list(index) or ''}"] = x.mean(), x.std(), *np.quantile(x, [0.05, 0.5, 0.95])
        table = pandas.DataFrame.from_dict(rows, orient="index", columns=["mean", "sd", "5%", "50%", "95%"])
        summary = table.to_string(float_format="{:.4g}".format) if rows else "The model has no global sites."
        made = f"{len(next(iter(self.draws.values()))):,} draws: {self._attrs['draws']}."
        trained = f"The guide was trained for {len(self.losses):,} steps."
        return "\n\n".join(
            [summary + f"\n... and {left_out} more" * bool(left_out), f"{self.report}", f"{made} {trained}"]
        )


def _stages(guide: AutoVKF, trainer: Trainer, state: SVIState, data: DataSet) -> Iterator[tuple[dict, np.ndarray]]:
    """The params after each stage of training, and its losses. Where it can, it takes the step that fits share."""
    prototype, metadata, params = guide.prototype, data.traced.metadata, trainer.svi.get_params(state)
    if prototype is None or metadata.named("param") or metadata.subsampled or prototype.digest != data.traced.digest:
        return ((dict(trainer.svi.get_params(state)), losses) for state, losses in trainer.stages(state))
    whitenings = {name: whitening_from(x) for name, x in trainer.svi.optim.get_params(state.optim_state).items()}
    start = Start(data, with_params(guide, params).names, params, whitenings, prototype.approximation, prototype.stored)
    return train_parsed(start, state.rng_key)


def _refined(fit: Fit, key: Array, count: int) -> tuple[Groups, np.ndarray, dict[str, Any]]:
    """MCMC draws, their unconstrained globals (draws, p), and how well the chains mixed."""
    describe, each = describer(fit), -(-count // _CHAINS)

    def keep(latents: Latents, key: Array) -> tuple[Groups, Array]:
        return describe(latents, key), latents.vector

    length = max(each, _SHORTEST_CHAIN)
    (groups, vectors), mixing = run_chains(fit, fit.approximation(), key, _CHAINS, length, keep)
    if each < length:
        groups = jax.tree.map(lambda x: x[:, np.arange(each) * (length // each)], groups)
    attrs = {"largest_r_hat": mixing.r_hat, "fewest_effective_draws": mixing.effective_draws}
    return groups, vectors.reshape(_CHAINS * length, -1), attrs


def fit(
    model: Callable,
    rng_key: Array,
    /,
    *,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
    num_draws: int = 2000,
    init_params: Params | None = None,
    progress_bar: bool = True,
) -> FitResult:
    """Train a guide until its loss has converged, check it, and return draws that are close to exact, or raise.

    Training is NumPyro's `SVI` with `Trace_ELBO` and Adam, at a rate that decays. The guide's own draws are returned
    only if their importance weights are nearly even, and no scale has a long tail. Otherwise the draws come from MCMC,
    as `refine` makes them, and the globals in `params` are moved onto those. An `InferenceError` says if a search
    finds a mode that the guide misses, or if the chains do not mix.

    Args:
        model: A NumPyro model, or an `AutoVKF` for one if you want to set its options.
        init_params: The `params` of an earlier fit to go on from, on the same data or on longer ones.
        progress_bar: Whether to show the stage and the time that has passed.

    Example::

        result = fit(model, key, model_args=(x, y))
        print(result)
        result.draws["z"]  # (2000, time, ...)
    """
    guide, kwargs = model if isinstance(model, AutoVKF) else AutoVKF(model), dict(model_kwargs or {})
    require_model_args(model_args)
    require_params(init_params or {})
    if num_draws < 1:
        raise ValueError(f"num_draws must be 1 or more, not {num_draws}.")
    training_key, check_key, draw_key = jax.random.split(rng_key, 3)
    trainer = Trainer(guide.model, guide, args=tuple(model_args), kwargs=kwargs)

    def fit_of(params: Params) -> Fit:
        found = find_fit(guide, params, model_args, kwargs, False, max(num_draws, _CHAINS * _SHORTEST_CHAIN), True)
        return found._replace(posterior=replace(found.posterior, may_store=is_worth_storing(found.q.ssm)))

    with working("reading the model, and finding where to start", at_once=True, is_shown=progress_bar) as status:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*discrete latent")  # the guide draws regimes exactly
            state = trainer.svi.init(training_key, *model_args, init_params=init_params, **kwargs)
        found = fit_of(trainer.svi.get_params(state))  # refuses what is too large before any time is spent on it
        status.show("compiling the training step")
        losses = []
        for params, stage in _stages(guide, trainer, state, found.data):  # noqa: B007
            losses.append(stage)
            status.show(f"training, step {sum(map(len, losses)):,}, loss {np.median(stage):.2f}")

        status.show("checking the fit")
        report, is_tight, about_the_model = judge(found := fit_of(params), check_key, _CHECKED_DRAWS)
        if not (report.search_converged and report.starts_agreed and report.series is not None):
            raise InferenceError(report.problems[0])
        if is_tight := is_tight and not has_long_tail(found):
            status.show("drawing")
            groups = jax.tree.map(lambda x: x[None], weigh(found, draw_key, num_draws, describer(found))[1])
            attrs: dict[str, Any] = {"draws": "independent, from the guide, whose weights are nearly even"}
        else:
            status.show("refining the draws by MCMC")
            groups, vectors, attrs = _refined(found, draw_key, num_draws)
            attrs["draws"] = f"MCMC in {_CHAINS} chains, as the guide's own could not be vouched for"
            mixed = (
                f"R-hat {attrs['largest_r_hat']:.3f}, {attrs['fewest_effective_draws']:.0f} effective draws at worst"
            )
            rows = [(what, text, is_fine or what.startswith("Weights")) for what, text, is_fine in report.rows]
            report = replace(report, problems=about_the_model, rows=[*rows, ("MCMC", mixed, True)])
            if (flow := found.q.learned.globals_) is not None:
                learned = found.q.learned._replace(globals_=matched_to(flow, vectors))
                params |= with_params(guide, params).names.params(found.data.parsed, learned)

    draws = {name: x.reshape(-1, *x.shape[2:])[:num_draws] for name, x in groups["posterior"].items()}
    require_numbers(count_nans({name: draws[name] for name in found.data.parsed.roles}))
    method = "guide" if is_tight else "MCMC"
    return FitResult(draws, guide, params, report, np.concatenate(losses), method, found, groups, attrs)
