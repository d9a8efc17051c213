"""Resuming a solve through the `state` option."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import collect_states, make_random_quadratic, quadratic

import jqn
from jqn import Status
from jqn.methods import METHODS

START = np.array([-1.2, 1.0, 0.5])


def rosenbrock(x, weight, scale, shift):
    x = x - shift
    return scale * jnp.sum(weight * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def solve(params=START, weight=2.0, scale=1.0, shift=0.0, **options):
    return jqn.minimize(rosenbrock, params, (weight, scale, shift), **options)


def resume(result, **options):
    return solve(result.params, state=result.state, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"method": method} for method in METHODS]
    + [{"bounds": (-1, 0.9), "l1": 0.1, "restart_every": 4}],
    ids=lambda options: options.get("method", "bounded"),
)
def test_split_run_and_changed_data(options):
    # With a callback, all these calls share one program.
    options = options | {"callback": lambda info: False}
    uninterrupted = solve(**options)
    for split in (0, 3, int(uninterrupted.steps) - 1):
        first = solve(max_steps=split, **options)
        second = resume(first, **options)
        np.testing.assert_array_equal(second.params, uninterrupted.params)
        assert (second.status, split + second.steps) == (uninterrupted.status, uninterrupted.steps)
        assert first.evals + second.evals == uninterrupted.evals + 1
    assert resume(uninterrupted, **options).success

    # The stored Hessian approximation has the wrong scale, and the last steps were negligible.
    for scale, shift in [(1e-12, 0.1), (1e8, 0.1), (1e12, 0.1), (1.0, 1e-4)]:
        changed = resume(uninterrupted, scale=scale, shift=shift, **options)
        expected = solve(scale=scale, shift=shift, **options)
        assert changed.success
        np.testing.assert_allclose(changed.params, expected.params, atol=2e-6)


@pytest.mark.parametrize("method", ["lbfgs", "bfgs"])
def test_curvature_is_kept_and_no_pair_mixes_two_losses(method):
    matrix, center = make_random_quadratic(0, 20, 1000)
    options = {"method": method, "callback": lambda info: False}
    first = jqn.minimize(quadratic, np.zeros(20), (matrix, center), max_steps=15, **options)
    start, options = first.params + 0.5, options | {"state": first.state}
    reevaluated = jqn.minimize(quadratic, start, (matrix, -center), max_steps=0, **options)
    assert (
        reevaluated.value == pytest.approx(quadratic(start, matrix, -center))
        and reevaluated.evals == 1
    )
    estimate = first.inverse_hessian.to_dense()
    np.testing.assert_array_equal(reevaluated.inverse_hessian.to_dense(), estimate)
    step = jqn.minimize(quadratic, start, (matrix, -center), max_steps=1, **options).params - start
    direction = -estimate @ reevaluated.grad
    np.testing.assert_allclose(step / abs(step).max(), direction / abs(direction).max(), atol=1e-9)


@pytest.mark.slow
def test_batch_of_states_under_jit():
    weights = np.linspace(1, 30, 3)
    first = jax.vmap(lambda w: solve(weight=w, max_steps=5))(weights)
    second = jax.jit(jax.vmap(lambda r, w: resume(r, weight=w)))(first, weights)
    for index, weight in enumerate(weights):
        uninterrupted = solve(weight=weight)
        np.testing.assert_allclose(second.params[index], uninterrupted.params, atol=1e-9)
        assert second.steps[index] + 5 == uninterrupted.steps
    with pytest.raises(ValueError, match=r"batch of shape \(3,\)"):
        solve(state=first.state)


@pytest.mark.slow
def test_derivative_ignores_the_state_and_resuming_adds_no_call_site():
    def compute_solution(shift):
        return resume(solve(shift=2 * shift, max_steps=5), shift=shift).params

    np.testing.assert_allclose(jax.jit(jax.jacfwd(compute_solution))(0.1), 1, rtol=1e-6)
    state = solve().state
    solve_with_tan = jax.jit(lambda s: jqn.lbfgs(lambda x: jnp.tan(x).sum(), START, state=s).value)
    resumed, fresh = (
        solve_with_tan.lower(s).as_text().count("stablehlo.tan ") for s in (state, None)
    )
    assert resumed == fresh > 0


@pytest.mark.slow
def test_options_may_change_between_the_two_runs(capsys):
    first = solve(max_steps=5, trace=True, progress=True, memory=4)
    assert jax.tree.structure(first.state) == jax.tree.structure(solve(memory=4).state)
    options = {"state": first.state, "trace": True, "max_steps": 99, "has_aux": True}
    solver = jqn.solver(lambda x: (rosenbrock(x, 2.0, 1.0, 0.0), x), **options)
    second, uninterrupted = solver.result(collect_states(solver, first.params)[-1]), solve(memory=4)
    assert second.steps + 5 == uninterrupted.steps and second.trace.value[0] == first.value
    np.testing.assert_allclose(second.params, uninterrupted.params, atol=1e-9)


def test_damping_and_restarts_may_change_but_memory_may_not():
    first = solve(max_steps=5, memory=4)
    assert resume(first, damping=True, restart_every=20).success
    with pytest.raises(ValueError, match="memory=4, not memory=3"):
        resume(first, memory=3)


@pytest.mark.slow
def test_dense_state_stays_dense_when_the_data_grows():
    def loss(center, points):
        return jnp.mean(jnp.cosh(points - center))

    few, many = (np.linspace(1, 3, count)[:, None] * np.ones(2) for count in (5, 20_000))
    first = jqn.lbfgs(loss, np.zeros(2), (few,), max_steps=2)
    fresh = jax.eval_shape(lambda: jqn.lbfgs(loss, np.zeros(2), (many,)).state)
    resumed = jqn.lbfgs(loss, first.params, (many,), state=first.state, gtol=1e-9)
    assert "method.matrix" not in fresh._arrays and "method.matrix" in resumed.state._arrays
    np.testing.assert_allclose(resumed.params, 2, atol=1e-8)


def test_failed_state_neither_affects_a_new_start_nor_becomes_a_success():
    failed = solve(np.nan * START)
    assert failed.status == Status.NONFINITE
    np.testing.assert_allclose(solve(state=failed.state).params, solve().params, atol=1e-12)

    def decaying_loss(x):
        return jnp.exp(-x)

    first = jqn.lbfgs(decaying_loss, 0.0)
    assert (
        not first.success and not jqn.lbfgs(decaying_loss, first.params, state=first.state).success
    )


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (np.zeros(4), {}, r"shape \(4,\), and the state is for shape \(3,\)"),
        (START.astype(np.float32), {}, "dtype float32, and the state is for dtype float64"),
        ({"w": START}, {}, "another structure"),
        (START, {"method": "bfgs"}, "from lbfgs, and bfgs cannot"),
        (START, {"memory": 3}, "a dense matrix, not memory=3"),
        (START, {"scaling": "scalar"}, "other options.*scaling"),
        (START, {"state": {"version": 1}}, "not a dict.*from_dict"),
    ],
)
def test_incompatible_state_raises(params, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve(params, **{"state": solve().state} | options)


def test_stepping_a_state_of_another_solver():
    state = solve(memory=4).state
    with pytest.raises(ValueError, match="this solver is bfgs"):
        jqn.solver(rosenbrock, (2.0, 1.0, 0.0), "bfgs").step(state)
    with pytest.raises(ValueError, match=r"has shape.*state=state\).init"):
        jqn.solver(rosenbrock, (2.0, 1.0, 0.0), memory=2).step(state)
    with pytest.raises(ValueError, match=r"other options.*state=state\).init"):
        jqn.solver(rosenbrock, (2.0, 1.0, 0.0), memory=4).step(solve().state)
