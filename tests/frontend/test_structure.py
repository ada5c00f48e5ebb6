"""From models to their roles, axes and flags, with no numerics."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan

from numpyro_vkf.ssm import TRANSITION
from tests import forms
from tests.helpers import counting_compilations, parse

pytestmark = [pytest.mark.quick, pytest.mark.small]

Y, PANEL = np.zeros(30), np.zeros((6, 6))

# For each latent site: its role, its time axis, and its series' axes. Then the shape of a path, and the state's size.
LAYOUTS = [
    (forms.likelihood_inside, Y, {"z": ("path", 0, ())}, (31, 1, 2), 1),
    (forms.conditioned_from_outside, Y, {"z": ("path", 0, ())}, (31, 1, 2), 1),
    (forms.reparametrised_in_a_scope, Y, {"walk/z_decentered": ("path", 0, ())}, (31, 1, 2), 1),
    (forms.shifted_and_scaled_walk, Y, {"walk": ("path", 0, ())}, (31, 1, 2), 1),
    (forms.innovations_summed, Y, {"steps": ("path", 0, ())}, (31, 1, 2), 1),
    (forms.first_step_given_apart, Y, {"first": ("initial", None, ()), "steps": ("path", 0, ())}, (30, 1, 2), 1),
    (forms.innovations_as_scan_inputs, Y, {"steps": ("path", 0, ())}, (31, 1, 2), 1),
    (forms.first_innovation_as_the_start, Y, {"steps": ("path", 0, ())}, (31, 1, 2), 1),
    (forms.start_inside_the_sum, Y, {"first": ("initial", None, ()), "steps": ("path", 0, ())}, (31, 1, 3), 1),
    (forms.transformed_walk, Y, {"walk": ("path", 0, ())}, (31, 1, 2), 1),
    (forms.two_chains_added, Y, {"fast": ("path", 0, ()), "slow": ("path", 0, ())}, (31, 1, 4), 2),
    (forms.trend_as_a_state_space_site, Y, {"state": ("path", 0, ())}, (31, 1, 4), 2),
    (forms.trend_summed_twice_with_a_lag, Y, {"turns": ("path", 0, ()), "steps": ("path", 0, ())}, (32, 1, 4), 2),
    (forms.trend_with_a_nested_carry, Y, {"z": ("path", 0, ()), "slope": ("path", 0, ())}, (31, 1, 4), 2),
    (forms.walks_in_a_plate, PANEL, {"walk": ("path", 1, (0,))}, (7, 6, 2), 1),
    (forms.innovations_in_two_plates, PANEL, {"steps": ("path", 1, (0,))}, (7, 6, 2), 1),
    (forms.two_series_plates, PANEL, {"level": ("path", 0, (2, 1))}, (7, 6, 2), 1),
    (forms.with_intercepts, PANEL, {"intercept": ("series", None, (0,)), "level": ("path", 0, (1,))}, (7, 6, 3), 2),
]


@pytest.mark.parametrize(("model", "y", "sites", "shape", "states"), LAYOUTS, ids=[row[0].__name__ for row in LAYOUTS])
def test_roles_and_axes(model, y, sites, shape, states):
    parsed = parse(model, y)
    axes = parsed.layout.axes
    assert {name: (role, axes[name].time, axes[name].series) for name, role in parsed.roles.items()} == sites
    assert (parsed.ssm.shape, parsed.ssm.state_dim) == (shape, states)
    assert parsed.ssm.is_linear_gaussian and not parsed.ssm.thresholded


def panel(transition, observation):
    """Both are functions of the state, of a per-series site and of a global one."""

    def model(y):
        shared = sample("shared", dist.Normal())
        with plate("series", y.shape[1]):
            own = sample("own", dist.Normal())

        def step(z, y):
            with plate("series", len(y)):
                z = sample("z", transition(z, own, shared))
                sample("y", observation(z, own, shared), obs=y)
            return z, None

        scan(step, jnp.zeros(y.shape[1]), y)

    return model


def walk(z, own, shared):
    return dist.Normal(z + shared, 0.3)


def shifted(z, own, shared):
    return dist.Normal(z + own, 0.5)


def flags(ssm):
    found = {
        "linear-Gaussian": ssm.is_linear_gaussian,
        "log-concave": ssm.is_log_concave,
        "curved": ssm.is_curved,
        "nonlinear parameter": ssm.num_nonlinear_params > 0,
        "latent scale": bool(ssm.scaled_latents),
    }
    return {name for name, holds in found.items() if holds} | {f"{x} may jump" for x in ssm.thresholded}


EXACT = {"linear-Gaussian", "log-concave"}
FLAGS = {
    "a shift": (walk, shifted, EXACT),
    "any function of a global": (lambda z, own, shared: dist.Normal(jnp.tanh(shared) * z, 0.3), shifted, EXACT),
    "a scale of each series": (walk, lambda z, own, _: dist.Normal(z, jnp.exp(own)), EXACT | {"nonlinear parameter"}),
    "a loading of each series": (walk, lambda z, own, _: dist.Normal(own * z, 1.0), EXACT | {"nonlinear parameter"}),
    "a log link": (walk, lambda z, own, _: dist.Poisson(2 * jnp.exp(z + own)), {"log-concave"}),
    "a logit link": (walk, lambda z, own, _: dist.Bernoulli(jax.nn.sigmoid(z + own)), {"log-concave"}),
    "volatility": (walk, lambda z, own, _: dist.Normal(0.0, jnp.exp((z + own) / 2)), {"log-concave"}),
    "heavy tails": (walk, lambda z, own, _: dist.StudentT(3.0, z + own), set()),
    "a sine": (lambda z, *_: dist.Normal(jnp.sin(z), 0.3), shifted, {"curved"}),
    "a kink far away": (walk, lambda z, own, _: dist.Normal(own + jnp.maximum(z, -1e6)), {"curved"}),
    "a noise that grows": (lambda z, *_: dist.Normal(z, jnp.exp(z)), shifted, {"latent scale"}),
    "a step function": (walk, lambda z, own, _: dist.Normal(own + z + (z > 1e6)), {"curved", "y may jump"}),
    "a floor": (lambda z, *_: dist.Normal(z + jnp.floor(z), 0.3), shifted, {"curved", "z may jump"}),
    "a threshold on a global": (walk, lambda z, own, x: dist.Normal(z + own + (x > 0)), EXACT | {"y may jump"}),
}


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    transition, observation, expected = FLAGS[name]
    parsed = parse(panel(transition, observation), np.ones((5, 3)))
    assert parsed.roles == {"shared": "global", "own": "series", "z": "path"}
    assert flags(parsed.ssm) == expected


def test_a_threshold_on_the_way_into_the_carry():
    def model(y):
        def step(previous, y):
            z = sample("z", dist.Normal(previous, 0.3))
            sample("y", dist.Normal(z, 0.5), obs=y)
            return jnp.where(z > 9, 0.0, z), None

        scan(step, 0.0, y)

    assert flags(parse(model, Y).ssm) == {"curved", f"{TRANSITION} may jump"}


def test_nothing_is_compiled():
    with counting_compilations() as events:
        parse(panel(walk, lambda z, own, _: dist.Poisson(jnp.exp(z + own))), np.ones((11, 13), int))
    assert not [event for event in events if "backend" in event]
