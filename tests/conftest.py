import contextlib
import gc
import itertools
import os
import zlib

import jax
import pytest

# The device count is fixed at startup, so test_across_devices.py runs this directory in a
# subprocess that sets it.
if "device_count=4" not in os.environ.get("XLA_FLAGS", ""):
    collect_ignore = ["multi_device"]


# Tracing allocates millions of objects. By default, collecting them takes 5% of the suite's time.
gc.set_threshold(200_000)


def pytest_addoption(parser):
    parser.addoption(
        "--optimized", action="store_true", help="compile every test with LLVM optimizations"
    )


@pytest.hookimpl(tryfirst=True)  # before the selection by marker
def pytest_collection_modifyitems(items):
    """Mark all but one parameter set of each test as slow. A hash varies the dtype and method."""
    by_name = sorted(items, key=get_function_id)
    for function_id, group in itertools.groupby(by_name, get_function_id):
        cases = list(group)
        del cases[zlib.crc32(function_id.encode()) % len(cases)]
        for case in cases:
            case.add_marker(pytest.mark.slow)


def get_function_id(item):
    return item.nodeid.partition("[")[0]


@pytest.fixture(autouse=True)
def llvm_optimizations(request, monkeypatch):
    """Disable LLVM optimizations, except under the `optimized` marker or `--optimized`.

    Compilation dominates the suite. This shortens it by about a third, and makes the generated
    code up to ten times slower. HLO passes and buffer assignment are unaffected.
    """
    is_optimized = request.config.getoption("optimized") or "optimized" in request.keywords
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(not is_optimized))  # subprocesses


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Each program maps memory for its kernels, and Linux allows a process 65,530 mappings."""
    yield
    jax.clear_caches()
    gc.collect()


@contextlib.contextmanager
def set_x64(is_enabled):
    """Also globally, since XLA may run a host callback on another thread."""
    jax.config.update("jax_enable_x64", is_enabled)
    with jax.enable_x64(is_enabled):  # which an example cannot override
        yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(autouse=True)
def float64():
    """Tests run in float64, unless they take `dtype`."""
    with set_x64(True):
        yield


@pytest.fixture
def without_float64(monkeypatch):
    """Derivatives have only float32 products, as on a TPU."""
    monkeypatch.setattr("jqn.tracing.promotion._can_promote", lambda _: False)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(params=["float64", "float32"])
def dtype(request, float64):
    with set_x64(request.param == "float64"):
        yield request.param
