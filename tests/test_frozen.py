"""The option `frozen`, against the closed form of a quadratic with some variables held fixed."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from support import make_random_quadratic, quadratic

import jqn

MATRIX, CENTER = make_random_quadratic(0, 6, 30)
START = {"a": np.array([0.5, -2.0]), "b": np.array([1.0, 3.0, -1.0]), "c": np.float64(0.25)}
FROZEN = {"a": True, "b": np.array([False, True, False]), "c": False}
MASK = np.array([True, True, False, True, False, False])


def flatten(tree):
    return ravel_pytree(tree)[0]


def compute_loss(params, center=CENTER):
    return quadratic(flatten(params), MATRIX, center)


def invert_free_block(mask=MASK):
    inverse = np.zeros((6, 6))
    inverse[np.ix_(~mask, ~mask)] = np.linalg.inv(MATRIX[np.ix_(~mask, ~mask)])
    return inverse


def compute_expected(start=START, mask=MASK):
    x = np.asarray(flatten(start))
    return x - invert_free_block(mask) @ MATRIX @ (x - CENTER)


# All methods see the same objective. Only Newton's treats an ignored variable specially.
@pytest.mark.parametrize("method", ["lbfgs", "newton"])
def test_frozen_elements_keep_their_values(method):
    result = jqn.minimize(compute_loss, START, method=method, frozen=FROZEN)
    assert result.success
    assert_array_equal(flatten(result.params)[MASK], flatten(START)[MASK])
    assert_allclose(flatten(result.params), compute_expected(), atol=1e-6)
    assert_allclose(result.value, compute_loss(result.params), rtol=1e-12)
    assert not flatten(result.grad)[MASK].any()
    if method == "newton":
        estimate = result.inverse_hessian
        assert_allclose(estimate.to_dense(), invert_free_block(), rtol=1e-10)
        assert_allclose(flatten(estimate.matvec(START)), invert_free_block() @ flatten(START))


def test_derivatives_by_the_start_and_by_args():
    def solve(start, center):
        params = ravel_pytree(START)[1](start)
        return flatten(jqn.lbfgs(compute_loss, params, (center,), frozen=FROZEN).params)

    by_start, by_center = jax.jit(jax.jacrev(solve, (0, 1)))(flatten(START), CENTER)
    assert_allclose(by_center, invert_free_block() @ MATRIX, atol=1e-9)
    assert_allclose(by_start, np.eye(6) - invert_free_block() @ MATRIX, atol=1e-9)


def test_batch_of_masks_with_a_trace_and_a_callback():
    masks, seen = np.array([[0, 0, 0], [1, 0, 1], [1, 1, 1]], bool), {}

    def solve(mask):
        return jqn.lbfgs(
            compute_loss,
            START,
            frozen={"a": True, "b": mask, "c": mask[0]},
            trace="params",
            max_steps=50,
            callback=lambda info: seen.update({info.member[0]: info.params}),
        )

    result = jax.vmap(solve)(masks)
    full_masks = np.c_[np.ones((3, 2), bool), masks, masks[:, 0]]
    expected = np.array([compute_expected(mask=mask) for mask in full_masks])
    assert result.success.all()
    assert_allclose(jax.vmap(flatten)(result.params), expected, atol=1e-6)
    assert_array_equal(jax.vmap(flatten)(result.state.params), jax.vmap(flatten)(result.params))
    assert_allclose(np.hstack(jax.tree.leaves(seen[1])), expected[1], atol=1e-6)
    rows = jax.vmap(jax.vmap(flatten))(result.trace.params)
    assert_allclose(rows[np.arange(3), result.steps], expected, atol=1e-6)
    assert np.isnan(rows[:, -1]).all()
    assert result.inverse_hessian.to_dense().shape == (3, 6, 6)


def test_bounds_apply_to_free_elements_and_l1_to_all():
    """The frozen -2 and 3 are outside the bounds, and L1 is linear within them."""
    result = jqn.lbfgs(compute_loss, START, frozen=FROZEN, bounds=(0.0, 2.0), l1=0.5)
    limits = [
        (x, x) if is_frozen else (0, 2) for x, is_frozen in zip(flatten(START), MASK, strict=True)
    ]
    expected = scipy.optimize.minimize(
        lambda x: quadratic(x, MATRIX, CENTER) + 0.5 * abs(x).sum(),
        np.clip(flatten(START), *np.transpose(limits)),
        jac=lambda x: MATRIX @ (x - CENTER) + 0.5,
        bounds=limits,
        tol=1e-15,
    )
    assert result.success
    assert_allclose(flatten(result.params), expected.x, atol=1e-6)
    assert_allclose(result.value, expected.fun, rtol=1e-10)


def test_stored_state_resumes_and_steps():
    whole = jqn.lbfgs(compute_loss, START, frozen=FROZEN)
    state = jqn.lbfgs(compute_loss, START, frozen=FROZEN, max_steps=2).state
    for restored in (
        jqn.State.from_dict(state.to_dict(), START),
        pickle.loads(pickle.dumps(state)),
    ):
        assert_array_equal(flatten(restored.params), flatten(state.params))
        resumed = jqn.lbfgs(compute_loss, restored.params, frozen=FROZEN, state=restored)
        assert resumed.steps + 2 == whole.steps
        assert_array_equal(flatten(resumed.params), flatten(whole.params))
    with pytest.raises(ValueError, match=r"Only the state has frozen=True for params\['a'\]"):
        jqn.lbfgs(compute_loss, START, state=state)

    solver = jqn.solver(compute_loss, frozen=FROZEN)
    state = solver.init(START)
    while not state.done:
        state = solver.step(jax.tree.map(lambda leaf: leaf, state))  # as if it had crossed `jit`
    assert_allclose(flatten(solver.result(state).params), compute_expected(), atol=1e-6)


def test_warm_start_with_other_frozen_values_and_another_mask():
    first = jqn.lbfgs(compute_loss, START, frozen=FROZEN)
    start, mask = (
        first.params | {"a": np.array([1e3, 2.0])},
        MASK ^ np.array([0, 0, 1, 1, 0, 0], bool),
    )
    result = jqn.lbfgs(compute_loss, start, frozen=FROZEN | {"b": mask[2:5]}, state=first.state)
    assert result.success and result.params["b"][0] == start["b"][0]
    assert_allclose(flatten(result.params), compute_expected(start, mask), rtol=1e-6)


@pytest.mark.parametrize("method", ["lbfgs", "bfgs"])
def test_variable_frozen_after_a_warm_start_does_not_move(method):
    """If it did, the next call would not recognize the stored point, and would not continue."""

    def solve(start, mask, **options):
        return jqn.minimize(compute_loss, start, method=method, frozen=mask, **options)

    first = solve(flatten(START), np.zeros(6, bool), max_steps=4)
    whole = solve(first.params, MASK, state=first.state)
    part = solve(first.params, MASK, state=first.state, max_steps=2)
    rest = solve(part.params, MASK, state=part.state)
    assert whole.success and rest.steps + 2 == whole.steps
    assert_array_equal(rest.params, whole.params)
    assert_array_equal(whole.params[MASK], first.params[MASK])
    assert_allclose(whole.params, compute_expected(first.params), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 100], ids=["dense", "iterative"])
def test_mask_costs_no_more_evaluations_than_a_frozen_leaf(size):
    def loss(p):
        return jnp.sum((jnp.sinh(p[0]) - 1) ** 2) + (p[1].sum() - 2) ** 2

    start = (jnp.linspace(0, 2, size), jnp.ones(2))
    expected = jqn.bfgs(loss, start, frozen=(False, True))
    actual = jqn.bfgs(loss, start, frozen=(False, np.ones(2, bool)))
    assert actual.success and (actual.steps, actual.evals) == (expected.steps, expected.evals)


def test_leaf_frozen_as_a_whole_has_no_history():
    def count_elements(frozen):
        def solve(params):
            return jqn.lbfgs(lambda p: p[0].sum() * p[1] ** 2, params, frozen=frozen, memory=10)

        state = jax.eval_shape(solve, (jnp.ones(10_000), 1.0)).state
        return sum(leaf.size for leaf in jax.tree.leaves(state))

    assert count_elements((True, False)) < 11_000


def test_frozen_values_affect_neither_a_supplied_gradient_nor_the_tolerance():
    def loss(z):
        error = z[1:] - jnp.array([1j, 2]) * (z[0].real / 1e12)
        return jnp.cosh(abs(error[0])) + abs(error[1]) ** 2, jnp.r_[
            np.nan, jnp.sinh(abs(error[0])) * jnp.sign(error[0]), 2 * error[1]
        ].conj()

    start, mask = jnp.array([1e12 + 1j, 3, 0]), np.array([True, False, False])
    result = jqn.lbfgs(loss, start, frozen=mask, value_and_grad=True, xtol=1e-8)
    assert result.success and result.params[0] == start[0]
    assert_allclose(result.params[1:], [1j, 2], atol=1e-7)


def test_covariance_and_standard_errors_are_zero_where_frozen():
    matrix = jqn.covariance(compute_loss, START, frozen=FROZEN)
    assert_allclose(matrix, invert_free_block(), rtol=1e-10)
    errors = jqn.standard_errors(compute_loss, START, frozen=FROZEN)
    assert_allclose(flatten(errors), np.diag(invert_free_block()) ** 0.5, rtol=1e-10)
    assert_array_equal(jqn.covariance(compute_loss, START, frozen=True), np.zeros((6, 6)))


@pytest.mark.parametrize(
    ("frozen", "error", "message"),
    [
        ({"a": True}, ValueError, r"frozen has nothing for params\['b'\]"),
        (FROZEN | {"d": True}, ValueError, r"entry at \['d'\], where params has none"),
        (FROZEN | {"b": [True, False, True]}, ValueError, "give an array, not a list"),
        (
            FROZEN | {"b": np.ones(2, bool)},
            ValueError,
            r"shape \(2,\).*shape \(3,\) of params\['b'\]",
        ),
        (FROZEN | {"b": np.array([0, 2])}, TypeError, "boolean array, not an array of dtype int"),
        ("a", TypeError, "no indices or names"),
    ],
)
def test_invalid_value_raises(frozen, error, message):
    with pytest.raises(error, match=message):
        jqn.lbfgs(compute_loss, START, frozen=frozen)


def make_sum_of_roots(target, size=4):
    """The first element is frozen at zero, where its root has an infinite derivative."""

    def loss(x):
        return (jnp.sqrt(x).sum() - target) ** 2 + jnp.sum((x[2:] - x[1]) ** 2)

    return loss, jnp.ones(size).at[0].set(0), np.arange(size) == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 80], ids=["dense", "iterative"])
def test_hessian_products_beside_an_infinite_derivative_by_a_masked_element(size):
    def solve(target):
        loss, start, frozen = make_sum_of_roots(target, size)
        return jqn.lbfgs(loss, start, frozen=frozen).params[1]  # (target / (size - 1)) ** 2

    actual = jax.jit(lambda target: jax.jvp(solve, (target,), (1.0,)))(2.0 * (size - 1))
    np.testing.assert_allclose(actual, (4, 4 / (size - 1)), rtol=1e-6)


def test_covariance_beside_an_infinite_derivative_by_a_masked_element():
    loss, minimizer, frozen = make_sum_of_roots(3.0)
    hessian = 0.5 + 2 * np.array([[2, -1, -1], [-1, 1, 0], [-1, 0, 1]])
    actual = jqn.covariance(loss, minimizer, frozen=frozen)
    np.testing.assert_allclose(actual[1:, 1:], np.linalg.inv(hessian), atol=1e-12)


def test_saddle_beside_an_infinite_derivative_by_a_masked_element():
    def loss(x):
        return (jnp.sqrt(x[0]) + x[1] ** 2 + x[2] ** 2 - 1) ** 2 + 3 * (x[1] - x[2]) ** 2

    result = jqn.lbfgs(loss, jnp.zeros(3), frozen=np.array([True, False, False]))
    assert result.success and result.value < 1e-12
