"""Partitioning the leaves of a user's pytrees: optimized, frozen, passed through, or static."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

type PyTree = Any

_ZERO_COPY_BYTES, _ALIGNMENT = 2**16, 64


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StaticLeaf:
    """Holds a leaf that JAX cannot trace, such as an activation function."""

    leaf: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Placeholder:
    """Marks the position of a parameter in a template, and holds what is frozen of it."""

    start: Any = None  # None if nothing is frozen
    mask: Any = None  # None if all or nothing is frozen

    @property
    def has_variable(self) -> bool:
        return self.start is None or self.mask is not None

    def zero_frozen(self, leaf: Any) -> Any:
        return leaf if self.mask is None else jnp.where(self.mask, jnp.zeros((), leaf.dtype), leaf)


def wrap_static_leaves(tree: PyTree) -> PyTree:
    """`tree` in a form that can cross `jit`: only its arrays and floats remain as leaves."""

    def wrap(node: Any) -> Any:
        if _is_module(node):
            return jax.tree.map(lambda leaf: leaf if _is_array(leaf) else _StaticLeaf(leaf), node)
        is_traceable = _is_array(node) or isinstance(node, float | complex)
        return node if is_traceable else _StaticLeaf(node)

    return jax.tree.map(wrap, tree, is_leaf=_is_module)


def unwrap_static_leaves(tree: PyTree) -> PyTree:
    """Undo `wrap_static_leaves`."""

    def is_static(node: Any) -> bool:
        return isinstance(node, _StaticLeaf)

    return jax.tree.map(lambda x: x.leaf if is_static(x) else x, tree, is_leaf=is_static)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_staging() -> bool:
    """Whether this is under `jit` or the like, where any operation gives a tracer."""
    return is_traced(jax.lax.stop_gradient(np.int32(0)))


def is_inexact(value: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(value).dtype, np.inexact)


def copy_tracers(tree: PyTree) -> PyTree:
    """`custom_jvp` fails on a tracer of `vmap` that holds a NumPy array. XLA drops the copies."""
    return jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.core.Tracer) else x, tree)


def snapshot_array(leaf: Any) -> Any:
    """A NumPy array's current values. JAX would read its memory later, when it may have changed."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    if leaf.nbytes < _ZERO_COPY_BYTES:
        return np.array(leaf)
    copy = allocate_aligned(leaf.shape, np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype)))
    copy[...] = leaf
    return copy


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialized array that JAX reads without a copy, if it has JAX's own `dtype`."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.ctypes.data % _ALIGNMENT)


def partition_params(params: PyTree) -> tuple[list[Array], PyTree]:
    """The leaves to optimize, and the template: `params` with a placeholder for each of them."""
    leaves: list[Array] = []

    def extract_leaf(leaf: Any) -> Placeholder:
        leaves.append(_convert_to_strong_array(leaf))
        return Placeholder()

    def partition_module_node(node: Any) -> Any:
        return jax.tree.map(lambda x: extract_leaf(x) if _is_inexact_array(x) else x, node)

    def partition_node(path: Any, node: Any) -> Any:
        if _is_instance(node, "flax.nnx", "Module"):  # as in `nnx.grad`, only a `Param` is trained
            return jax.tree.map(
                lambda x: partition_module_node(x) if _is_nnx_param(x) else x,
                wrap_static_leaves(node),
                is_leaf=_is_nnx_param,
            )
        if _is_module(node):
            return partition_module_node(wrap_static_leaves(node))
        if _is_inexact_array(node) or isinstance(node, float | complex):
            return extract_leaf(node)
        kind = f"dtype {node.dtype}" if hasattr(node, "dtype") else f"type {type(node).__name__}"
        raise TypeError(
            f"params{jax.tree_util.keystr(path)} has {kind}, which cannot be optimized. Use floats "
            "(1.0 for 1, or .astype(float)), or pass it in args if it is not a parameter."
        )

    template = jax.tree.map_with_path(partition_node, params, is_leaf=_is_module)
    if not any(leaf.size for leaf in leaves):
        raise ValueError("params holds no numbers to optimize. Give at least one float or array.")
    return leaves, template


def replace_placeholders(template: PyTree, replacements: Iterable[Any]) -> PyTree:
    remaining = iter(replacements)
    return jax.tree.map(
        lambda x: next(remaining) if _is_placeholder(x) else x, template, is_leaf=_is_placeholder
    )


def combine_params(template: PyTree, leaves: Sequence[Array]) -> PyTree:
    """The parameters, with their static leaves still wrapped."""
    remaining = iter(leaves)

    def combine_node(node: Any) -> Any:
        if not _is_placeholder(node):
            return node
        leaf = next(remaining) if node.has_variable else node.start
        return leaf if node.mask is None else jnp.where(node.mask, node.start, leaf)

    return jax.tree.map(combine_node, template, is_leaf=_is_placeholder)


def combine_gradient(template: PyTree, leaves: Sequence[Array]) -> PyTree:
    """A tree like the parameters, with zero where frozen and None for what is no parameter."""
    remaining = iter(leaves)

    def combine_node(node: Any) -> Any:
        if not _is_placeholder(node):
            return None
        if node.has_variable:
            return node.zero_frozen(next(remaining))
        return jnp.zeros_like(node.start)

    return jax.tree.map(combine_node, unwrap_static_leaves(template), is_leaf=_is_placeholder)


def get_placeholders(template: PyTree) -> dict[Any, Placeholder]:
    """The placeholders by path."""
    pairs = jax.tree.leaves_with_path(template, _is_placeholder)
    return {path: node for path, node in pairs if _is_placeholder(node)}


def get_leaf_paths(template: PyTree) -> list[Any]:
    """The paths of the optimized leaves."""
    return [path for path, node in get_placeholders(template).items() if node.has_variable]


def get_matching_leaves(
    tree: PyTree, template: PyTree, like: Sequence[Array], name: str
) -> list[Array]:
    """The optimized leaves of `tree`: validated, cast like `like`, and zero where frozen."""
    leaves_by_path, placeholders = dict(jax.tree.leaves_with_path(tree)), get_placeholders(template)
    leaves = []
    for path, expected in zip(get_leaf_paths(template), like, strict=True):
        if path not in leaves_by_path or jnp.shape(leaves_by_path[path]) != expected.shape:
            actual = (
                f"shape {jnp.shape(leaves_by_path[path])}" if path in leaves_by_path else "nothing"
            )
            raise ValueError(
                f"{name} must have the structure and shapes of params, but it has {actual} where "
                f"params{jax.tree_util.keystr(path)} has shape {expected.shape}."
            )
        leaf = jnp.asarray(leaves_by_path[path]).astype(expected.dtype)
        leaves.append(placeholders[path].zero_frozen(leaf))
    return leaves


def _convert_to_strong_array(leaf: Any) -> Array:
    if isinstance(leaf, Array):
        like = jax.typeof(leaf)
        if not like.weak_type and like.dtype == jax.dtypes.canonicalize_dtype(like.dtype):
            return leaf  # `jnp.asarray` takes ten times as long to find that
    return jnp.asarray(snapshot_array(leaf), jax.dtypes.result_type(leaf))


def _is_placeholder(node: Any) -> bool:
    return isinstance(node, Placeholder)


def _is_module(node: Any) -> bool:
    return _is_instance(node, "equinox", "Module") or _is_instance(node, "flax.nnx", "Module")


def _is_nnx_param(node: Any) -> bool:
    return _is_instance(node, "flax.nnx", "Param")


def _is_instance(node: Any, module_name: str, class_name: str) -> bool:
    # Equinox and Flax are no dependencies: whoever holds an instance has imported its library.
    return isinstance(node, getattr(sys.modules.get(module_name), class_name, ()))


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.inexact):
        return leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
    return isinstance(leaf, Array)


def _is_inexact_array(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
