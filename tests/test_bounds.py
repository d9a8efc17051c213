"""Bounds and L1, against SciPy, scikit-learn and closed forms."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hard_cases import CASES, rosenbrock
from sklearn import datasets, linear_model, preprocessing
from support import compute_max_error, record_compilations

import jqn
from jqn import Status

RNG = np.random.default_rng(0)
MAIN_METHODS = pytest.mark.parametrize("method", ["lbfgs", "bfgs", "broyden"])


def sum_of_squares(x, matrix, target):
    return 0.5 * jnp.sum((matrix @ x - target) ** 2)


def squared_distance(p, center):
    return sum(
        jnp.sum(abs(x - c) ** 2) for x, c in zip(*map(jax.tree.leaves, (p, center)), strict=True)
    )


@MAIN_METHODS
def test_nonnegative_least_squares(dtype, method):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        column_scales = 10 ** rng.uniform(-2, 2, 25) if seed % 2 else np.ones(25)
        args = (
            (rng.normal(size=(40, 25)) + rng.normal(size=(40, 1))) * column_scales,
            rng.normal(size=40),
        )
        result = jqn.minimize(sum_of_squares, np.ones(25), args, method, bounds=(0, None))
        expected = scipy.optimize.nnls(*args)[0]
        assert result.success
        np.testing.assert_array_equal(result.params == 0, expected == 0)
        error = abs(result.params - expected) * column_scales
        assert error.max() < {"float64": 1e-7, "float32": 1e-4}[dtype]


@pytest.mark.slow
def test_a_probe_that_hits_a_bound_is_no_failure(dtype):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(3000, 10, 3)), rng.normal(size=(3000, 10))
    batch = jax.vmap(lambda *args: jqn.lbfgs(sum_of_squares, np.ones(3), args, bounds=(0, 0.3)))(
        *data
    )
    assert batch.success.all()


@pytest.mark.parametrize("search", [jqn.StrongWolfe(), jqn.Armijo()], ids=["wolfe", "armijo"])
def test_a_truncated_step_meets_no_tolerance(search):
    def loss(x):
        return 1e3 * (x[0] + 1) ** 2 + 1e-2 * (x[1] - 50) ** 2

    result = jqn.lbfgs(loss, np.array([1e-8, 0]), bounds=(0, None), ftol=1e-9, line_search=search)
    assert result.success
    assert compute_max_error(result, [0, 50]) < 1e-3


def test_a_stalled_lasso_is_no_success():
    for seed in (0, 3, 5):
        rng = np.random.default_rng(seed)
        x = np.cumsum(rng.normal(size=(20, 50)), 1)
        y = x[:, :4] @ [1, -2, 3, 1] + 0.1 * rng.normal(size=20)
        w = linear_model.LassoLars(1e-3 / 20, fit_intercept=False).fit(x, y).coef_
        min_value = sum_of_squares(w, x, y) + 1e-3 * abs(w).sum()
        with jax.enable_x64(False):
            result = jqn.bfgs(sum_of_squares, np.zeros(50), (x, y), l1=1e-3)
        assert not result.success or result.value < 1.01 * min_value
        assert result.value - min_value < 1e-4 * (sum_of_squares(np.zeros(50), x, y) - min_value)


@pytest.mark.slow
@pytest.mark.parametrize("positive", [False, True])
def test_a_lasso_path_is_one_vmap(positive):
    x, y = datasets.load_diabetes(return_X_y=True)
    y, weights = y - y.mean(), np.geomspace(1, 1000, 24)
    bounds = (0.0, None) if positive else None
    path = jax.vmap(
        lambda l1: jqn.lbfgs(sum_of_squares, np.zeros(10), (x, y), l1=l1, bounds=bounds)
    )(weights)
    assert path.success.all()
    for params, value, l1 in zip(path.params, path.value, weights, strict=True):
        model = linear_model.Lasso(l1 / len(x), tol=1e-14, max_iter=10**6, positive=positive)
        expected = model.fit(x, y).coef_
        np.testing.assert_array_equal(params == 0, expected == 0)
        np.testing.assert_allclose(params, expected, atol=1e-4)
        assert float(value) == pytest.approx(sum_of_squares(params, x, y) + l1 * abs(params).sum())


@pytest.mark.parametrize("method", ["lbfgs", "broyden"])
def test_sparse_logistic_regression_with_a_free_intercept(method):
    def loss(p, x, y):
        logits = x @ p["w"] + p["b"]
        return jnp.sum(jnp.logaddexp(0, logits) - y * logits)

    x, y = datasets.load_breast_cancer(return_X_y=True)
    x, start = preprocessing.scale(x), {"w": np.zeros(30), "b": 0.0}
    result = jqn.minimize(loss, start, (x, y), method, l1={"w": 10.0, "b": None})
    model = linear_model.LogisticRegression(
        alpha=10, l1_ratio=1, solver="saga", tol=1e-9, max_iter=10**5
    )
    expected = model.fit(x, y).coef_[0]
    assert result.success
    np.testing.assert_array_equal(result.params["w"] == 0, expected == 0)
    np.testing.assert_allclose(result.params["w"], expected, atol=1e-4)
    assert abs(result.grad["w"]).max() == pytest.approx(10)
    assert result.grad_norm < 1e-5


@pytest.mark.parametrize("method", ["lbfgs", "broyden"])
def test_the_loss_is_never_evaluated_outside_the_bounds(dtype, method):
    recorded = []

    def loss(x):
        jax.debug.callback(recorded.append, x)
        return rosenbrock(x)

    @jax.jit
    def solve(start, lower, upper):
        return jqn.minimize(loss, start, method=method, bounds=(lower, upper))

    for seed in range(20):
        rng = np.random.default_rng(seed)
        lower, upper = np.sort(rng.normal(size=(2, 6)).astype(dtype), 0)
        lower[1], upper[2], upper[3] = -np.inf, np.inf, lower[3]
        result = solve(3 * rng.normal(size=6), lower, upper)
        jax.effects_barrier()
        assert np.all((lower <= np.array(recorded)) & (np.array(recorded) <= upper))
        recorded.clear()
        assert result.success
        x, g = np.array(result.params), np.array(result.grad)
        is_active = ((x == lower) & (g > 0)) | ((x == upper) & (g < 0))
        assert abs(g[~is_active]).max(initial=0) == result.grad_norm
        assert result.grad_norm < {"float64": 1e-5, "float32": 0.05}[dtype]


@pytest.mark.slow
@pytest.mark.optimized
def test_prefixes_broadcasts_and_mixed_leaves():
    start = {"a": (0.0, np.zeros((2, 3))), "half": jnp.zeros(2, "bfloat16"), "z": 0j}
    start["long"] = jnp.zeros((2, 2**15), "float32")
    center = {"a": (5.0, np.array([[-3.0], [3.0]])), "half": 1.0, "z": 1 + 1j, "long": 2.0}
    lower = {"a": (None, np.array([-1, -2, -np.inf])), "half": None, "z": None, "long": 0}
    upper = {"a": 2, "half": 0.5, "z": None, "long": np.array([[0.1], [7]])}
    l1 = {"a": (0, 1.0), "half": None, "z": None, "long": None}
    result = jqn.lbfgs(squared_distance, start, (center,), bounds=(lower, upper), l1=l1)
    p = result.params
    assert result.success
    assert p["a"][0] == 2
    assert (p["half"] == 0.5).all()
    np.testing.assert_allclose(p["a"][1], [[-1, -2, -2.5], [2, 2, 2]], atol=1e-2)
    np.testing.assert_allclose(p["z"], 1 + 1j, atol=1e-2)
    assert (p["long"][0] == np.nextafter(np.float32(0.1), np.float32(0))).all()  # not above 0.1
    np.testing.assert_allclose(p["long"][1], 2, atol=1e-2)


def test_a_module_as_its_own_bound():
    model = equinox.nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
    lower = jax.tree.map(lambda x: 0 * x - 0.25 if equinox.is_array(x) else x, model)

    def loss(model):
        return sum(jnp.sum((x + 1) ** 2) for x in jax.tree.leaves(model) if equinox.is_array(x))

    assert (jqn.lbfgs(loss, model, bounds=(lower, None)).params.layers[1].weight == -0.25).all()


@pytest.mark.parametrize(
    ("loss", "minimum"),
    [
        (
            lambda x: jnp.sqrt(x[0]) + (x[1] - 0.5) ** 2,
            [0, 0.5],
        ),  # infinite derivative on the bound
        (lambda x: jnp.sum(x * jnp.log(x)), [1 / np.e] * 2),  # NaN on the bound
        (lambda x: jnp.sum(jnp.cosh(x - np.array([1 - 1e-7, 1]))), [1 - 1e-7, 1]),  # 1e-7 from it
    ],
)
def test_singularities_at_the_bounds(loss, minimum):
    result = jqn.lbfgs(loss, np.array([0.9, 0.8]), bounds=(0, 1))
    assert result.success
    assert compute_max_error(result, minimum) < 1e-8


@pytest.mark.slow
def test_gaussian_process_whose_cholesky_fails_on_some_trials():
    x, values = np.linspace(0, 1, 40), []
    y = np.sin(6 * x) + 0.01 * RNG.normal(size=40)

    def loss(p):
        kernel = p[0] * jnp.exp(-0.5 * ((x[:, None] - x) / p[1]) ** 2) + p[2] * jnp.eye(40)
        factor = jnp.linalg.cholesky(kernel)
        whitened = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        value = 0.5 * whitened @ whitened + jnp.log(jnp.diag(factor)).sum()
        jax.debug.callback(values.append, value)
        return value

    result = jqn.lbfgs(loss, np.array([1.0, 0.5, 0.5]), bounds=(np.array([0.01, 0.01, 0]), 10))
    evaluate_in_log_space = jax.jit(jax.value_and_grad(lambda q: loss(jnp.exp(q))))
    assert result.success
    assert np.isnan(values).any()
    expected = scipy.optimize.minimize(evaluate_in_log_space, np.log([1, 0.3, 1e-4]), jac=True)
    np.testing.assert_allclose(result.params, np.exp(expected.x), rtol=1e-3)


@pytest.mark.slow
def test_invalid_traced_values_fail_only_their_batch_elements():
    def solve(lower, upper, l1):
        return jqn.lbfgs(squared_distance, np.zeros(2), (3.0,), bounds=(lower, upper), l1=l1)

    rows = [[0, 1, 0], [2, 1, 0], [np.nan, 1, 0], [0, np.nan, 0], [0, 1, -1], [np.inf, np.inf, 0]]
    batch = jax.vmap(solve)(*np.transpose(rows))
    assert list(batch.status) == [Status.CONVERGED] + [Status.NONFINITE] * 5
    assert np.isfinite(batch.params).all()


@pytest.mark.slow
def test_new_values_need_no_compile():
    jqn.lbfgs(squared_distance, np.zeros(2), (3.0,), bounds=(0, 1.0), l1=0.5)
    with record_compilations() as recorded:
        result = jqn.lbfgs(squared_distance, np.zeros(2), (3.0,), bounds=(-1.0, 5), l1=2)
    assert not recorded
    assert compute_max_error(result, 2) < 1e-8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": ({"w": 2, "b": 0}, 1)}, r"params\['w'\] cross"),
        ({"bounds": (None, {"w": np.array([1, np.nan]), "b": 0})}, r"params\['w'\] is NaN"),
        ({"bounds": ({"w": 0}, None)}, r"nothing for params\['b'\]"),
        ({"bounds": ({"w": 0, "b": 0, "c": 0}, None)}, r"entry at \['c'\]"),
        ({"bounds": ({"w": [0, 0], "b": 0}, None)}, r"\['w'\]\[0\].*not a list"),
        ({"bounds": (np.zeros(2), None)}, r"shape \(\) of params\['b'\]"),
        ({"bounds": [(0, 1), (0, 1)]}, "a pair for each entry"),
        ({"bounds": np.zeros((2, 2))}, r"bounds=\(lower, upper\)"),
        ({"bounds": ("0", None)}, "real number"),
        ({"l1": {"w": -1.0, "b": 0}}, r"l1 for params\['w'\]"),
        ({"l1": 1.0, "method": "newton"}, "an option of lbfgs, bfgs, dfp, broyden"),
    ],
)
def test_invalid_option(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jqn.minimize(squared_distance, {"w": np.zeros(2), "b": 0.0}, ((0.0, 0.0),), **options)


@pytest.mark.parametrize("bounds", [((0, 1), (0, 1)), ((None, None), (None, None)), ((0, 0), None)])
def test_tuples_are_never_read_as_arrays(bounds):
    with pytest.raises(ValueError, match="not a list or a tuple"):
        jqn.lbfgs(rosenbrock, np.zeros(2), bounds=bounds)


def test_complex_leaf_raises():
    with pytest.raises(TypeError, match=r"params\[1\], which is complex"):
        jqn.lbfgs(squared_distance, [0.0, 0j], ([1.0, 1j],), bounds=(0, None))


@pytest.mark.slow
def test_derivatives_of_the_hard_case():
    (case,) = (case for case in CASES if case.name == "implicit_active_bound")

    def compute_solution(t):
        bounds = tuple(np.array(bound, float) for bound in case.bounds)
        return jqn.lbfgs(case.fun, np.array(case.x0), (t,), bounds=bounds).params

    np.testing.assert_allclose(jax.jacrev(compute_solution)(*case.args), case.dx_star, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 80])
def test_derivatives_flow_into_data_bounds_and_weights(size):
    rng = np.random.default_rng(size)
    matrix, target = rng.normal(size=(2 * size, size)), rng.normal(size=(size, 2)).ravel()
    target += matrix @ np.resize([-2, 2, 0, 0.3, 0, -0.3, 3, 0], size)

    def compute_outputs(theta):
        def loss(x):
            return sum_of_squares(x, matrix, theta[0] * target) + jnp.cosh(x).sum()

        lower = jnp.full(size, theta[1]).at[-2].set(theta[2])  # so that one pair is equal
        bounds, l1 = (lower, theta[2]), theta[3] * size
        result = jqn.lbfgs(loss, np.zeros(size), bounds=bounds, l1=l1)
        return jnp.r_[result.params, result.value / size, result.grad / size]

    theta = np.array([1.0, -0.8, 0.9, 0.5])
    solve, jacobian = jax.jit(compute_outputs), jax.jit(jax.jacrev(compute_outputs))
    assert {-0.8, 0, 0.9} < set(np.array(solve(theta)[:size]))
    pairs = [(jacobian(theta), solve)]
    if size == 8:
        pairs.append((jax.jit(jax.jacfwd(jacobian))(theta), jacobian))
    for derivative, function in pairs:
        steps = [function(theta + h) - function(theta - h) for h in 1e-5 * np.eye(4)]
        np.testing.assert_allclose(derivative, np.stack(steps, -1) / 2e-5, atol=2e-4)
