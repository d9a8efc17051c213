"""Derivatives of sharded solves, on four host devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jqn

T = np.linspace(1, 3, 400)
TOLERANCES = {"float64": 1e-7, "float32": 2e-5}


def solve_for_logarithm(t):
    return jqn.lbfgs(lambda x: jnp.sum(jnp.exp(x) - t * x), jnp.zeros_like(t)).params


def make_mesh(kind):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


@pytest.mark.parametrize(
    ("dtype", "kind", "is_batch"),
    [  # only float32 promotes its products, which has to keep each kind of sharding
        ("float32", AxisType.Auto, False),
        ("float32", AxisType.Explicit, False),
        ("float32", AxisType.Explicit, True),
        ("float64", AxisType.Auto, False),
    ],
    indirect=["dtype"],
)
def test_sharded_problem_or_batch_is_not_gathered(dtype, kind, is_batch):
    mesh, solve = (
        make_mesh(kind),
        jax.vmap(solve_for_logarithm) if is_batch else solve_for_logarithm,
    )
    t = jax.device_put(T.reshape(4, 100), NamedSharding(mesh, P("d")))
    with jax.set_mesh(mesh if kind == AxisType.Explicit else None):
        gradient = jax.jit(jax.grad(lambda t: solve(t).sum())).lower(t).compile()
        np.testing.assert_allclose(np.ravel(gradient(t)), 1 / T, rtol=TOLERANCES[dtype])
    assert "all-gather" not in gradient.as_text()


@pytest.mark.parametrize(("dtype", "size"), [("float64", 8), ("float32", 400)], indirect=["dtype"])
def test_shard_map_with_an_argument_that_all_devices_share(dtype, size):
    def solve_shard(t, shared):
        return jqn.lbfgs(lambda x: jnp.sum(jnp.exp(x) - shared * t * x), 0 * t).params

    solve = jax.shard_map(
        solve_shard, mesh=make_mesh(AxisType.Auto), in_specs=(P("d"), P()), out_specs=P("d")
    )
    t_grad, shared_grad = jax.jit(jax.grad(lambda *args: solve(*args).sum(), (0, 1)))(T[:size], 2.0)
    np.testing.assert_allclose(
        [*t_grad, shared_grad], [*(1 / T[:size]), size / 2], rtol=TOLERANCES[dtype]
    )


def make_ridge_data(shape):
    """Features, targets and a cotangent of the weights, which float32 represents exactly."""
    rng = np.random.default_rng(0)
    return [rng.normal(size=size).astype(np.float32).astype(float) for size in (shape, *shape)]


def solve_data_parallel(penalty, x, y):
    @jax.shard_map(mesh=make_mesh(AxisType.Auto), in_specs=(P(), P("d"), P("d")), out_specs=P())
    def solve(penalty, x, y):
        def loss(w):
            return jax.lax.psum(jnp.sum((x @ w - y) ** 2), "d") + penalty * w @ w

        return jqn.lbfgs(loss, jnp.zeros(x.shape[1])).params

    return solve(penalty, x, y)


def assert_close_in_norm(actual, expected):
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", (12, 30)), ("float64", (32, 100))], indirect=["dtype"]
)
def test_derivatives_of_a_loss_with_psum(dtype, shape):
    x, y, v = make_ridge_data(shape)

    @jax.jit
    def differentiate(penalty, y):
        _, push_forward = jax.linearize(lambda t, y: solve_data_parallel(t, x, y), penalty, y)
        return push_forward(1.0, 0 * y), jax.linear_transpose(push_forward, penalty, y)(v)

    for penalty in (1.0, 1e-5):
        inverse = np.linalg.inv(x @ x.T + penalty * np.eye(len(x)))
        dw, (by_penalty, by_targets) = differentiate(penalty, y)
        expected = -x.T @ inverse @ inverse @ y
        assert_close_in_norm(dw, expected)
        assert_close_in_norm(by_penalty, v @ expected)
        assert_close_in_norm(by_targets, inverse @ x @ v)


@pytest.mark.slow
def test_constrained_solve_of_a_loss_with_psum():
    x, y, v = make_ridge_data((12, 3))

    @jax.shard_map(mesh=make_mesh(AxisType.Auto), in_specs=(P("d"), P("d"), P()), out_specs=P())
    def solve(x, y, total):
        def loss(w):
            return jax.lax.psum(jnp.sum((x @ w - y) ** 2), "d") / 2

        constraint = jqn.Equality(lambda w: jax.lax.psum((x @ w).sum(), "d") - total)
        return jqn.lbfgs(loss, jnp.zeros(3), constraints=[constraint]).params

    differentiate = jax.value_and_grad(lambda y, total: v @ solve(x, y, total), (0, 1))
    value, (by_targets, by_total) = jax.jit(differentiate)(y, 1.0)
    row = x.sum(0)[None]
    u = np.linalg.solve(np.block([[x.T @ x, row.T], [row, 0]]), np.append(v, 0))
    assert_close_in_norm(value, u @ np.append(x.T @ y, 1))
    assert_close_in_norm(by_targets, x @ u[:3])
    assert_close_in_norm(by_total, u[3])


@pytest.mark.slow
def test_second_derivatives_of_a_loss_with_psum():
    x, y, v = make_ridge_data((12, 5))
    gradient = jax.grad(lambda penalty, y: v @ solve_data_parallel(penalty, x, y))
    by_penalty, by_targets = jax.jit(jax.grad(gradient, (0, 1)))(2.0, y)
    inverse = np.linalg.inv(x @ x.T + 2 * np.eye(len(x)))
    assert_close_in_norm(by_penalty, 2 * v @ x.T @ inverse @ inverse @ inverse @ y)
    assert_close_in_norm(by_targets, -inverse @ inverse @ x @ v)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_derivative_by_a_small_penalty_that_all_devices_share(dtype):
    x, y, v = make_ridge_data((40, 30))
    x[:10] *= 1e-3  # the problem of the first device needs no refinement

    @jax.shard_map(mesh=make_mesh(AxisType.Auto), in_specs=(P(), P("d"), P("d")), out_specs=P("d"))
    def solve(penalty, x, y):
        def loss(w):
            return jnp.sum((x @ w - y) ** 2) + penalty * w @ w

        return jqn.lbfgs(loss, jnp.zeros(30)).params[None]

    weights = np.array([1e-9, 1, 1, 1])
    actual = jax.jit(jax.grad(lambda penalty: weights @ solve(penalty, x, y) @ v))(1e-5)
    expected = 0
    for weight, x_shard, y_shard in zip(weights, np.split(x, 4), np.split(y, 4), strict=True):
        inverse = np.linalg.inv(x_shard @ x_shard.T + 1e-5 * np.eye(10))
        expected -= weight * v @ x_shard.T @ inverse @ inverse @ y_shard
    assert_close_in_norm(actual, expected)
