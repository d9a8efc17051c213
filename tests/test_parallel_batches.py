"""An eager `vmap` runs in parts on several threads, with the results of the whole batch."""

import re
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import rosenbrock
from support import RecordingLoss, record_compilations

import jqn
from jqn.execution import parallel

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="needs a single CPU device"
)
RNG = np.random.default_rng(0)
STARTS = RNG.normal(size=(37, 3))  # a prime count, so the last part is incomplete


@pytest.fixture
def part_sizes(monkeypatch):
    """The part size of each batch that is split, on a machine with two cores."""
    sizes, solve_in_parts = [], parallel._solve_in_parts

    def record_size(solve_traced, batch, part_size):
        sizes.append(part_size)
        return solve_in_parts(solve_traced, batch, part_size)

    monkeypatch.setattr(parallel, "_solve_in_parts", record_size)
    monkeypatch.setattr(parallel, "_get_cpu_count", lambda: 2)
    return sizes


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parallel, "_MIN_PART_WORK", 1)
    monkeypatch.setattr(parallel, "_MAX_PARTS_PER_THREAD", 4)


def solve_rosenbrock(start, **options):
    return jqn.lbfgs(rosenbrock, start, **options)


def assert_equals_whole_batch(function, *inputs):
    actual = jax.tree.leaves(function(*inputs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel, "_get_cpu_count", lambda: 1)
        expected = jax.tree.leaves(function(*inputs))
    chex.assert_trees_all_equal(actual, expected)
    assert [(jax.typeof(x), x.committed) for x in actual] == [
        (jax.typeof(x), x.committed) for x in expected
    ]


SOLVES = {
    "lbfgs": solve_rosenbrock,
    "trace": lambda x: solve_rosenbrock(x, trace="params", max_steps=9, bounds=(-1, 0.8)),
    "warm_start": lambda x: solve_rosenbrock(x, state=solve_rosenbrock(x, max_steps=3).state),
    "newton_cg": lambda x: jqn.newton_cg(rosenbrock, x),
    "least_squares": lambda x: jqn.least_squares(lambda p: jnp.exp(p) - x**2 - 1, np.zeros(3)),
    "constraints": lambda x: solve_rosenbrock(x, constraints=[jqn.Equality(lambda p: p @ p - 1)]),
    "grad": jax.grad(lambda x: jqn.lbfgs(lambda p: rosenbrock(p - x), np.zeros(3)).params[0]),
}


@pytest.mark.parametrize("name", SOLVES)
def test_parts_give_the_results_of_the_whole_batch(part_sizes, small_parts, name):
    assert_equals_whole_batch(jax.vmap(SOLVES[name]), STARTS)
    assert set(part_sizes) == {5}


@pytest.mark.slow
def test_derivatives_of_a_batch_that_is_split(part_sizes, small_parts):
    def compute_sum(shift):
        solve = jax.vmap(lambda x: jqn.lbfgs(lambda p: jnp.cosh(p - shift**2 - x).sum(), x).params)
        return solve(STARTS).sum()

    actual = jax.jvp(jax.grad(compute_sum), (0.5,), (1.0,))
    np.testing.assert_allclose(actual, [STARTS.size, 2 * STARTS.size], rtol=1e-6)
    assert part_sizes == [5]


@pytest.mark.slow
def test_nested_vmap_of_committed_arrays_is_split_as_one_batch(part_sizes, small_parts):
    solve = jax.vmap(jax.vmap(lambda x, k: solve_rosenbrock(x, max_steps=k), (0, None)), (None, 0))
    assert_equals_whole_batch(solve, jax.device_put(STARTS, jax.devices()[0]), np.array([4, 99]))
    assert part_sizes == [10]


@pytest.mark.slow
def test_a_lockstep_group_is_one_part(part_sizes):
    features = jnp.asarray(RNG.normal(size=(400, 400)))

    def solve(target):
        loss = lambda w: jnp.logaddexp(0, target * (features @ w)).sum()  # noqa: E731
        return jqn.lbfgs(loss, np.zeros(400), max_steps=3, memory=2)

    assert_equals_whole_batch(jax.vmap(solve), RNG.normal(size=(71, 400)))
    assert part_sizes == [36]


def test_parts_share_one_program_with_the_settings_of_the_caller(part_sizes, small_parts):
    jax.config.update("jax_enable_x64", False)  # the fixture keeps it on for this thread
    with record_compilations() as durations:
        solve = jax.vmap(lambda x: solve_rosenbrock(x, gtol=1e-11).params)
        np.testing.assert_allclose(solve(STARTS), 1, rtol=1e-9)
        first_count = len(durations)
        solve(STARTS + 1)
    assert part_sizes == [5, 5] and len(durations) == first_count
    with jax.enable_x64(False):
        jax.config.update("jax_enable_x64", True)
        assert solve(STARTS).dtype == np.float32


def test_one_bar_counts_all_parts(part_sizes, small_parts, capsys):
    jax.vmap(lambda x: solve_rosenbrock(x, progress=True))(STARTS)
    (bar,) = capsys.readouterr().err.splitlines()[-1:]
    assert part_sizes == [5] and re.search(r"37/37.*37 CONVERGED", bar)


def test_ctrl_c_cancels_the_pending_parts(part_sizes, small_parts, monkeypatch):
    started_count, release = threading.Semaphore(0), threading.Event()
    starts = []

    class InterruptedPool(parallel.ThreadPoolExecutor):
        def map(self, function, items):
            for item in items:
                self.submit(
                    lambda x: (starts.append(x), started_count.release(), release.wait()), item
                )
            assert started_count.acquire(timeout=60) and started_count.acquire(timeout=60)
            raise KeyboardInterrupt

    monkeypatch.setattr(parallel, "ThreadPoolExecutor", InterruptedPool)
    try:
        with pytest.raises(KeyboardInterrupt):  # while both threads are still blocked
            jax.vmap(solve_rosenbrock)(STARTS)
    finally:
        release.set()
    for thread in threading.enumerate():
        if thread.name.startswith("jqn-batch"):
            thread.join()
    assert sorted(starts) == [0, 5]


def test_an_oversized_trace_is_rejected_for_the_whole_batch(part_sizes, small_parts):
    with pytest.raises(ValueError, match="traces of 37 "):
        jax.vmap(lambda x: solve_rosenbrock(x, trace=True, max_steps=10**7))(STARTS)


def call_with_debug_nans():
    with jax.debug_nans(True):
        assert not parallel._are_threads_allowed()


UNSPLIT_CALLS = {
    "jit": lambda: jax.jit(lambda: jax.vmap(solve_rosenbrock)(STARTS))(),
    "callback": lambda: jax.vmap(lambda x: solve_rosenbrock(x, callback=lambda _: True))(STARTS),
    "side_effect": lambda: jax.vmap(lambda x: jqn.lbfgs(RecordingLoss(rosenbrock), x))(STARTS),
    "key_in_aux": lambda: jax.vmap(
        lambda x: jqn.lbfgs(lambda p: (p @ p, jax.random.key(0)), x, has_aux=True)
    )(STARTS),
    "large_arrays": lambda: jax.vmap(lambda x: jqn.lbfgs(lambda p: p @ p, x, max_steps=1))(
        np.ones((4, 2**16))
    ),
    "debug_nans": call_with_debug_nans,
}


@pytest.mark.parametrize("name", UNSPLIT_CALLS)
def test_batches_that_need_the_calling_thread_are_not_split(part_sizes, small_parts, name):
    jax.block_until_ready(UNSPLIT_CALLS[name]())
    assert not part_sizes


def test_a_small_batch_is_not_split(part_sizes):
    assert jax.vmap(solve_rosenbrock)(STARTS).success.all() and not part_sizes
