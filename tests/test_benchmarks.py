"""The benchmark harness: step counts, timeouts, the floor and the tables."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import harness
from benchmarks import target as target_module
from benchmarks.harness import FLOOR, Table, Timeout
from benchmarks.problems import Task
from benchmarks.problems.holdout import HOLDOUT_TASKS
from benchmarks.solvers import Solution, StepLimitSolver
from benchmarks.target import Target, compute_checksum, read_minima

TOLERANCE = 1e-6


def make_target():
    """The loss equals its parameter, so that a mock solver returns the gap itself."""
    return Target(Task(jnp.sum, np.ones(1), min_value=0.0), TOLERANCE)


def make_mock_solver(expected_step_count, *, exponent=1.0, step_seconds=0.0, last_step=np.inf):
    """Return a solver that first reaches the target at `expected_step_count`."""

    def solve(max_steps, target):
        step_count = min(max_steps, last_step, expected_step_count if target > 0 else np.inf)
        time.sleep(step_count * step_seconds)
        gap = TOLERANCE ** ((step_count / (expected_step_count - 0.5)) ** exponent)
        return Solution(np.array([gap]), step_count, step_count + 1)

    return solve


def test_search_finds_the_step_count_within_one_percent():
    target = make_target()
    for expected in (1, 7, 8, 9, 55, 199, 1234, 15_000):
        for exponent in (0.3, 1, 4):
            solve = StepLimitSolver(make_mock_solver(expected, exponent=exponent))
            job = target.find_jobs({"jqn": solve})["jqn"]
            assert expected <= job.steps <= 1.01 * expected
            assert job.evals == job.steps + 1


def test_baselines_are_timed_or_time_out_or_do_not_reach_the_target(monkeypatch):
    monkeypatch.setattr(target_module, "MIN_TIMEOUT", 0.05)
    target = make_target()
    jobs = target.find_jobs(
        {
            "jqn": StepLimitSolver(make_mock_solver(20)),
            "slow": make_mock_solver(10_000, step_seconds=0.01),
            "fast": make_mock_solver(300),
            "without target": StepLimitSolver(make_mock_solver(40)),
            "stalled": make_mock_solver(300, last_step=5),
        }
    )
    assert (jobs["fast"].steps, jobs["without target"].steps) == (300, 40)
    assert isinstance(jobs["slow"], Timeout) and jobs["slow"] >= 0.05
    assert "stalled" not in jobs
    times = target.time_jobs(jobs)
    assert set(times) == {*jobs, FLOOR} and isinstance(times["slow"], Timeout)


def test_timing_drops_invalid_results_and_merges_variants():
    jobs = {"a/slow": lambda: time.sleep(0.02), "a/fast": lambda: None, "b": lambda: "invalid"}
    times = harness.time_interleaved(jobs, is_valid=lambda _, result: result is None)
    assert list(times) == ["a"] and times["a"] < 0.02


def test_floor_program_needs_every_value_and_gradient():
    """With a nonzero step size, the same executable must perform gradient descent."""
    value_and_grad = jax.value_and_grad(lambda x, scale: scale * x @ x)
    job = harness.compile_floor(value_and_grad, np.ones(3), (np.float64(0.5),))(4)
    params, total = job()
    assert (params == 1).all() and total == 4 * 1.5
    params, _ = job.func(job.args[0], jnp.full((), 0.5, job.args[1].dtype), *job.args[2:])
    assert (params == 0.5**4).all() and job.func._cache_size() == 1


def test_table_excludes_the_floor_from_ratios_and_marks_timeouts(capsys):
    with Table("Title", ["jqn", "optax", "scipy"], unit=1) as table:
        table.add_row("a", 1, {"jqn": 2, "optax": 4, "scipy": Timeout(9), FLOOR: 1})
        table.add_row("b", 1, {"jqn": 1, "scipy": Timeout(8), FLOOR: 1})
        table.add_row("c", 1, {"optax": 4})
    assert capsys.readouterr().out.splitlines()[-5:] == [
        "| a | 1 | 2 | 4 | timeout at 9 | 1 | 2.00 |",
        "| b | 1 | 1 | not reached | timeout at 8 | 1 | > 8.00 |",
        "| c | 1 | not reached | 4 | not reached | - | - |",
        "",
        "- Ratio: geometric mean 4.00, minimum 2.00; no ratio in 1 of 3 rows",
    ]


def test_cold_job_bypasses_the_compilation_cache(tmp_path):
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    previous_options = {name: getattr(jax.config, name) for name in names}
    x = np.ones(3)
    try:
        harness.enable_compilation_cache(tmp_path)
        harness.make_cold_job(lambda: jax.jit(lambda x: x + 1), x)()
        assert not list(tmp_path.iterdir())
        jax.jit(lambda x: x + 2)(x)
        assert list(tmp_path.iterdir())
    finally:
        for name, value in previous_options.items():
            jax.config.update(name, value)
        harness.compilation_cache.reset_cache()


@pytest.mark.parametrize("case", HOLDOUT_TASKS)
def test_holdout_task_matches_its_recorded_minimum(case):
    task = HOLDOUT_TASKS[case]()
    if task.min_value is None:
        assert compute_checksum(task) == pytest.approx(read_minima()[case]["checksum"], rel=1e-11)
