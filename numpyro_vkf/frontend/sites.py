"""Runs a NumPyro model as a pure function of its latent values. The only module that handles scan's message."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from numpyro_vkf.densities import (
    factor_density,
    is_given_as_a_density,
    latent_density,
    log_density,
    observed_density,
    unwrap,
    with_numbers_as_data,
)
from numpyro_vkf.errors import ModelError
from numpyro_vkf.families import constraint_kind
from numpyro_vkf.frontend.centres import centre_of, finite_values
from numpyro_vkf.frontend.limits import MAX_DENSE, too_long_a_loop
from numpyro_vkf.frontend.metadata import INDICES, Site, SiteMetadata
from numpyro_vkf.frontend.observations import check_shapes, with_length_check
from numpyro_vkf.frontend.splicing import site_key, splice_latent, splice_observed, without_placeholders
from numpyro_vkf.frontend.walks import find_walk
from numpyro_vkf.outputs import AHEAD, KEY, Outputs
from numpyro_vkf.runtime.eager import is_concrete

HANDLER_LOCK = threading.RLock()  # NumPyro has one stack of handlers for all threads, so they run models in turn
_MOST_PRIORS_AS_DATA = 32  # each of their numbers is one more array to pass, and a Python loop has hundreds


@contextmanager
def _without_validation() -> Iterator[None]:
    """NumPyro's own cannot say which site is at fault, so `audit` stands in for it."""
    was_validating = dist.Distribution._validate_args
    dist.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        dist.Distribution.set_default_validate_args(was_validating)


def is_under_renyi_elbo() -> bool:
    """No message tells a guide its loss. `RenyiELBO` alone gives the plates a seed that is hidden from the sites."""
    seeds = [handler for handler in numpyro.primitives._PYRO_STACK if isinstance(handler, numpyro.handlers.seed)]
    return any("sample" in seed.hide_types for seed in seeds)


def run_model(
    model: Callable[[], Any],
    given: Mapping[str, Any],
    metadata: SiteMetadata,
    init_loc_fn: Callable | None = None,
    on_sample: Callable[[dict], None] = lambda _: None,
) -> Outputs:
    """Run `model` with the unconstrained latent values in `given`, and the others at their priors' centres.

    `on_sample` sees the message of each sample site, with a scan's steps stacked.
    """
    with HANDLER_LOCK, _without_validation(), (feed := _Feed(given, metadata, init_loc_fn, on_sample)):
        try:
            model()
        except ValueError as error:
            if "masked arrays" not in str(error):
                raise
            raise ModelError(
                "The model hands a NumPy masked array to JAX, which has no such type. Pass `y.filled(np.nan)`, and "
                "mark the gaps in the model: `numpyro.sample(name, distribution.mask(jnp.isfinite(y)), obs=y)`."
            ) from error
    return feed.outputs


class _Fed(NamedTuple):
    unconstrained: Array
    log_jacobian: Array


def _is_cond(msg: dict) -> bool:
    return len(msg["args"]) == 4


def _watch_cond(msg: dict, names: set[str]) -> None:
    """Has the sites in its branches added to `names`, and a latent one refused."""

    def watch(site: dict) -> None:
        names.add(site.get("name", ""))
        if site["type"] == "sample" and site["value"] is None:
            raise ModelError(
                f"Latent site '{site['name']}' is inside NumPyro's `cond`, which hides the guide's value from the rest "
                "of the model. Sample it outside, and choose between its parameters with `jnp.where`."
            )

    msg["kwargs"]["substitute_stack"].append(("substitute", watch))


class _Body(Messenger):
    """Refuses what cannot stand in a scan's body, and shows the rest to the feed, which scan hides it from."""

    def __init__(self, fill_plate: Callable[[dict], None], after_sample: Callable[[dict], None]) -> None:
        super().__init__()
        self.fill_plate, self.after_sample = fill_plate, after_sample

    def postprocess_message(self, msg: dict) -> None:
        if msg["type"] == "sample":
            self.after_sample(msg)

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "plate":
            self.fill_plate(msg)
        elif msg["type"] == "param":
            raise ModelError(
                f"Param '{msg['name']}' is inside a scan, where NumPyro cannot train it. Declare it before."
            )
        elif msg["type"] == "control_flow" and _is_cond(msg):
            _watch_cond(msg, set())
        elif msg["type"] == "control_flow":
            raise ModelError(
                "The model nests a scan in a scan's body. Use one scan over time, with a plate or "
                "`.to_event(1)` for the inner sites, or `jax.lax.scan` for an inner loop that samples nothing."
            )


class _Feed(Messenger):
    def __init__(
        self, given: Mapping[str, Any], metadata: SiteMetadata, init_loc_fn: Callable | None, on_sample: Callable
    ) -> None:
        super().__init__()
        self.given, self.metadata, self.init_loc_fn, self.on_sample = given, metadata, init_loc_fn, on_sample
        self.outputs = Outputs({}, {}, {}, {}, {}, {}, {})
        self.ahead: Mapping[str, Array] = given.get(AHEAD, {})
        self.fed: dict[str, _Fed | None] = {}  # None for a predicted site
        self.scanned: set[str] = set()
        self.branched: set[str] = set()  # the sites in a `cond` that is in no scan
        self.values: dict[str, range] = {}  # of the discrete sites, read before a scan has stacked their bounds
        self.scans = 0

    def __enter__(self) -> "_Feed":
        super().__enter__()
        return self

    def process_message(self, msg: dict) -> None:
        msg["stop"] = True
        if msg.get("name") in self.branched:  # it comes as a scan's sites do, but with no time axis
            msg.pop("_control_flow_done", None)
        if msg["type"] == "control_flow" and _is_cond(msg):
            _watch_cond(msg, self.branched)
        elif msg["type"] == "control_flow":
            self._rewrite_scan(msg)
        elif msg["type"] == "plate":
            self._fill_plate(msg)
        elif msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)
        elif msg["type"] == "param" and msg["name"] in self.given:
            msg["value"] = self.given[msg["name"]]
        elif msg["type"] == "sample" and msg["value"] is None:
            name = msg["name"]
            if len(self.fed) > MAX_DENSE + 100:  # before any more time goes into tracing it; the rest may be globals
                raise too_long_a_loop(name)
            if len(self.fed) < _MOST_PRIORS_AS_DATA:
                msg["fn"] = with_numbers_as_data(msg["fn"])
            if name not in self.given and self.init_loc_fn and not msg["fn"].support.is_discrete:
                start = self.init_loc_fn({**msg, "kwargs": {**msg["kwargs"], "rng_key": jax.random.key(0)}})
                self.given = {**self.given, name: biject_to(msg["fn"].support).inv(jnp.asarray(start, float))}
            msg["value"], self.fed[name] = self._latent_value(msg, self.given.get(name), self.ahead.get(name))

    def _fill_plate(self, msg: dict) -> None:
        size, subsample_size = msg["args"]
        indices = self.given.get(INDICES, self.metadata.indices).get(msg["name"])
        msg["value"] = jnp.arange(size if subsample_size is None else subsample_size) if indices is None else indices
        msg["args"] = size, len(msg["value"])
        if len(msg["value"]) != size:
            self.metadata.subsampled[msg["name"]] = msg["args"]

    def _key(self, msg: dict) -> Array:
        return site_key(self.given.get(KEY, jax.random.PRNGKey(0)), msg)

    def _latent_value(self, msg: dict, unconstrained: Array | None, ahead: Array | None) -> tuple[Array, _Fed | None]:
        fn, sample_shape = msg["fn"], msg["kwargs"]["sample_shape"]
        if msg["name"] in self.metadata.predicted:
            return lax.stop_gradient(fn.sample(self._key(msg), sample_shape)), None
        if unconstrained is None:
            unconstrained = centre_of(fn, fn.shape(sample_shape))
        if ahead is not None:
            unconstrained = splice_latent(msg, unconstrained, ahead, self._key(msg))
        if fn.support.is_discrete:
            self.values[msg["name"]] = finite_values(fn)
            return unconstrained, _Fed(unconstrained, jnp.zeros(()))
        transform = biject_to(fn.support)
        value = transform(unconstrained)
        return value, _Fed(unconstrained, jnp.sum(transform.log_abs_det_jacobian(unconstrained, value)))

    def _hand_back(self, msg: dict, ahead: Array | None, drawn: dict[str, Array]) -> None:
        """Change what the model goes on with after an observed site. The data themselves are recorded by then."""
        if self.metadata.has_placeholders and jnp.size(msg["value"]):
            msg["value"] = without_placeholders(msg["fn"], jnp.asarray(msg["value"]))
        if ahead is not None:
            value = splice_observed(msg["fn"], jnp.asarray(msg["value"]), ahead, self._key(msg))
            msg["value"] = drawn[msg["name"]] = value

    def _rewrite_scan(self, msg: dict) -> None:
        """Hand each step its latent values as inputs, and collect their Jacobians as outputs."""
        body, init, inputs, length, reverse = msg["args"]
        length = len(jax.tree.leaves(inputs)[0]) if length is None else length
        if length == 0:
            raise ModelError("The model scans over no steps. Give it a series of at least one.")
        self.scans += 1
        known = self.metadata.carry_transforms
        transforms, is_first_run = known.get(self.scans, {}), self.scans not in known
        scanned = [name for name, site in self.metadata.sites.items() if site.is_scanned and name in self.given]
        paths = {name: self.given[name] for name in scanned if len(self.given[name]) == length}
        fed: dict[str, _Fed | None] = {}
        aheads = {name: mask for name, mask in self.ahead.items() if self.metadata.sites[name].is_scanned}
        aheads = {name: mask for name, mask in aheads.items() if len(mask) == length}
        step_values: dict[str, Array] = {}
        step_aheads: dict[str, Array] = {}
        drawn: dict[str, Array] = {}
        origins: dict[int, tuple[Any, Any]] = {}  # id of a constrained array -> (unconstrained, transform)
        alive = []  # ids are unique only while their objects live

        def feed(site: dict) -> Array | None:
            name = site["name"]
            self.scanned.add(name)
            if reverse:
                raise ModelError(
                    f"Site '{name}' is in a scan with reverse=True, which NumPyro's ELBO scores in the wrong order. "
                    "Flip the inputs along time and scan forwards."
                )
            if site["value"] is not None:
                return None
            value, result = self._latent_value(site, step_values.get(name), step_aheads.get(name))
            fed[name] = result
            if result and value is not result.unconstrained:
                transform = biject_to(site["fn"].support)
                if is_concrete(transform):
                    origins[id(value)] = (result.unconstrained, transform)
                    alive.append(value)
            return value

        def after_sample(site: dict) -> None:
            if site["name"] not in fed:
                self._hand_back(site, step_aheads.get(site["name"]), drawn)

        # A constrained site that is carried as it is travels unconstrained, where a Gaussian suits it.
        def step(leaves: list[Array], step_inputs: tuple) -> tuple[list[Array], tuple]:
            step_values.update(step_inputs[0])
            step_aheads.update(step_inputs[1])
            carried = [transforms[i](leaf) if i in transforms else leaf for i, leaf in enumerate(leaves)]
            origins.update({id(carried[i]): (leaves[i], transforms[i]) for i in transforms})
            with _Body(self._fill_plate, after_sample):
                carry, output = body(jax.tree.unflatten(tree, carried), step_inputs[2])
            next_state = jax.tree.leaves(carry)
            if is_first_run:
                for _ in next_state:  # a lag inherits the transform of what it copies
                    known[self.scans] = {i: origins[id(x)][1] for i, x in enumerate(next_state) if id(x) in origins}
                    origins.update({id(carried[i]): (None, found) for i, found in known[self.scans].items()})
            next_state = [origins[id(x)][0] if i in transforms else x for i, x in enumerate(next_state)]
            return next_state, (dict(fed), dict(drawn), output)

        leaves, tree = jax.tree.flatten(init)
        for i, transform in transforms.items():  # a start on the boundary, such as 0, has no exact preimage
            leaves[i] = jnp.nan_to_num(transform.inv(jnp.asarray(leaves[i], float)), nan=jnp.nan, neginf=-60, posinf=60)
        stack = [(kind, with_length_check(data, length)) for kind, data in msg["kwargs"]["substitute_stack"]]
        options = {**msg["kwargs"], "rng_key": None, "substitute_stack": [*stack, ("substitute", feed)]}
        (count, key, last), (trace, (stacked, spliced, output)) = msg["fn"](
            step, leaves, (paths, aheads, inputs), length, reverse, **options
        )
        self.fed |= stacked
        self.outputs.drawn.update(spliced)
        last = [transforms[i](leaf) if i in transforms else leaf for i, leaf in enumerate(last)]
        msg["value"] = (count, key, jax.tree.unflatten(tree, last)), (trace, output)

    def postprocess_message(self, msg: dict) -> None:
        if msg["type"] == "param" and msg["value"] is not None:
            self.metadata.sites[msg["name"]] = Site("param", {}, options=dict(msg["kwargs"]))
            self.outputs.values[msg["name"]] = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), msg["value"])
        elif msg["type"] == "deterministic":
            self.metadata.sites[msg["name"]] = Site("deterministic", {}, is_scanned="_control_flow_done" in msg)
            self.outputs.values[msg["name"]] = jax.tree.map(jnp.asarray, msg["value"])
        elif msg["type"] == "sample":
            self._record_sample(msg)
            self.on_sample(msg)
            if msg["name"] not in self.fed and "_control_flow_done" not in msg:
                self._hand_back(msg, self.ahead.get(msg["name"]), self.outputs.drawn)

    def _record_sample(self, msg: dict) -> None:
        name, fn, value, outputs = msg["name"], msg["fn"], jnp.asarray(msg["value"]), self.outputs
        is_scanned = "_control_flow_done" in msg
        if is_scanned and name not in self.scanned:
            raise ModelError(
                f"Site '{name}' is renamed by a `scope` around its scan, which hides the guide's values from the "
                "scan's body. Move `handlers.scope` inside the body."
            )
        if name in outputs.values:
            raise ModelError(f"Two sites are named '{name}'. Give each site its own name.")
        (base, mask), scale = unwrap(fn), 1.0 if msg["scale"] is None else msg["scale"]
        outputs.values[name] = value
        plates = {frame.name: value.ndim - fn.event_dim + frame.dim for frame in msg["cond_indep_stack"]}
        self.metadata.plates |= {frame.name: frame.size for frame in msg["cond_indep_stack"]}
        kind, time_axis = "latent" if name in self.fed else "observed", 0 if is_scanned else None
        site = Site(kind, plates, fn.event_dim, is_scanned, time_axis, base.support.is_discrete)

        if kind == "observed":
            site = site._replace(joint_dims=base.event_dim, has_sampler=not isinstance(base, dist.Unit))
            check_shapes(msg, value)
            outputs.masks[name] = jnp.reshape(mask, jnp.shape(mask) + (1,) * base.event_dim)
            outputs.in_support[name] = base.support(value) | ~jnp.asarray(mask)
            counted = mask & outputs.in_support[name] if self.metadata.has_placeholders and site.has_sampler else mask
            # A plate repeats an observation that has no axis for it.
            repeated = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, fn.shape()))
            outputs.densities[name] = observed_density(base, counted, repeated, scale / self.metadata.series_scale)
        elif not isinstance(scale, int | float):
            raise ModelError(f"Latent site '{name}' is scaled by an array. Give `handlers.scale` a plain number.")
        elif (fed := self.fed[name]) is None:
            outputs.corrections[name] = -jnp.sum(fn.log_prob(value))
        else:
            site = self._record_latent(name, site, fed, fn)
        if kind == "latent":
            outputs.corrections[name] *= scale
        self.metadata.sites[name] = site._replace(scale=float(scale)) if kind == "latent" else site

    def _record_latent(self, name: str, site: Site, fed: _Fed, fn: Any) -> Site:
        (base, mask), outputs, unconstrained = unwrap(fn), self.outputs, fed.unconstrained
        outputs.unconstrained[name], outputs.corrections[name] = unconstrained, jnp.sum(fed.log_jacobian)
        if site.is_discrete:
            outputs.densities[name] = latent_density(base, unconstrained)._replace(weight=jnp.asarray(mask, float))
            return site._replace(values=self.values[name])
        site = site._replace(is_positive=constraint_kind(base.support) == "positive")
        # `.mask(False)` is a flat prior. Other masked values are unused, and may as well follow their prior.
        if not isinstance(mask, bool):
            outputs.masks[name] = jnp.reshape(mask, jnp.shape(mask) + (1,) * base.event_dim)
            outputs.corrections[name] += jnp.sum(jnp.where(mask, 0.0, base.log_prob(outputs.values[name])))
        if mask is False:
            base = dist.ImproperUniform(base.support, base.batch_shape, base.event_shape)
        if not site.is_scanned and (walk := find_walk(base)):
            outputs.densities[name] = walk.density(unconstrained)
            return site._replace(time_axis=walk.time_axis(unconstrained))
        outputs.densities[name] = latent_density(base, unconstrained)
        if not site.is_scanned and is_given_as_a_density(base):
            outputs.densities[name] = factor_density(log_density(outputs.densities[name], is_latent=True))
            return site._replace(has_sampler=False)
        return site._replace(has_sampler=not isinstance(base, dist.ImproperUniform))
