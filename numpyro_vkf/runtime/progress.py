"""A progress bar for long jobs."""

from typing import Any

from tqdm.auto import tqdm

_QUIET_SECONDS = 20  # a shorter job shows no progress bar


def with_progress(items: Any, unit: str) -> Any:
    return tqdm(items, desc="AutoVKF", unit=unit, delay=_QUIET_SECONDS, leave=False, disable=None)
