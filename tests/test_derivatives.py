"""Derivatives of a solution. Compiling is slow, so cases share a program wherever they can."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from hard_cases import CASES
from jax import lax
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine
from support import record_compilations
from uncentered_features import FEATURE_KINDS, make_uncentered_features

import jqn
from jqn.numerics.precision import MachinePrecision
from jqn.second_order.accuracy import AccuracyLimits
from jqn.second_order.direct import solve_directly
from jqn.second_order.iterative import solve_iteratively

EXP_LINEAR = next(case for case in CASES if case.name == "implicit_closure")
(T,) = EXP_LINEAR.args
LIMITS = AccuracyLimits(precision=MachinePrecision.from_dtypes(float, [float]))


def solve_exp_linear(t, start=(0.0, 0.0), **options):
    """Its solution is log(t) + log([1, 3])."""
    return jqn.lbfgs(EXP_LINEAR.fun, jnp.asarray(start), (t,), **options)


def sum_solution(t):
    return solve_exp_linear(t).params.sum()


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_closed_form_with_an_argument_or_a_closure(mode):
    def solve_with_closure(t):
        return jqn.lbfgs(lambda x: EXP_LINEAR.fun(x, t), jnp.zeros(2)).params

    assert_allclose(mode(lambda t: solve_exp_linear(t).params)(T), EXP_LINEAR.dx_star, rtol=1e-8)
    assert_allclose(mode(solve_with_closure)(T), EXP_LINEAR.dx_star, rtol=1e-8)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.grad])
def test_second_order(outer):
    assert_allclose(outer(jax.grad(sum_solution))(T), sum(EXP_LINEAR.d2x_star), rtol=1e-8)
    assert_allclose(outer(jax.grad(lambda t: solve_exp_linear(t).value))(T), -4 / T, rtol=1e-8)
    assert np.isnan(outer(jax.grad(sum_solution))(np.nan))


def test_value_needs_no_solve_with_the_hessian():
    def count_loops(function):
        return str(jax.jit(function).lower(T).as_text()).count("stablehlo.while")

    def value(t):
        return solve_exp_linear(t).value

    assert_allclose(jax.grad(value)(T), -np.dot([1, 3], EXP_LINEAR.x_star), rtol=1e-8)
    assert count_loops(jax.grad(value)) == count_loops(value) < count_loops(jax.grad(sum_solution))


def test_start_and_gradient_have_no_derivative_and_the_state_has_that_of_the_result():
    def compute_outputs(t):
        result = solve_exp_linear(t)
        return result.grad, result.grad_norm, result.state.params, result.state.value

    grad, norm, params, value = jax.jacfwd(compute_outputs)(T)
    assert not grad.any() and norm == 0
    assert_allclose(
        [*params, value], [*EXP_LINEAR.dx_star, -np.dot([1, 3], EXP_LINEAR.x_star)], rtol=1e-8
    )
    assert not jax.jacrev(lambda start: solve_exp_linear(T, start).params)(np.ones(2)).any()
    with pytest.raises(NotImplementedError, match="stop_gradient"):
        jax.grad(lambda t: solve_exp_linear(t).inverse_hessian.to_dense().sum())(T)


def test_unfinished_solve_gives_nan_unless_inexact_derivatives_are_requested():
    def compute_outputs(t, **options):
        result = solve_exp_linear(t, max_steps=3, **options)
        return jnp.hstack([result.params, result.value, result.grad, result.grad_norm])

    assert np.isnan(jax.jacfwd(compute_outputs)(T)).all()
    assert np.isnan(jax.grad(lambda t: compute_outputs(t)[0] - compute_outputs(t)[1])(T))
    final_params = compute_outputs(T)[:2]
    inexact = jax.jacfwd(functools.partial(compute_outputs, inexact_derivatives=True))(T)
    assert_allclose(inexact[:2], np.array([1, 3]) / np.exp(final_params))


@pytest.mark.slow
def test_batch_with_masked_elements():
    data = np.array([1.0, np.nan, 2.0])

    def solve_element(shared, per_element, use_mask=True):
        result = jqn.lbfgs(lambda x: EXP_LINEAR.fun(x, shared * per_element), jnp.zeros(2))
        return jnp.where(result.success | (not use_mask), result.params.sum(), 0)

    def batch(shared, per_element, use_mask=True):
        return jax.vmap(functools.partial(solve_element, shared, use_mask=use_mask))(
            per_element
        ).sum()

    shared_grad, element_grad = jax.grad(batch, (0, 1))(T, data)
    assert_allclose([shared_grad, *element_grad], [4 / T, 2, 0, 1], rtol=1e-8)
    shared_grad, element_grad = jax.grad(batch, (0, 1))(T, data, False)
    assert_allclose([shared_grad, *element_grad], [np.nan, 2, np.nan, 1], rtol=1e-8)
    assert_allclose(jax.vmap(jax.grad(solve_element, 1), (None, 0))(T, data), [2, 0, 1], rtol=1e-8)
    assert_allclose(jax.jacfwd(batch, 1)(T, data, False), [2, np.nan, 1], rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("inner", [jax.jacrev, jax.jacfwd])
def test_an_element_at_max_steps_is_masked_at_second_order(inner):
    def sum_solution(t, is_masked):
        result = jax.vmap(lambda k: jqn.lbfgs(EXP_LINEAR.fun, jnp.zeros(2), (t,), max_steps=k))(
            limits
        )
        return jnp.where(result.success | ~is_masked, result.params[:, 0], 0).sum()

    limits, second = jnp.array([1, 100]), jax.jit(jax.grad(inner(sum_solution)))
    assert_allclose(second(T, np.True_), -1 / T**2, rtol=1e-7)
    assert np.isnan(second(T, np.False_))


def test_inside_scan_with_an_integer_capture_and_a_warm_start():
    def path(ts):
        def scan_body(x, index):
            x = jqn.lbfgs(lambda x: EXP_LINEAR.fun(x, ts[index]), x).params
            return x, x[0]

        return lax.scan(scan_body, jnp.zeros(2), jnp.array([2, 0, 0]))[1].sum()

    assert_allclose(jax.grad(path)(jnp.array([2.0, 3.0, 4.0])), [1, 0, 0.25], rtol=1e-8)


def test_stepping_gives_the_same_derivative_once_it_is_done():
    def solve_stepwise(t, steps):
        solver = jqn.solver(EXP_LINEAR.fun, (t,))
        state = solver.init(jnp.zeros(2))
        while not state.done and state.steps < steps:
            state = solver.step(state)
        return jnp.stack([solver.result(state).params, state.params])

    assert_allclose(jax.jacfwd(solve_stepwise)(T, 100), [EXP_LINEAR.dx_star] * 2, rtol=1e-8)
    assert np.isnan(jax.jacfwd(solve_stepwise)(T, 2)).all()


@pytest.mark.slow
def test_derivative_of_a_solve_with_a_solve_in_its_loss():
    def outer(target):
        return jqn.newton(lambda t: (sum_solution(t) - target) ** 2, 1.0).params

    assert_allclose(jax.grad(outer)(2.0), np.sqrt(np.exp(2) / 3) / 2, rtol=1e-7)


@pytest.mark.slow
def test_aux_with_a_given_gradient():
    def loss(x, t):
        aux = {"scaled": t * x, "index": x.argmax(), "name": "tilt"}
        return (EXP_LINEAR.fun(x, t), aux), jnp.exp(x) - t * np.array([1, 3])

    def scaled(t):
        result = jqn.bfgs(loss, jnp.zeros(2), (t,), has_aux=True, value_and_grad=True)
        return result.aux["scaled"].sum()

    assert_allclose(jax.grad(scaled)(T), sum(EXP_LINEAR.x_star) + 2, rtol=1e-8)


@pytest.mark.slow
def test_complex_least_squares_that_ends_on_an_exact_zero():
    def solved(c):
        result = jqn.lbfgs(lambda z: jnp.sum(abs(z - c * c) ** 2), jnp.array([2j, 1]))
        return (result.params * (1 + 2j)).real.sum()

    assert_allclose(jax.grad(solved)(1 + 1j), 2 * 2 * (1 + 1j) * (1 + 2j), rtol=1e-8)


def make_identity_with_slope(kind, slope):
    """The identity, with a custom rule whose derivative is `slope`."""
    function = kind(lambda t: t + 0)
    if kind is jax.custom_jvp:
        function.defjvp(lambda primals, tangents: (function(*primals), slope * tangents[0]))
    else:
        function.defvjp(lambda t: (function(t), None), lambda _, cotangent: (slope * cotangent,))
    return function


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_cache_distinguishes_custom_rules_and_does_not_compile_the_same_one_again(kind):
    def derivative(slope):
        def solved(t):
            return jqn.lbfgs(
                lambda x: (x - make_identity_with_slope(kind, slope)(t)) ** 2, 0.0
            ).params

        return jax.jacfwd(solved)(T)

    assert_allclose([derivative(3.0), derivative(5.0)], [3, 5])
    with record_compilations() as compile_events:
        assert_allclose(derivative(3.0), 3)
    assert not compile_events


@pytest.mark.slow
def test_gradient_from_a_host_callback_with_bounds_and_aux():
    """The solution is min(log(t), upper), whose first component is zero."""

    def evaluate_on_host(x, t):
        visited.append(np.max(x))
        return (np.sum(np.exp(x) - t * x), np.sum(t * x)), np.exp(x) - t

    def loss(x, t):
        return jax.pure_callback(evaluate_on_host, ((x[0], x[0]), x), x, t)

    def compute_outputs(inputs):
        options = {"bounds": (None, inputs[3]), "has_aux": True, "value_and_grad": True}
        result = jqn.lbfgs(loss, jnp.zeros(3), (inputs[:3],), **options)
        return jnp.hstack([result.params, result.value, result.aux])

    def compute_expected(inputs):
        t, x = inputs[:3], jnp.minimum(jnp.log(inputs[:3]), inputs[3])
        return jnp.hstack([x, jnp.sum(jnp.exp(x) - t * x), t @ x])

    inputs, visited = jnp.array([1.0, 2, 5, 1]), []
    for mode in (jax.jacfwd, jax.jacrev):
        actual = jax.jit(mode(compute_outputs))(inputs)
        assert_allclose(actual, jax.jacfwd(compute_expected)(inputs), rtol=1e-6, atol=1e-7)
    assert max(visited) == 1
    with pytest.raises(TypeError, match="finite differences"):
        jax.make_jaxpr(jax.hessian(compute_outputs))(inputs)


@pytest.mark.slow
def test_ode_fit_with_the_default_adjoint_matches_its_closed_form():
    diffrax = pytest.importorskip("diffrax")
    times = jnp.linspace(0, 4000, 12)
    data = 3 * np.exp(-7e-4 * times) + 0.05 * np.random.default_rng(0).normal(size=12)

    def integrate(p):
        term = diffrax.ODETerm(lambda t, u, rate: -rate * u)
        options = {
            "saveat": diffrax.SaveAt(ts=times),
            "stepsize_controller": diffrax.PIDController(rtol=1e-8, atol=1e-10),
            "throw": False,
        }
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 4000, 10.0, p[0], p[1], **options).ys

    def compute_gradient(model):
        def fit_rate(data):
            return jqn.lbfgs(
                lambda p: jnp.sum((model(p) - data) ** 2), jnp.array([2, 1e-3])
            ).params[1]

        return jax.jit(jax.grad(fit_rate))(data)

    expected = compute_gradient(lambda p: p[0] * jnp.exp(-p[1] * times))
    assert np.linalg.norm(compute_gradient(integrate) - expected) < 1e-4 * np.linalg.norm(expected)


def compute_mse(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


@functools.cache
def make_prediction_derivatives(column_count):
    """Both modes for a batch of fits, with the last coefficient on a bound."""
    lower = np.append(np.full(column_count - 1, -np.inf), 10)

    def differentiate(x, y, dy):
        def fit(y):
            result = jqn.lbfgs(compute_mse, jnp.zeros(column_count), (x, y), bounds=(lower, None))
            return result.params, result.success

        _, push_forward, success = jax.linearize(fit, y, has_aux=True)
        return push_forward(dy), jax.linear_transpose(push_forward, y)(dy @ x)[0], success

    return jax.jit(jax.vmap(differentiate))


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [7, 81], ids=["dense", "iterative"])
@pytest.mark.parametrize("kind", FEATURE_KINDS)
@pytest.mark.optimized
def test_float32_fits_with_uncentered_features(kind, column_count):
    rng = np.random.default_rng(0)
    free = np.stack([make_uncentered_features(kind, rng, column_count - 1) for _ in range(20)])
    x = np.concatenate([free, rng.normal(size=(20, 200, 1))], 2, dtype=np.float32)
    y, dy = rng.normal(size=(2, 20, 200)).astype(np.float32)
    with jax.enable_x64(False):
        dw, y_grad, success = map(np.asarray, make_prediction_derivatives(column_count)(x, y, dy))

    # In both modes the result is the projection of dy on the free columns.
    bases = np.linalg.qr(free.astype(float))[0]
    expected = np.matvec(bases, np.vecmat(dy, bases))
    for actual in (np.matvec(x.astype(float), dw), y_grad):
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert not (errors > 0.01).any()
        if kind != "year_squared":  # at the limit of float32
            assert success.mean() >= 0.9 and np.isfinite(errors[success]).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", jqn.methods.METHODS)
def test_every_method_preconditions_a_large_solve(method):
    mixing = np.eye(70) + 0.02 * np.random.default_rng(0).normal(size=(70, 70))

    def loss(x, t):
        return jnp.sum(jnp.exp(mixing @ x) - t * (mixing @ x))

    def solved(t):
        return jqn.minimize(loss, jnp.zeros(70), (t,), method).params[0]

    t = np.linspace(1, 3, 70)
    assert_allclose(jax.grad(solved)(t), np.linalg.inv(mixing)[0] / t, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 100])
def test_ridge_regression_with_raw_features_and_an_unused_one(size):
    rng = np.random.default_rng(0)
    column_scales = np.geomspace(1e-3, 1e3, size)
    x, y = (1 + rng.normal(size=(3 * size, size))) * column_scales, rng.normal(size=3 * size)
    penalties, probe = column_scales**2, np.append(rng.normal(size=size) * column_scales, 1)

    def loss(w, penalties, y):
        return jnp.sum((x @ w[:-1] - y) ** 2) + penalties @ w[:-1] ** 2

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradient(penalties, y, start):
        return probe @ jqn.lbfgs(loss, start, (penalties, y)).params

    scaled = (x.T @ x + np.diag(penalties)) / column_scales / column_scales[:, None]
    w, u = (
        np.linalg.solve(scaled, b / column_scales) / column_scales for b in (x.T @ y, probe[:-1])
    )
    # From a warm start, the Hessian approximation lacks the column scales.
    for start in (np.zeros(size + 1), np.append(w, 0)):
        penalties_grad, y_grad = gradient(penalties, y, start)
        for actual, expected in [(penalties_grad * penalties, -u * w * penalties), (y_grad, x @ u)]:
            assert np.linalg.norm(actual - expected) < 1e-6 * np.linalg.norm(expected)


@functools.cache
def make_wine_problem(copies):
    """Return raw data, and the finite difference of the validation loss in the log penalty."""
    x, labels = load_wine(return_X_y=True)
    x = np.hstack([np.ones((len(x), 1)), *(np.roll(x, 7 * k, 0) for k in range(copies))])
    y, size = np.eye(3)[labels], x.shape[1]
    train, is_penalized = x[::2], np.repeat(np.arange(size) > 0, 3)

    def compute_validation_loss(log_penalty):
        def gradient(w):
            errors = scipy.special.softmax(train @ w.reshape(size, 3), 1) - y[::2]
            return (train.T @ errors).ravel() + np.exp(log_penalty) * is_penalized * w

        w = np.zeros(3 * size)
        for _ in range(40):  # Newton's method
            steps = 1e-7 / np.repeat(abs(train).max(0), 3)
            hessian = scipy.optimize.approx_fprime(w, gradient, steps)
            w[1:] -= np.linalg.solve(hessian[1:, 1:], gradient(w)[1:])
        return -np.sum(y[1::2] * scipy.special.log_softmax(x[1::2] @ w.reshape(size, 3), 1))

    return x, y, (compute_validation_loss(1e-4) - compute_validation_loss(-1e-4)) / 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 2], ids=["dense", "iterative"])
@pytest.mark.optimized
def test_softmax_with_a_free_shift_matches_finite_differences(dtype, copies):
    x, y, slope = make_wine_problem(copies)

    def cross_entropy(w, rows):
        return -jnp.sum(y[rows] * jax.nn.log_softmax(x[rows] @ w))

    def compute_outputs(log_penalty):
        def loss(w):
            return cross_entropy(w, slice(0, None, 2)) + 0.5 * jnp.exp(log_penalty) * jnp.sum(
                w[1:] ** 2
            )

        w = jqn.lbfgs(loss, jnp.zeros((x.shape[1], 3))).params
        return cross_entropy(w, slice(1, None, 2)), w[0, 0]

    loss_derivative, intercept_derivative = jax.jit(
        jax.jacrev(lambda t: jnp.stack(compute_outputs(t)))
    )(0.0)
    assert_allclose(loss_derivative, slope, rtol=1e-6 if dtype == "float64" else 2e-2)
    assert np.isnan(intercept_derivative)  # it is not well defined


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_float32_derivative_at_the_noise_floor_is_accurate(dtype):
    """The derivative is 2% of its terms. Each order of the rows is rounded differently."""
    x, y, slope = make_wine_problem(1)

    def cross_entropy(w, x, y):
        return -jnp.sum(y * jax.nn.log_softmax(x @ w))

    def compute_validation_loss(log_penalty, train_x, train_y):
        def loss(w):
            penalty = 0.5 * jnp.exp(log_penalty) * jnp.sum(w[1:] ** 2)
            return cross_entropy(w, train_x, train_y) + penalty

        return cross_entropy(jqn.lbfgs(loss, jnp.zeros((x.shape[1], 3))).params, x[1::2], y[1::2])

    differentiate = jax.jit(jax.grad(compute_validation_loss))
    orders = (np.random.default_rng(seed).permutation(len(x[::2])) for seed in range(300))
    actual = [differentiate(0.0, x[::2][order], y[::2][order]) for order in orders]
    assert_allclose(actual, slope, rtol=4e-3)


@jax.jit
def solve_dense(matrix, right_hand_side):
    zero = 0 * right_hand_side
    return solve_directly(lambda rows: rows @ matrix, right_hand_side, zero, LIMITS)[:2]


@jax.jit
def solve_by_cg(matrix, right_hand_side):
    (actual,), solved, *_ = solve_iteratively(
        lambda v: (matrix @ v[0],),
        (right_hand_side,),
        (0 * right_hand_side,),
        LIMITS,
        approximate_inverse=lambda v: v,
        tolerance=jnp.array(1e-9),
        max_steps=20_000,
    )
    return actual, solved


@pytest.mark.parametrize("solve", [solve_dense, solve_by_cg])
@pytest.mark.parametrize("seed", range(5))
def test_linear_solves_on_singular_and_indefinite_matrices(solve, seed):
    rng = np.random.default_rng(seed)
    rotation, column_scales = (
        np.linalg.qr(rng.normal(size=(20, 20)))[0],
        10 ** rng.uniform(-5, 5, 20),
    )
    basis, weights = column_scales[:, None] * rotation, rng.uniform(1, 2, 20)

    def is_solved_with_eigenvalue(curvature, weight):
        spectrum = np.append(curvature, np.geomspace(1e-3, 1, 19))
        actual, solved = solve(basis * spectrum @ basis.T, basis @ np.append(weight, weights[1:]))
        assert not solved or np.allclose((basis.T @ actual * spectrum)[1:], weights[1:], rtol=1e-5)
        return bool(solved)

    assert (
        is_solved_with_eigenvalue(1e-8, 1)
        and is_solved_with_eigenvalue(0, 0)
        and is_solved_with_eigenvalue(-1e-9, 1e-9)
    )
    assert not is_solved_with_eigenvalue(0, 1) and not is_solved_with_eigenvalue(-0.5, 1)
    assert not is_solved_with_eigenvalue(np.nan, 1) and not is_solved_with_eigenvalue(np.inf, 1)


@pytest.mark.parametrize(
    ("kind", "is_dense"),
    [
        ("year", True),
        ("year", False),
        ("coordinates", True),
        ("coordinates", False),
        ("offset", True),
    ],
)
def test_float32_solves_that_are_both_singular_and_ill_conditioned(kind, is_dense):
    """Softmax regression with uncentered features has 20 null directions of 60."""
    limits = AccuracyLimits(precision=MachinePrecision.from_dtypes(np.float32, [np.float32]))

    @jax.jit
    def solve(w, x, b):
        gradient = jax.grad(lambda w: jax.nn.logsumexp(x @ w.reshape(20, 3), 1).sum())
        multiply = jax.linearize(gradient, w)[1]
        if is_dense:
            return solve_directly(jax.vmap(multiply), b, 0 * b, limits)[:2]
        options = {"approximate_inverse": lambda v: v, "tolerance": 0 * b[0], "max_steps": 20_000}
        (actual,), is_solved, *_ = solve_iteratively(
            lambda v: (multiply(*v),), (b,), (0 * b,), limits, **options
        )
        return actual, is_solved

    rng, solved_count = np.random.default_rng(0), 0
    for _ in range(30):
        x = make_uncentered_features(kind, rng, 20).astype(float)
        w, dy = 0.3 * rng.normal(size=(20, 3)) / abs(x).mean(0)[:, None], rng.normal(size=(200, 3))
        b = (x.T @ (dy - dy.mean(1, keepdims=True))).ravel()
        with jax.enable_x64(False), jax.default_matmul_precision("highest"):  # as in the solver
            actual, is_solved = solve(w.ravel(), x, b)
            assert not solve(w.ravel(), x, b + 30 * np.eye(60)[0])[1]

        # The reference fixes the weights of the first class.
        p = scipy.special.softmax(x @ w, 1)[:, 1:]
        weights = p[:, :, None] * (np.eye(2) - p[:, None])
        hessian = np.einsum("ni,nj,nab->iajb", x, x, weights, optimize=True).reshape(40, 40)
        expected = np.linalg.solve(hessian, b.reshape(20, 3)[:, 1:].ravel())
        actual = np.asarray(actual, float).reshape(20, 3)
        error = (actual[:, 1:] - actual[:, :1]).ravel() - expected
        assert not is_solved or error @ hessian @ error < 0.01**2 * (expected @ hessian @ expected)
        solved_count += bool(is_solved)
    assert solved_count == 30


@pytest.mark.slow
@pytest.mark.parametrize("features", [4, 40], ids=["dense", "iterative"])
def test_singular_loss_at_its_solution_has_the_derivative_of_the_value(features):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, features)), np.eye(3)[rng.integers(3, size=200)]

    def loss(p, penalty):
        return penalty * jnp.sum(p[1:] ** 2) - jnp.sum(y * jax.nn.log_softmax(x @ p[1:] + p[0]))

    def evaluate_at_solution(penalty):
        p = jqn.lbfgs(loss, jnp.zeros((features + 1, 3)), (penalty,)).params
        return loss(p, penalty), jnp.sum(p[1:] ** 2)

    with jax.enable_x64(False):
        slope, squared_norm = jax.jit(jax.grad(evaluate_at_solution, has_aux=True))(1.0)
    assert_allclose(slope, squared_norm, rtol=1e-4)


def test_saddle_gives_nan():
    def solved(t):
        return jqn.lbfgs(lambda x: (x[0] - t) ** 2 + jnp.cos(x[1]), jnp.zeros(2), gtol=1e-8)

    assert solved(T).success
    assert np.isnan(jax.grad(lambda t: solved(t).params[0])(T))


@pytest.mark.slow
@pytest.mark.optimized
def test_memory_does_not_grow_with_the_steps():
    def solved(t):
        return jqn.lbfgs(lambda x: jnp.sum(jnp.exp(x) - t * x), 0 * t, memory=10).params.sum()

    t = jnp.linspace(1, 3, 100_000)
    gradient = jax.jit(jax.grad(solved)).lower(t).compile()
    assert gradient.memory_analysis().temp_size_in_bytes < 40 * t.nbytes
    assert_allclose(gradient(t), 1 / t, rtol=1e-6)
