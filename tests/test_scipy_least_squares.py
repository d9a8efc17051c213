"""`jqn.scipy.least_squares` and `curve_fit`, against SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jqn

X = np.linspace(0, 4, 30)
Y = 2.5 * np.exp(-1.3 * X) + 0.5 + 0.05 * np.random.default_rng(0).normal(size=30)
SIGMA = np.linspace(0.03, 0.1, 30)
TIGHT = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)


def predict(x, a, b, c):
    return a * jnp.exp(-b * x) + c


def compute_model_jacobian(x, a, b, c):
    return jnp.stack([jnp.exp(-b * x), -a * x * jnp.exp(-b * x), jnp.ones_like(x)], 1)


def compute_residuals(p, x, *, y=Y):
    return predict(x, *p) - y


def fit_curve_with_scipy(x, y, **options):
    return scipy.optimize.curve_fit(
        predict, x, y, jac=compute_model_jacobian, method="trf", **TIGHT, **options
    )


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lm"},
        {"bounds": (0, [2, 5, 5]), "loss": "soft_l1", "f_scale": 0.1, "method": "dogbox"},
    ],
    ids=["plain", "bounded"],
)
def test_least_squares_has_scipys_fields(options):
    options = options | {"args": (X,), "kwargs": {"y": Y + 0.1}}
    result = jqn.scipy.least_squares(compute_residuals, [1, 1, 1], **options)
    expected = scipy.optimize.least_squares(
        lambda *args, **kwargs: np.array(compute_residuals(*args, **kwargs)),
        [1, 1, 1],
        "3-point" if "bounds" in options else "2-point",
        **TIGHT,
        **options,
    )
    assert result.success and result.status > 0 and expected.keys() <= result.keys()
    for name in ("x", "cost", "fun", "jac", "grad", "optimality", "active_mask"):
        np.testing.assert_allclose(result[name], expected[name], atol=1e-5, err_msg=name)


def test_statuses_and_tolerances_have_scipys_meanings():
    def solve(**options):
        return jqn.scipy.least_squares(
            lambda p: 1e-3 * compute_residuals(p, X), np.ones(3), **options
        )

    def stop(intermediate_result):
        if intermediate_result.cost < 1e-7:
            raise StopIteration

    limited, stopped, relative = solve(max_nfev=2), solve(callback=stop), solve(ftol=1e-4)
    assert (limited.status, limited.success, limited.nfev) == (0, False, 2)
    assert "max_nfev" in limited.message
    assert (stopped.status, stopped.success) == (-2, False) and stopped.cost < 1e-7
    assert relative.status == 2
    np.testing.assert_allclose(relative.x, fit_curve_with_scipy(X, Y)[0], rtol=1e-3)


def test_a_supplied_jacobian_is_used_and_the_solution_has_derivatives():
    def model(x, a, b, c):  # autodiff would find no derivative by the parameters
        return predict(x, *jax.lax.stop_gradient((a, b, c)))

    def fit(y):
        return jqn.scipy.curve_fit(model, X, y, jac=compute_model_jacobian)[0]

    direction, step = np.sin(X), 1e-4
    popt, tangent = jax.jvp(fit, (Y,), (direction,))
    ends = [fit_curve_with_scipy(X, Y + t * direction)[0] for t in (-step, step)]
    np.testing.assert_allclose(popt, np.mean(ends, 0), rtol=1e-6)
    np.testing.assert_allclose(tangent, (ends[1] - ends[0]) / (2 * step), atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sigma": SIGMA, "absolute_sigma": True},
        {"sigma": np.diag(SIGMA**2) + 1e-3},
        {"sigma": SIGMA, "bounds": ([0, 0, 0.6], [np.inf, 4, 2])},
        {"loss": "cauchy", "f_scale": 0.2},
    ],
    ids=["plain", "absolute", "correlated", "bounded", "robust"],
)
def test_curve_fit_matches_scipy(options):
    popt, pcov, information, message, code = jqn.scipy.curve_fit(
        predict, X, Y, full_output=True, **options
    )
    expected = fit_curve_with_scipy(X, Y, full_output=True, **options)
    np.testing.assert_allclose(popt, expected[0], rtol=1e-6)
    np.testing.assert_allclose(pcov, expected[1], rtol=1e-5)
    np.testing.assert_allclose(information["fvec"], expected[2]["fvec"], atol=1e-5)
    assert code in (1, 2, 3) and message.startswith("Converged")


@pytest.mark.parametrize("sigma", [SIGMA, np.diag(SIGMA**2) + 1e-3], ids=["vector", "matrix"])
def test_nan_rows_are_omitted_also_in_a_batch(sigma):
    x, ys, options = X.copy(), np.tile(Y, (3, 1)), {"sigma": sigma, "nan_policy": "omit"}
    x[0] = ys[0, 5] = ys[1, 7:12] = ys[2] = np.nan
    batch = jax.vmap(lambda y: jqn.scipy.curve_fit(predict, x, y, **options))(ys)
    fits = [jqn.scipy.curve_fit(predict, x, ys[0], **options), (batch[0][1], batch[1][1])]
    for (popt, pcov), y in zip(fits, ys[:2], strict=True):
        expected = fit_curve_with_scipy(x, y, **options)
        np.testing.assert_allclose(popt, expected[0], rtol=1e-6)
        np.testing.assert_allclose(pcov, expected[1], rtol=1e-5)
    assert np.isinf(batch[1][2]).all()


def test_an_undetermined_covariance_is_infinite_and_a_failure_raises():
    with pytest.warns(scipy.optimize.OptimizeWarning, match="could not be estimated"):
        popt, pcov = jqn.scipy.curve_fit(lambda x, a, b: (a + b) * x, X, Y)
    np.testing.assert_allclose(popt.sum(), X @ Y / (X @ X))
    assert np.isinf(pcov).all()
    with pytest.raises(RuntimeError, match="Optimal parameters not found"):
        jqn.scipy.curve_fit(lambda x, a, b: (a + b) * x, X, Y, maxfev=1)


def test_what_cannot_be_honored_raises():
    for error_type, pattern, options in [
        (TypeError, "cannot honor diff_step", {"diff_step": 0.1}),
        (TypeError, "cannot honor workers", {"workers": map}),
        (ValueError, "loss must be one of", {"loss": np.sqrt}),
        (ValueError, "method must be one of", {"method": "bfgs"}),
        (ValueError, "'lm' supports neither", {"method": "lm", "bounds": (0, 2)}),
        (ValueError, "outside of provided bounds", {"bounds": (2, 3)}),
        (ValueError, r"jac must return shape \(30, 3\)", {"jac": lambda p, x: p}),
    ]:
        with pytest.raises(error_type, match=pattern):
            jqn.scipy.least_squares(compute_residuals, np.ones(3), args=(X,), **options)
    with_nan = np.where(X > 1, Y, np.nan)
    for error_type, pattern, data, options in [
        (ValueError, "must not be empty", ([], []), {}),
        (ValueError, "infs or NaNs", (X, with_nan), {}),
        (ValueError, "contains nan", (X, with_nan), {"nan_policy": "raise"}),
        (ValueError, "nan_policy must be", (X, Y), {"nan_policy": "propagate"}),
        (ValueError, "incorrect shape", (X, Y), {"sigma": [1, 2]}),
        (ValueError, "positive definite", (X, Y), {"sigma": -np.eye(30)}),
        (TypeError, "must not exceed", (X[:2], Y[:2]), {}),
        (TypeError, "cannot honor epsfcn", (X, Y), {"epsfcn": 0.1}),
    ]:
        with pytest.raises(error_type, match=pattern):
            jqn.scipy.curve_fit(predict, *data, **options)
