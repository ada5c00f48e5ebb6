"""NumPyro's other losses. On an exact guide each is minus the log evidence, or it is refused."""

import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer import RenyiELBO, Trace_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO

from numpyro_vkf import ModelError
from tests.helpers import KEY, local_level, noisy_walk, unfitted

pytestmark = [pytest.mark.quick, pytest.mark.small, pytest.mark.xdist_group("losses")]
Y = noisy_walk((10, 4))
EVIDENCE = local_level(Y, 0.3, 0.5).log_likelihood


def panel(y, total):
    with plate("series", total, subsample_size=len(y)):
        z = sample("z", dist.GaussianRandomWalk(0.3, y.shape[1]))
        sample("y", dist.Normal(z, 0.5).to_event(1), obs=y)


def single(y):
    sample("y", dist.Normal(sample("z", dist.GaussianRandomWalk(0.3, len(y))), 0.5), obs=y)


def loss_of(loss, model, *args):
    guide, params = unfitted(model)
    return float(loss.loss(KEY, params, model, guide, *args))


@pytest.mark.parametrize("total", [4, 40])
@pytest.mark.parametrize("loss", [Trace_ELBO, TraceMeanField_ELBO, TraceGraph_ELBO])
def test_on_a_panel_and_on_a_minibatch(loss, total):
    assert -loss_of(loss(), panel, Y.T, total) == pytest.approx(total / 4 * EVIDENCE.sum(), rel=1e-4)


def test_renyi_is_right_with_no_plate_and_refused_inside_one():
    assert -loss_of(RenyiELBO(num_particles=3), single, Y[:, 0]) == pytest.approx(EVIDENCE[0], rel=1e-4)
    with pytest.raises(ModelError, match="RenyiELBO.*plate 'series'.*Trace_ELBO"):
        loss_of(RenyiELBO(num_particles=3), panel, Y.T, 4)
