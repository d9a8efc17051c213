"""Solves inside `shard_map` whose inputs and outputs vary along different axes of the mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jqn

CENTERS = np.random.default_rng(0).uniform(1, 2, (4, 3))
START = np.zeros(3)


def map_over_devices(function, out_specs):
    """Each device gets one row of the argument."""
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    return jax.shard_map(
        lambda rows: function(rows[0]), mesh=mesh, in_specs=P("d"), out_specs=out_specs
    )


def compute_distance(x, center):
    return jnp.sum((x - center) ** 2)


def compute_summed_loss(x, center):
    distance = compute_distance(x, center)
    return lax.psum(distance, "d"), {"local": distance, "shared": 2 * x, "constant": 1.0}


def compute_local_loss(x, center):
    distance = compute_distance(x, center)
    return distance, {"local": distance, "constant": 1.0}


def constrain_sum(total):
    return [jqn.Equality(lambda x, *_: x.sum() - total), jqn.Inequality(lambda x, *_: x[0] + 9)]


def test_summed_loss_with_an_aux_on_each_device():
    def solve(center):
        result = jqn.lbfgs(compute_summed_loss, START, (center,), has_aux=True)
        return result.aux["local"][None], (result.params, result.aux["shared"])

    solve, weights = map_over_devices(solve, (P("d"), P())), np.arange(4.0)

    @jax.jit
    def differentiate(centers):
        distances, pull_back, shared = jax.vjp(solve, centers, has_aux=True)
        return distances, *pull_back(weights), *shared

    distances, gradient, params, doubled = differentiate(CENTERS)
    deviations = CENTERS - CENTERS.mean(0)
    np.testing.assert_allclose([params, doubled / 2], [CENTERS.mean(0)] * 2, atol=1e-9)
    np.testing.assert_allclose(distances, (deviations**2).sum(1), atol=1e-9)
    weighted = 2 * weights[:, None] * deviations
    np.testing.assert_allclose(gradient, weighted - weighted.mean(0), atol=1e-8)


def test_constrained_problem_on_each_device_from_a_shared_start():
    """Only a constraint differs between the devices."""

    def solve(center):
        options = {"constraints": constrain_sum(center.sum()), "has_aux": True}
        result = jqn.lbfgs(compute_local_loss, START, (CENTERS[0],), **options)
        fields = result.params, result.multipliers[0], result.aux["local"], result.success
        return [field[None] for field in fields]

    params, multipliers, distances, success = jax.jit(map_over_devices(solve, P("d")))(CENTERS)
    shifts = (CENTERS - CENTERS[0]).mean(1)
    assert success.all()
    np.testing.assert_allclose(params, CENTERS[0] + shifts[:, None], atol=1e-9)
    np.testing.assert_allclose(multipliers, 2 * shifts, atol=1e-8)
    np.testing.assert_allclose(distances, 3 * shifts**2, atol=1e-9)


def solve_summed(center, start=START, **options):
    return jqn.lbfgs(compute_summed_loss, start, (center,), has_aux=True, **options)


def solve_local(center, start=START, **options):
    return jqn.lbfgs(compute_local_loss, start, (center,), has_aux=True, **options)


def solve_batch(solve, center):
    results = jax.vmap(solve)(jnp.stack([center, center]))
    return jax.tree.map(lambda leaf: leaf[0], results)


def step_solver(loss, center):
    solver = jqn.solver(loss, (center,), has_aux=True)
    return solver.result(lax.fori_loop(0, 2, lambda _, s: solver.step(s), solver.init(START)))


MONITORING = {"trace": "params", "max_steps": 9, "progress": True, "callback": lambda info: False}
ONE_PROBLEM = {
    "monitored": lambda c: solve_summed(c, bounds=(0, 1), memory=4, **MONITORING),
    "constraints": lambda c: solve_summed(c, constraints=constrain_sum(1.0)),
    "resumed": lambda c: solve_summed(c, state=solve_summed(c).state),
    "stepped": functools.partial(step_solver, compute_summed_loss),
    "batch": functools.partial(solve_batch, solve_summed),
    "least_squares": lambda c: jqn.least_squares(
        lambda x: (lax.psum(x - c, "d"), {"local": c @ x}), START, has_aux=True
    ),
}
PROBLEM_PER_DEVICE = {
    "monitored": lambda c: solve_local(c, **MONITORING),
    "limits": lambda c: solve_local(1.0, gtol=c[0], max_steps=c[1].astype(int)),
    "preconditioner": lambda c: solve_local(1.0, preconditioner=lambda v: c * v),
    "stepped": functools.partial(step_solver, compute_local_loss),
    "constrained batch": functools.partial(
        solve_batch, functools.partial(solve_local, constraints=constrain_sum(1.0))
    ),
    "least_squares": lambda c: jqn.least_squares(
        lambda x: (x - 1, {"local": c @ x}), START, has_aux=True, constraints=constrain_sum(c[0])
    ),
    "axis_index": lambda c: jqn.lbfgs(
        jax.jit(lambda x: compute_local_loss(x, c + lax.axis_index("d"))), START, has_aux=True
    ),
}


def trace_varying_axes(solve):
    """The varying axes of the parameters, and those of `aux["local"]`. Nothing is compiled."""
    axes = []

    def record_axes(center):
        result = solve(center)
        for array in (result.params, result.aux["local"]):
            axes.append(jax.typeof(array).manual_axis_type.varying)

    jax.eval_shape(map_over_devices(record_axes, P()), CENTERS)
    return axes


@pytest.mark.parametrize("name", ONE_PROBLEM)
def test_varying_aux_leaves_the_parameters_replicated(name):
    assert trace_varying_axes(ONE_PROBLEM[name]) == [set(), {"d"}]


@pytest.mark.parametrize("name", PROBLEM_PER_DEVICE)
def test_any_varying_input_gives_each_device_its_own_problem(name):
    assert trace_varying_axes(PROBLEM_PER_DEVICE[name]) == [{"d"}, {"d"}]


def test_each_axis_of_a_mesh_has_its_own_kind():
    """One problem for each index along "e", with a loss that is summed along "d"."""
    mesh = jax.make_mesh((2, 2), ("e", "d"), axis_types=(AxisType.Auto,) * 2)

    @jax.shard_map(mesh=mesh, in_specs=P("e", "d"), out_specs=(P("e"), P("e", "d")))
    def solve(centers):
        result = solve_summed(centers[0, 0])
        return result.params[None], result.aux["local"][None, None]

    centers = CENTERS.reshape(2, 2, 3)
    params, distances = jax.jit(solve)(centers)
    np.testing.assert_allclose(params, centers.mean(1), atol=1e-9)
    expected = ((centers - centers.mean(1, keepdims=True)) ** 2).sum(2)
    np.testing.assert_allclose(distances, expected, atol=1e-9)


def test_summed_loss_with_a_varying_constraint_raises():
    with pytest.raises(ValueError, match="without shard_map"):
        trace_varying_axes(lambda c: solve_summed(c, constraints=constrain_sum(c[0])))


def test_collective_between_different_problems_raises():
    @jax.jit
    def compute_loss(x, center):
        return compute_distance(x, center), lax.pmean(x, "d")

    with pytest.raises(ValueError, match=r"its aux applies a collective .* deadlock"):
        trace_varying_axes(lambda c: jqn.lbfgs(compute_loss, START, (c,), has_aux=True))
    with pytest.raises(ValueError, match=r"applies a collective .* to the data before the solve"):
        trace_varying_axes(
            lambda c: jqn.lbfgs(jax.jit(lambda x: compute_distance(x, c / lax.psum(c, "d"))), START)
        )
    constraint = jqn.Equality(lambda x, _: lax.all_gather(x, "d").sum())
    with pytest.raises(ValueError, match=r"a constraint applies a collective .* deadlock"):
        trace_varying_axes(lambda c: solve_local(c, constraints=[constraint]))
