"""Progress lines, and the bound on compiled code."""

import gc
import threading
from pathlib import Path

import numpy as np
import pytest

from numpyro_vkf.runtime import compiling, progress
from numpyro_vkf.runtime.cache import Cache
from tests.diagnostics.models import Y, level
from tests.helpers import fit

pytestmark = [pytest.mark.quick, pytest.mark.small]


def test_a_long_call_says_what_it_is_doing_and_a_short_one_nothing(monkeypatch, capsys):
    threads = threading.active_count()
    with progress.working("a short job"):
        assert list(progress.with_progress("ab", "batch")) == ["a", "b"]
    assert not capsys.readouterr().err and threading.active_count() == threads

    with progress.working("a long job", at_once=True) as status, progress.working("an inner job", at_once=True):
        for _ in progress.with_progress("abc", "batch"):
            status.draw()
    assert "a long job, batch 2 of 3" in (shown := capsys.readouterr().err) and "inner" not in shown

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.0)
    fit(level, Y)
    assert "finding where to start" in capsys.readouterr().err


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists its memory maps")
def test_compiled_code_is_released_as_other_shapes_take_its_place(monkeypatch):
    monkeypatch.setattr(compiling, "_programs", Cache(5))
    double, counts = compiling.jit_once(lambda x: 2 * x), []
    for lengths in (range(1, 11), range(11, 61)):
        assert all(np.sum(np.asarray(double(np.ones(length)))) == 2 * length for length in lengths)
        gc.collect()
        counts.append(Path("/proc/self/maps").read_text().count("\n"))
    assert counts[1] < counts[0] + 25
