"""How an element depends on the inputs in question, and how each elementwise operation changes that."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np


class Degree(IntEnum):
    """EXPONENTIAL and LOGISTIC are those functions of something affine, so a log or a logit link undoes them.

    OTHER varies, but with inputs that are not in question. It may be added to something affine, but not scale it.
    """

    CONSTANT = 0
    OTHER = 1
    AFFINE = 2
    EXPONENTIAL = 3
    LOGISTIC = 4
    CONTINUOUS = 5
    DISCONTINUOUS = 6  # or possibly so: what follows a threshold may still be continuous


CONSTANT, OTHER, AFFINE, EXPONENTIAL, LOGISTIC, CONTINUOUS, DISCONTINUOUS = Degree


def _table(rule: Callable[..., int], operands: int) -> np.ndarray:
    return np.vectorize(rule, [np.int32])(*np.indices((len(Degree),) * operands))


def _nonlinear(*degrees: int) -> int:
    return max(degrees) if max(degrees) <= OTHER else max(*degrees, CONTINUOUS)


def _sum(*degrees: int) -> int:
    return max(degrees) if max(degrees) <= AFFINE else _nonlinear(*degrees)


def _product(a: int, b: int) -> int:
    if {a, b} == {CONSTANT, AFFINE}:
        return AFFINE
    return EXPONENTIAL if max(a, b) == EXPONENTIAL and AFFINE not in (a, b) else _nonlinear(a, b)


def _power(base: int, exponent: int) -> int:
    is_exponential = (base, exponent) in [(EXPONENTIAL, CONSTANT), (CONSTANT, AFFINE)]
    return EXPONENTIAL if is_exponential else _nonlinear(base, exponent)


def _choice(a: int, b: int) -> int:
    return max(a, b) if a == b or min(a, b) <= OTHER else _nonlinear(a, b)


def _mapping(before: Degree, after: Degree) -> np.ndarray:
    return _table(lambda degree: after if degree == before else _nonlinear(degree), 1)


SAME = _table(lambda degree: degree, 1)
NONLINEAR = _table(_nonlinear, 1)
JUMP = _table(lambda degree: degree if degree <= OTHER else DISCONTINUOUS, 1)
SMOOTHED = _table(lambda degree: min(degree, CONTINUOUS), 1)
SUMMED = _table(_sum, 1)
CHOICE = _table(_choice, 2)  # one or the other, as the data say
PRODUCT = _table(_product, 2)
# A test for NaN or infinity. Of something affine, or its link, it only guards against overflow.
FINITENESS = _table(lambda degree: CONSTANT if degree <= LOGISTIC else DISCONTINUOUS, 1)
# From the degrees of a selection's predicate and of its cases.
SELECTION = _table(lambda which, cases: max(JUMP[which], _nonlinear(cases)) if which else cases, 2)

_CONTINUOUS = """abs acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e clamp complex cos cosh
    cospi digamma erf erf_inv erfc exp2m1 expm1 fma fmuladd igamma igamma_grad_a igammac lgamma log1p log2p1 max min
    one_minus_square polygamma polynomial regularized_incomplete_beta sin sinh sinpi tan tanh tanpi zeta"""
_JUMPS = """and atan2 atan2pi ceil clz eq_to floor ge gt le le_to lt lt_to nextafter not or population_count rem round
    shift_left shift_right_arithmetic shift_right_logical sign stop_gradient xor"""

# By primitive. A table with one axis applies to the highest of the operands' degrees.
ELEMENTWISE = {
    **dict.fromkeys(_CONTINUOUS.split(), NONLINEAR),
    **dict.fromkeys(_JUMPS.split(), JUMP),
    **dict.fromkeys(["add", "add_any", "sub", "neg", "real", "imag", "conj"], SUMMED),
    **dict.fromkeys(["copy", "name", "reduce_precision", "sharding_constraint", "reshard"], SAME),
    **dict.fromkeys(["sqrt", "rsqrt", "cbrt", "square", "integer_pow"], _mapping(EXPONENTIAL, EXPONENTIAL)),
    **dict.fromkeys(["exp", "exp2"], _mapping(AFFINE, EXPONENTIAL)),
    **dict.fromkeys(["log", "log2"], _mapping(EXPONENTIAL, AFFINE)),
    "logistic": _mapping(AFFINE, LOGISTIC),
    "mul": PRODUCT,
    "div": _table(lambda a, b: _nonlinear(a, b) if b == AFFINE else _product(a, b), 2),
    "pow": _table(_power, 2),
}
