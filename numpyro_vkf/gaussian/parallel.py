"""Parallel-in-time forms of the recursions: log₂ T rounds over all steps at once, in place of T steps in turn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.gaussian.factors import Factors, Transition
from numpyro_vkf.gaussian.linalg import joint_root, matmul, matvec, select
from numpyro_vkf.gaussian.riccati import latents_first, retreat, solve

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


def cumulative(join: Callable[[Any, Any], Any], elements: Any, *, reverse: bool = False) -> Any:
    """An associative scan along axis 0, with `join(earlier, later)`.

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


class Span(NamedTuple):
    """Some consecutive steps, given their own factors.

    From a state s they hand on matrix s + offset + noise ε, and they say slope·s - |root s|² / 2 of it.
    """

    matrix: Array
    offset: Array
    noise: Array
    slope: Array
    root: Array


def _precede(factors: Factors, transition: Transition, later: Span) -> Span:
    """One step, whose pair is (u, s), and then `later`."""
    free = transition.matrix.shape[-1] - later.offset.shape[-1]
    message, eliminated = retreat((later.slope, later.root), factors, transition, free)
    (shift, gain, scale, _), through = solve(eliminated), matmul(later.matrix, transition.matrix)
    from_latents, from_state = through[..., :free], through[..., free:]
    offset = matvec(from_latents, shift) + matvec(later.matrix, transition.defect) + later.offset
    noise = joint_root(matmul(from_latents, scale), later.noise)
    return Span(from_state + matmul(from_latents, gain), offset, noise, *message)


def spans(factors: Factors, transition: Transition) -> Span:
    """One for each step."""
    zeros = jnp.zeros((*transition.defect.shape, states := transition.defect.shape[-1]))
    nothing = Span(zeros + jnp.eye(states), zeros[..., 0], zeros, zeros[..., 0], zeros)
    return _precede(*latents_first(factors, transition), nothing)


def join_spans(earlier: Span, later: Span) -> Span:
    """A span is one step, whose latent values are its noise."""
    zeros = jnp.zeros_like(earlier.root)
    rows = jnp.block([[zeros + jnp.eye(zeros.shape[-1]), zeros], [zeros, earlier.root]])
    factors = Factors(zeros[..., 0, 0], jnp.concatenate([zeros[..., 0], earlier.slope], -1), rows)
    return _precede(factors, Transition(jnp.concatenate([earlier.noise, earlier.matrix], -1), earlier.offset), later)
