"""Sharding the series over devices and processes changes nothing but rounding."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


def launch(out, devices, *cluster, hash_seed="0", **options):
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count={devices}"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": hash_seed}
    command = [sys.executable, "-m", "tests.on_devices", out, *cluster]
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, **options)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def results(*launched):
    try:
        assert [process.wait(900) for process in launched] == [0] * len(launched)
    finally:
        for process in launched:
            process.kill()
    return [dict(np.load(process.args[3])) for process in launched]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return results(launch(tmp_path_factory.mktemp("alone") / "out.npz", 1))[0]


@pytest.mark.xdist_group("devices")
@pytest.mark.parametrize("setting", ["four devices", "two processes"])
def test_params_draws_and_filter_are_those_of_one_device(alone, setting, tmp_path):
    if setting == "four devices":
        parts, share = results(launch(tmp_path / "out.npz", 4)), 6
    else:
        coordinator = free_address()
        parts, share = results(*(launch(tmp_path / f"{i}.npz", 1, coordinator, str(i)) for i in range(2))), 12
    for part in parts:
        assert part.pop("gathers") == 0 and part.pop("series_per_device") == share
    assert np.abs(alone["auto_lstm_output"]).max() > 1e-3  # it has trained
    for name in parts[0]:
        np.testing.assert_allclose(np.nanmean([part[name] for part in parts], 0), alone[name], atol=2e-3, err_msg=name)


def test_hosts_that_would_build_different_programs_are_refused(tmp_path):
    address = free_address()
    hosts = [launch(tmp_path / "out", 1, address, i, hash_seed=i, stderr=subprocess.PIPE, text=True) for i in "01"]
    try:
        assert all("PYTHONHASHSEED=0" in host.communicate(timeout=300)[1] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
