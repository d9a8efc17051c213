"""From the pytrees that optax passes to vectors, and back."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jqn.numerics import trees, vectors
from jqn.numerics.layout import Layout
from jqn.numerics.trees import PyTree
from jqn.numerics.vectors import Vector


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Params:
    """The parameters of one call, in a form that can cross `jit`."""

    leaves: list[Array]
    template: PyTree
    layout: Layout

    @classmethod
    def from_tree(cls, tree: PyTree) -> Params:
        def materialize(leaf: Any) -> Any:
            return jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

        leaves, template = trees.partition_params(jax.tree.map(materialize, tree))
        layout = Layout.from_leaves(leaves)
        # `init` and `update` must agree, and one may see shardings that the other does not.
        if jax.device_count() > 1:
            layout = dataclasses.replace(layout.with_block_per_leaf(), may_be_sharded=True)
        return cls(leaves=leaves, template=template, layout=layout)

    @property
    def x(self) -> Vector:
        return self.layout.pack(self.leaves)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the scalars in a state."""
        return vectors.get_arithmetic_dtype(*(jnp.finfo(d).dtype for d in self.layout.dtypes))

    def get_leaves(self, tree: PyTree, name: str) -> list[Array]:
        """The leaves of `tree` that belong to parameters. Under a mask it may have more."""
        return trees.get_matching_leaves(tree, self.template, self.leaves, name)

    def pack(self, leaves: list[Array]) -> Vector:
        return vectors.promote(self.layout.pack(leaves))

    def make_tree(self, leaves: list[Array]) -> PyTree:
        return trees.combine_gradient(self.template, leaves)


def is_empty(params: PyTree) -> bool:
    """Whether there is nothing to optimize, as in an unused group of `optax.partition`."""
    if params is None:
        raise ValueError("This optimizer needs the parameters: call update(grads, state, params).")
    return not any(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(params))


def is_masked_node(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def is_masked(tree: PyTree) -> bool:
    return any(map(is_masked_node, jax.tree.leaves(tree, is_masked_node)))
