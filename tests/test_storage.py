"""The files in `saved/` are named by format version. Every release must open them; never write them again."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample

from numpyro_vkf import (
    AutoVKF,
    CorrectionLSTM,
    ModelError,
    ObservationLSTM,
    StorageError,
    load,
    load_filtered,
    save,
    save_filtered,
)
from numpyro_vkf.diagnostics.fit import find_fit
from numpyro_vkf.storage.archive import FORMAT_VERSION, read
from tests.helpers import KEY, fit, noisy_walk
from tests.saved.cases import CASES, answers

pytestmark = pytest.mark.small

SAVED = Path(__file__).parent / "saved"
Y = noisy_walk(40)


def model(y, family=dist.Normal, name="y"):
    """Its params nest, and on one step alone `start` could pass for an initial site."""
    start, step_sd = sample("start", dist.Normal()), sample("step_sd", dist.LogNormal(-1.0, 0.5))
    (noise,) = numpyro.param("layers", [{"noise": jnp.array(-0.7)}])
    level = start + step_sd * jnp.cumsum(sample("steps", dist.Normal(), sample_shape=(len(y),)))
    sample(name, family(numpyro.deterministic("level", level), jnp.exp(noise["noise"])), obs=y)


@pytest.mark.parametrize(
    ("name", "version"),
    [
        pytest.param(name, version, marks=pytest.mark.xdist_group(name))
        for name, version in itertools.product(CASES, range(3, FORMAT_VERSION + 1))
    ],
)
def test_files_of_every_format_give_the_answers_that_they_gave(name, version, monkeypatch):
    for step in ("planned", "with_stored"):  # the saved draws took one path each, from a Gaussian of its own
        monkeypatch.setattr(f"numpyro_vkf.posterior.{step}", lambda q, *_, **__: q)
    case, stem = CASES[name], SAVED / f"{name}_{version}"
    guide, expected = case.guide(), json.loads(stem.with_suffix(".json").read_text())
    params = load(f"{stem}.guide.npz", guide)
    found = answers(guide, params, load_filtered(f"{stem}.filtered.npz"), case.y)
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, atol=2e-3, err_msg=key)


@pytest.mark.xdist_group("storage")
def test_a_file_of_format_3_knows_its_training_data_also_when_it_is_saved_again(tmp_path):
    guide = AutoVKF(model)
    save(tmp_path / "guide.npz", guide, load(SAVED / "guide_3.npz", guide))
    params = load(tmp_path / "guide.npz", guide := AutoVKF(model))
    fits = [find_fit(guide, params, (y,), None, None, 1, False) for y in (Y[:30], Y[1:31])]
    assert [fit.keeps_globals for fit in fits] == [False, True]


@pytest.mark.xdist_group("storage")
@pytest.mark.quick
def test_nested_params_and_a_site_that_only_training_shows_to_be_global():
    guide, expected = AutoVKF(model), json.loads((SAVED / "answers_3.json").read_text())
    params = load(SAVED / "guide_3.npz", guide)
    assert guide.roles == {"start": "global", "step_sd": "global", "steps": "path"}
    now = guide.update(params, load_filtered(SAVED / "filtered_3.npz"), Y[30:31])
    assert (now.mean["level"][0], now.sd["level"][0]) == pytest.approx(expected["update"], rel=1e-3)
    assert guide.update(params, guide.filter(params, Y[:1]), Y[1:2]).mean["level"][0] == pytest.approx(
        expected["second"], abs=0.01
    )
    draws = guide.sample_posterior(KEY, params, Y[:30], sample_shape=(4000,))["step_sd"]
    assert (draws.mean(), draws.std()) == pytest.approx(expected["step_sd"], rel=0.05)


@pytest.mark.xdist_group("storage")
def test_a_new_process_needs_only_the_files(tmp_path):
    guide = AutoVKF(model)
    params, now = load(SAVED / "guide_3.npz", guide), load_filtered(SAVED / "filtered_3.npz")
    save(tmp_path / "guide", guide, params)
    save_filtered(tmp_path / "now.npz", now)
    assert {path.name for path in tmp_path.iterdir()} == {"guide", "now.npz"}
    assert jax.tree.all(jax.tree.map(np.array_equal, load(tmp_path / "guide", AutoVKF(model)), params))
    assert jax.tree.all(jax.tree.map(np.array_equal, load_filtered(tmp_path / "now.npz"), now))
    script = f"""from tests.test_storage import *
params = load(r"{tmp_path / "guide"}", guide := AutoVKF(model))
print(guide.update(params, load_filtered(r"{tmp_path / "now.npz"}"), Y[30:31]).mean["level"][0])"""
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=SAVED.parents[1], capture_output=True, check=True
    ).stdout
    assert float(printed) == pytest.approx(json.loads((SAVED / "answers_3.json").read_text())["update"][0], rel=1e-3)


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (AutoVKF(lambda y: model(y, name="z")), "only the saved one has site 'y'"),
        (AutoVKF(lambda y: model(y, dist.Laplace)), "differ in site 'y'"),
        (AutoVKF(lambda x, y: model(y)), "fails on arguments like"),
        (AutoVKF(model, encoder=CorrectionLSTM(8)), "hidden_size is 16, not 8"),
        (AutoVKF(model, encoder=ObservationLSTM(lambda y: y[:, None], 16)), "encoder is 'CorrectionLSTM'"),
        (AutoVKF(model, local_sites=["start"]), "local_sites"),
    ],
)
def test_another_guide_is_refused(guide, message):
    with pytest.raises(StorageError, match=message):
        load(SAVED / "guide_3.npz", guide)


def test_a_guide_trained_on_a_table_knows_its_model_and_its_supports(tmp_path):
    def on_a_table(table, step_sd=0.3):
        y = table["y"].to_numpy()
        noise = sample("noise", dist.Uniform(0.0, 2 * y.std()))
        sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(step_sd, len(y))), noise), obs=y)

    save(tmp_path / "guide.npz", *fit(on_a_table, pd.DataFrame({"y": Y})))
    with pytest.raises(StorageError, match="differ in site 'level'"):
        load(tmp_path / "guide.npz", AutoVKF(lambda table: on_a_table(table, 0.5)))
    params = load(tmp_path / "guide.npz", guide := AutoVKF(on_a_table))
    for asked in (guide, AutoVKF(on_a_table)):
        with pytest.raises(ModelError, match="support of global site 'noise'"):
            asked.filter(params, pd.DataFrame({"y": 3 * Y}))


def test_damaged_newer_and_foreign_files_are_refused(tmp_path):
    whole, path = (SAVED / "guide_3.npz").read_bytes(), tmp_path / "bad.npz"
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for content in (b"", whole[:10], whole[: len(whole) // 2], whole[:-1], flipped):
        path.write_bytes(content)
        with pytest.raises(StorageError, match="truncated"):
            load(path, AutoVKF(model))
    for arrays, message in [
        ({"x": Y}, "not a file that"),
        ({"header": '{"format_version": 9}'}, "version 9.*Upgrade"),
        ({"header": '{"format_version": 2}'}, "version 2.*train and save again"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(StorageError, match=message):
            load(path, AutoVKF(model))
    with pytest.raises(StorageError, match="holds a Filtered"):
        load(SAVED / "filtered_3.npz", AutoVKF(model))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(file, **_):
        file.write(b"half")
        raise OSError("disk full")

    guide, path = AutoVKF(model), tmp_path / "guide.npz"
    params = load(SAVED / "guide_3.npz", guide)
    path.write_bytes(b"old")
    with pytest.raises(ModelError, match="seen no data"):
        save(path, AutoVKF(model), params)
    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="disk full"):
        save(path, guide, params)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize(("name", "kind"), [("guide_3.npz", "guide"), ("filtered_3.npz", "Filtered")])
@pytest.mark.quick
def test_a_flipped_bit_is_refused_or_harmless(name, kind, tmp_path):
    whole, path, expected = (SAVED / name).read_bytes(), tmp_path / name, read(SAVED / name, kind)
    starts = [found.start() for found in re.finditer(b"\x93NUMPY|PK\x01\x02|PK\x03\x04|PK\x05\x06", whole)]
    random, refusals = np.random.default_rng(0), 0
    for place in np.minimum(random.choice(starts, 400) + random.integers(64, size=400), len(whole) - 1):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << random.integers(8)]) + whole[place + 1 :])
        try:
            jax.tree.map(np.testing.assert_array_equal, read(path, kind), expected)
        except StorageError:
            refusals += 1
    assert refusals > 100


@pytest.mark.quick
def test_saving_keeps_a_files_mode_and_follows_a_link(tmp_path):
    now, target, link = load_filtered(SAVED / "filtered_3.npz"), tmp_path / "target.npz", tmp_path / "link.npz"
    target.touch(0o640)
    link.symlink_to(target)
    save_filtered(link, now)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    np.testing.assert_array_equal(load_filtered(target).mean["level"], now.mean["level"])
