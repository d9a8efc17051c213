"""Helpers for seeded families of fits. A family is one jitted `vmap`, so it compiles once."""

import functools

import jax
import numpy as np
import pytest

import jqn


def parametrize_solvers(*cases):
    """Parametrize `method` and the `dtype` fixture, from strings such as "lbfgs-float32"."""
    pairs = [pytest.param(*case.split("-"), id=case) for case in cases]
    return pytest.mark.parametrize(("method", "dtype"), pairs, indirect=["dtype"])


def make_family(make_problem, seed_count):
    """Stack the pytrees that `make_problem(rng)` returns for seeds 0 to `seed_count` - 1."""
    problems = [make_problem(np.random.default_rng([seed, 2718])) for seed in range(seed_count)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *problems)


@functools.cache
def make_batch_solver(loss, method, **options):
    def solve(start, args, bounds):
        return jqn.minimize(loss, start, args, method, bounds=bounds, **options)

    return jax.jit(jax.vmap(solve, (0, 0, None)))


def solve_family(loss, starts, args, method, bounds=None, **options):
    """Return the batched `Result` as NumPy arrays. The batch shares `bounds` and `options`."""
    return jax.device_get(make_batch_solver(loss, method, **options)(starts, args, bounds))


def get_element(batch, index):
    return jax.tree.map(lambda leaf: leaf[index], batch)


def assert_rate(is_expected, min_rate, batch):
    """Assert that `is_expected` holds for at least the fraction `min_rate` of `batch`."""
    seeds = np.flatnonzero(~np.asarray(is_expected))
    examples = [
        f"seed {seed}: {jqn.Status(int(batch.status[seed])).name}, "
        f"value={batch.value[seed]:.7g}, evals={batch.evals[seed]}"
        for seed in seeds[:5]
    ]
    rate = np.mean(is_expected)
    assert rate >= min_rate, f"rate {rate:.2f} is below {min_rate}: {examples}"


def assert_solved(batch, is_solved, min_rate=0.98):
    """Assert that no success is false, and that at least `min_rate` of the solves succeed."""
    assert_rate(is_solved | ~batch.success, 1, batch)
    assert_rate(batch.success, min_rate, batch)
