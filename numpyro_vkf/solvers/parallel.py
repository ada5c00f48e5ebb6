"""Parallel-in-time forms of the recursions: log₂ T rounds over all steps at once, in place of T steps in sequence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.solvers.information import backward_step, conditional_of, latents_first
from numpyro_vkf.solvers.linalg import cholesky_of_sum, matmul, matvec, select
from numpyro_vkf.solvers.potentials import Potentials, Transition

_FEWEST_STEPS = 128
_WIDEST_STEP = 1024  # numbers in one step's matrices. Wider steps keep an accelerator busy without the extra work.

_forced: list[bool] = []


@contextmanager
def forcing(parallel: bool) -> Iterator[None]:
    """Use one form whatever the device and the shapes, to test or to time it."""
    _forced.append(parallel)
    jax.clear_caches()
    try:
        yield
    finally:
        _forced.pop()
        jax.clear_caches()


def either(steps: int, width: int, sequential: Callable[[], Any], parallel: Callable[[], Any]) -> Any:
    """The form that suits the device on which the code will run. On a CPU that is always the sequential one."""
    if _forced:
        return parallel() if _forced[-1] else sequential()
    if steps < _FEWEST_STEPS or width > _WIDEST_STEP or jax.default_backend() == "cpu":
        return sequential()
    return lax.platform_dependent(cpu=sequential, default=parallel)


def associative_scan(join: Callable[[Any, Any], Any], elements: Any, *, reverse: bool = False) -> Any:
    """The running `join(earlier, later)` along axis 0.

    Each round doubles every element's reach. `lax.associative_scan` does less work, but compiles `join` again for each
    round, so its compile time would grow with the length.
    """
    index = jnp.arange(count := len(jax.tree.leaves(elements)[0]))

    def double(now: Any, reach: Array) -> tuple[Any, None]:
        partner = index + reach if reverse else index - reach
        other = jax.tree.map(lambda x: x[partner.clip(0, count - 1)], now)
        joined, exists = join(now, other) if reverse else join(other, now), (partner >= 0) & (partner < count)
        return select(exists, joined, now), None

    return lax.scan(double, elements, 2 ** jnp.arange((count - 1).bit_length()))[0]


class ScanElement(NamedTuple):
    """Some consecutive steps, given their own potentials.

    From a state s they lead to matrix s + offset + noise ε, and their message about s is slope·s - |chol s|² / 2.
    """

    matrix: Array
    offset: Array
    noise: Array
    slope: Array
    chol: Array


def _precede(potentials: Potentials, transition: Transition, later: ScanElement) -> ScanElement:
    """One step, whose pair is (u, s), and then `later`."""
    free = transition.matrix.shape[-1] - later.offset.shape[-1]
    message, eliminated = backward_step((later.slope, later.chol), potentials, transition, free)
    (shift, gain, scale, _), through = conditional_of(eliminated), matmul(later.matrix, transition.matrix)
    from_latents, from_state = through[..., :free], through[..., free:]
    offset = matvec(from_latents, shift) + matvec(later.matrix, transition.offset) + later.offset
    noise = cholesky_of_sum(matmul(from_latents, scale), later.noise)
    return ScanElement(from_state + matmul(from_latents, gain), offset, noise, *message)


def scan_elements(potentials: Potentials, transition: Transition) -> ScanElement:
    """One for each step."""
    zeros = jnp.zeros((*transition.offset.shape, states := transition.offset.shape[-1]))
    nothing = ScanElement(zeros + jnp.eye(states), zeros[..., 0], zeros, zeros[..., 0], zeros)
    return _precede(*latents_first(potentials, transition.dense()), nothing)


def combine(earlier: ScanElement, later: ScanElement) -> ScanElement:
    """The associative operator. It treats `earlier` as one step, whose latent values are its noise."""
    zeros = jnp.zeros_like(earlier.chol)
    rows = jnp.block([[zeros + jnp.eye(zeros.shape[-1]), zeros], [zeros, earlier.chol]])
    potentials = Potentials(zeros[..., 0, 0], jnp.concatenate([zeros[..., 0], earlier.slope], -1), rows)
    return _precede(potentials, Transition(jnp.concatenate([earlier.noise, earlier.matrix], -1), earlier.offset), later)
