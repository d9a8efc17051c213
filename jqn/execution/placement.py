"""Whether a call runs at once on a single CPU device, where the host can take over part of it."""

import jax
from jax.sharding import is_single_device_sharding

from jqn.numerics import trees
from jqn.numerics.trees import PyTree


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def is_eager_on_cpu() -> bool:
    """Whether operations run when they are called, on the only device, which is a CPU."""
    is_only_cpu = not has_accelerator() and jax.device_count() == 1
    return is_only_cpu and jax.sharding.get_abstract_mesh().empty and not trees.is_staging()


def has_plain_arrays(tree: PyTree) -> bool:
    """Whether no leaf of `tree` is a tracer or has a mesh."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return not trees.is_traced(tree) and all(is_single_device_sharding(x.sharding) for x in arrays)
