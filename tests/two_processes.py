"""One of the two processes that `test_across_devices.py` starts. It prints its results as JSON."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jqn


def main(port, rank):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    rng, report = np.random.default_rng(0), {}
    x, y = rng.normal(size=(64, 20)), rng.normal(size=64)
    centers = rng.uniform(1, 2, size=(40, 3))

    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("d",), axis_types=(kind,))

        def shard_array(array, mesh=mesh):
            sharding = NamedSharding(mesh, PartitionSpec("d"))
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        def solve_cosh(center):
            return jqn.lbfgs(lambda p: jnp.sum(jnp.cosh(p - center)), 0 * center)

        data_parallel = jqn.lbfgs(
            lambda w, x, y: jnp.sum((x @ w - y) ** 2),
            np.zeros(20),
            (shard_array(x), shard_array(y)),
        )
        cases = {
            "data": (data_parallel, np.linalg.lstsq(x, y)[0]),
            "parameters": (solve_cosh(shard_array(centers)), centers),
            "batch": (jax.vmap(solve_cosh)(shard_array(centers)), centers),
        }
        for name, (result, expected) in cases.items():
            fields = result.params, result.status, result.steps, result.evals
            replicated = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))(
                fields
            )
            params, status, steps, evals = map(np.asarray, replicated)
            report[f"{kind} {name}"] = {
                "error": abs(params - expected).max(),
                "succeeded": not status.any(),
                "path": [params.tolist(), steps.tolist(), evals.tolist()],
                "printed": repr(result).split("(")[0],
            }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
