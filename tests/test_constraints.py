"""Constrained solves, against closed forms and SciPy. Most cases share one compiled solver."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from support import make_switch

import jqn
from jqn import Status

ROOT_HALF = 0.5**0.5


class Case(NamedTuple):
    """A problem in two variables. The defaults are constraints that always hold."""

    loss: Callable
    start: tuple
    equalities: Callable = lambda x, y: (0.0, 0.0)
    inequalities: Callable = lambda x, y: (1.0, 1.0)
    lower: tuple = (-np.inf, -np.inf)
    expected: tuple | None = None
    multipliers: tuple | None = None  # of the equalities, then of the inequalities


def circle(x, y):
    return x**2 + y**2 - 1, 0.0


SOLVABLE = {
    "circle": Case(
        lambda x, y: x + y,
        (2.0, 0.5),
        circle,
        expected=(-ROOT_HALF, -ROOT_HALF),
        multipliers=(-ROOT_HALF, 0, 0, 0),
    ),
    "zero_jacobian_at_start": Case(
        lambda x, y: x + y, (0.0, 0.0), circle, expected=(-ROOT_HALF, -ROOT_HALF)
    ),
    "start_at_maximum": Case(lambda x, y: x, (1.0, 0.0), circle, expected=(-1, 0)),
    "zero_gradient_at_start": Case(
        lambda x, y: x**2 + y**2,
        (0.0, 0.0),
        lambda x, y: (x + 2 * y - 5, 0.0),
        expected=(1, 2),
        multipliers=(2, 0, 0, 0),
    ),
    "tiny_start": Case(
        lambda x, y: x**2 + y**2, (1e-9, 1e-9), lambda x, y: (x + 2 * y - 5, 0.0), expected=(1, 2)
    ),
    "distant_start": Case(
        lambda x, y: x + y, (3e4, -1e4), circle, expected=(-ROOT_HALF, -ROOT_HALF)
    ),
    "solution_at_origin": Case(
        lambda x, y: x + y**2, (1.0, 2.0), lambda x, y: (x - y**2, 0.0), expected=(0, 0)
    ),
    "redundant": Case(
        lambda x, y: x**2 + y**2,
        (3.0, -1.0),
        lambda x, y: (x + y - 1, jnp.expm1(x + y - 1)),
        lambda x, y: (2 * x + 2 * y - 2, 1 - x - y),
        expected=(0.5, 0.5),
    ),
    "linear_program": Case(
        lambda x, y: -x - y,
        (0.0, 0.0),
        inequalities=lambda x, y: (4 - x - 2 * y, 7 - 3 * x - y),
        lower=(0, 0),
        expected=(2, 1),
        multipliers=(0, 0, 0.4, 0.2),
    ),
    "inactive": Case(
        lambda x, y: 100 * (y - x**2) ** 2 + (1 - x) ** 2,
        (-1.2, 1.0),
        inequalities=lambda x, y: (9 - x**2 - y**2, 1.0),
        expected=(1, 1),
        multipliers=(0, 0, 0, 0),
    ),
    "bound_and_equality": Case(
        lambda x, y: (x + 1) ** 2 + y**2,
        (3.0, 3.0),
        lambda x, y: (y - x - 2, 0.0),
        lower=(0, -np.inf),
        expected=(0, 2),
        multipliers=(4, 0, 0, 0),
    ),
    "weakly_active_saddle": Case(
        lambda x, y: y**2 - (x - 0.3) ** 2,
        (0.3, 1.0),
        inequalities=lambda x, y: (x - 0.3, 1 - x),
        expected=(1, 0),
    ),
    "unbounded_subproblem": Case(
        lambda x, y: -(x**5) + y**2, (0.9, 0.5), lambda x, y: (x - 3, 0.0), expected=(3, 0)
    ),
    "bounded_violation": Case(
        lambda x, y: x + y**2,
        (0.1, 0.1),
        lambda x, y: (jnp.tanh(x) + 0.9, 0.0),
        expected=(np.arctanh(-0.9), 0),
    ),
    "constant_loss": Case(
        lambda x, y: 0.0, (2.0, 1.0), lambda x, y: (x**2 + y**2 - 2, x - y), expected=(1, 1)
    ),
    "entropy": Case(
        lambda x, y: x * jnp.log(x) + y * jnp.log(y),
        (0.9, 0.01),
        lambda x, y: (x + y - 1, 0.0),
        expected=(0.5, 0.5),
    ),
}
INFEASIBLE = {
    "contradiction": Case(
        lambda x, y: x**2 + y**2, (3.0, 1.0), inequalities=lambda x, y: (x - 2, 1 - x)
    ),
    "disjoint_discs": Case(
        lambda x, y: x + y,
        (0.5, 3.0),
        inequalities=lambda x, y: (1 - (x - 2) ** 2 - y**2, 1 - (x + 2) ** 2 - y**2),
    ),
    "no_root": Case(lambda x, y: x + y, (1.0, 2.0), lambda x, y: (x**2 + y**2 + 1, 0.0)),
    "outside_bounds": Case(
        lambda x, y: x * y, (1.0, 2.0), lambda x, y: (x + y + 2, 0.0), lower=(0, 0)
    ),
}
LEAST_VIOLATIONS = {"contradiction": 0.5, "disjoint_discs": 3, "no_root": 1, "outside_bounds": 2}
WITHOUT_MULTIPLIERS = {
    "cusp": Case(
        lambda x, y: (x - 2) ** 2 + y**2,
        (0.0, 0.0),
        inequalities=lambda x, y: ((1 - x) ** 3 - y, 1.0),
        lower=(0, 0),
        expected=(1, 0),
    ),
    "double_root": Case(
        lambda x, y: x + y**2, (2.0, 1.0), lambda x, y: ((x - 1) ** 2, 0.0), expected=(1, 0)
    ),
}
OTHERS = {
    "unbounded": Case(lambda x, y: x + y, (1.0, 2.0), lambda x, y: (x - y, 0.0)),
    "nonfinite_start": Case(lambda x, y: x + y, (-1.0, 2.0), lambda x, y: (jnp.log(x), 0.0)),
    "feasible_start": Case(lambda x, y: 100 * (y - x**2) ** 2 + (1 - x) ** 2, (-1.0, 0.0), circle),
}
CASES = SOLVABLE | INFEASIBLE | WITHOUT_MULTIPLIERS | OTHERS


def make_case_function(field):
    def evaluate(function, p):
        return jnp.asarray(function(*p), p.dtype)

    return make_switch(functools.partial(evaluate, getattr(case, field)) for case in CASES.values())


@jax.jit
def _solve_case(index, start, lower, factors, max_steps, max_evals):
    loss, equalities, inequalities = map(make_case_function, ("loss", "equalities", "inequalities"))
    return jqn.minimize(
        lambda p: factors[0] * loss(p, index),
        start,
        bounds=(lower, None),
        constraints=[
            jqn.Equality(lambda p: factors[1] * equalities(p, index)),
            jqn.Inequality(lambda p: factors[2:] * inequalities(p, index)),
        ],
        max_steps=max_steps,
        max_evals=max_evals,
    )


def solve_case(name, factors=(1, 1, 1, 1), max_steps=10_000, max_evals=10**6):
    arrays = (jnp.array(x, float) for x in (CASES[name].start, CASES[name].lower, factors))
    return _solve_case(list(CASES).index(name), *arrays, max_steps, max_evals)


def get_tolerance(dtype):
    return {"float64": 1e-7, "float32": 1e-3}[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVABLE)
def test_solution_matches_closed_form(name, dtype):
    case, result, tolerance = CASES[name], solve_case(name), get_tolerance(dtype)
    assert result.success, result.message
    np.testing.assert_allclose(result.params, case.expected, atol=tolerance)
    np.testing.assert_allclose(result.value, case.loss(*result.params), atol=tolerance**2 * 100)
    assert result.constraint_violation <= 100 * np.finfo(dtype).eps
    if case.multipliers:
        actual = np.concatenate(result.multipliers)
        np.testing.assert_allclose(actual, case.multipliers, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["circle", "linear_program", "redundant", "inactive"])
def test_result_does_not_depend_on_scales(name, dtype):
    expected = solve_case(name)
    for factors in 2.0 ** np.array([[30, -30, 20, -20], [-30, 30, -10, 30]]):
        actual = solve_case(name, factors)
        assert actual.success
        np.testing.assert_allclose(actual.params, expected.params, atol=get_tolerance(dtype))
        assert actual.evals <= 1.5 * expected.evals


@pytest.mark.slow
@pytest.mark.parametrize("name", INFEASIBLE)
def test_infeasible_problem_returns_least_violation(name, dtype):
    result = solve_case(name)
    assert result.status == Status.INFEASIBLE, result.message
    np.testing.assert_allclose(result.constraint_violation, LEAST_VIOLATIONS[name], rtol=1e-3)
    assert f"{result.constraint_violation:.3g}" in result.message
    assert "constraints[" in result.message


@pytest.mark.slow
@pytest.mark.parametrize("name", WITHOUT_MULTIPLIERS)
def test_solution_without_multipliers_is_no_success(name, dtype):
    result = solve_case(name)
    assert result.status == Status.ILL_CONDITIONED
    assert "multipliers" in result.message
    # A violation of ε moves x by the cube root of ε on the cusp.
    tolerance = {"float64": 1e-7, "float32": 1e-4}[dtype]
    assert result.constraint_violation <= tolerance
    np.testing.assert_allclose(result.params, CASES[name].expected, atol=tolerance ** (1 / 3))


@pytest.mark.slow
def test_unbounded_problem_and_nonfinite_start(dtype):
    assert solve_case("unbounded").status == Status.DIVERGED
    result = solve_case("nonfinite_start")
    assert result.status == Status.NONFINITE
    assert result.params.tolist() == [-1, 2]
    assert np.isnan(result.constraint_violation)


@pytest.mark.slow
def test_limits_hold_and_keep_the_best_feasible_point():
    case, unlimited = CASES["feasible_start"], solve_case("feasible_start")
    limits = [{"max_evals": count} for count in range(1, unlimited.evals - 1)]
    limits += [{"max_steps": count} for count in range(unlimited.steps)]
    for limit in limits:
        result = solve_case("feasible_start", **limit)
        assert result.evals <= limit.get("max_evals", np.inf)
        assert result.steps <= limit.get("max_steps", np.inf)
        assert result.status in (Status.MAX_EVALS, Status.MAX_STEPS, Status.CONVERGED)
        assert result.constraint_violation <= 1e-7
        assert result.value <= case.loss(*case.start)
        np.testing.assert_allclose(result.value, case.loss(*result.params), rtol=1e-12)
        if result.success:
            np.testing.assert_allclose(result.params, unlimited.params, atol=1e-7)


@pytest.mark.slow
def test_random_quadratic_programs_match_slsqp():
    rng, size = np.random.default_rng(0), 12
    factors = rng.normal(size=(30, size, size))
    data = factors @ factors.mT, rng.normal(size=(30, size)) * 5, rng.normal(size=(30, 9, size))

    def loss(x, hessian, gradient, _):
        return 0.5 * x @ hessian @ x + gradient @ x

    functions = {"eq": lambda x, *a: a[2][:2] @ x - 0.1, "ineq": lambda x, *a: a[2][2:] @ x + 1}
    constraints = [jqn.Equality(functions["eq"]), jqn.Inequality(functions["ineq"])]
    results = jax.vmap(
        lambda *args: jqn.bfgs(loss, jnp.zeros(size), args, bounds=(-1, 1), constraints=constraints)
    )(*data)
    assert results.success.all()
    for index, args in enumerate(zip(*data, strict=True)):
        expected = scipy.optimize.minimize(
            loss,
            np.zeros(size),
            args,
            "SLSQP",
            jac=lambda x, hessian, gradient, _: hessian @ x + gradient,
            bounds=[(-1, 1)] * size,
            constraints=[{"type": k, "fun": f, "args": args} for k, f in functions.items()],
            tol=1e-13,
        )
        np.testing.assert_allclose(results.params[index], expected.x, atol=1e-5)
        actual = np.concatenate([multipliers[index] for multipliers in results.multipliers])
        np.testing.assert_allclose(actual, expected.multipliers, atol=1e-4)


@pytest.mark.slow
@pytest.mark.optimized
def test_long_chain_of_equalities_matches_a_sparse_solve():
    """A double integrator. Its two leaves of defects and its boundary rows make JJᵀ banded."""
    count, dt = 1000, 1e-3

    def compute_defects(p):
        position, velocity, force = p
        return (
            jnp.stack([position[0], velocity[0]]),
            jnp.diff(position) - dt * velocity[:-1],
            jnp.diff(velocity) - dt * force[:-1],
            jnp.stack([position[-1] - 1, velocity[-1]]),
        )

    result = jqn.lbfgs(
        lambda p: 0.5 * (p**2).sum(),
        jnp.zeros((3, count)),
        constraints=[jqn.Equality(compute_defects)],
    )
    shift, rows = (scipy.sparse.eye(count - 1, count, k) for k in (1, 0))
    first, last = (scipy.sparse.eye(1, count, k) for k in (0, count - 1))
    blocks = [[first, None, None], [None, first, None], [shift - rows, -dt * rows, None]]
    blocks += [[None, shift - rows, -dt * rows], [last, None, None], [None, last, None]]
    jacobian = scipy.sparse.block_array(blocks)
    matrix = scipy.sparse.block_array([[scipy.sparse.eye(3 * count), jacobian.T], [jacobian, None]])
    expected = scipy.sparse.linalg.spsolve(matrix.tocsc(), np.eye(1, 5 * count + 2, 5 * count)[0])
    assert result.success
    assert result.evals < 100
    np.testing.assert_allclose(result.params.ravel(), expected[: 3 * count], atol=1e-7)
    np.testing.assert_allclose(np.concatenate(result.multipliers[0]), -expected[3 * count :], 1e-6)


@pytest.mark.slow
@pytest.mark.optimized
def test_hanging_chain_is_a_catenary():
    """200 links of total length 2 span a distance of 1."""
    t = np.linspace(0, 1, 201)
    result = jqn.lbfgs(
        lambda p: p[:, 1].mean(),
        np.c_[t, -0.2 * np.sin(np.pi * t)],
        frozen=np.repeat(np.isin(t, [0, 1])[:, None], 2, 1),
        constraints=[jqn.Equality(lambda p: (jnp.diff(p, axis=0) ** 2).sum(1) - 0.01**2)],
    )
    a = scipy.optimize.brentq(lambda a: a * np.sinh(0.5 / a) - 1, 0.1, 1)
    x, y = result.params.T
    assert result.success
    np.testing.assert_allclose(y, a * (np.cosh((x - 0.5) / a) - np.cosh(0.5 / a)), atol=1e-3)


@pytest.mark.parametrize(
    ("constraint", "error_type", "match"),
    [
        (jqn.Equality(lambda x: x), TypeError, r"constraints\[1\] is called as .* len\(args\) = 1"),
        (jqn.Equality(lambda x, a: 1), TypeError, r"constraints\[1\] must return .* dtype int"),
        (jqn.Inequality(lambda x, a: x > a), TypeError, r"constraints\[1\] .* dtype bool"),
        (jqn.Equality(lambda x, a: 1j * x), TypeError, r"constraints\[1\] .* dtype complex"),
        (jqn.Equality(lambda x, a: x[:0]), ValueError, r"constraints\[1\] returned an empty"),
        (jqn.Equality(lambda x, a: None), ValueError, r"constraints\[1\] returned an empty"),
        (jqn.Equality(3.0), TypeError, r"constraints\[1\] must hold a function"),
        ({"type": "eq"}, TypeError, r"constraints\[1\] must be jqn.Equality"),
    ],
)
def test_invalid_constraint_raises_with_its_index(constraint, error_type, match):
    constraints = [jqn.Inequality(lambda x, a: x), constraint]
    with pytest.raises(error_type, match=match):
        jqn.lbfgs(lambda x, a: x @ x, jnp.ones(2), (1.0,), constraints=constraints)


def test_constraints_need_a_list_and_a_method_with_bounds():
    constraint = jqn.Equality(lambda x: x - 1)
    with pytest.raises(TypeError, match="must be a list or tuple"):
        jqn.lbfgs(jnp.cosh, 0.0, constraints=constraint)
    with pytest.raises(TypeError, match="That is an option of lbfgs"):
        jqn.newton(jnp.cosh, 0.0, constraints=[constraint])


def test_empty_constraints_leave_the_program_unchanged():
    def solve(x, **options):
        result = jqn.lbfgs(jnp.cosh, x, **options)
        assert result.multipliers == ()
        return result.params

    expected = str(jax.make_jaxpr(solve)(1.0))
    assert str(jax.make_jaxpr(functools.partial(solve, constraints=[]))(1.0)) == expected
