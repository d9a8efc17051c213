"""Properties of all methods, and properties specific to one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import convex_loss, rosenbrock
from jax.flatten_util import ravel_pytree
from support import (
    CONVEX_MINIMIZER,
    collect_states,
    compute_max_error,
    make_random_quadratic,
    quadratic,
)

import jqn
from jqn import Status
from jqn.methods import METHODS

NON_LBFGS_METHODS = pytest.mark.parametrize("method", [name for name in METHODS if name != "lbfgs"])


@pytest.mark.parametrize(
    ("method", "limit"),
    [("bfgs", 50), ("broyden", 50), ("dfp", 80), ("newton", 30), ("cg", 80), ("sr1", 100)],
)
def test_rosenbrock_in_the_published_counts(method, limit):
    result = jqn.minimize(rosenbrock, np.array([-1.2, 1.0]), method=method, gtol=1e-6)
    assert result.success
    assert result.steps <= limit
    assert compute_max_error(result, 1) < 1e-5


@pytest.mark.slow
@NON_LBFGS_METHODS
def test_a_tree_step_by_step_and_in_a_batch(method):
    def loss(p, shift):
        x = jnp.r_[p["a"], p["b"]] - shift
        return convex_loss(x) + 0.5 * (x - CONVEX_MINIMIZER).sum() ** 2

    start, shifts = {"a": 3.0, "b": np.ones(2)}, np.random.default_rng(0).normal(size=(20, 3))
    batch = jax.vmap(lambda shift: jqn.minimize(loss, start, (shift,), method, gtol=1e-6))(shifts)
    assert batch.success.all()
    actual = np.c_[batch.params["a"], batch.params["b"]]
    np.testing.assert_allclose(actual, shifts + CONVEX_MINIMIZER, atol=1e-5)

    for index in (0, 19):
        solver = jqn.solver(loss, (shifts[index],), method, gtol=1e-6)
        single = solver.result(collect_states(solver, start)[-1])
        assert (single.steps, single.evals) == (batch.steps[index], batch.evals[index])
    matrix = single.inverse_hessian.to_dense()
    np.testing.assert_allclose(batch.inverse_hessian.to_dense()[19], matrix, rtol=1e-3, atol=1e-6)
    product = ravel_pytree(single.inverse_hessian.matvec(start))[0]
    np.testing.assert_allclose(product, matrix @ np.array([3, 1, 1]), rtol=1e-9)


@NON_LBFGS_METHODS
def test_success_only_at_a_minimum(method):
    """One program for ill-conditioned quadratics, singular minima, and losses with no minimum."""
    losses = [
        lambda x, *quadratic_args: 1e6 + quadratic(x, *quadratic_args),
        lambda x, *_: (x[0] - 0.3) ** 2 + jnp.cosh(x[1]),
        lambda x, *_: jax.nn.logsumexp(x) - x @ np.array([0.2, 0.3, 0.5]),
        lambda x, *_: x.sum(),
        lambda x, *_: -jnp.log(x).sum(),
        lambda x, *_: jnp.exp(-x).sum(),
        lambda x, *_: (x[0] - 1) ** 2 - x[1],
    ]

    @jax.jit
    def solve(index, quadratic_args):
        def loss(x):
            return jax.lax.switch(index, losses, x, *quadratic_args)

        return jqn.minimize(loss, jnp.array([1.0, 2.0, 3.0]), method=method)

    for seed, condition in enumerate([10, 1e3, 1e6, 1e8] * 3):
        quadratic_args = make_random_quadratic(seed, 3, condition)
        result = solve(0, quadratic_args)
        assert (
            compute_max_error(result, quadratic_args[1]) < 1e-4
            if result.success
            else condition > 10
        )
    for index in range(1, len(losses)):
        result = solve(index, quadratic_args)
        assert result.success == (index < 3)
        assert np.isfinite(result.params).all()
        assert result.grad_norm < 1e-7 or not result.success


@pytest.mark.parametrize("method", ["bfgs", "sr1", "cg", "coordinate_descent"])
def test_wrong_gradient_meets_no_tolerance(method):
    search = {} if method == "sr1" else {"line_search": jqn.Armijo()}
    result = jqn.minimize(
        lambda x: (convex_loss(x), -jax.grad(convex_loss)(x)),
        np.full(3, 4.0),
        method=method,
        value_and_grad=True,
        ftol=1e-9,
        xtol=1e-9,
        **search,
    )
    assert result.status == Status.LINE_SEARCH_FAILED


@pytest.mark.optimized
def test_newton_minimizes_a_quadratic_in_one_step_and_gives_its_inverse_hessian():
    matrix, center = make_random_quadratic(0, 300, 1e6)  # so large that its columns come in groups
    result = jqn.newton(quadratic, np.zeros(300), (matrix, center), max_steps=1)
    assert compute_max_error(result, center) < 1e-8
    np.testing.assert_allclose(result.inverse_hessian.to_dense() @ matrix, np.eye(300), atol=1e-8)


def test_newton_leaves_a_line_of_symmetry_that_leads_to_a_saddle():
    result = jqn.newton(lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, np.array([1.0, 0.0]))
    assert result.success
    assert result.value < 1e-14


@pytest.mark.parametrize("method", ["newton", "newton_cg"])
def test_second_derivatives_through_a_custom_vjp(method):
    @jax.custom_vjp
    def exp(x):
        return jnp.exp(x)

    exp.defvjp(lambda x: (exp(x), exp(x)), lambda value, cotangent: (value * cotangent,))
    result = jqn.minimize(lambda x: jnp.sum(exp(x) - 2 * x), np.zeros(2), method=method, gtol=1e-9)
    assert result.steps < 8
    assert compute_max_error(result, np.log(2)) < 1e-8


def test_exact_step_rejects_a_gradient_from_the_host():
    def loss(x):
        return jax.pure_callback(lambda x: (x * x, 2 * x), (x, x), x)

    with pytest.raises(TypeError, match=r"second derivatives.*jqn.StrongWolfe"):
        jqn.cg(loss, 1.0, value_and_grad=True, line_search=jqn.ExactStep())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["cg", "newton_cg"])
def test_an_exact_preconditioner_converges_in_one_step(method):
    matrix, center = args = make_random_quadratic(1, 8, 1e4)
    options = {"preconditioner": lambda v: np.linalg.inv(matrix) @ v, "max_steps": 1}
    result = jqn.minimize(
        quadratic, np.zeros(8), args, method, line_search=jqn.ExactStep(), **options
    )
    assert compute_max_error(result, center) < 1e-9


def test_a_step_of_coordinate_descent_is_a_gauss_seidel_sweep():
    matrix, center = args = make_random_quadratic(2, 5, 20)
    solver = jqn.solver(
        quadratic, args, "coordinate_descent", line_search=jqn.ExactStep(), xtol=1e-3
    )
    x = np.zeros(5)
    *early, last = collect_states(solver, x)[1:]
    for steps, state in enumerate([*early, last], 1):
        change = np.linalg.solve(np.tril(matrix), matrix @ (center - x))
        x = x + change
        assert state.steps == steps
        np.testing.assert_allclose(state.params, x, atol=1e-12)
        assert (abs(change) <= 1e-3 * np.maximum(abs(x), 1)).all() == (state is last)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 20])
def test_inverse_hessian_of_lbfgs_stays_accurate_at_the_rounding_floor(size):
    matrix, center = make_random_quadratic(3, size, 100)
    result = jqn.lbfgs(lambda x: quadratic(x, matrix, 0) - x @ center, np.zeros(size), memory=40)
    eigenvalues = np.linalg.eigvals(result.inverse_hessian.to_dense() @ matrix).real
    assert 0.8 < eigenvalues.min() <= eigenvalues.max() < 1.25


def test_dense_inverse_hessian_is_in_the_order_of_the_leaves():
    def loss(p):
        return p[0] ** 2 + 2 * p[1] ** 2 + 3 * p[2].real ** 2 + 4 * p[2].imag ** 2 + 5 * p[3] ** 2

    result = jqn.newton(loss, [1.0, np.float32(1), 1 + 1j, 1.0], max_steps=1)
    expected = np.diag(0.5 / np.arange(1, 6))
    np.testing.assert_allclose(result.inverse_hessian.to_dense(), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="structure and shapes of params"):
        result.inverse_hessian.matvec(np.ones(5))
    with pytest.raises(ValueError, match="Use matvec"):
        result.inverse_hessian.to_dense(max_matrix_bytes=100)


@pytest.mark.parametrize("method", ["bfgs", "dfp", "broyden", "sr1", "newton"])
def test_a_huge_matrix_raises_unless_the_limit_is_raised(method):
    start = jax.ShapeDtypeStruct((30_000,), float)
    with pytest.raises(ValueError, match=r"6.71 GiB.*jqn.lbfgs.*max_matrix_bytes"):
        jqn.minimize(jnp.sum, np.zeros(30_000), method=method)
    if method == "bfgs":
        result = jax.eval_shape(lambda x: jqn.bfgs(jnp.sum, x, max_matrix_bytes=8e9), start)
        assert result.params.shape == start.shape


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("sr1", {"line_search": jqn.Armijo()}, "an option of lbfgs, bfgs"),
        ("bfgs", {"memory": 5}, "an option of lbfgs"),
        ("broyden", {"damping": True}, "an option of lbfgs, bfgs, dfp"),
        ("dfp", {"self_scaling": True}, "an option of bfgs, broyden"),
        ("bfgs", {"damping": "yes"}, "True or False"),
        ("cg", {"restart_every": 0}, "at least 1"),
        ("newton", {"max_matrix_bytes": -1}, "positive"),
    ],
)
def test_invalid_option(method, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jqn.minimize(convex_loss, np.zeros(3), method=method, **options)
