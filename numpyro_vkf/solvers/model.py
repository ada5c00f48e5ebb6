"""What a solver is given, and what it can be asked."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.solvers.kalman import Gaussian, MomentMatch, TwoSlice, kalman_filter
from numpyro_vkf.solvers.potentials import Potentials, Transition, multiply
from numpyro_vkf.solvers.smoother import Smoothed, smooth


class LinearGaussianModel(NamedTuple):
    """A linear-Gaussian state-space model, in deviations from a linearisation point."""

    potentials: Potentials
    transition: Transition
    first_rows: Array | None = None  # (series, r, d), in place of the potentials' own at time 0, which has far more

    def times(self, potentials: Potentials) -> "LinearGaussianModel":
        first_rows = jnp.concatenate([self._first.rows, potentials.rows[0]], -2)
        return LinearGaussianModel(multiply([self.potentials, potentials]), self.transition, first_rows)

    def shifted(self, gradient: Any, offset: Any = None) -> "LinearGaussianModel":
        """With these added to the potentials' gradient and to the transition's offset."""
        potentials, transition = self.potentials._replace(gradient=self.potentials.gradient + gradient), self.transition
        transition = transition if offset is None else transition._replace(offset=transition.offset + offset)
        return self._replace(potentials=potentials, transition=transition)

    @property
    def _first(self) -> Potentials:
        first = jax.tree.map(lambda x: x[0], self.potentials)
        return first if self.first_rows is None else first._replace(rows=self.first_rows)

    @property
    def _later(self) -> Potentials:
        return jax.tree.map(lambda x: x[1:], self.potentials)

    def smooth(self) -> Smoothed:
        """The posterior of the whole path, and the log evidence."""
        return smooth(self._first, self._later, self.transition)

    def filter(self, resume: Gaussian | None = None, match: MomentMatch | None = None) -> TwoSlice:
        """Each step's posterior given the steps up to it. The options are those of `kalman_filter`."""
        return kalman_filter(self._first, self._later, self.transition, resume, match)
