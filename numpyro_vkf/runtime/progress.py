"""Progress bars for long jobs."""

import threading
from typing import Any

from tqdm.auto import tqdm

_QUIET_SECONDS = 20  # a shorter job shows no progress bar


def with_progress(items: Any, unit: str) -> Any:
    return tqdm(items, desc="AutoVKF", unit=unit, delay=_QUIET_SECONDS, leave=False, disable=None)


class Status:
    """A context that shows the stage of a job and its time. A thread keeps the clock going while JAX compiles."""

    def __init__(self, stage: str, is_shown: bool) -> None:
        self._line = tqdm(desc=stage, bar_format="AutoVKF [{elapsed}] {desc}", leave=False, disable=not is_shown)
        self._is_done, self._clock = threading.Event(), threading.Thread(target=self._tick, daemon=True)

    def _tick(self) -> None:
        while not self._is_done.wait(1):
            self._line.refresh()

    def show(self, stage: str) -> None:
        self._line.set_description_str(stage)

    def __enter__(self) -> "Status":
        self._clock.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._is_done.set()
        self._clock.join()
        self._line.close()
