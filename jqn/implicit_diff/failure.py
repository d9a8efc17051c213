"""Derivatives that are NaN after a failed solve, yet zero if the caller masks its result out.

A product with NaN would do the first and not the second. So the tangents of a failed solve never
enter the loss, whose data may be NaN. They go through a function that maps every nonzero value to
NaN, in forward and in reverse mode. `custom_linear_solve` declares that function linear to JAX.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.implicit_diff.manual_axes import sum_except
from jqn.numerics import sharding
from jqn.numerics.vectors import Vector

# In a second derivative, the term from `dummy_primal` is subtracted from the tangent's own. With an
# irrational factor on it, the two do not cancel to a zero that would hide the failure.
_DUMMY_PRIMAL_FACTOR = math.pi


@dataclasses.dataclass(frozen=True, kw_only=True)
class Failure:
    """Whether a solve failed, and the NaN that replaces one set of tangents if so.

    `dummy_primal` is a zero with a tangent of its own. A linear solve that depends on it passes
    a NaN on to the next order of derivative, which JAX would otherwise take to be zero.
    """

    has_failed: Array
    dummy_primal: Array
    dummy_tangent: Array
    nan_tangent: Array  # NaN if the solve failed and any tangent is not zero, or else zero

    @classmethod
    def from_tangents(
        cls, has_failed: Array, dummy_primal: Array, tangents: list[Array]
    ) -> Failure:
        def sum_arrays(arrays: list[Array]) -> Array:
            sums = (jnp.real(array).sum().astype(dummy_primal.dtype) for array in arrays)
            first, *rest = (sum_except(x, sharding.get_varying_axes(has_failed)) for x in sums)
            return sum(rest, first)

        nans = [_map_nonzero_to_nan(has_failed, dummy_primal, tangent) for tangent in tangents]
        return cls(
            has_failed=has_failed,
            dummy_primal=dummy_primal,
            dummy_tangent=jnp.where(has_failed, sum_arrays(tangents), 0),
            nan_tangent=sum_arrays(nans),
        )

    def zero_if_failed[Tree](self, tree: Tree) -> Tree:
        def mask_leaf(leaf: Array) -> Array:
            # What the devices of a `shard_map` share has to stay the same on all of them.
            is_shared = sharding.get_varying_axes(self.has_failed) - sharding.get_varying_axes(leaf)
            return leaf if is_shared else jnp.where(self.has_failed, 0, leaf)

        return jax.tree.map(mask_leaf, tree)

    def nan_if_failed[Tree](self, tangents: Tree) -> Tree:
        """`tangents`, or `nan_tangent` in each element after a failure."""

        def replace_leaf(leaf: Array) -> Array:
            broadcast = self.nan_tangent.astype(leaf.dtype) + jnp.zeros_like(leaf)
            replacement = _map_nonzero_to_nan(self.has_failed, self.dummy_primal, broadcast)
            return jnp.where(self.has_failed, replacement, leaf)

        return jax.tree.map(replace_leaf, tangents)

    def attach_dummy_primal(self, product: Vector, vector: Vector) -> Vector:
        """The `product` of a matrix with `vector`, as if `dummy_primal` were on the diagonal."""
        pairs = zip(product, vector, strict=True)
        return tuple(new + self.dummy_primal.astype(old.dtype) * old for new, old in pairs)


@jax.jit
def _map_nonzero_to_nan(has_failed: Array, dummy_primal: Array, tangent: Array) -> Array:
    has_failed, dummy_primal, tangent = sharding.mark_varying((has_failed, dummy_primal, tangent))

    def solve(_: Any, b: Array) -> Array:
        return jnp.where(has_failed & (b != 0), jnp.nan, jnp.zeros_like(b))

    # Only its derivative by `dummy_primal` is used. In reverse mode, a product with v would turn
    # a zero into NaN.
    def multiply(v: Array) -> Array:
        return jnp.where(v != 0, _DUMMY_PRIMAL_FACTOR * dummy_primal.astype(v.dtype), 0)

    return lax.custom_linear_solve(multiply, tangent, solve, symmetric=True)
