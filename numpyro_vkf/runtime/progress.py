"""One line that shows what a long call is doing."""

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

QUIET_SECONDS = 5.0  # a shorter call shows nothing


class Status:
    """The stage of a job, and its time. A thread draws the line, so the clock goes on while JAX compiles."""

    def __init__(self, stage: str) -> None:
        self.stage, self.counts = stage, dict[str, str]()
        self._start, self._lock = time.monotonic(), threading.Lock()
        self._line: tqdm | None = None

    def show(self, stage: str) -> None:
        self.stage = stage
        if self._line is not None:
            self.draw()

    def draw(self) -> None:
        elapsed = tqdm.format_interval(time.monotonic() - self._start)
        text = ", ".join([f"AutoVKF [{elapsed}] {self.stage}", *self.counts.copy().values()])
        with self._lock:
            if self._line is None:
                self._line = tqdm(desc=text, bar_format="{desc}", leave=False)
            self._line.set_description_str(text)

    def keep_drawing(self, delay: float, is_done: threading.Event) -> None:
        while not is_done.wait(delay):
            self.draw()
            delay = 1.0
        if self._line is not None:
            self._line.close()


_current: ContextVar[Status | None] = ContextVar("status", default=None)


@contextmanager
def working(stage: str, *, at_once: bool = False, is_shown: bool = True) -> Iterator[Status]:
    """A context, or a decorator, for a job that may be long. A job inside another shows nothing of its own."""
    if _current.get() is not None:
        yield Status(stage)
        return
    status, is_done = Status(stage), threading.Event()
    delay = threading.TIMEOUT_MAX if not is_shown else 1.0 if at_once else QUIET_SECONDS
    if is_shown and at_once:
        status.draw()
    clock = threading.Thread(target=status.keep_drawing, args=(delay, is_done), daemon=True)
    token = _current.set(status)
    clock.start()
    try:
        yield status
    finally:
        _current.reset(token)
        is_done.set()
        clock.join()


def with_progress(items: Collection[Item], unit: str) -> Iterator[Item]:
    """The items, counted on the line of the job that is being done."""
    counts = (_current.get() or Status("")).counts
    try:
        for number, item in enumerate(items, 1):
            counts[unit] = f"{unit} {number:,} of {len(items):,}"
            yield item
    finally:
        counts.pop(unit, None)
