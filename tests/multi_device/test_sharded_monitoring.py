"""Monitoring and resuming sharded solves, on four host devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jqn

CENTERS = np.random.default_rng(0).normal(size=(8, 20))
WEIGHTS = np.geomspace(1, 3, 20)


def convex_loss(x, center):
    return jnp.sum(WEIGHTS * (x - center) ** 2)


def stop_and_resume(loss, start, center, callback_steps):
    """The first run is stopped by a callback, and the second has a trace and a bar."""

    def callback(info):
        callback_steps.append(info.step)
        return info.step == 3

    first = jqn.gradient_descent(loss, start, (center,), callback=callback)
    monitoring_options = {"trace": "params", "max_steps": 99, "progress": True}
    result = jqn.gradient_descent(
        loss, first.params, (center,), state=first.state, **monitoring_options
    )
    return first.steps, result.params, result.trace.params[0] - first.params


def check_outputs(outputs, minimum, callback_steps, solve_count, capsys):
    steps, params, start_difference = jax.device_get(outputs)
    jax.effects_barrier()
    assert (
        (steps == 3).all()
        and not start_difference.any()
        and sorted(callback_steps) == sorted([1, 2, 3] * solve_count)
    )
    np.testing.assert_allclose(params, minimum, atol=1e-6)
    assert capsys.readouterr().err.count("\n") == 1


def test_explicitly_sharded_batch(capsys):
    mesh, callback_steps = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,)), []
    with jax.set_mesh(mesh):
        run = jax.vmap(
            functools.partial(stop_and_resume, convex_loss, callback_steps=callback_steps)
        )
        outputs = jax.jit(run)(*jax.device_put((0 * CENTERS, CENTERS), P("d")))
    check_outputs(outputs, CENTERS, callback_steps, 8, capsys)


def test_shard_map_with_one_problem(capsys):
    mesh, callback_steps = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,)), []

    def run(centers):
        return stop_and_resume(
            lambda x, c: jax.lax.psum(convex_loss(x, c), "d"),
            jnp.zeros(20),
            centers,
            callback_steps,
        )

    outputs = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=P("d"), out_specs=P()))(CENTERS)
    check_outputs(outputs, CENTERS.mean(0), callback_steps, 1, capsys)
