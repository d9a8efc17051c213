"""`constraints` together with the other options, and through the SciPy adapter."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import stored_states

import jqn
from jqn import Status

START = np.array([1.0, 5.0, 5.0, 1.0])
# Hock and Schittkowski's problem 71.
SOLUTION = np.array([1.0, 4.74299964, 3.82114998, 1.37940829])
MULTIPLIERS = np.array([0.55229366, -0.16146857])


def loss(x, weight=1.0):
    return x[0] * x[3] * x[:3].sum() + weight * x[2]


OPTIONS = {
    "bounds": (1.0, 5.0),
    "constraints": [
        jqn.Inequality(lambda x, *_: x.prod() - 25),
        jqn.Equality(lambda x, *_: (x**2).sum() - 40),
    ],
}


@pytest.mark.slow
def test_trace_callback_and_steps_agree():
    infos, options = [], OPTIONS | {"trace": "params", "max_steps": 200}
    result = jqn.lbfgs(loss, START, callback=infos.append, **options)
    assert result.success
    np.testing.assert_allclose(result.params, SOLUTION, atol=1e-7)
    np.testing.assert_allclose(result.multipliers, MULTIPLIERS, atol=1e-7)
    np.testing.assert_allclose(result.grad, jax.grad(loss)(result.params), rtol=1e-12)
    assert result.grad_norm < 1e-10
    assert result.inverse_hessian.to_dense().shape == (4, 4)
    rows = result.trace.params[: result.steps + 1]
    assert [info.step for info in infos] == list(range(1, result.steps + 1))
    np.testing.assert_allclose(rows, [START, *(info.params for info in infos)], rtol=1e-12)
    np.testing.assert_array_equal(rows[-1], result.params)
    np.testing.assert_allclose(result.trace.value[: len(rows)], jax.vmap(loss)(rows), rtol=1e-12)
    step_sizes = np.abs(np.diff(rows, axis=0)).max(1)
    np.testing.assert_allclose(result.trace.step_size[1 : len(rows)], step_sizes, rtol=1e-12)
    assert result.trace.evals[result.steps] == result.evals
    assert np.isnan(result.trace.value[len(rows) :]).all()
    stopped = jqn.lbfgs(loss, START, callback=lambda info: True, **options)
    assert (stopped.status, stopped.steps) == (Status.STOPPED, 1)

    solver = jqn.solver(loss, **OPTIONS)
    state = solver.init(START)
    np.testing.assert_array_equal(state.params, START)
    while not state.done:
        state = solver.step(pickle.loads(pickle.dumps(state)))
    np.testing.assert_allclose(solver.result(state).multipliers, MULTIPLIERS, atol=1e-7)


@pytest.mark.slow
def test_state_resumes_and_warm_starts():
    @jax.jit
    def resume(state, weight, max_steps):
        options = OPTIONS | {"state": state, "max_steps": max_steps, "memory": 5}
        return jqn.lbfgs(loss, state.params, (weight,), **options)

    start = jqn.solver(loss, (1.0,), memory=5, **OPTIONS).init(jnp.array([4.0, 2.0, 1.0, 5.0]))
    uninterrupted, result = resume(start, 1.0, 1000), resume(start, 1.0, 0)
    for _ in range(uninterrupted.steps):
        result = resume(jqn.State.from_dict(result.state.to_dict(), START), 1.0, 3)
        if result.status != Status.MAX_STEPS:
            break
    assert result.success
    np.testing.assert_allclose(result.params, uninterrupted.params, atol=1e-7)
    cold, warm = resume(start, 1.01, 1000), resume(result.state, 1.01, 1000)
    assert warm.success
    assert warm.steps <= 2
    np.testing.assert_allclose(warm.params, cold.params, atol=1e-7)

    with pytest.raises(ValueError, match="constraints"):
        jqn.lbfgs(loss, START, state=result.state)
    with pytest.raises(ValueError, match="constraints"):
        jqn.lbfgs(loss, START, state=result.state, constraints=[jqn.Equality(lambda x: x - 1)])


@pytest.mark.slow
def test_stored_state_resumes():
    stored = stored_states.load_case("constrained_2.npz", "sphere")
    state = jqn.State.from_dict(stored, like=np.zeros(3))
    result = stored_states.solve_on_sphere(state.params, state=state)
    assert result.success
    np.testing.assert_allclose(result.params, 1, atol=1e-7)


@pytest.mark.slow
def test_least_squares_fits_on_the_simplex():
    center = np.array([0.9, 0.5, -0.4])
    constraints = [jqn.Equality(lambda x: x.sum() - 1)]
    result = jqn.least_squares(
        lambda x: x - center, jnp.ones(3), bounds=(0, None), constraints=constraints
    )
    assert result.success
    np.testing.assert_allclose(result.params, [0.7, 0.3, 0], atol=1e-9)
    np.testing.assert_allclose(result.residuals, result.params - center)


@pytest.mark.slow
def test_pytrees_frozen_aux_and_l1():
    """On the plane Σw = 3 with w₀ frozen, soft thresholding gives the other components."""
    center = jnp.array([0.0, 3.0, 0.2, 1.0])

    def loss(p):
        return 0.5 * ((p["w"] - center) ** 2).sum() + abs(p["z"] - 3 - 4j) ** 2, {"w": 2 * p["w"]}

    result = jqn.broyden(
        loss,
        {"w": jnp.ones(4), "z": jnp.array(0j), "total": 3.0},
        has_aux=True,
        frozen={"w": np.arange(4) == 0, "z": False, "total": True},
        l1={"w": 0.5, "z": None, "total": None},
        constraints=[
            jqn.Equality(lambda p: {"sum": p["w"].sum() - p["total"]}),
            jqn.Inequality(lambda p: [1 - (p["z"] * p["z"].conj()).real.reshape(1, 1)]),
        ],
    )
    assert result.success
    np.testing.assert_allclose(result.params["w"], [1, 2, 0, 0], atol=1e-7)
    np.testing.assert_allclose(result.params["z"], 0.6 + 0.8j, atol=1e-7)
    np.testing.assert_allclose(result.aux["w"], 2 * result.params["w"])
    np.testing.assert_allclose(result.value, loss(result.params)[0] + 1.5, rtol=1e-7)
    np.testing.assert_allclose(result.multipliers[0]["sum"], -0.5, atol=1e-7)
    np.testing.assert_allclose(result.multipliers[1][0], [[4.0]], atol=1e-7)


@pytest.mark.slow
def test_bounds_hold_at_every_evaluation_of_a_loss_without_second_derivatives():
    points = []

    def evaluate(x):
        points.append(np.array(x))
        return loss(x), np.array([x[3] * (x[0] + x[:3].sum()), x[0] * x[3], x[0] * x[3] + 1,
                                  x[0] * x[:3].sum()])  # fmt: skip

    types = jax.ShapeDtypeStruct((), np.float32), jax.ShapeDtypeStruct((4,), np.float32)
    with jax.enable_x64(False):
        result = jqn.dfp(
            lambda x: jax.pure_callback(lambda x: evaluate(np.asarray(x)), types, x),
            START,
            value_and_grad=True,
            **OPTIONS,
        )
    assert result.success
    np.testing.assert_allclose(result.params, SOLUTION, atol=1e-3)
    assert np.min(points) >= 1 and np.max(points) <= 5
    assert len(points) == result.evals


@pytest.mark.slow
def test_lockstep_batch_matches_closed_form():
    """Shared data beyond the size of a cache selects lockstep. Each element is a projection."""
    rng = np.random.default_rng(0)
    data, normals = rng.normal(size=(50_000, 3)), rng.normal(size=(8, 3))

    def solve(normal):
        return jqn.gradient_descent(
            lambda x: ((x - data) ** 2).mean(),
            jnp.zeros(3),
            constraints=[jqn.Equality(lambda x: normal @ x - 1)],
            trace=True,
            max_steps=100,
        )

    result, mean = jax.vmap(solve)(normals), data.mean(0)
    expected = mean + normals * ((1 - normals @ mean) / (normals**2).sum(1))[:, None]
    assert result.success.all()
    np.testing.assert_allclose(result.params, expected, atol=1e-9)
    np.testing.assert_array_equal(result.trace.value[np.arange(8), result.steps], result.value)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Equality and inequality constraints are specified")
def test_scipy_adapter_matches_scipy():
    constraints = [
        scipy.optimize.NonlinearConstraint(
            lambda x: jnp.stack([x.prod(), (x**2).sum(), x[1]]), [25, 40, 0], [np.inf, 40, 4.5]
        ),
        scipy.optimize.LinearConstraint(scipy.sparse.csr_array(np.ones((1, 4))), ub=20),
        {"type": "ineq", "fun": lambda x, limit: x[3] - limit, "args": (1.1,)},
    ]
    arguments = {"bounds": [(1, 5)] * 4, "constraints": constraints}
    expected = scipy.optimize.minimize(loss, START, method="SLSQP", tol=1e-12, **arguments)
    actual = jqn.scipy.minimize(loss, START, **arguments)
    assert (actual.success, actual.status) == (True, 0)
    np.testing.assert_allclose(actual.x, expected.x, atol=1e-6)
    np.testing.assert_allclose(actual.multipliers, expected.multipliers, atol=1e-5)

    values = []
    actual = jqn.scipy.minimize(
        loss, START, method="trust-constr", callback=lambda x, s: values.append(s.fun), **arguments
    )
    assert (actual.success, actual.status, len(values)) == (True, 1, actual.nit)
    assert actual.constr_violation < 1e-12
    stationarity = actual.grad + jax.jacobian(constraints[0].fun)(actual.x).T @ actual.v[0]
    np.testing.assert_allclose(stationarity[1:], 0, atol=1e-9)

    constraints[2]["args"] = (6.0,)
    infeasible = jqn.scipy.minimize(loss, START, method="slsqp", **arguments)
    assert (infeasible.success, infeasible.status) == (False, 4)
    assert jqn.scipy.minimize(loss, START, options={"maxiter": 1}, **arguments).status == 9


@pytest.mark.parametrize(
    ("constraint", "match"),
    [
        ({"type": "le", "fun": sum}, r"constraints\[1\]\['type'\] must be 'eq' or 'ineq'"),
        ({"type": "eq"}, r"fun of constraints\[1\] must be a function"),
        ({"type": "eq", "fun": lambda x, a: x}, r"constraints\[1\] is called as"),
        ({"type": "eq", "fun": lambda x: x[:0]}, r"constraints\[1\] returned an empty"),
        (scipy.optimize.LinearConstraint(np.ones(3), 0, 1), r"constraints\[1\] has 3 columns"),
        (scipy.optimize.NonlinearConstraint(sum, 1, 0), r"constraints\[1\] must have lb <= ub"),
        (scipy.optimize.NonlinearConstraint(sum, [0, 0], 1), r"lb and ub of constraints\[1\]"),
        (sum, r"constraints\[1\] must be a dict"),
    ],
)
def test_invalid_scipy_constraint_raises_with_its_index(constraint, match):
    first = scipy.optimize.NonlinearConstraint(lambda x: x[:2], [0, 0], [0, 1])
    with pytest.raises((TypeError, ValueError), match=match):
        jqn.scipy.minimize(loss, START, constraints=[first, constraint])
