"""Times rivals in turns, so that a busy machine slows them alike."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def race(jobs: dict[str, Callable[[], Any]], rounds: int, repeats: int = 1) -> tuple[dict, dict[str, float]]:
    """Each job's result, from a first call that is not timed, and its median seconds for a call.

    In each round a job runs `repeats` times in a row, as its first run pays for the memory that another has freed.
    """
    results, times = {name: jax.block_until_ready(job()) for name, job in jobs.items()}, {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            for _ in range(repeats):
                start = time.perf_counter()
                jax.block_until_ready(job())
                times[name].append(time.perf_counter() - start)
    return results, {name: float(np.median(seconds)) for name, seconds in times.items()}


def rms_error(mean: Any, exact: Any) -> float:
    """In the exact sds."""
    return float(np.sqrt(np.mean(((np.reshape(mean, exact.mean.shape) - exact.mean) / exact.sd) ** 2)))


def run_parts(description: str | None, *parts: Callable[[], None]) -> None:
    """Those that the command line names, or else all."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(by_name))
    for name in parser.parse_args().parts:
        by_name[name]()
