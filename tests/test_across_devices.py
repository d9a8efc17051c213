"""Solves on several devices. The device count is fixed at start-up, so these start processes.

They are the slowest tests. This file sorts first, so that the others run beside them.
"""

import json
import os
import pathlib
import socket
import subprocess
import sys

import pytest

TESTS_DIRECTORY = pathlib.Path(__file__).parent
CPU_ENVIRONMENT = {**os.environ, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}


@pytest.mark.slow
def test_on_four_host_devices(pytestconfig):
    options = ["-m", "", *(["--optimized"] if pytestconfig.getoption("optimized") else [])]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n0", TESTS_DIRECTORY / "multi_device", *options],
        env={**CPU_ENVIRONMENT, "XLA_FLAGS": "--xla_force_host_platform_device_count=4"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
def test_two_processes_take_the_same_steps():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, TESTS_DIRECTORY / "two_processes.py", str(port)]
    env = {
        name: value
        for name, value in CPU_ENVIRONMENT.items()
        if not name.lower().endswith("_proxy")
    }
    processes = [
        subprocess.Popen([*command, rank], env=env, stdout=subprocess.PIPE) for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert len(first) == 6
    assert all(case["succeeded"] and case["error"] < 1e-6 for case in first.values())
