"""NUTS's posterior means and sds for the models in `cases.py`, stored with the data that they are for."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.grid import Moments
from tests.nuts.cases import CASES

FOLDER = Path(__file__).parent


class Reference(NamedTuple):
    model: Callable
    args: tuple
    moments: dict[str, Moments]


def load(name):
    with np.load(FOLDER / f"{name}.npz") as stored:
        args = tuple(stored[key] for key in stored if key.startswith("arr_"))
        moments = {key: Moments(*stored[key]) for key in stored if not key.startswith("arr_")}
    return Reference(CASES[name].model, args, moments)
