"""The examples and the manual's code, run as a user would run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
BLOCKS = {
    str(page.relative_to(ROOT)): blocks
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def run(script, *options, cwd):
    env = os.environ | {"PYTHONPATH": str(ROOT)}  # the clone's package, and not an installed copy
    result = subprocess.run([sys.executable, ROOT / script, *options], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_example_has_a_test():
    tested = set(re.findall(r'run\("(examples/\w+\.py)", "--quick"', Path(__file__).read_text()))
    assert tested == {f"examples/{path.name}" for path in ROOT.glob("examples/*.py")}


def test_ames(tmp_path):
    printed = run("examples/ames.py", "--quick", cwd=tmp_path)
    lines = {name: fit for name, *fit in re.findall(r"   (\w.*?) +slope +(\S+) +intercept +(\S+)", printed)}
    for method in (
        "Normal equations",
        "Batch gradient descent",
        "Maximum likelihood",
        "Kalman filter, at the last sale",
    ):
        assert lines[method] == ["108.90", "14,152.71"]
    slope, intercept = lines["Stochastic gradient descent"]
    assert slope == "108.90" and abs(float(intercept.replace(",", "")) - 14152.71) < 2
    assert lines["its sds"] == lines["least squares' standard errors"]
    errors = [int(x.replace(",", "")) for x in re.findall(r"\$ *([\d,]+) +[+-]", printed)]
    assert len(errors) == 6 and max(errors) < 1.1 * min(errors)
    assert "no fault found" in printed
    now, ahead = (float(high) - float(low) for low, high in re.findall(r"index in .* (\S+) to (\S+)\)", printed))
    assert 0 < now < ahead
    saved = {path.name for path in (tmp_path / "ames_output").iterdir()}
    assert saved == {"descent.gif", "filter.png", "curves.png", "index.png"}
    with Image.open(tmp_path / "ames_output" / "descent.gif") as animation:
        assert animation.n_frames == 10


def test_time_varying_regression(tmp_path):
    printed = run("examples/tvr.py", "--quick", "--loss", "filter", cwd=tmp_path)
    assert re.search("Device: (CPU|GPU)", printed)
    assert "r_hat" in printed
    filter_row = next(line for line in printed.splitlines() if line.startswith("default encoder"))
    assert filter_row.split()[3:5] == ["0.000", "1.000"]
    saved = {path.name for path in (tmp_path / "tvr_output").iterdir() if path.stat().st_size > 1000}
    assert saved == {"filter.png", "training.png", "variances.png", "autovkf.nc", "nuts.nc"}


@pytest.mark.xdist_group("manual")  # the pages share compiled code
@pytest.mark.parametrize("page", BLOCKS)
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    exec("\n".join(BLOCKS[page]), {})


def test_volatility(tmp_path):
    printed = run("examples/volatility.py", "--quick", cwd=tmp_path)
    # It is 96.8: returns have a longer left tail than the model, and it is trained on one calm year.
    assert 96 < float(re.search(r"covered ([\d.]+)%", printed)[1]) < 100
    assert {path.name for path in (tmp_path / "volatility_output").iterdir()} == {"guide.npz", "volatility.png"}


def test_panel(tmp_path):
    printed = run("examples/panel.py", "--quick", cwd=tmp_path)
    error, ratio = map(float, re.search(r"log_rate +(\S+) +(\S+)", printed).groups())
    assert error < 0.2 and 0.9 < ratio < 1.1
    assert (tmp_path / "panel_output" / "panel.png").stat().st_size > 1000
