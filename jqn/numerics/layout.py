"""Packing the leaves of a pytree into the blocks of a vector, and back."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import sharding, vectors
from jqn.numerics.vectors import Vector

# A leaf this large is a block of its own: packing it would cost a copy at every evaluation.
_LARGE_LEAF_SIZE = 2**16
# From this many arrays that repeat the size of another, a block is split at opaque offsets.
_MIN_REPEATED_SIZE_COUNT = 8


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """Which leaves share a block.

    Small leaves of one dtype are concatenated, so that a tree of 200 leaves compiles like one
    array. A large or sharded leaf is a block of its own, with its shape. A complex block is real,
    with the real and imaginary parts along a new first axis.
    """

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]
    groups: tuple[tuple[int, ...], ...]  # the indices of the leaves in each block
    may_be_sharded: bool  # some block must therefore keep its shape

    @classmethod
    def from_leaves(cls, leaves: Sequence[Array]) -> Layout:
        groups: dict[Any, list[int]] = {}
        is_sharded = list(map(sharding.may_be_sharded, leaves))
        for index, leaf in enumerate(leaves):
            owner = index if leaf.size >= _LARGE_LEAF_SIZE or is_sharded[index] else None
            groups.setdefault((owner, leaf.dtype), []).append(index)
        return cls(
            shapes=tuple(leaf.shape for leaf in leaves),
            dtypes=tuple(leaf.dtype for leaf in leaves),
            groups=tuple(map(tuple, groups.values())),
            may_be_sharded=any(is_sharded),
        )

    @property
    def size(self) -> int:
        """The number of real variables."""
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return sum(math.prod(shape) * (2 if dtype.kind == "c" else 1) for shape, dtype in pairs)

    def get_leaf_types(self, batch_shape: tuple[int, ...] = ()) -> list[Any]:
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return [jax.ShapeDtypeStruct((*batch_shape, *shape), dtype) for shape, dtype in pairs]

    def with_block_per_leaf(self) -> Layout:
        """The layout whose flattened vector has the order of `ravel_pytree`."""
        return dataclasses.replace(self, groups=tuple((i,) for i in range(len(self.shapes))))

    def pack(self, leaves: Sequence[Array]) -> Vector:
        def pack_group(group: tuple[int, ...]) -> Array:
            joined = leaves[group[0]]
            if len(group) > 1:
                joined = jnp.concatenate([leaves[index].ravel() for index in group])
            return jnp.stack([joined.real, joined.imag]) if self._is_complex(group) else joined

        return tuple(map(pack_group, self.groups))

    def unpack(self, vector: Vector) -> list[Array]:
        leaves: dict[int, Array] = {}
        for group, block in zip(self.groups, vector, strict=True):
            joined = lax.complex(block[0], block[1]) if self._is_complex(group) else block
            sizes = [math.prod(self.shapes[index]) for index in group]
            pieces = _split_block(joined, tuple(sizes))
            for index, piece in zip(group, pieces, strict=True):
                leaves[index] = piece.reshape(self.shapes[index]).astype(self.dtypes[index])
        return [leaves[index] for index in range(len(leaves))]

    # `jax.grad` gives the conjugate of the direction of steepest ascent.
    def pack_gradient(self, leaves: Sequence[Array]) -> Vector:
        return vectors.promote(self.pack([leaf.conj() for leaf in leaves]))

    def unpack_gradient(self, vector: Vector) -> list[Array]:
        return [leaf.conj() for leaf in self.unpack(vector)]

    def compute_moduli(self, vector: Vector) -> Vector:
        """A vector whose ∞-norm is that of the leaves, complex ones included."""
        return tuple(
            jnp.broadcast_to(jnp.hypot(block[0], block[1]), block.shape)
            if self._is_complex(group)
            else block
            for group, block in zip(self.groups, vector, strict=True)
        )

    def _is_complex(self, group: tuple[int, ...]) -> bool:
        return self.dtypes[group[0]].kind == "c"


def _split_block(block: Array, sizes: tuple[int, ...]) -> Sequence[Array]:
    array_sizes = [size for size in sizes if size > 1]
    if len(array_sizes) - len(set(array_sizes)) >= _MIN_REPEATED_SIZE_COUNT:
        return _split_at_opaque_offsets(block, sizes)
    return lax.split(block, sizes) if len(sizes) > 1 else [block]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _split_at_opaque_offsets(block: Array, sizes: tuple[int, ...]) -> Sequence[Array]:
    """`lax.split`, such that the equal layers of a network share their compiled kernels.

    XLA fuses each slice into its user and compiles equal kernels once. A constant offset would
    make all of them differ.
    """
    offsets = lax.optimization_barrier(list(np.cumsum([0, *sizes[:-1]], dtype=np.int32)))
    return [
        lax.dynamic_slice(block, (offset,), (size,), allow_negative_indices=False)
        for offset, size in zip(offsets, sizes, strict=True)
    ]


@_split_at_opaque_offsets.defjvp
def _split_with_tangent(sizes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    """The transpose of each dynamic slice would write a whole block."""
    return _split_at_opaque_offsets(primals[0], sizes), list(lax.split(tangents[0], sizes))
