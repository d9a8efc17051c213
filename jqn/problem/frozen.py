"""The option `frozen`, which moves starting values from the variables into the template.

The loss reads them there as it reads `args`, so they have the same derivatives. An element that a
mask freezes remains a variable, which the loss ignores. That variable is zero, so that it adds
nothing to a norm.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.numerics import trees, vectors
from jqn.numerics.layout import Layout
from jqn.numerics.trees import Placeholder, PyTree
from jqn.numerics.vectors import Vector
from jqn.problem import prefixes


def partition_params(params: PyTree, frozen: PyTree) -> tuple[list[Array], PyTree]:
    """`trees.partition_params`, with the elements that `frozen` selects in the template."""
    leaves, template = trees.partition_params(params)
    if frozen is None:
        return leaves, template
    entries = prefixes.broadcast_prefix("frozen", frozen, template)
    paths = trees.get_leaf_paths(template)
    masks = list(map(_validate_mask, entries, paths, leaves, strict=True))
    if all(mask is True or not leaf.size for mask, leaf in zip(masks, leaves, strict=True)):
        masks = [jnp.ones_like(leaf, bool) for leaf in leaves]  # a solver needs a variable
    placeholders = [
        Placeholder() if mask is False else Placeholder(leaf, None if mask is True else mask)
        for mask, leaf in zip(masks, leaves, strict=True)
    ]
    pairs = zip(placeholders, leaves, strict=True)
    variables = [node.zero_frozen(leaf) for node, leaf in pairs if node.has_variable]
    return variables, trees.replace_placeholders(template, placeholders)


def validate_same_leaves(state_template: PyTree, template: PyTree) -> None:
    """A state has no curvature for a leaf that is frozen as a whole."""
    placeholders = trees.get_placeholders(template)
    for path, node in trees.get_placeholders(state_template).items():
        if placeholders.get(path, node).has_variable != node.has_variable:
            subject = "this call" if node.has_variable else "the state"
            raise ValueError(
                f"Only {subject} has frozen=True for params{jax.tree_util.keystr(path)}. Pass the "
                "same frozen as for the state, or leave out state=. To change it between solves, "
                "give a boolean array for that leaf in each of them."
            )


def get_full_layout(template: PyTree, layout: Layout, batch_ndim: int = 0) -> Layout:
    """The layout of all parameters, frozen or not, in the order of `ravel_pytree`."""
    variables = zip(layout.shapes, layout.dtypes, strict=True)
    leaf_types = (
        next(variables) if node.has_variable else (node.start.shape[batch_ndim:], node.start.dtype)
        for node in trees.get_placeholders(template).values()
    )
    shapes, dtypes = zip(*leaf_types, strict=True)
    return Layout(shapes, dtypes, (), layout.may_be_sharded).with_block_per_leaf()


def pack_masks(template: PyTree, leaves: list[Array], layout: Layout) -> Vector | None:
    """Which components of a packed vector are frozen. None if there is no mask."""
    nodes = [node for node in trees.get_placeholders(template).values() if node.has_variable]
    if all(node.mask is None for node in nodes):
        return None
    indicators = [
        node.zero_frozen(jnp.full_like(leaf, 1 + 1j if leaf.dtype.kind == "c" else 1))
        for node, leaf in zip(nodes, leaves, strict=True)
    ]
    return tuple(block == 0 for block in layout.pack(indicators))


def flatten_masks(template: PyTree, layout: Layout) -> Array | None:
    """`pack_masks` as one array, in the order of `ravel_pytree`."""
    masks = pack_masks(template, layout.get_leaf_types(), layout.with_block_per_leaf())
    return None if masks is None else vectors.flatten(masks, bool)


def expand_matrix(template: PyTree, layout: Layout, matrix: Array) -> Array:
    """A matrix over the variables as one over all parameters, with zeros for the frozen ones."""
    if (mask := flatten_masks(template, layout)) is not None:
        matrix = jnp.where(mask[:, None] | mask[None], 0, matrix)
    leaves = get_full_layout(template, layout).get_leaf_types()
    has_variable = np.repeat(
        [node.has_variable for node in trees.get_placeholders(template).values()],
        [leaf.size * (2 if leaf.dtype.kind == "c" else 1) for leaf in leaves],
    )
    if has_variable.all():
        return matrix
    expanded = jnp.zeros((len(has_variable),) * 2, matrix.dtype)
    return expanded.at[np.ix_(has_variable, has_variable)].set(matrix)


def _validate_mask(entry: Any, path: Any, leaf: Array) -> Any:
    """A Python bool for the whole leaf, or else an array of its shape."""
    if entry is None or isinstance(entry, bool | np.bool_):
        return bool(entry)
    leaf_name = f"params{jax.tree_util.keystr(path)}"
    is_array = isinstance(entry, np.ndarray | Array)
    if not is_array or entry.dtype != bool:
        actual = f"an array of dtype {entry.dtype}" if is_array else repr(entry)
        raise TypeError(
            f"frozen for {leaf_name} must be True, False or a boolean array, not {actual}. It "
            "marks each frozen element with True, and takes no indices or names."
        )
    prefixes.validate_shape("frozen", entry, leaf_name, leaf.shape)
    return jnp.zeros_like(leaf, bool) | trees.snapshot_array(entry)  # sharded like the leaf
