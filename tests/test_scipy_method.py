"""`jqn.scipy.method`, inside SciPy's own functions. Problems have two variables, to share code."""

import itertools
import math
import os
import queue
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.optimize import (
    Bounds,
    OptimizeWarning,
    basinhopping,
    minimize,
    rosen,
    rosen_der,
    rosen_hess,
    rosen_hess_prod,
    shgo,
)
from support import record_compilations

import jqn
from jqn.scipy.caller_thread import CallerThread
from jqn.scipy.finite_differences import FiniteDifferences

START = np.array([-1.2, 1.0])
LBFGS, BFGS, NEWTON = map(jqn.scipy.method, ["L-BFGS-B", "bfgs", "Newton-CG"])


@pytest.fixture(autouse=True)
def float64():
    """With x64 off, where precision could be lost."""
    with jax.enable_x64(False):
        yield


class CallCounter:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, x, *args):
        assert type(x) is np.ndarray and x.dtype == np.float64
        self.calls += 1
        return self.function(x, *args)


@pytest.mark.slow
@pytest.mark.parametrize("method", [LBFGS, BFGS, NEWTON, jqn.scipy.method("CG")], ids=str)
@pytest.mark.parametrize("has_jac", [True, False])
def test_float64_results_and_exact_counts(method, has_jac):
    fun, jac = CallCounter(rosen), CallCounter(rosen_der)
    result = minimize(fun, START, method=method, jac=jac if has_jac else None)
    assert result.success is True and result.status == 0 and result.x.dtype == np.float64
    np.testing.assert_allclose(result.x, 1, rtol=0, atol=1e-9 if has_jac else 3e-8)
    assert result.fun == rosen(result.x) and result.nfev == fun.calls
    assert not has_jac or result.njev == jac.calls
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("hessian_argument", [{"hess": rosen_hess}, {"hessp": rosen_hess_prod}])
def test_newton_uses_user_hessian(hessian_argument):
    ((name, function),) = hessian_argument.items()
    counted = CallCounter(function)
    result = minimize(rosen, START, method=NEWTON, jac=rosen_der, **{name: counted})
    assert result.success and result.nit < 40 and result.nhev == counted.calls > 0
    np.testing.assert_allclose(result.x, 1, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("fun", "start", "minimum"),
    [
        (lambda x: 1e-12 * rosen(x), START, 1),
        (lambda x: rosen(x) + 100, START, 1),
        (lambda x: rosen(1e7 * x), 1e-7 * START, 1e-7),
        (lambda x: rosen(1e-7 * x), [0, 0], 1e7),
        (lambda x: sum(v - 1e-3 * math.log(v) if v > 0 else np.inf for v in x), [1, 2], 1e-3),
    ],
)
def test_finite_differences_adapt_to_the_scales(fun, start, minimum):
    result = minimize(fun, start, method=LBFGS)
    assert result.success
    np.testing.assert_allclose(result.x, minimum, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("jac", [rosen_der, None])
@pytest.mark.parametrize(
    ("bounds", "minimum"),
    [
        ([(None, 0.5), (0, None)], [0.5, 0.25]),
        (Bounds([-1, -1], [1 + 1e-8, 3]), [1, 1]),
        (np.array([[2, 2], [-9, 9]]), [2, 4]),
    ],
)
def test_the_objective_is_called_only_within_the_bounds(jac, bounds, minimum):
    recorded = []
    result = minimize(
        lambda x: recorded.append(x) or rosen(x), START, method=LBFGS, jac=jac, bounds=bounds
    )
    assert result.success
    np.testing.assert_allclose(result.x, minimum, rtol=1e-7)
    pairs = np.c_[bounds.lb, bounds.ub] if isinstance(bounds, Bounds) else np.array(bounds, float)
    assert (
        not (np.array(recorded) < pairs[:, 0]).any()
        and not (np.array(recorded) > pairs[:, 1]).any()
    )


def test_no_success_without_a_minimum_or_with_a_wrong_gradient():
    assert not minimize(lambda x: x[0] + 2 * abs(x[1]) ** 0.5, START, method=LBFGS).success
    result = minimize(rosen, START, method=LBFGS, jac=lambda x: rosen_der(x) + 1)
    assert not result.success and result.fun < rosen(START)


def test_a_difference_step_that_overflows_gives_no_warning():
    x = np.array([-np.finfo(float).max])
    differences = FiniteDifferences(
        lambda points: [point[0] for point in points],
        x,
        bounds=(-np.inf, np.inf),
        absolute_step=None,
        relative_step=None,
        is_central=True,
    )
    assert differences.compute_gradient(x, x[0], np.finfo(float).eps) == pytest.approx(1)


@pytest.mark.slow
def test_an_objective_that_works_in_float32_converges():
    def fun(x):
        return rosen(x.astype(np.float32)) + np.float32(1), rosen_der(x.astype(np.float32))

    result = minimize(fun, START, method=LBFGS, jac=True)
    assert result.success and np.abs(result.x - 1).max() < 1e-4


def collect_step_pairs(method, **options):
    """The pairs of consecutive points, for a problem whose x is far from 1 in size."""
    result = minimize(
        lambda x: rosen(x / 50) + 7,
        50 * START,
        jac=lambda x: rosen_der(x / 50) / 50,
        method=method,
        options={"return_all": True, **options},
    )
    assert result.success and len(result.allvecs) == result.nit + 1
    return list(itertools.pairwise(result.allvecs))


@pytest.mark.parametrize(
    ("method", "options", "is_met"),
    [
        (LBFGS, {"ftol": 1e-4}, lambda a, b: 1 - (rosen(b / 50) + 7) / (rosen(a / 50) + 7) <= 1e-4),
        (BFGS, {"xrtol": 1e-4}, lambda a, b: math.dist(a, b) <= 1e-4 * (1e-4 + math.hypot(*b))),
        (NEWTON, {"xtol": 1e-2}, lambda a, b: np.abs(b - a).mean() <= 1e-2),
    ],
    ids=["ftol", "xrtol", "xtol"],
)
def test_a_tolerance_stops_at_the_first_step_that_meets_scipy_s_test(method, options, is_met):
    *earlier, last = itertools.starmap(is_met, collect_step_pairs(method, **options))
    assert last and not any(earlier)


def test_maxfun_counts_differences_and_a_callback_can_stop():
    result = minimize(rosen, START, method=LBFGS, options={"maxfun": 30})
    assert result.status == 1 and 30 <= result.nfev < 45

    def stop(intermediate_result):
        if intermediate_result.fun < 1:
            raise StopIteration

    result = minimize(rosen, START, method=LBFGS, callback=stop)
    assert (result.status, result.success) == (99, False) and 0.1 < result.fun < 1


@pytest.mark.parametrize("where", ["fun", "jac", "hessp"])
def test_an_exception_reaches_the_caller_unchanged(where):
    error, functions = KeyError("mine"), {"fun": rosen, "jac": rosen_der, "hessp": rosen_hess_prod}

    def raise_error(x, *args):
        if x[0] > 0:
            raise error
        return functions[where](x, *args)

    with pytest.raises(KeyError) as caught:
        minimize(x0=START, method=NEWTON, **(functions | {where: raise_error}))
    assert caught.value is error


def test_basinhopping_finds_the_global_minimum_with_no_further_compile():
    def multimodal_loss(x, shift):
        return np.sum((x - shift) ** 2 - np.cos(6 * (x - shift)))

    minimize(rosen, START, method=LBFGS)
    with record_compilations() as recorded:
        settings = {"method": LBFGS, "args": (0.3,)}
        result = basinhopping(
            multimodal_loss, [3, -2], 30, stepsize=1, minimizer_kwargs=settings, rng=0
        )
    assert not recorded and result.minimization_failures == 0
    np.testing.assert_allclose(result.x, 0.3, atol=1e-7)


def test_hess_inv_of_lbfgs_is_a_linear_operator():
    inverse = minimize(rosen, START, jac=rosen_der, method=LBFGS, tol=1e-9).hess_inv
    np.testing.assert_allclose(inverse @ np.eye(2), inverse.todense())
    np.testing.assert_allclose(inverse.todense(), np.linalg.inv(rosen_hess([1, 1])), rtol=0.3)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"constraints": [{"type": "eq", "fun": sum}]}, "cannot honor constraints"),
        ({"bounds": (0, 1)}, "pair for each entry"),
        ({"bounds": [(0, 1)] * 3}, "3 entries, but x0 has 2"),
        ({"bounds": [(1, 0)] * 2}, "at most its upper"),
        ({"jac": lambda x: np.ones(3)}, "jac must give 2 real numbers"),
        ({"fun": lambda x: x}, "fun must return one real number"),
        ({"options": {"workers": 2}}, "Leave workers out"),
    ],
)
def test_invalid_calls_raise_with_a_hint(arguments, pattern):
    with pytest.raises(ValueError, match=pattern):
        minimize(**{"fun": rosen, "x0": START, "method": LBFGS} | arguments)


def offset_rosen(x):
    """With a minimum of zero, a last Newton step would follow verification."""
    return rosen(x) + 1


def count_calls_before_and_after_verification(method, **arguments):
    """The call counts of `fun` at the last step and at the end of a solve."""
    fun, counts = CallCounter(offset_rosen), []
    minimize(fun, START, method=method, callback=lambda x: counts.append(fun.calls), **arguments)
    return counts[-1], fun.calls


@pytest.mark.parametrize(
    "error", [KeyError("mine"), StopIteration(), KeyboardInterrupt()], ids=repr
)
@pytest.mark.parametrize("jac", [rosen_der, None])
def test_an_exception_during_verification_reaches_the_caller_unchanged(error, jac, caplog):
    last_step_count, total_count = count_calls_before_and_after_verification(BFGS, jac=jac)
    assert total_count > last_step_count
    call_indices = itertools.count(1)

    def raise_in_last_call(x):
        if next(call_indices) == total_count:
            raise error
        return offset_rosen(x)

    with pytest.raises(type(error)) as caught:
        minimize(raise_in_last_call, START, method=BFGS, jac=jac)
    assert caught.value is error and not caplog.records
    jax.effects_barrier()  # raises if the error is still pending in JAX


@pytest.mark.slow
@pytest.mark.parametrize("cpu_count", [os.process_cpu_count(), 1])
def test_the_objective_may_call_jax_and_runs_in_the_context_of_the_caller(cpu_count, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: cpu_count)
    contexts = set()

    @jax.jit
    @jax.value_and_grad
    def compute_value_and_grad(x):
        # With this much work, JAX runs the program asynchronously, beside the one that waits.
        return jnp.cosh(x - jnp.array([1.0, 2.0]) + jnp.zeros((2**16, 1)) * x).mean()

    def fun(x):
        contexts.add((threading.get_ident(), jax.config.jax_enable_x64, np.geterr()["under"]))
        return compute_value_and_grad(x)

    with np.errstate(under="print"):
        result = minimize(fun, START, method=BFGS, jac=True)
    assert result.success and contexts == {(threading.get_ident(), False, "print")}
    np.testing.assert_allclose(result.x, [1, 2], atol=1e-4)


@pytest.mark.parametrize("size", [2, 1000])
def test_the_iteration_calls_the_objective_and_the_callback_in_the_context_of_the_caller(size):
    contexts, weights = set(), np.linspace(1, 50, size)

    def record_context(*_):
        contexts.add((threading.get_ident(), jax.config.jax_enable_x64))

    def fun(x):
        record_context()
        return weights @ np.cosh(x), weights * np.sinh(x)

    result = minimize(fun, np.ones(size), method=LBFGS, jac=True, callback=record_context, tol=1e-9)
    assert result.success and contexts == {(threading.get_ident(), False)}


def test_ctrl_c_between_a_request_and_its_reply_leaves_no_thread_waiting():
    class InterruptedQueue(queue.Queue):
        def get(self):
            super().get()
            raise KeyboardInterrupt

    relay, results = CallerThread(), []
    relay._requests = InterruptedQueue()
    with pytest.raises(KeyboardInterrupt):
        relay.run_program(lambda: results.extend(relay.request_call(float) for _ in range(2)))
    assert results == [None, None]


@pytest.mark.slow
def test_the_objective_may_run_another_solve():
    def fun(x):
        inner = minimize(
            lambda y: (np.cosh(y - x).sum(), np.sinh(y - x)), x + 1, jac=True, method=BFGS
        )
        return ((inner.x - 3) ** 2).sum(), 2 * (inner.x - 3)

    result = minimize(fun, START, method=BFGS, jac=True)
    assert result.success
    np.testing.assert_allclose(result.x, 3, rtol=1e-7)


@pytest.mark.parametrize("start", [1e9, 1e7])
def test_eps_near_the_spacing_of_x_falls_back_to_a_longer_step(start):
    result = minimize(
        lambda x: 1e-9 * ((x - 3e9) ** 2).sum(), [start, start], method=LBFGS, options={"eps": 1e-8}
    )
    assert result.success
    np.testing.assert_allclose(result.x, 3e9, rtol=1e-7)


def record_points(method, options, x0=(0.5, 4.0), **arguments):
    points = []
    options = {"maxiter": 1, **options}
    minimize(
        lambda x: points.append(x) or rosen(x), x0, method=method, options=options, **arguments
    )
    return np.array(points)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"eps": 1e-5}, [1e-5, 1e-5]),
        ({"eps": [1e-5, 1e-6]}, [1e-5, 1e-6]),
        ({"finite_diff_rel_step": 1e-5}, [0.5e-5, 4e-5]),
        ({"eps": 1e-6, "finite_diff_rel_step": 1e-5}, [1e-6, 1e-6]),
    ],
)
def test_difference_steps_follow_the_options(options, expected):
    points = record_points(LBFGS, options)
    np.testing.assert_allclose(points[1:3] - points[0], np.diag(expected), rtol=1e-8)


def test_eps_of_newton_cg_is_the_step_of_hessian_products_only():
    points = []
    options = {"eps": 1e-3, "maxiter": 1}
    minimize(
        rosen, START, jac=lambda x: points.append(x) or rosen_der(x), method=NEWTON, options=options
    )
    np.testing.assert_allclose(np.abs(points[1] - points[0]).max(), 1e-3)
    with_eps, without_eps = record_points(NEWTON, {"eps": 0.1}), record_points(NEWTON, {})
    np.testing.assert_array_equal(with_eps[:5], without_eps[:5])


def test_workers_evaluates_the_differences():
    batch_sizes = []

    def map_and_count(function, points):
        values = list(map(function, points))
        batch_sizes.append(len(values))
        return values

    actual = minimize(rosen, START, method=LBFGS, options={"workers": map_and_count})
    expected = minimize(rosen, START, method=LBFGS)
    assert set(batch_sizes) == {2} and actual.nfev == expected.nfev
    np.testing.assert_array_equal(actual.x, expected.x)


@pytest.mark.parametrize(
    "hess", [rosen_hess, "2-point", scipy.optimize.BFGS()], ids=["function", "scheme", "strategy"]
)
def test_hess_takes_precedence_over_hessp(hess):
    hessp = CallCounter(rosen_hess_prod)
    result = minimize(rosen, START, method=NEWTON, jac=rosen_der, hess=hess, hessp=hessp)
    assert result.success and hessp.calls == 0 and (result.nhev > 0) == callable(hess)
    np.testing.assert_allclose(result.x, 1, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("maxiter", "expected"), [(2.5, 3), (3.0, 3), (-1, 0)])
def test_maxiter_may_be_any_real_number(maxiter, expected):
    result = minimize(rosen, START, method=BFGS, options={"maxiter": maxiter})
    assert (result.status, result.nit) == (1, expected)


@pytest.mark.parametrize(
    "bounds",
    [
        {"a": (None, 0.5), "b": (0, None)}.values(),
        zip([None, 0], [0.5, None], strict=True),
        [(np.array([-9]), 0.5), (0, np.array([[9.0]]))],
        [iter([-9, 0.5]), range(0, 10, 9)],
    ],
    ids=["view", "iterator", "arrays", "iterable pairs"],
)
def test_bounds_may_be_any_iterable_of_pairs(bounds):
    result = minimize(rosen, START, method=LBFGS, jac=rosen_der, bounds=bounds)
    np.testing.assert_allclose(result.x, [0.5, 0.25], rtol=1e-7)


@pytest.mark.parametrize(("jac", "expected"), [(rosen_der, 2.0), (None, np.nan)])
def test_the_gradient_of_a_fixed_variable_is_exact_or_nan(jac, expected):
    result = minimize(rosen, START, method=LBFGS, jac=jac, bounds=[(2, 2), (-9, 9)])
    assert result.success
    np.testing.assert_allclose(result.jac, [expected, 0], atol=1e-4)


def test_fixed_variables_only_take_one_evaluation():
    result = minimize(rosen, START, method=LBFGS, bounds=[(2, 2), (3, 3)])
    assert result.success and (result.nfev, result.fun) == (1, rosen([2, 3]))


def test_a_method_without_bounds_warns_and_ignores_them():
    with pytest.warns(RuntimeWarning, match="Newton-CG cannot handle bounds") as caught:
        result = minimize(rosen, START, method=NEWTON, jac=rosen_der, bounds=[(-2, 0)] * 2)
    assert caught[0].filename == __file__
    np.testing.assert_allclose(result.x, 1)


def test_stop_iteration_after_the_last_step_is_reported():
    def stop(intermediate_result: UndefinedName):  # noqa: F821
        raise StopIteration

    result = minimize(rosen, START, method=BFGS, callback=stop, options={"maxiter": 1})
    assert (result.status, result.success, result.nit) == (99, False, 1)


def test_disp_prints_a_success_and_warns_of_a_failure(capsys):
    minimize(rosen, START, method=BFGS, options={"disp": True})
    assert "Converged" in capsys.readouterr().out
    with pytest.warns(OptimizeWarning, match="Maximum number of iterations") as caught:
        minimize(rosen, START, method=BFGS, options={"disp": True, "maxiter": 1})
    assert caught[0].filename == __file__ and "after 1 steps" in capsys.readouterr().out


def test_shgo_finds_the_global_minimum_within_its_bounds():
    def multimodal_loss(x):
        return np.sum((x - 0.3) ** 2 - np.cos(6 * (x - 0.3)))

    result = shgo(multimodal_loss, [(-2, 2), (0.4, 2)], n=64, minimizer_kwargs={"method": LBFGS})
    assert result.success
    np.testing.assert_allclose(result.x, [0.3, 0.4], atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["BFGS", "CG", "L-BFGS-B", "Newton-CG"])
def test_maximum_entropy_is_within_three_times_scipy_s_evaluations(name):
    """The dual of the example in Berger et al. (1996). f is constant in x[0], up to rounding."""
    features = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 1], [1, 0, 0], [1, 0, 0]])
    means = np.array([1, 0.3, 0.5])

    def fun(x):
        return np.log(np.exp(features @ x).sum()) - means @ x

    def jac(x):
        weights = np.exp(features @ x)
        return features.T @ weights / weights.sum() - means

    actual = minimize(fun, np.zeros(3), jac=jac, method=jqn.scipy.method(name))
    expected = minimize(fun, np.zeros(3), jac=jac, method=name)
    assert actual.success and actual.fun <= expected.fun + 1e-15
    assert actual.nfev <= 3 * expected.nfev


def test_each_reported_value_is_that_of_the_reported_x():
    results = []

    def record_result(intermediate_result):
        results.append(intermediate_result)

    minimize(rosen, START, method=BFGS, jac=rosen_der, callback=record_result)
    assert results and all(result.fun == rosen(result.x) for result in results)


def test_maxls_limits_each_line_search():
    fun, counts = CallCounter(rosen), [1]
    arguments = {"jac": rosen_der, "callback": lambda x: counts.append(fun.calls)}
    minimize(fun, [1e-3, 1e-3], method=LBFGS, options={"maxiter": 1}, **arguments)
    fun.calls, default_count = 0, counts[-1]
    minimize(fun, [1e-3, 1e-3], method=LBFGS, options={"maxiter": 1, "maxls": 1}, **arguments)
    assert counts[-1] == 2 < default_count


def minimize_without_tracing(loss, start, has_gradient):
    """`loss` gets `numpy` or `jax.numpy`. The solver sees only a function on the host."""
    gradient = jax.jit(jax.grad(lambda x: loss(jnp, x))) if has_gradient else None
    with np.errstate(all="ignore"):
        return minimize(
            lambda x: loss(np, x), start, jac=gradient, method=jqn.scipy.method("L-BFGS-B")
        )


@pytest.mark.slow
@pytest.mark.parametrize("has_gradient", [True, False])
def test_a_vanished_term_is_no_success_and_a_weight_at_zero_is(has_gradient):
    rng = np.random.default_rng(0)
    log_doses, matrix = np.linspace(-9, -3, 24), rng.uniform(size=(24, 4))
    responses = 5 + 90 / (1 + np.exp(-2.3 * (log_doses + 6))) + 3 * rng.normal(size=24)
    mixture = matrix @ [2, -0.3, -0.3, 1] + rng.normal(size=24) / 9

    def dose_loss(xp, p):
        fit = p[0] + (p[1] - p[0]) / (1 + xp.exp(p[3] * (p[2] - log_doses)))
        return xp.sum((fit - responses) ** 2)

    def mixture_loss(xp, p):
        return xp.sum((matrix @ xp.exp(p) - mixture) ** 2)

    def rate_loss(xp, p):  # the rate of a group without events tends to zero
        return 3 + (p[2] - 1) ** 2 + (p[3] - 2) ** 2 + xp.exp(p[0] + p[1])

    starts = rng.uniform([0, 0.5, -1, 0.5], [1, 2, 1, 2], (12, 4))
    results = [minimize_without_tracing(dose_loss, start, has_gradient) for start in starts]
    constant_fits = [result for result in results if result.fun > 0.999 * 24 * responses.var()]
    assert len(constant_fits) >= 6 and not any(result.success for result in constant_fits)
    for start in starts:
        result = minimize_without_tracing(mixture_loss, start, has_gradient)
        assert result.success
        assert result.fun == pytest.approx(scipy.optimize.nnls(matrix, mixture)[1] ** 2)
        result = minimize_without_tracing(rate_loss, start, has_gradient)
        assert result.success and result.fun == pytest.approx(3)
