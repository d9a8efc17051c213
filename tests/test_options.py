import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import convex_loss, piecewise_linear_loss, rosenbrock
from support import collect_states, compute_max_error, make_random_quadratic

import jqn
from jqn import Status

START = np.array([-1.2, 1.0])


def collect_results(**options):
    solver = jqn.solver(rosenbrock, **options)
    return [solver.result(state) for state in collect_states(solver, START)]


def assert_only_last_is_met(is_met, results):
    assert results[-1].status == Status.CONVERGED
    assert list(is_met) == [False] * (len(is_met) - 1) + [True]


@pytest.mark.parametrize("gtol", [1e3, 1e-1, 1e-11])
def test_gtol_stops_at_the_first_point_that_meets_it(gtol):
    results = collect_results(gtol=gtol)
    assert_only_last_is_met([abs(r.grad).max() <= gtol for r in results], results)


def test_ftol_stops_at_the_first_step_that_meets_it():
    results = collect_results(ftol=1e-4)
    values = np.array([r.value for r in results])
    assert_only_last_is_met(-np.diff(values) <= 1e-4 * np.maximum(abs(values[1:]), 1), results)


def test_xtol_stops_at_the_first_step_that_meets_it():
    results = collect_results(xtol=1e-3)
    xs = np.array([r.params for r in results])
    is_met = (abs(np.diff(xs, axis=0)) <= 1e-3 * np.maximum(abs(xs[1:]), 1)).all(axis=1)
    assert_only_last_is_met(is_met, results)


def test_first_tolerance_met_stops_the_solve():
    assert collect_results(gtol=1e-12, ftol=1e-2)[-1].steps == collect_results(ftol=1e-2)[-1].steps


@pytest.mark.parametrize("option", ["ftol", "xtol"])
def test_failing_to_move_is_no_convergence(option):
    result = jqn.lbfgs(lambda x: (x @ x, -x), START, value_and_grad=True, **{option: 1e-3})
    assert result.status == Status.LINE_SEARCH_FAILED
    np.testing.assert_array_equal(result.params, START)


@pytest.mark.parametrize("gtol", [0, 1e-30])
def test_unattainable_tolerance_is_the_precision_limit(dtype, gtol):
    def loss(x, matrix, target):
        return 0.5 * x @ matrix @ x - target @ x

    for seed in range(5):
        matrix, target = make_random_quadratic(seed, 30, 100)
        result = jqn.lbfgs(loss, np.zeros(30), (matrix, target), gtol=gtol)
        assert result.status == Status.PRECISION_LIMIT
        assert not result.success
        assert (
            compute_max_error(result, np.linalg.solve(matrix, target)) < 100 * np.finfo(dtype).eps
        )
        assert result.evals < 600


@pytest.mark.parametrize("steps", [0, 1, 7])
def test_max_steps(steps):
    result = jqn.lbfgs(rosenbrock, START, max_steps=steps)
    assert (result.status, result.steps) == (Status.MAX_STEPS, steps)
    assert (compute_max_error(result, START) == 0) == (steps == 0)


@pytest.mark.parametrize(
    ("size", "expected"), [(1000, 10_000), (1001, 20_000), (20_000, 20_000), (20_001, 10_000)]
)
def test_default_max_steps_depends_on_the_size(size, expected):
    result = jax.eval_shape(lambda x: jqn.lbfgs(rosenbrock, x, trace=True), np.zeros(size))
    assert result.trace.value.shape == (expected + 1,)


@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_nonfinite_start_is_returned(dtype, nonfinite_value):
    start = np.array([1.0, nonfinite_value], dtype)
    for loss in (lambda x: x @ x, lambda x: x[0] ** 2):
        result = jqn.lbfgs(loss, start, gtol=100)
        assert (result.status, result.steps) == (Status.NONFINITE, 0)
        np.testing.assert_array_equal(result.params, start)


@pytest.mark.parametrize("has_aux", [False, True])
@pytest.mark.parametrize("value_and_grad", [False, True])
def test_fields_come_from_one_evaluation(has_aux, value_and_grad):
    def loss(x):
        aux = {"x": x, "count": jnp.sum(x < 9), "name": "label"}
        output = (piecewise_linear_loss(x), aux) if has_aux else piecewise_linear_loss(x)
        return (output, jax.grad(piecewise_linear_loss)(x)) if value_and_grad else output

    for max_evals in (1, 6, 1000):
        result = jqn.lbfgs(
            loss, np.ones(1), has_aux=has_aux, value_and_grad=value_and_grad, max_evals=max_evals
        )
        assert result.value == piecewise_linear_loss(result.params)
        assert result.grad == jax.grad(piecewise_linear_loss)(result.params)
        assert result.grad_norm == abs(result.grad)
        assert result.aux == (
            {"x": result.params, "count": 1, "name": "label"} if has_aux else None
        )


def test_user_gradient_is_used_for_a_host_callback():
    def numpy_loss(x):
        return np.sum((np.asarray(x) - 2) ** 2), 2 * (np.asarray(x) - 2)

    result = jqn.lbfgs(
        lambda x: jax.pure_callback(numpy_loss, (x[0], x), x),
        np.zeros(3, "float32"),
        value_and_grad=True,
    )
    assert result.success
    assert compute_max_error(result, 2) < 1e-5


def test_args_that_are_no_arrays_are_static():
    def loss(x, config, transform, shape, shift):
        assert (config["mode"], config["flag"], config["nothing"]) == ("fit", True, None)
        return jnp.sum((x - transform(jnp.ones(shape) * config["level"]) - shift) ** 2)

    config = {"mode": "fit", "flag": True, "nothing": None, "level": 9.0}
    result = jqn.lbfgs(loss, np.zeros(3), (config, jnp.sqrt, np.int64(3), np.arange(3)))
    assert compute_max_error(result, [3, 4, 5]) < 1e-9


@pytest.mark.slow
def test_messages_and_printing():
    assert [status.value for status in Status] == list(range(11))
    assert len({status.message for status in Status}) == 11
    result = jqn.minimize(rosenbrock, START, max_steps=2)
    assert "Raise max_steps" in result.message
    assert "MAX_STEPS" in str(result) and "steps=2" in str(result)
    batch = jax.vmap(lambda k: jqn.lbfgs(convex_loss, np.ones(3), max_steps=k))(
        np.array([1, 2, 99])
    )
    assert "1 CONVERGED, 2 MAX_STEPS" in str(batch)
    assert "2 of 3: Took max_steps" in batch.message


@pytest.mark.slow
def test_hint_matches_the_solve(dtype):
    assert "state=result.state" in jqn.lbfgs(rosenbrock, START, max_steps=2).message
    assert "raise memory" in jqn.lbfgs(rosenbrock, START, max_evals=2, memory=3).message
    assert "memory" not in jqn.lbfgs(rosenbrock, START, max_evals=2).message  # a dense matrix
    assert "memory" not in jqn.gradient_descent(rosenbrock, START, max_steps=2).message
    assert "at the start. Check" in jqn.lbfgs(rosenbrock, np.nan * START).message
    wrong = jqn.lbfgs(lambda x: (x**2, -2 * x), 1.0, value_and_grad=True)
    assert "check_gradient" in wrong.message
    assert ("float64" in wrong.message) == (dtype == "float32")


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"maxiter": 5}, TypeError, "no option 'maxiter'. Did you mean 'max_steps'"),
        ({"memroy": 5}, TypeError, "Did you mean 'memory'"),
        ({"zzz": 5}, TypeError, "Its options are .*gtol"),
        ({"method": "adam"}, ValueError, "method must be one of 'lbfgs'"),
        ({"max_steps": -1}, ValueError, "max_steps must be a whole number of at least 0"),
        ({"max_steps": 2.5}, ValueError, "whole number"),
        ({"max_steps": np.nan}, ValueError, "whole number"),
        ({"max_steps": None}, TypeError, "max_steps must be one real number"),
        ({"max_evals": 0}, ValueError, "at least 1"),
        ({"memory": 0}, ValueError, "at least 1"),
        ({"memory": True}, TypeError, "one real number"),
        ({"memory": 10**12}, ValueError, "at most 2000"),
        ({"gtol": -1}, ValueError, "gtol must be finite and at least 0"),
        ({"ftol": np.nan}, ValueError, "ftol must be finite"),
        ({"xtol": np.ones(2)}, TypeError, "jax.vmap"),
        ({"gtol": "1e-5"}, TypeError, "one real number"),
        ({"scaling": "auto"}, ValueError, "'diagonal', 'scalar', 'none'"),
        ({"line_search": "zoom"}, TypeError, "jqn.StrongWolfe"),
        ({"line_search": jqn.StrongWolfe}, TypeError, r"jqn.StrongWolfe\(\)"),
        ({"preconditioner": np.eye(2)}, TypeError, "must be a function"),
        ({"preconditioner": abs, "scaling": "diagonal"}, ValueError, "Leave scaling out"),
        ({"has_aux": "yes"}, TypeError, "True or False"),
        ({"args": np.ones(2)}, TypeError, r"args=\(data,\)"),
    ],
)
def test_invalid_option_raises_before_any_work(options, error, pattern):
    with pytest.raises(error, match=pattern):
        jqn.minimize(lambda x: pytest.fail("the loss was called"), START, **options)


@pytest.mark.parametrize(
    ("loss", "options", "pattern"),
    [
        (lambda x: x, {}, r"shape \(2,\).*jnp.sum"),
        (lambda x: x[:1], {}, r"shape \(1,\)"),
        (lambda x: x.sum() * 1j, {}, "complex.*real part"),
        (lambda x: (x > 0).sum(), {}, "dtype int.*floats"),
        (lambda x: None, {}, "returned None"),
        (lambda x: (x.sum(), x), {}, "has_aux=True"),
        (jnp.sum, {"has_aux": True}, r"must return \(value, aux\)"),
        (jnp.sum, {"value_and_grad": True}, r"must return \(value, grad\)"),
        (lambda x: (x.sum(), x[:1]), {"value_and_grad": True}, r"gradient.*shape \(1,\)"),
        (jnp.sum, {"preconditioner": lambda v: [v]}, "preconditioner.*structure"),
        (3.0, {}, "loss_fn must be a function"),
    ],
)
def test_invalid_function_raises_with_a_hint(loss, options, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        jqn.lbfgs(loss, START, **options)


@pytest.mark.parametrize(("c1", "c2"), [(0, 0.9), (0.5, 0.1), (0.1, 1), (np.nan, 0.9), ("a", 0.9)])
def test_invalid_search_constants(c1, c2):
    with pytest.raises(ValueError, match="0 < c1 < c2 < 1"):
        jqn.StrongWolfe(c1, c2)
