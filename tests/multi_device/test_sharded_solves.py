"""Solves with sharded parameters, data and batches, on four host devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import collect_states

import jqn

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(64, 12)), RNG.normal(size=(64, 8))
TARGETS = RNG.normal(size=(400, 64))


@pytest.fixture(params=["auto, unset", "explicit"])
def mesh(request):
    kind = AxisType.Auto if "auto" in request.param else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("d",), axis_types=(kind,))
    with jax.set_mesh(None if "unset" in request.param else mesh):
        yield mesh


def use_mesh(kind):
    """For `shard_map`, inside which both kinds of mesh are the same manual one."""
    return pytest.mark.parametrize("mesh", [kind], indirect=True)


def shard_array(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def run_without_gather(function, *args, scope="", **jit_options):
    """The compiled function's result and HLO all-reduces. Nothing in `scope` may gather."""
    compiled = jax.jit(function, **jit_options).lower(*args).compile()
    text = compiled.as_text()
    assert not re.search(f"(all-gather|all-to-all|collective-permute).*{scope}", text)
    return compiled(*args), re.findall(r" all-reduce(?:-start)?\(.*", text)


def get_shard_fraction(array):
    return array.addressable_shards[0].data.size / array.size


def ridge_loss(p, x, y):
    fitted = (x[:, :, None] * p["w"]).sum(1) + p["b"]
    return jnp.sum((fitted - y) ** 2) + jnp.sum(p["w"] ** 2) + jnp.sum(p["b"] ** 2)


def assert_solves_ridge(result):
    design = np.c_[X, np.ones(64)]
    expected = np.linalg.solve(design.T @ design + np.eye(13), design.T @ Y)
    assert result.success
    np.testing.assert_allclose(result.params["w"], expected[:12], atol=1e-7)
    np.testing.assert_allclose(result.params["b"], expected[12], atol=1e-7)


@pytest.mark.parametrize(
    ("driver", "specs"),
    [
        ("jit", [(None, "d"), ("d",)]),
        ("jit", [("d",), ()]),
        ("stepped", [("d",), ()]),
        ("eager", [(None, "d"), ()]),  # XLA would shard b like its gradient
    ],
    ids=str,
)
def test_sharded_parameters_keep_their_shardings(mesh, driver, specs):
    start = {
        "w": shard_array(mesh, np.zeros((12, 8)), *specs[0]),
        "b": shard_array(mesh, np.zeros(8), *specs[1]),
    }
    solve = functools.partial(jqn.lbfgs, lambda p: ridge_loss(p, X, Y))
    if driver == "jit":
        result, _ = run_without_gather(solve, start)
    elif driver == "stepped":
        solver = jqn.solver(ridge_loss, (X, Y))
        result = solver.result(collect_states(solver, start)[-1])
    else:
        result = solve(start)
        for name, leaf in start.items():
            assert result.params[name].sharding.is_equivalent_to(leaf.sharding, leaf.ndim)
    assert_solves_ridge(result)
    history = result.inverse_hessian._state
    for array in (history.s[-1], history.y[-1], result.params["w"]):
        assert get_shard_fraction(array) == 1 / 4


@pytest.mark.parametrize("size", [8, 400, 200_000])
def test_a_step_needs_few_all_reduces(mesh, size):
    def loss(x, center):
        return jnp.sum((x - center) ** 2 * center + (x - center) ** 4)

    center = shard_array(mesh, np.linspace(1, 2, size), "d")
    # For a few variables, the default method and verification use replicated dense matrices.
    options, scope = ({"memory": 10}, "/iteration/") if size == 8 else ({}, "")
    result, all_reduces = run_without_gather(
        lambda x, c: jqn.lbfgs(loss, x, (c,), **options), 0 * center, center, scope=scope
    )
    assert result.success
    np.testing.assert_allclose(result.params, center, atol=1e-4)
    assert get_shard_fraction(result.params) == 1 / 4
    iteration_count = sum("/iteration/" in line for line in all_reduces)
    assert 0 < iteration_count <= (8 if size == 8 else 7)


def test_sharded_data(mesh):
    start, data = (
        {"w": np.zeros((12, 8)), "b": np.zeros(8)},
        (shard_array(mesh, X, "d"), shard_array(mesh, Y, "d")),
    )
    assert_solves_ridge(jqn.lbfgs(ridge_loss, start, data))
    assert_solves_ridge(
        run_without_gather(functools.partial(jqn.lbfgs, ridge_loss), start, data)[0]
    )


@pytest.mark.parametrize("method", ["broyden", "sr1", "newton", "newton_cg", "coordinate_descent"])
@pytest.mark.parametrize("mesh", ["explicit"], indirect=True)
def test_other_methods_on_sharded_parameters_and_under_shard_map(mesh, method):
    def solve(center):
        result = jqn.minimize(lambda x: jnp.cosh(x - center).sum(), 0 * center, method=method)
        return result.params

    center = shard_array(mesh, np.linspace(1, 2, 8), "d")
    actual = jax.jit(solve)(center)
    np.testing.assert_allclose(actual, center, atol=1e-7)
    assert get_shard_fraction(actual) == 1 / 4
    # Without a collective, each device runs the program that test_methods.py checks.
    sharded = jax.shard_map(solve, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    program = jax.jit(sharded).lower(center).as_text()
    assert not re.search(r"stablehlo\.(all_|collective_|reduce_scatter)", program)
    if method == "newton":
        np.testing.assert_allclose(jax.jit(sharded)(center), center, atol=1e-7)


def test_bounds_and_l1_keep_a_sharding(mesh):
    def solve(center, upper):
        def loss(x):
            return jnp.sum((x - center) ** 2)

        return jqn.lbfgs(loss, 0 * center, bounds=(-1, upper), l1=1.0).params

    center = 2 * RNG.normal(size=400)
    actual, _ = run_without_gather(
        solve, shard_array(mesh, center, "d"), shard_array(mesh, np.linspace(0, 1, 400), "d")
    )
    soft_thresholded = np.sign(center) * np.maximum(abs(center) - 0.5, 0)
    np.testing.assert_allclose(
        actual, np.clip(soft_thresholded, -1, np.linspace(0, 1, 400)), atol=1e-8
    )
    assert get_shard_fraction(actual) == 1 / 4


@use_mesh("explicit")
def test_sharded_data_under_shard_map(mesh):
    def loss(p, x, y):
        return jax.lax.psum(ridge_loss(p, x, y) - 0.75 * ridge_loss(p, 0 * x[:0], y[:0]), "d")

    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P())
    def solve(x, y):
        return jqn.lbfgs(loss, {"w": np.zeros((12, 8)), "b": np.zeros(8)}, (x, y))

    assert_solves_ridge(
        run_without_gather(solve, shard_array(mesh, X, "d"), shard_array(mesh, Y, "d"))[0]
    )


def test_parameters_split_by_shard_map_raise(mesh):
    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    def solve(x):
        return jqn.lbfgs(lambda x: jax.lax.psum(jnp.sum(x**2), "d"), x).params

    with pytest.raises(ValueError, match="without shard_map"):
        solve(shard_array(mesh, np.ones(8), "d"))


def fit(target, column_count=3):
    design = np.c_[X, Y][:, :column_count]
    start = {"first": 0.0, "rest": jnp.zeros(column_count - 1)}
    result = jqn.lbfgs(
        lambda p: jnp.sum((p["first"] * design[:, 0] + design[:, 1:] @ p["rest"] - target) ** 2),
        start,
    )
    return result.params["rest"], result.success


def assert_fits(actual, column_count=3, targets=TARGETS):
    params, success = actual
    assert np.all(success)
    expected = np.linalg.lstsq(np.c_[X, Y][:, :column_count], targets.T)[0].T
    np.testing.assert_allclose(np.reshape(params, (len(targets), -1)), expected[:, 1:], atol=1e-7)


@pytest.mark.parametrize("column_count", [3, 20])
def test_sharded_batch_under_jit(mesh, column_count):
    actual, _ = run_without_gather(
        jax.vmap(lambda y: fit(y, column_count)), shard_array(mesh, TARGETS, "d")
    )
    assert_fits(actual, column_count)
    assert get_shard_fraction(actual[0]) == 1 / 4


@pytest.mark.parametrize(
    ("mesh", "column_count"), [("explicit", 3), ("auto, unset", 20)], indirect=["mesh"]
)
def test_sharded_batch_under_shard_map_needs_no_all_reduce(mesh, column_count):
    fits = jax.vmap(lambda y: fit(y, column_count))
    sharded = jax.shard_map(fits, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    actual, all_reduces = run_without_gather(sharded, shard_array(mesh, TARGETS, "d"))
    assert_fits(actual, column_count)
    assert not all_reduces


def test_nested_sharded_batch(mesh):
    actual, _ = run_without_gather(
        jax.vmap(jax.vmap(fit)), shard_array(mesh, TARGETS.reshape(8, 50, 64), "d")
    )
    assert_fits(actual)


@use_mesh("auto, unset")
def test_one_problem_on_each_device_from_a_common_start(mesh):
    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    def solve(targets):
        return jax.tree.map(lambda leaf: leaf[None], fit(targets[0]))

    assert_fits(
        run_without_gather(solve, shard_array(mesh, TARGETS[:4], "d"))[0], targets=TARGETS[:4]
    )


def test_batch_of_sharded_problems(mesh):
    def solve(x, center):
        return jqn.lbfgs(lambda x: jnp.sum(jnp.cosh(x - center)), x).params

    centers = shard_array(mesh, RNG.normal(size=(3, 400)), None, "d")
    actual, _ = run_without_gather(jax.vmap(solve), 0 * centers, centers)
    np.testing.assert_allclose(actual, centers, atol=1e-7)
    assert get_shard_fraction(actual) == 1 / 4


@pytest.mark.parametrize("mesh", ["explicit, unset"], indirect=True)
def test_explicit_arrays_without_a_current_mesh(mesh):
    test_sharded_data(mesh)
    start = shard_array(mesh, np.zeros(8), "d")
    assert (jqn.lbfgs(lambda x: -x.sum(), start, bounds=(0, np.ones(8))).params == 1).all()
    test_sharded_batch_under_jit(mesh, 3)
    test_batch_of_sharded_problems(mesh)


def test_shardings_given_only_by_in_shardings():
    rows = NamedSharding(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,)), P("d"))
    assert_fits(run_without_gather(jax.vmap(fit), TARGETS, in_shardings=rows)[0])

    def solve(start):
        return jqn.lbfgs(lambda p: sum(jnp.cosh(x - 1).sum() for x in p), start).params

    actual, _ = run_without_gather(solve, [np.zeros((40, 10)), np.zeros(300)], in_shardings=rows)
    assert all(get_shard_fraction(leaf) == 1 / 4 and np.allclose(leaf, 1) for leaf in actual)


def test_unsharded_batch_of_any_size():
    for count in (1, 6, 7):
        assert_fits(jax.vmap(fit)(TARGETS[:count]), targets=TARGETS[:count])
