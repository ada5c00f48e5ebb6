"""A refusal is a function of a remedy. With None it must raise, and with each remedy that its message gives, not."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

from tests.helpers import noisy_walk

Y = noisy_walk(20)


class Table(list):
    def __call__(self, message, *remedies, error=ValueError):
        """A decorator."""

        def add(function):
            self.append((function, message, remedies or ("as it says",), error))
            return function

        return add

    @property
    def refusals(self):
        cases = [pytest.param(function, error, message, id=function.__name__) for function, message, _, error in self]
        return pytest.mark.parametrize(("case", "error", "message"), cases)

    @property
    def remedies(self):
        cases = [pytest.param(f, fix, id=f"{f.__name__}-{fix}") for f, _, remedies, _ in self for fix in remedies]
        return pytest.mark.parametrize(("case", "fix"), cases)


def step(z, y):
    z = sample("z", dist.Normal(z, 0.3))
    sample("y", dist.Normal(z, 0.5), obs=y)
    return z, z


def walk(length, name="z"):
    return sample(name, dist.GaussianRandomWalk(0.3, length))


def observe(mean, y):
    return sample("y", dist.Normal(mean, 0.5), obs=y)


def with_a_gap(y, filler=np.nan):
    return np.where(np.arange(len(y)) == 3, filler, y)
