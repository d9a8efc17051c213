"""Each update of a matrix, along real solves, against the formula in plain NumPy."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import convex_loss, rosenbrock
from support import collect_states, compute_max_error, make_random_quadratic, quadratic

import jqn

START = np.array([-1.2, 1.0, 0.5, -0.3])


def bfgs(h, s, y):
    left = np.eye(len(s)) - np.outer(s, y) / (s @ y)
    return left @ h @ left.T + np.outer(s, s) / (s @ y)


def dfp(h, s, y):
    return h + np.outer(s, s) / (s @ y) - np.outer(h @ y, h @ y) / (y @ h @ y)


def self_scaled_bfgs(h, s, y):
    return bfgs(h / min(1, (s @ y) / (s @ np.linalg.solve(h, s))), s, y)


def broyden(matrix, s, y, self_scaling=True):
    hy = matrix @ y
    b, h = s @ np.linalg.solve(matrix, s) / (s @ y), y @ hy / (s @ y)
    a = b * h - 1
    low, high = min(1, h * (1 - np.sqrt(a / (1 + a)))), min(1, 1 / b)
    theta = max((low - 1) / a, min(1 / low, (1 - b) / b))
    sigma = 1 + theta * a
    root = abs(sigma) ** (1 / (1 - len(s)))
    tau = min(high * root, sigma) if theta <= 0 else high * min(root, 1 / theta)
    v = s / (s @ y) - hy / (y @ hy)
    retained_term = (
        matrix - np.outer(hy, hy) / (y @ hy) + (1 - theta) / sigma * (y @ hy) * np.outer(v, v)
    )
    return retained_term / (tau if self_scaling else 1) + np.outer(s, s) / (s @ y)


def iterate_updates(loss, start, **options):
    """The s, y and inverse Hessians before and after each step."""
    solver = jqn.solver(loss, **options)
    results = [solver.result(state) for state in collect_states(solver, start)]
    for old, new in itertools.pairwise(results):
        matrices = (result.inverse_hessian.to_dense() for result in (old, new))
        yield tuple(map(np.array, (new.params - old.params, new.grad - old.grad, *matrices)))


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) <= 1e-7 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("oracle", "options"),
    [
        (bfgs, {"method": "bfgs", "scaling": "none"}),
        (dfp, {"method": "dfp", "scaling": "scalar"}),
        (self_scaled_bfgs, {"method": "bfgs", "scaling": "none", "self_scaling": True}),
        (broyden, {"method": "broyden", "scaling": "scalar"}),
        (
            functools.partial(broyden, self_scaling=False),
            {"method": "broyden", "scaling": "none", "self_scaling": False},
        ),
    ],
)
def test_dense_update(oracle, options):
    steps = list(iterate_updates(rosenbrock, START, max_steps=20, gtol=1e-2, **options))
    assert len(steps) > 7
    for index, (s, y, before, after) in enumerate(steps):
        if index == 0 and options["scaling"] == "scalar":
            before = np.eye(4) * (s @ y) / (y @ y)
        assert_close(after @ y, s)
        assert_close(after, oracle(before, s, y))


@pytest.mark.slow
def test_dense_lbfgs_keeps_secant_equations_and_takes_fewer_steps_than_bfgs():
    step_counts = np.zeros(2)
    for seed in range(5):
        args = matrix, center = make_random_quadratic(seed, 6, 1e3)
        solve = functools.partial(jqn.minimize, quadratic, np.zeros(6), args, gtol=1e-8)
        # On a quadratic, a conjugate pair preserves the secant equation of the step before.
        steps = np.diff([solve(max_steps=count).params for count in (1, 2, 3)], axis=0)
        inverse_hessian = solve(max_steps=3).inverse_hessian.to_dense()
        np.testing.assert_allclose(steps @ matrix @ inverse_hessian, steps, atol=1e-10)
        np.testing.assert_allclose(solve().params, center, atol=1e-8)
        step_counts += solve().steps, solve(method="bfgs").steps
    assert step_counts[0] < 0.85 * step_counts[1]


@pytest.mark.slow
def test_sr1_update_on_accepted_and_rejected_steps():
    rejected = 0
    steps = list(iterate_updates(rosenbrock, START, method="sr1", scaling="none", gtol=1e-2))
    for s, y, before, after in steps:
        before, after = np.linalg.inv(before), np.linalg.inv(after)
        if s.any():
            v = y - before @ s
            assert_close(after @ s, y)
            assert_close(after, before + np.outer(v, v) / (v @ s))
        else:
            rejected += 1
            change = after - before
            assert np.linalg.matrix_rank(change, tol=1e-8 * abs(change).max()) == 1
    assert rejected


def test_sr1_skips_a_pair_whose_update_would_divide_by_rounding():
    """Here s is along (1, 1), and y − Bs is orthogonal to it."""
    matrix, center = np.diag([0.5, 1.5]), np.array([2, 2 / 3])
    result = jqn.sr1(quadratic, np.zeros(2), (matrix, center), scaling="none", max_steps=1)
    np.testing.assert_allclose(result.inverse_hessian.to_dense(), np.eye(2), atol=1e-12)


@pytest.mark.parametrize(("method", "oracle"), [("bfgs", bfgs), ("dfp", dfp), ("lbfgs", bfgs)])
def test_damping(method, oracle):
    options = {"scaling": "none", "damping": True, "line_search": jqn.Armijo(), "max_steps": 7}
    _, *steps = iterate_updates(
        lambda x: 0.01 * convex_loss(x), START[:3], method=method, **options
    )
    damped = 0
    for s, y, before, after in steps:
        bs = np.linalg.solve(before, s)
        if s @ y < 0.2 * s @ bs:
            damped += 1
            theta = 0.8 * (s @ bs) / (s @ bs - s @ y)
            y = theta * y + (1 - theta) * bs
        assert_close(after, oracle(before, s, y))
    assert damped


@pytest.mark.parametrize("method", ["bfgs", "dfp", "cg"])
def test_exact_steps_minimize_a_quadratic_in_n_steps(method):
    options = {} if method == "cg" else {"scaling": "none"}
    for seed in range(5):
        matrix, center = args = make_random_quadratic(seed, 6, 50)
        result = jqn.minimize(
            quadratic, np.zeros(6), args, method, line_search=jqn.ExactStep(), gtol=1e-8, **options
        )
        assert (result.steps, result.evals) == (6, 7)
        assert compute_max_error(result, center) < 1e-8
        if method != "cg":
            assert_close(result.inverse_hessian.to_dense(), np.linalg.inv(matrix))


@pytest.mark.parametrize("method", ["lbfgs", "bfgs", "sr1"])
def test_after_a_restart_the_step_is_along_the_gradient(method):
    solver = jqn.solver(rosenbrock, method=method, restart_every=3, max_steps=10)
    results = [solver.result(state) for state in collect_states(solver, START)]
    for old, new in itertools.pairwise(results):
        if new.steps > old.steps:
            s = new.params - old.params
            cosine = -s @ old.grad / np.linalg.norm(s) / np.linalg.norm(old.grad)
            assert (cosine > 1 - 1e-12) == (old.steps % 3 == 0)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads a program compiled for a CPU")
@pytest.mark.parametrize("method", ["broyden", "sr1"])
def test_the_matrix_is_updated_in_place(method):
    solve = jax.jit(lambda x: jqn.minimize(rosenbrock, x, method=method).params)
    compiled = solve.lower(jnp.zeros(600)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.3 * 8 * 600**2
    assert not re.search(r"\[600,600\]\S* (copy|dot)\(", compiled.as_text())
