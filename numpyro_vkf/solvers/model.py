"""What a solver is given, and what it can be asked."""

from typing import Any, NamedTuple

from numpyro_vkf.solvers.kalman import Gaussian, MomentMatch, TwoSlice, kalman_filter
from numpyro_vkf.solvers.potentials import Potentials, Transition, multiply
from numpyro_vkf.solvers.smoother import Smoothed, smooth


class LinearGaussianModel(NamedTuple):
    """A linear-Gaussian state-space model, in deviations from a linearisation point."""

    potentials: Potentials
    transition: Transition

    def times(self, potentials: Potentials) -> "LinearGaussianModel":
        return self._replace(potentials=multiply([self.potentials, potentials]))

    def shifted(self, gradient: Any, offset: Any = None) -> "LinearGaussianModel":
        """With these added to the potentials' gradient and to the transition's offset."""
        potentials, transition = self.potentials._replace(gradient=self.potentials.gradient + gradient), self.transition
        transition = transition if offset is None else transition._replace(offset=transition.offset + offset)
        return LinearGaussianModel(potentials, transition)

    def smooth(self) -> Smoothed:
        """The posterior of the whole path, and the log evidence."""
        return smooth(self.potentials, self.transition)

    def filter(self, resume: Gaussian | None = None, match: MomentMatch | None = None) -> TwoSlice:
        """Each step's posterior given the steps up to it. The options are those of `kalman_filter`."""
        return kalman_filter(self.potentials, self.transition, resume, match)
