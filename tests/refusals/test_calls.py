"""Calls that a model does not allow, and each remedy that their errors give."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan

from numpyro_vkf import InferenceError, ModelError, ObservationLSTM, to_arviz
from tests.helpers import KEY, fit, noisy_walk, unfitted
from tests.refusals.table import Table, Y, observe, step, walk

pytestmark = pytest.mark.small

refused = Table()


def level(y):
    scan(step, 0.0, y)


def centred(y):
    z = walk(len(y))
    sample("y", dist.Normal(z - z.mean(), 0.5).mask(jnp.isfinite(y)), obs=y)


def forecast(model, *args):
    guide, params = fit(model, *args)
    return guide.forecast(KEY, params, *args, num_observed=15)["y"]


def update(model, *args, as_whole=False):
    guide, params = unfitted(model)
    if as_whole:
        return guide.filter(params, *args).log_predictive
    return guide.update(params, guide.filter(params, *(x[:-1] for x in args)), *(x[-1:] for x in args)).log_predictive


@refused("has no filter.*sample_posterior.*one `scan`", "sample_posterior", "scan")
def filter_of_a_dense_path(fix):
    guide, params = unfitted(level if fix == "scan" else centred)
    return guide.sample_posterior(KEY, params, Y) if fix == "sample_posterior" else guide.filter(params, Y).mean


@refused("'w' depends on no step.*inside the scan")
def filter_of_data_with_no_step(fix):
    def model(y):
        offset = sample("offset", dist.Normal())
        scan(lambda z, y: (step(z, y)[0], sample("w", dist.Normal(offset), obs=y) if fix else None), 0.0, y)
        if not fix:
            sample("w", dist.Normal(offset), obs=y)

    guide, params = unfitted(model, local_sites=["offset"])
    return guide.filter(params, Y).mean


@refused("rules out some observation.*Mask it")
def filter_of_an_impossible_observation(fix):
    def model(y):
        def body(_, y):
            rate = 0.0 * sample("regime", dist.Bernoulli(0.5))
            return None, sample("y", dist.Poisson(rate).mask(y == 0 if fix else True), obs=y)

        scan(body, None, y)

    guide, params = unfitted(model)
    return guide.filter(params, np.array([0, 0, 1, 0])).log_predictive


@refused("no steps to go on from.*mask.*predictions")
def forecast_of_a_dense_path(fix):
    if not fix:
        return forecast(centred, Y)
    guide, params = fit(centred, y := np.append(Y, [np.nan] * 5))
    return to_arviz(guide, KEY, params, model_args=(y,), num_draws=200)["predictions"]["y"].values[..., -5:]


@refused("'z' is given as a density.*in a `scan`")
def forecast_of_a_density(fix):
    def model(y):
        if fix:
            return observe(scan(lambda z, _: (sample("z", dist.Laplace(z, 0.3)),) * 2, 0.0, y)[1], y)
        z = sample("z", dist.ImproperUniform(dist.constraints.real, (), y.shape))
        factor("steps", dist.Laplace(0.0, 0.3).log_prob(jnp.diff(z)).sum())
        observe(z, y)

    return forecast(model, Y)


def flat(y):
    return sample("z", dist.ImproperUniform(dist.constraints.real, (), y.shape))


@refused("whether the factor 'fit' holds observations.*obs=y")
def forecast_of_data_in_a_factor(fix):
    def model(y, w):
        z = flat(y)
        in_the_factor = 0.0 if fix else dist.Normal(z).log_prob(w).sum()
        factor("fit", dist.Normal(0.0, 0.3).log_prob(jnp.diff(z)).sum() + in_the_factor)
        sample("w", dist.Normal(z), obs=w if fix else None)
        observe(z, y)

    return forecast(model, Y, -Y)


def observed_steps(y, fix, are_zero):
    steps = jnp.diff(z := flat(y))
    if fix:
        factor("steps", dist.Normal(0.0, 0.3).log_prob(steps).sum())
    else:
        sample("steps", dist.Normal(steps if are_zero else 0.0, 0.3), obs=0.0 if are_zero else steps)
    observe(z, y)


@refused("'steps' observes a constant or a latent value.*factor")
def forecast_of_steps_that_are_observed_as_zero(fix):
    return forecast(observed_steps, Y, fix, True)


@refused("'steps' observes a constant or a latent value.*factor")
def forecast_of_observed_steps(fix):
    return forecast(observed_steps, Y, fix, False)


@refused("more than one axis could be time.*`scan`")
def forecast_of_a_wide_panel_with_no_path(fix):
    def model(y):
        mean = sample("mean", dist.Normal())
        scan(lambda _, y: (None, observe(mean + 0 * y, y)), None, y) if fix else observe(mean, y)

    return forecast(model, noisy_walk((20, 30)))


@refused("'w' and 'y' have different lengths.*mask the padding")
def forecast_of_unequal_sites_with_no_path(fix):
    def model(x, y, w):
        weights = sample("weights", dist.Normal(0.0, sample("scale", dist.LogNormal())), sample_shape=(3,))
        observe(x @ weights, y)
        sample("w", dist.Normal((x @ weights)[-len(w) :]).mask(jnp.isfinite(w)), obs=w)

    return forecast(model, noisy_walk((20, 3)), Y, np.append([np.nan] * 10 * bool(fix), Y[10:]))


@refused("'y' reads only an earlier step.*carry.*convolve", "carry", "convolve")
def filter_of_a_pure_delay(fix):
    def model(y):
        if fix == "carry":
            return scan(lambda z, y: (sample("z", dist.Normal(z, 0.3)), observe(z, y)), 0.0, y)
        z = walk(len(y))
        observe(jnp.convolve(z, jnp.arange(2.0))[:-1] if fix else jnp.append(0.0, z[:-1]), y)

    return update(model, Y, as_whole=True)


@refused("'z' has a flat prior.*proper one")
def forecast_of_a_flat_prior(fix):
    return forecast(lambda y: observe(sample("z", dist.Normal(jnp.zeros(len(y))).mask(bool(fix))), y), Y)


@refused("one distribution for all its steps.*random walk")
def forecast_of_one_joint_observation(fix):
    def joint(y):
        mean = sample("mean", dist.Normal())
        sample("y", dist.Normal(mean + walk(len(y))) if fix else dist.MultivariateNormal(mean, 1 + jnp.eye(20)), obs=y)

    return forecast(joint, Y)


@refused("placeholders.*would change the forecast.*from the history")
def forecast_from_a_statistic(fix):
    return forecast(lambda y: observe(walk(len(y)) + (Y[:15].mean() if fix else y.mean()), y), Y)


@refused("placeholders.*would change the forecast.*`numpyro.sample` returns", "carried", "prepared outside")
def forecast_from_transformed_observations(fix):
    def model(y):
        def body(carry, inputs):
            z = sample("z", dist.Normal(carry[0], 0.3))
            return (z, observe(z + 0.5 * (carry[1] if fix == "carried" else inputs[0]), inputs[1])), None

        y = y if fix == "prepared outside" else jnp.log(y)
        scan(body, (0.0, 0.0), (jnp.append(0.0, y[:-1]), y))

    return forecast(model, Y if fix == "prepared outside" else np.exp(Y))


@refused("reads past the end.*Give each covariate")
def forecast_with_a_short_covariate(fix):
    return forecast(
        lambda x, y: observe(walk(len(y)) + jnp.asarray(x)[jnp.arange(len(y))], y), Y[: 20 if fix else 15], Y
    )


@refused("changes site 'y'.*pass them as arguments.*call `filter`", "argument", "filter")
def update_with_its_own_time(fix):
    def model(times, y):
        observe(walk(len(y)) + jnp.sin(times if fix == "argument" else jnp.arange(len(y))), y)

    return update(model, np.arange(20.0), Y, as_whole=fix == "filter")


@refused("changes.*'y'.*read earlier data.*pass them as arguments")
def update_of_regimes_with_a_slice(fix):
    def model(lagged, y):
        def body(_, inputs):
            return None, observe(inputs[0] * sample("regime", dist.Bernoulli(0.5)), inputs[1])

        scan(body, None, (lagged if fix else jnp.append(0.0, y[:-1]), y))

    return update(model, np.append(0.0, Y[:-1]), Y)


@refused("call `filter`", "one scan")
def update_with_a_first_step_apart(fix):
    def model(y):
        first = sample("first", dist.Normal())
        if not fix:
            sample("y0", dist.Normal(first, 0.5), obs=y[0])
        scan(step, first, y if fix else y[1:])

    return update(model, Y)


@refused("Jacobian is over the limit.*one step at a time")
def one_solve_for_a_long_path(fix):
    def solve(z):
        return odeint(lambda z, _: -0.2 * z, z, jnp.arange(2.0), rtol=1e-5, atol=1e-5)[1]

    def model(y):
        observe(scan(lambda _, z: (None, solve(z)), None, walk(len(y)))[1] if fix else jax.vmap(solve)(walk(len(y))), y)

    return fit(model, noisy_walk(1500))[1]


@refused("ObservationLSTM stands in for.*default encoder")
def observation_lstm_on_a_dense_path(fix):
    return fit(centred, Y, guide_options={} if fix else {"encoder": ObservationLSTM(lambda y: y[:, None])})[1]


@refused("support of global site 'noise' depends on the data", "fixed bounds", "new guide")
def support_that_follows_the_data(fix):
    def model(y):
        noise = sample("noise", dist.Uniform(0.0, 9.0 if fix == "fixed bounds" else y.std()))
        sample("y", dist.Normal(walk(len(y)), noise), obs=y)

    guide, params = fit(model, 2 * Y if fix == "new guide" else Y)
    return guide.sample_posterior(KEY, params, 2 * Y)


@refused("their shapes cannot change.*inside the series' plate", "plate", "train")
def more_series_than_globals(fix):
    def model(y):
        offset = None if fix == "plate" else sample("offset", dist.Normal(), sample_shape=(y.shape[1],))
        with plate("series", y.shape[1]):
            observe(walk(len(y)).T + (sample("offset", dist.Normal()) if fix == "plate" else offset), y)

    guide, params = fit(model, noisy_walk((9, 3 if fix == "train" else 2)))
    return guide.sample_posterior(KEY, params, noisy_walk((9, 3)))


@refused.refusals
def test_refusals(case, error, message):
    with pytest.raises((ModelError, InferenceError), match=message):
        case(None)


@refused.remedies
def test_remedies(case, fix):
    results = jax.tree.leaves(case(fix))
    assert results and all(np.size(x) and np.isfinite(x).all() for x in results)
