"""Classify digits with the data, and then the weights, sharded over all devices.

On a machine without accelerators, it uses four virtual CPU devices.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import jqn


def loss(weights, x, one_hot):
    return -jnp.sum(one_hot * jax.nn.log_softmax(x @ weights)) + 0.5 * jnp.sum(weights**2)


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), axis_types=(AxisType.Auto,))
    row_sharding = NamedSharding(mesh, PartitionSpec("devices"))

    x, labels = load_digits(return_X_y=True)
    data, initial_params = (x[:1536] / 16, np.eye(10)[labels[:1536]]), np.zeros((64, 10))
    results = {
        "data": jqn.lbfgs(loss, initial_params, jax.device_put(data, row_sharding)),
        "weights": jqn.lbfgs(loss, jax.device_put(initial_params, row_sharding), data),
    }
    for name, result in results.items():
        accuracy = np.mean((x[1536:] @ np.asarray(result.params)).argmax(1) == labels[1536:])
        shard_shape = result.params.addressable_shards[0].data.shape
        print(f"Sharded {name}: {result}")
        print(f"  weights on each device {shard_shape}, held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
