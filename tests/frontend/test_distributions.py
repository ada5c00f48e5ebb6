"""Our form of each density is checked against the distribution's own `log_prob` when a model is read."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer.util import log_density as numpyro_log_density

from numpyro_vkf import ModelError
from numpyro_vkf.densities import log_density
from tests.helpers import KEY, parse, unfitted

pytestmark = [pytest.mark.quick, pytest.mark.small]

Y = np.array([0.3, 0.9, 0.5, 0.2])


class Stretched(dist.Normal):
    """Its `loc` is no location."""

    def log_prob(self, value):
        return dist.Normal(2 * self.loc, self.scale).log_prob(value)


class Tilted(dist.Distribution):
    """It is a location family only while `tilt` is under 1."""

    support = dist.constraints.real
    pytree_data_fields = ("loc", "tilt")

    def __init__(self, loc, tilt=3.0):
        self.loc, self.tilt = loc, tilt
        super().__init__(jnp.shape(loc))

    def log_prob(self, value):
        return dist.Normal(self.loc, 1.0).log_prob(value) + jnp.maximum(self.tilt - 1, 0) * value


LIKELIHOODS = {
    "AsymmetricLaplaceQuantile": lambda z: dist.AsymmetricLaplaceQuantile(z, 0.3, 0.2),
    "AsymmetricLaplace": lambda z: dist.AsymmetricLaplace(z, 0.3, 2.0),
    "Cauchy": lambda z: dist.Cauchy(z, 0.3),
    "Gumbel": lambda z: dist.Gumbel(z, 0.3),
    "Logistic": lambda z: dist.Logistic(z, 0.3),
    "SoftLaplace": lambda z: dist.SoftLaplace(z, 0.3),
    "StudentT": lambda z: dist.StudentT(4.0, z, 0.3),
    "LogNormal": lambda z: dist.LogNormal(z, 0.3),
    "TruncatedNormal": lambda z: dist.TruncatedNormal(z, 0.3, low=0.0),
    "FoldedDistribution": lambda z: dist.FoldedDistribution(dist.Normal(z, 0.3)),
    "VonMises": lambda z: dist.VonMises(z, 3.0),
    "Gamma": lambda z: dist.Gamma(2.0, jnp.exp(z)),
    "BetaProportion": lambda z: dist.BetaProportion(1 / (1 + jnp.exp(-z)), 5.0),
    "MultivariateNormal": lambda z: dist.MultivariateNormal(z[:, None], jnp.eye(1) / 2),
    "MultivariateStudentT": lambda z: dist.MultivariateStudentT(4.0, z[:, None], jnp.eye(1) / 2),
    "MixtureSameFamily": lambda z: dist.MixtureSameFamily(
        dist.Categorical(jnp.array([0.8, 0.2])), dist.Normal(z[:, None], jnp.array([0.3, 3.0]))
    ),
    "a transformed vector": lambda z: dist.TransformedDistribution(
        dist.Normal(jnp.zeros((4, 1))).to_event(1), dist.transforms.AffineTransform(z[:, None], 0.3)
    ),
    "a subclass": lambda z: Stretched(z, 0.3),
}


def observing(likelihood):
    def model(y):
        fn = likelihood(sample("z", dist.GaussianRandomWalk(0.4, len(y))))
        sample("y", fn, obs=y.reshape(fn.shape()))

    return model


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_density_that_inference_sees_is_the_models(name):
    model, z = observing(LIKELIHOODS[name]), jnp.array([0.7, -0.4, 1.2, 0.1])
    ssm = parse(model, Y).ssm
    densities = ssm.evaluate({}, ssm.replay({}, jnp.zeros(ssm.shape).at[1:, 0, 1].set(z))).densities
    found = sum(log_density(density, site == "z").sum() for site, density in densities.items())
    assert found == pytest.approx(float(numpyro_log_density(model, (Y,), {}, {"z": z})[0]), abs=1e-4)


def test_a_form_that_differs_is_refused():
    guide, params = unfitted(observing(Tilted))
    with pytest.raises(ModelError, match="misreads the distribution of site 'y'"):
        guide.sample_posterior(KEY, params, Y)
