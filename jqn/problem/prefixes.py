"""Options that are a prefix of the parameters' tree: `bounds`, `l1` and `frozen`."""

from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jqn.numerics import trees
from jqn.numerics.trees import PyTree


def broadcast_prefix(name: str, prefix: PyTree, template: PyTree, hint: str = "") -> list[Any]:
    """The entry of `prefix` that covers each placeholder of `template`."""
    paths = list(trees.get_placeholders(template))
    entries = dict(jax.tree.leaves_with_path(prefix, is_leaf=lambda node: node is None))
    known = [*paths, *dict(jax.tree.leaves_with_path(trees.unwrap_static_leaves(template)))]
    branches = {path[:depth] for path in known for depth in range(len(path) + 1)}
    leaf_paths = set(paths)
    for path, entry in entries.items():
        is_inside_leaf = any(path[:depth] in leaf_paths for depth in range(len(path)))
        if is_inside_leaf or (path not in branches and entry is not None):
            raise ValueError(
                f"{name} has an entry at {keystr(path)}, where params has none. It must be a "
                "scalar, an array, or a tree like params. For the entries of an array give an "
                f"array, not a list or a tuple. {hint}".strip()
            )

    def find_entry(path: Any) -> Any:
        for depth in range(len(path) + 1):
            if path[:depth] in entries:
                return entries[path[:depth]]
        raise ValueError(f"{name} has nothing for params{keystr(path)}. Give a value, or None.")

    return list(map(find_entry, paths))


def validate_shape(name: str, value: Any, leaf_name: str, leaf_shape: tuple[int, ...]) -> None:
    shape = np.shape(value)
    pairs = zip(reversed(shape), reversed(leaf_shape), strict=False)
    if len(shape) > len(leaf_shape) or any(size not in (1, expected) for size, expected in pairs):
        raise ValueError(
            f"{name} has shape {shape}, which does not broadcast to the shape {leaf_shape} of "
            f"{leaf_name}. To try several, use jax.vmap."
        )
