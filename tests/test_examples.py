"""The example and the manual's code, run as a user would run them."""

import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{page}.md" for page in ("api", "streaming", "panels", "models", "checking"))]


def run(script, *options, cwd):
    result = subprocess.run([sys.executable, ROOT / script, *options], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_time_varying_regression(tmp_path):
    printed = run("examples/tvr.py", "--quick", "--loss", "filter", cwd=tmp_path)
    assert re.search("Device: (CPU|GPU)", printed)
    assert "r_hat" in printed
    filter_row = next(line for line in printed.splitlines() if line.startswith("default encoder"))
    assert filter_row.split()[3:5] == ["0.000", "1.000"]
    saved = {path.name for path in (tmp_path / "tvr_output").iterdir() if path.stat().st_size > 1000}
    assert saved == {"filter.png", "training.png", "variances.png", "autovkf.nc", "nuts.nc"}


@pytest.mark.xdist_group("manual")  # the pages share compiled code
@pytest.mark.parametrize("page", PAGES)
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_volatility(tmp_path):
    printed = run("examples/volatility.py", "--quick", cwd=tmp_path)
    assert 90 < float(re.search(r"covered ([\d.]+)%", printed)[1]) <= 100
    assert {path.name for path in (tmp_path / "volatility_output").iterdir()} == {"guide.npz", "volatility.png"}


def test_panel(tmp_path):
    printed = run("examples/panel.py", "--quick", cwd=tmp_path)
    error, ratio = map(float, re.search(r"log_rate +(\S+) +(\S+)", printed).groups())
    assert error < 0.2 and 0.9 < ratio < 1.1
    assert (tmp_path / "panel_output" / "panel.png").stat().st_size > 1000
