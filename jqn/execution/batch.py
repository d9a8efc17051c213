"""The inputs of a batch, and those of its single elements."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.numerics import kernels
from jqn.numerics.trees import PyTree, is_traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A pytree under nested `vmap`s, as leaves with their batch axes in front."""

    structure: Any = dataclasses.field(metadata={"static": True})
    leaves: Sequence[Array]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    # For each leaf, by each of the `vmap`s.
    is_mapped: tuple[tuple[bool, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_element(cls, tree: PyTree) -> Batch:
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure=structure, leaves=leaves, shape=(), is_mapped=((),) * len(leaves))

    def with_tree(self, tree: PyTree) -> Batch:
        leaves, structure = jax.tree.flatten(tree)
        return dataclasses.replace(self, structure=structure, leaves=leaves)

    def add_outer_axis(self, size: int, is_mapped: list[bool]) -> Batch:
        levels = tuple((new, *old) for new, old in zip(is_mapped, self.is_mapped, strict=True))
        return dataclasses.replace(self, shape=(size, *self.shape), is_mapped=levels)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tree(self) -> PyTree:
        return self.structure.unflatten(self.leaves)

    @property
    def shared_leaves(self) -> list[Array]:
        return [x for x, levels in zip(self.leaves, self.is_mapped, strict=True) if not any(levels)]

    def get_element_types(self) -> PyTree:
        def drop_axes(leaf: Array, levels: tuple[bool, ...]) -> jax.ShapeDtypeStruct:
            like = jax.typeof(leaf)
            shape, sharding = like.shape[sum(levels) :], like.sharding
            element = jax.ShapeDtypeStruct(shape, like.dtype, weak_type=like.weak_type)
            if not like.manual_axis_type.varying:
                return element
            # A traced function accepts only the varying axes that it was traced with.
            replicated = sharding.update(spec=jax.P())
            return element.update(sharding=replicated, manual_axis_type=like.manual_axis_type)

        return self.structure.unflatten(map(drop_axes, self.leaves, self.is_mapped, strict=True))

    def map(self, function: Callable[..., PyTree], *others: PyTree) -> PyTree:
        """`function(element, *others)` for all elements, where `others` have every batch axis."""
        for depth in reversed(range(len(self.shape))):
            axes = self.structure.unflatten(
                0 if levels[depth] else None for levels in self.is_mapped
            )
            function = jax.vmap(function, (axes, *[0] * len(others)))
        return function(self.tree, *others)

    def unravel_index(self, flat_index: Array) -> tuple[Array, ...]:
        return jnp.unravel_index(flat_index, self.shape) if len(self.shape) > 1 else (flat_index,)

    def get_element(self, flat_index: Array) -> PyTree:
        rows = []
        for leaf, levels in zip(self.leaves, self.is_mapped, strict=True):
            row = leaf
            for index in itertools.compress(self.unravel_index(flat_index), levels):
                row = lax.dynamic_index_in_dim(row, index, keepdims=False)
            if any(levels):
                row, flat_index = kernels.order_reads(leaf, row, flat_index)
            rows.append(row)
        return self.structure.unflatten(rows)

    def gather(self, flat_indices: Array) -> Batch:
        """Several elements along one axis, without copies of what all share."""

        def gather_leaf(leaf: Array, levels: tuple[bool, ...]) -> Array:
            index = tuple(itertools.compress(self.unravel_index(flat_indices), levels))
            return leaf[index] if index else leaf

        return dataclasses.replace(
            self,
            leaves=list(map(gather_leaf, self.leaves, self.is_mapped, strict=True)),
            shape=flat_indices.shape,
            is_mapped=tuple((any(levels),) for levels in self.is_mapped),
        )


def call_with_vmap_rule(
    function: Callable[[Batch], PyTree], batch: Batch, calls_untraced: bool = False
) -> PyTree:
    """`function(batch)`. A `vmap` of this call gives it the batch with one more axis.

    With `calls_untraced`, the outermost level of an eager `vmap` passes its concrete arrays.
    """
    if calls_untraced and not is_traced(batch):
        return function(batch)
    empty = dataclasses.replace(batch, leaves=())  # JAX keeps the rule, so it must hold no tracer
    add_rule = _add_vmap_rule_once if calls_untraced else _add_vmap_rule
    return add_rule(function, empty, calls_untraced)(batch.leaves)


def _add_vmap_rule(
    function: Callable[[Batch], PyTree], empty: Batch, calls_untraced: bool
) -> Callable[[Sequence[Array]], PyTree]:
    @jax.custom_batching.custom_vmap
    def run(leaves: Sequence[Array]) -> PyTree:
        return function(dataclasses.replace(empty, leaves=leaves))

    @run.def_vmap
    def _(size: int, is_mapped: list[list[bool]], leaves: list[Array]) -> tuple[PyTree, PyTree]:
        outer = dataclasses.replace(empty, leaves=leaves).add_outer_axis(size, is_mapped[0])
        outputs = call_with_vmap_rule(function, outer, calls_untraced)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return run


# JAX reuses its trace of the same function. An eager call has no `jit` around it to do that.
_add_vmap_rule_once = functools.lru_cache(maxsize=64)(_add_vmap_rule)
