"""`jqn.least_squares`, against SciPy and closed forms."""

import pickle

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from support import collect_states, record_compilations

import jqn
from jqn import Status

TIMES = np.linspace(0, 5, 40)
ROBUST_LOSSES = ["huber", "soft_l1", "cauchy", "arctan"]


def compute_decay_residuals(p, y):
    return p[0] * jnp.exp(-p[1] * TIMES) + p[2] - y


def make_decay_data(seed=0, outlier_count=0):
    rng = np.random.default_rng(seed)
    y = 2 * np.exp(-1.3 * TIMES) + 0.5 + 0.05 * rng.normal(size=len(TIMES))
    y[rng.permutation(len(y))[:outlier_count]] += 3
    return y


def fit_with_scipy(y, start=(1.0, 1.0, 1.0), **options):
    def compute_residuals(p):
        return p[0] * np.exp(-p[1] * TIMES) + p[2] - y

    tolerances = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
    return scipy.optimize.least_squares(compute_residuals, start, "cs", **tolerances, **options)


def get_tolerance(dtype):
    return 1e-6 if dtype == "float64" else 1e-3


def test_a_decay_matches_scipy(dtype):
    y = make_decay_data()
    result, expected = (
        jqn.least_squares(compute_decay_residuals, np.ones(3), (y,)),
        fit_with_scipy(y),
    )
    assert result.success and result.evals <= 10
    np.testing.assert_allclose(result.params, expected.x, rtol=get_tolerance(dtype))
    np.testing.assert_allclose(result.value, expected.cost, rtol=1e-5)
    np.testing.assert_allclose(result.residuals, expected.fun, atol=get_tolerance(dtype))
    inverse = np.linalg.inv(expected.jac.T @ expected.jac)
    np.testing.assert_allclose(
        np.diag(result.inverse_hessian.to_dense()), np.diag(inverse), rtol=0.3
    )


@pytest.mark.parametrize("loss", ROBUST_LOSSES)
def test_robust_losses_match_scipy(loss):
    y, options = make_decay_data(outlier_count=4), {"loss": loss, "f_scale": 0.1}
    result = jqn.least_squares(compute_decay_residuals, np.ones(3), (y,), **options)
    expected = fit_with_scipy(y, [2, 1.3, 0.5], **options)
    assert result.success and result.evals <= 30
    np.testing.assert_allclose(result.params, expected.x, rtol=1e-6)
    np.testing.assert_allclose(result.value, expected.cost, rtol=1e-10)
    np.testing.assert_allclose(result.residuals, expected.fun, atol=1e-6)


def test_a_batch_with_bounds_matches_scipy(dtype):
    ys = np.array([make_decay_data(seed) for seed in range(12)])
    lower, uppers = np.array([0, 0, 0.5]), np.random.default_rng(0).uniform(1.1, 2.3, (12, 3))

    def fit(y, upper):
        return jqn.least_squares(compute_decay_residuals, np.ones(3), (y,), bounds=(lower, upper))

    results = jax.vmap(fit)(ys, uppers)
    assert results.success.all() and results.evals.max() <= 14
    for params, y, upper in zip(results.params, ys, uppers, strict=True):
        expected = fit_with_scipy(y, bounds=(lower, upper), method="dogbox")
        np.testing.assert_allclose(params, expected.x, rtol=get_tolerance(dtype))
        np.testing.assert_array_equal(params == upper.astype(dtype), expected.active_mask == 1)


def test_the_iterates_do_not_depend_on_units(dtype):
    def compute_residuals(p, units, y):
        return units[3] * compute_decay_residuals(p * units[:3], y)

    def get_path(units):
        args = units, make_decay_data()
        result = jqn.least_squares(
            compute_residuals, 1 / units[:3], args, trace="params", max_steps=20
        )
        assert result.success
        return result.trace.params[:5] * units[:3]

    scaled = get_path(np.array([1e-4, 1e20, 1, 1e3]))
    np.testing.assert_allclose(scaled, get_path(np.ones(4)), rtol=get_tolerance(dtype))


def test_large_residuals_converge_superlinearly():
    """Brown and Dennis's function, for which Gauss–Newton steps need hundreds of evaluations."""
    t = np.arange(1, 21) / 5

    def compute_residuals(x):
        return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2

    result = jqn.least_squares(compute_residuals, np.array([25.0, 5, -5, -1]))
    assert result.success and result.evals <= 45
    np.testing.assert_allclose(2 * result.value, 85822.2016, rtol=1e-8)


@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_float32_solves_a_problem_whose_normal_equations_are_singular(dtype):
    design = np.vander(np.linspace(0, 1, 50), 7).astype(np.float32)
    assert np.linalg.cond(design.T.astype(float) @ design) > 10 / np.finfo(dtype).eps
    y = (design @ np.arange(1, 8)).astype(np.float32)
    result = jqn.least_squares(lambda p: design @ p - y, np.zeros(7), trace="params")
    assert result.success
    np.testing.assert_allclose(result.trace.params[3], np.arange(1, 8), atol=0.05)
    np.testing.assert_allclose(result.params, np.arange(1, 8), atol=0.02)


@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_float32_follows_a_narrow_curved_valley(dtype):
    """The model of NIST's Bennett5. Along its valley the cost changes by a few percent."""
    rng, x = np.random.default_rng(0), np.linspace(7.4, 12.3, 154)
    true_params = np.array([-2523, 46.7, 0.932])

    def predict(p):
        return p[0] * (p[1] + x) ** (-1 / p[2])

    y = predict(true_params) + 2e-3 * rng.normal(size=len(x))
    starts = [-2000, 50, 0.8] * rng.uniform(0.97, 1.03, (30, 3))
    results = jax.vmap(lambda p: jqn.least_squares(lambda p: predict(p) - y, p))(starts)
    costs = np.array([np.sum((predict(p) - y) ** 2) / 2 for p in np.array(results.params, float)])
    expected = scipy.optimize.least_squares(
        lambda p: predict(p) - y, true_params, "cs", method="lm"
    )
    assert np.mean(costs < 1.01 * expected.cost) >= 0.85


def test_a_rank_deficient_jacobian_converges(dtype):
    y = make_decay_data()

    def compute_residuals(p):
        return compute_decay_residuals(jnp.array([p[0] * p[1], p[2], p[3] + p[4]]), y)

    result = jqn.least_squares(compute_residuals, np.ones(6))
    assert result.success and result.evals <= 20 and result.params[5] == 1
    np.testing.assert_allclose(result.value, fit_with_scipy(y).cost, rtol=1e-5)


def test_a_symmetric_start_leaves_its_saddle():
    y = 2 * np.exp(-3 * TIMES) + np.exp(-0.3 * TIMES)
    result = jqn.least_squares(
        lambda p: jnp.exp(-np.outer(TIMES, 1) * p[2:]) @ p[:2] - y, np.ones(4)
    )
    assert result.success
    np.testing.assert_allclose(np.sort(result.params), [0.3, 1, 2, 3], rtol=1e-6)


def test_a_peak_that_starts_outside_the_data_is_no_false_success():
    y = np.exp(-((TIMES - 2) ** 2))
    result = jqn.least_squares(
        lambda p: p[0] * jnp.exp(-((TIMES - p[1]) ** 2)) - y, np.array([1, 80.0])
    )
    assert result.status == Status.PLATEAU or result.value < 1e-20


def test_fewer_residuals_than_variables_reach_zero():
    result = jqn.least_squares(lambda x: jnp.array([x @ x - 1, x[0] - x[1]]), np.arange(1.0, 6))
    assert result.success and result.value < 1e-28


def test_pytrees_complex_residuals_aux_and_frozen():
    signal = (2 - 1j) * np.exp(1.2j * TIMES)

    def compute_residuals(p):
        model = p["amplitude"] * jnp.exp(1j * p["rates"][0] * TIMES)
        return {"data": model - signal, "prior": (p["rates"][1] - 3, p["fixed"])}, model[0]

    start = {"amplitude": 1 + 0j, "rates": np.array([1.0, 7.0]), "fixed": 2.0}
    frozen = {"amplitude": False, "rates": np.array([False, True]), "fixed": True}
    result = jqn.least_squares(compute_residuals, start, has_aux=True, frozen=frozen)
    assert result.success and result.evals <= 20
    np.testing.assert_allclose([result.params["amplitude"], result.aux], 2 - 1j, rtol=1e-7)
    np.testing.assert_allclose(result.params["rates"], [1.2, 7])
    np.testing.assert_allclose([result.value, *result.residuals["prior"]], [10, 4, 2])


def test_derivatives_use_the_full_hessian():
    y, direction = make_decay_data(), np.random.default_rng(1).normal(size=len(TIMES))

    def compute_outputs(shift, f_scale):
        args = (y + shift * direction,)
        result = jqn.least_squares(compute_decay_residuals, np.ones(3), args, "soft_l1", f_scale)
        return jnp.concatenate([result.params, result.value[None], result.residuals[:2]])

    def compute_expected(shift, f_scale):
        fit = fit_with_scipy(y + shift * direction, loss="soft_l1", f_scale=f_scale)
        return np.array([*fit.x, fit.cost, *fit.fun[:2]])

    center = np.array([0, 0.1])
    jacobians = jax.jacrev(compute_outputs, (0, 1))(*center)
    for actual, step in zip(jacobians, 1e-3 * np.eye(2), strict=True):
        difference = compute_expected(*(step + center)) - compute_expected(*(center - step))
        np.testing.assert_allclose(actual, difference / 2e-3, rtol=5e-3, atol=1e-5)


def test_stepping_callbacks_and_a_stored_state_follow_the_same_path():
    args, values = (make_decay_data(),), []
    whole = jqn.least_squares(
        compute_decay_residuals, np.ones(3), args, callback=lambda info: values.append(info.value)
    )
    solver = jqn.solver(compute_decay_residuals, args, method="least_squares")
    states = collect_states(solver, np.ones(3))
    np.testing.assert_allclose([state.value for state in states[1:]], values, rtol=1e-12)
    np.testing.assert_allclose(solver.result(states[-1]).residuals, whole.residuals, atol=1e-12)
    state = pickle.loads(pickle.dumps(states[2]))
    resumed = jqn.least_squares(compute_decay_residuals, state.params, args, state=state)
    assert resumed.success and resumed.steps == whole.steps - 2
    other = jqn.least_squares(
        compute_decay_residuals, whole.params, (make_decay_data(1),), state=whole.state
    )
    np.testing.assert_allclose(other.params, fit_with_scipy(make_decay_data(1)).x, rtol=1e-6)


def test_a_repeated_call_with_a_custom_rule_does_not_compile():
    def fit(shift):
        return jqn.least_squares(lambda p: jax.nn.relu(p * TIMES - shift) - TIMES, 2.0)

    assert fit(0.1).success  # which compiles a comparison
    with record_compilations() as durations:
        assert fit(0.2).success
    assert not durations


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_an_ode_with_one_mode_of_autodiff(mode):
    def compute_residuals(p, y):
        adjoint = (
            diffrax.ForwardMode() if mode == "forward" else diffrax.RecursiveCheckpointAdjoint()
        )
        term, saveat = diffrax.ODETerm(lambda t, u, rate: -rate * u), diffrax.SaveAt(ts=TIMES)
        solution = diffrax.diffeqsolve(
            term,
            diffrax.Heun(),
            0,
            5,
            0.01,
            p[0],
            p[1],
            saveat=saveat,
            adjoint=adjoint,
            max_steps=512,
        )
        return solution.ys + p[2] - y

    y = make_decay_data()
    result = jqn.least_squares(compute_residuals, np.ones(3), (y,), autodiff_mode=mode)
    assert result.success and result.steps <= 12
    np.testing.assert_allclose(result.params, fit_with_scipy(y).x, rtol=1e-3)


def test_a_custom_reverse_rule():
    @jax.custom_vjp
    def exponentiate(u):
        return jnp.exp(u)

    exponentiate.defvjp(lambda u: (jnp.exp(u),) * 2, lambda value, cotangent: (value * cotangent,))
    y = make_decay_data()
    result = jqn.least_squares(lambda p: p[0] * exponentiate(-p[1] * TIMES) + p[2] - y, np.ones(3))
    assert result.success
    np.testing.assert_allclose(result.params, fit_with_scipy(y).x, rtol=1e-6)


def test_reverse_derivatives_of_a_fit_that_has_only_forward_ones():
    def fit(target):
        def compute_residuals(x):
            return (
                jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * x), (0, x))[1]
                - target
            )

        return jqn.least_squares(compute_residuals, 1.0, autodiff_mode="forward").params

    np.testing.assert_allclose(jax.grad(fit)(8.0), 1 / 12, rtol=1e-6)


def test_export_with_a_symbolic_row_count():
    def fit(x, y):
        return jqn.least_squares(lambda p: p[0] * x + p[1] - y, jnp.zeros(2)).params

    array_type = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m"), float)
    exported = jax.export.export(jax.jit(fit))(array_type, array_type)
    np.testing.assert_allclose(exported.call(TIMES, 2 * TIMES + 1), [2, 1])


def test_nonfinite_data_has_its_status():
    y = make_decay_data()
    y[3] = np.nan
    result = jqn.least_squares(compute_decay_residuals, np.ones(3), (y,))
    assert result.status == Status.NONFINITE and "the data" in result.message
    np.testing.assert_array_equal(result.params, 1)


def test_bad_input_names_its_cause():
    cases = [
        (ValueError, "no residuals", lambda x: jnp.zeros(0), {}),
        (ValueError, "no residuals", lambda x: None, {}),
        (TypeError, r"residuals\[1\] has dtype int", lambda x: (x, jnp.arange(2)), {}),
        (TypeError, r"\(residuals, aux\)", lambda x: x, {"has_aux": True}),
        (ValueError, "loss must be one of", lambda x: x, {"loss": "l1"}),
        (ValueError, "f_scale must be", lambda x: x, {"f_scale": 0}),
        (TypeError, "leave out value_and_grad", lambda x: x, {"value_and_grad": True}),
        (TypeError, "no option 'memory'", lambda x: x, {"memory": 3}),
    ]
    for error_type, pattern, residual_fn, options in cases:
        with pytest.raises(error_type, match=pattern):
            jqn.least_squares(residual_fn, 1.0, **options)
    with pytest.raises(ValueError, match="dense Jacobian"):
        jqn.least_squares(lambda x: x.sum(), np.ones(10**5), autodiff_mode="forward")


@pytest.mark.parametrize("loss", ["linear", "soft_l1"])
def test_covariance_matches_scipy(loss, dtype):
    y, options = make_decay_data(), {"loss": loss, "f_scale": 0.1}
    fit = fit_with_scipy(y, **options)
    unscaled, inputs = np.linalg.inv(fit.jac.T @ fit.jac), (compute_decay_residuals, fit.x, (y,))
    covariance = jqn.covariance(*inputs, least_squares=True, **options)
    np.testing.assert_allclose(covariance, unscaled * 2 * fit.cost / 37, rtol=get_tolerance(dtype))
    errors = jqn.standard_errors(*inputs, least_squares=True, absolute_sigma=True, **options)
    np.testing.assert_allclose(errors, np.sqrt(np.diag(unscaled)), rtol=get_tolerance(dtype))


def test_a_frozen_element_takes_no_degree_of_freedom():
    y = make_decay_data()
    fit, frozen = fit_with_scipy(y), np.array([False, True, False])
    errors = jqn.standard_errors(
        compute_decay_residuals, fit.x, (y,), least_squares=True, frozen=frozen
    )
    variances = np.diag(np.linalg.inv(fit.jac[:, ::2].T @ fit.jac[:, ::2])) * 2 * fit.cost / 38
    np.testing.assert_allclose(errors, np.insert(np.sqrt(variances), 1, 0))


def test_a_rank_deficient_jacobian_has_no_covariance(dtype):
    def compute_residuals(p):
        return p[0] * p[1] * jnp.exp(-p[2] * TIMES) - make_decay_data()

    starts = np.random.default_rng(0).uniform(0.3, 3, (200, 3))
    errors = jax.vmap(lambda p: jqn.standard_errors(compute_residuals, p, least_squares=True))(
        starts
    )
    assert np.isnan(errors).all()


def test_covariance_rejects_too_few_residuals_and_stray_options():
    with pytest.raises(ValueError, match="at least 3 residuals, but there are 2"):
        jqn.covariance(lambda p: p - 1, np.zeros(2), least_squares=True)
    with pytest.raises(TypeError, match="least_squares=True"):
        jqn.covariance(lambda p: p @ p, np.zeros(2), loss="huber")
