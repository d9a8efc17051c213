"""`jqn.scipy.minimize`, against SciPy's and JAX's."""

import functools

import jax
import jax.numpy as jnp
import jax.scipy.optimize
import numpy as np
import pytest
import scipy.optimize
from support import make_random_quadratic, quadratic, record_compilations

import jqn

MATRIX, CENTER = ARGS = make_random_quadratic(0, 3, 30)
START = np.array([3.0, -2.0, 4.0])
FIELDS = {"x", "fun", "jac", "hess_inv", "success", "status", "message", "nit", "nfev", "njev"}


def convex_loss(x, matrix, center):
    return quadratic(x, matrix, center) + ((x - center) ** 4).sum()


def minimize(**arguments):
    return jqn.scipy.minimize(convex_loss, START, ARGS, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "l-BFGS-b", "Newton-CG"])
def test_fields(method):
    result = minimize(method=method)
    assert isinstance(result, scipy.optimize.OptimizeResult) and result.keys() >= FIELDS
    assert result.success and result["status"] == 0 and "Converged" in result.message
    assert 0 < result.nit < result.nfev == result.njev
    np.testing.assert_allclose(result.x, CENTER, atol=1e-8)
    np.testing.assert_allclose(result.jac, jax.grad(convex_loss)(result.x, *ARGS), atol=1e-12)
    if method != "Newton-CG":
        inverse = result.hess_inv if method is None else result.hess_inv.todense()
        np.testing.assert_allclose(result.hess_inv @ START, inverse @ START)
        assert np.abs(inverse @ MATRIX - np.eye(3)).max() < 0.5


def test_a_call_for_jax_scipy_under_jit_and_vmap():
    def solve(minimize, center):
        options = {"maxiter": 100, "gtol": 1e-7, "norm": 2, "line_search_maxiter": 20}
        return minimize(convex_loss, START, args=(MATRIX, center), method="BFGS", options=options)

    centers = np.stack([CENTER, CENTER + 1, CENTER * np.nan])
    actual = jax.jit(jax.vmap(lambda center: solve(jqn.scipy.minimize, center)))(centers)
    assert actual.status.tolist() == [0, 0, 3] and "NaN" in actual.message
    assert actual.hess_inv.shape == (3, 3, 3)
    assert (np.linalg.norm(actual.jac[:2], axis=1) <= 1e-7).all()
    np.testing.assert_allclose(actual.x[:2], centers[:2], atol=1e-7)
    assert set(jax.scipy.optimize.OptimizeResults._fields) <= actual.keys()


@pytest.mark.slow
def test_bounds_match_scipy_and_may_be_traced():
    def solve(minimize, upper, **arguments):
        return minimize(
            convex_loss, START, ARGS, bounds=[(None, upper), (0, None), (-1, 1)], **arguments
        )

    upper = CENTER[0] - 1
    actual = jax.jit(functools.partial(solve, jqn.scipy.minimize))(upper)
    expected = solve(scipy.optimize.minimize, upper, jac="3-point", tol=1e-14)
    assert actual.success and actual.x[0] == upper
    np.testing.assert_allclose(actual.x, expected.x, atol=1e-6)


def test_limits_and_an_unattainable_tolerance_have_scipy_s_codes():
    result = minimize(options={"maxiter": 2})
    assert (result.status, result.success, result.nit) == (1, False, 2)
    assert "maxiter" in result.message
    result = minimize(method="L-BFGS-B", options={"maxfun": 4})
    assert (result.status, result.nfev) == (1, 4) and "maxfun" in result.message
    result = jqn.scipy.minimize(lambda x: jnp.cos(x) + x**2 / 7, 1, tol=1e-30)
    assert (result.status, result.jqn_status) == (2, jqn.Status.PRECISION_LIMIT)


def test_callbacks_see_each_step_and_can_stop_or_raise():
    iterates = []
    result = minimize(callback=iterates.append, options={"return_all": True})
    assert result.success and len(iterates) == result.nit
    np.testing.assert_array_equal(result.allvecs, [START, *iterates])

    def stop_below_one(intermediate_result):
        if intermediate_result.fun < 1:
            raise StopIteration

    first = next(x for x in iterates if convex_loss(x, *ARGS) < 1)
    run = functools.partial(minimize, callback=stop_below_one)
    for result in (run(), jax.jit(run)()):
        assert (result.status, result.success) == (99, False)
        np.testing.assert_allclose(result.x, first)
    with pytest.raises(ZeroDivisionError):
        minimize(callback=lambda x: 1 / 0)


@pytest.mark.slow
def test_user_derivatives_are_used():
    """Given the Hessian or its inverse, one step minimizes a quadratic under stop_gradient."""

    def loss_without_gradient(x, *args):
        return jax.lax.stop_gradient(quadratic(x, *args))

    def gradient(x, matrix, center):
        return jax.lax.stop_gradient(matrix @ (x - center))

    options = {"hess_inv0": np.linalg.inv(MATRIX), "maxiter": 1}
    with_initial_matrix = jqn.scipy.minimize(
        loss_without_gradient, START, ARGS, jac=gradient, options=options
    )
    newton = jqn.scipy.minimize(
        lambda x, *args: (loss_without_gradient(x, *args), gradient(x, *args)),
        START,
        ARGS,
        "newton",
        jac=True,
        hess=lambda x, matrix, _: matrix,
        options={"maxiter": 1},
    )
    np.testing.assert_allclose([with_initial_matrix.x, newton.x], [CENTER, CENTER], atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (
            {"method": "BFGS", "constraints": {"type": "eq", "fun": sum}},
            "cannot honor constraints",
        ),
        ({"method": "Nelder-Mead"}, "no method 'Nelder-Mead'"),
        ({"options": {"maxcor": 3}}, "BFGS has no option 'maxcor'"),
        ({"options": {"hess_inv0": -np.eye(3)}}, "positive definite"),
        ({"options": {"c1": 0.5, "c2": 0.1}}, "c1 < c2"),
        ({"method": "CG", "bounds": [(0, 1)] * 3}, "bounds"),
        ({"jac": "exact"}, "jac must be a function"),
    ],
)
def test_unsupported_arguments_raise(arguments, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        minimize(**arguments)


def test_a_numpy_objective_raises_with_a_hint():
    with pytest.raises(TypeError, match=r"jqn\.scipy\.method"):
        jqn.scipy.minimize(lambda x: np.linalg.norm(x), START)


def test_concrete_args_stay_concrete():
    def fun(x, weight, data, mask):
        return ((x - np.log(data[mask])) ** 2).sum() * (weight if weight > 0 else 1)

    data = np.array([1.0, -1.0, 2.0, 3.0])
    result = jqn.scipy.minimize(fun, START, (0.5, data, data > 0), tol=1e-9)
    np.testing.assert_allclose(result.x, np.log([1, 2, 3]), atol=1e-8)


def test_new_values_in_args_need_no_compilation():
    minimize()
    with record_compilations() as recorded:
        result = jqn.scipy.minimize(convex_loss, START, (2 * MATRIX, CENTER + 1))
    assert not recorded
    np.testing.assert_allclose(result.x, CENTER + 1, atol=1e-8)


@pytest.mark.slow
def test_the_solution_is_differentiable_by_args():
    def solve(center):
        return jqn.scipy.minimize(convex_loss, START, (MATRIX, center)).x

    np.testing.assert_allclose(jax.jacfwd(solve)(CENTER), np.eye(3), atol=1e-8)


def test_an_approximate_hess_does_not_change_derivatives():
    def solve(center):
        arguments = {"method": "Newton-CG", "hess": lambda x: 3 * jnp.eye(1)}
        return jqn.scipy.minimize(lambda x: ((x - center) ** 2).sum(), [0.0], **arguments).x[0]

    np.testing.assert_allclose(jax.grad(solve)(1.0), 1)


def test_a_hessian_update_strategy_takes_precedence_over_hessp():
    result = minimize(method="Newton-CG", hess=scipy.optimize.BFGS(), hessp=lambda *_: 1 / 0)
    assert result.success and result.nhev == result.nit + 1


@pytest.mark.parametrize(
    ("method", "is_absolute"),
    [("L-BFGS-B", False), ("l-bfgs-experimental-do-not-rely-on-this", True)],
)
def test_ftol_is_absolute_only_under_jax_s_method_name(method, is_absolute):
    def fun(x):
        return convex_loss(x, *ARGS) + 1000

    result = jqn.scipy.minimize(
        fun, START, method=method, options={"ftol": 1e-3, "return_all": True}
    )
    values = np.array([fun(x) for x in result.allvecs])
    *earlier, last = -np.diff(values) <= 1e-3 * (1 if is_absolute else values[:-1])
    assert result.success and last and not any(earlier)


def test_stop_iteration_after_the_last_step_is_reported():
    def stop(intermediate_result: UndefinedName):  # noqa: F821
        raise StopIteration

    run = functools.partial(minimize, callback=stop, options={"maxiter": 0.5})
    for result in (run(), jax.jit(run)()):
        assert (result.status, result.success, result.nit) == (99, False, 1)
        assert "StopIteration" in result.message


def test_disp_warns_of_a_failure(capsys):
    with pytest.warns(scipy.optimize.OptimizeWarning, match="Maximum number of iterations"):
        minimize(options={"disp": True, "maxiter": 1})
    assert "after 1 steps" in capsys.readouterr().out
