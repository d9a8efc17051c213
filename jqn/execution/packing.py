"""A pytree in a few arrays, since each array that crosses `jit` costs a few microseconds."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.numerics import sharding
from jqn.numerics.layout import Layout
from jqn.numerics.trees import PyTree

# Copying a larger leaf into a block and back costs more than passing it on its own.
_MAX_PACKED_SIZE = 256


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Packing:
    """Which leaves share the blocks. Equal ones are one object, which `jit` compares quickly."""

    structure: Any
    is_packed: tuple[bool, ...]
    layout: Layout


_get_packing = functools.lru_cache(maxsize=1024)(Packing)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree:
    blocks: tuple[Array, ...]  # one for each dtype of the small leaves
    other_leaves: list[Any]
    packing: Packing

    @classmethod
    def pack(cls, tree: PyTree) -> PackedTree:
        """Call it inside `jit`. A packed leaf loses its weak type."""
        leaves, structure = jax.tree.flatten(tree)
        leaves = list(map(jnp.asarray, leaves))
        is_packed = [x.size <= _MAX_PACKED_SIZE and isinstance(x.dtype, np.dtype) for x in leaves]
        return cls._pack_selected(leaves, structure, tuple(is_packed))

    @classmethod
    def pack_scalars(cls, tree: PyTree) -> PackedTree:
        leaves, structure = jax.tree.flatten(tree)
        # Inside `shard_map`, an aux that varies along more axes would pass them on to its block.
        counts = [len(sharding.get_varying_axes(leaf)) for leaf in leaves]
        min_count = min(counts)
        is_packed = [
            leaf.ndim == 0 and isinstance(leaf.dtype, np.dtype) and count == min_count
            for leaf, count in zip(leaves, counts, strict=True)
        ]
        return cls._pack_selected(leaves, structure, tuple(is_packed))

    @classmethod
    def flatten(cls, tree: PyTree) -> PackedTree:
        """With no blocks. That still spares each call the comparison of the static nodes."""
        leaves, structure = jax.tree.flatten(tree)
        return cls._pack_selected(leaves, structure, (False,) * len(leaves))

    def unpack(self) -> PyTree:
        return self._merge_leaves(self.packing.layout.unpack(self.blocks), self.other_leaves)

    def unpack_to_numpy(self) -> PyTree:
        """With read-only NumPy arrays, and no dispatch. The leaves must be real."""
        layout = self.packing.layout
        small: list[Any] = [None] * len(layout.shapes)
        for group, block in zip(layout.groups, self.blocks, strict=True):
            flat, start = np.asarray(block).ravel(), 0
            for index in group:
                shape = layout.shapes[index]
                small[index] = flat[start : (start := start + math.prod(shape))].reshape(shape)
        return self._merge_leaves(small, map(np.asarray, self.other_leaves))

    def _merge_leaves(self, small: Iterable[Any], others: Iterable[Any]) -> PyTree:
        sources = iter(others), iter(small)
        return self.packing.structure.unflatten([next(sources[f]) for f in self.packing.is_packed])

    @classmethod
    def _pack_selected(cls, leaves: list[Any], structure: Any, is_packed: tuple) -> PackedTree:
        small = list(itertools.compress(leaves, is_packed))
        others = [leaf for leaf, flag in zip(leaves, is_packed, strict=True) if not flag]
        packing = _get_packing(structure, is_packed, Layout.from_leaves(small))
        return cls(packing.layout.pack(small), others, packing)
