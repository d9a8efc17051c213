"""Bounds and an L1 term, as a box that the iterates stay in.

Within one orthant the L1 term is linear, so during one line search zero is one more bound (Andrew
and Gao, 2007). A component on a bound, or on such a zero, is active.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import maximum, minimum, where
from jqn.numerics.vectors import Vector


class Box(NamedTuple):
    """The constraints on one block. Each is a scalar, an array like the block, or None."""

    lower: Array | None
    upper: Array | None
    l1: Array | None

    def clip(self, x: Array) -> Array:
        """A NaN component stays NaN, and a NaN bound moves nothing."""
        if self.lower is not None:
            x = jnp.where(x < self.lower, self.lower, x)
        return x if self.upper is None else jnp.where(x > self.upper, self.upper, x)

    def project_step(self, x: Array, origin: Array) -> Array:
        """`x`, with each component stopped at the first bound on the way from `origin`."""
        if self.l1 is not None:
            has_crossed = ((origin > 0) & (x < 0)) | ((origin < 0) & (x > 0))
            x = where(has_crossed & (self.l1 > 0), 0, x)
        return self.clip(x)

    def is_active(self, x: Array) -> Array:
        is_active = lax.full_like(x, False, bool) if self.l1 is None else (x == 0) & (self.l1 > 0)
        for bound in (self.lower, self.upper):
            is_active = is_active if bound is None else is_active | (x == bound)
        return is_active

    def compute_projected_gradient(self, x: Array, g: Array) -> Array:
        """Each one-sided derivative, with the L1 term, along which f decreases; or else zero."""
        right = left = g
        if self.l1 is not None:
            right, left = (where(side, g + self.l1, g - self.l1) for side in (x >= 0, x > 0))
        right, left = minimum(right, 0), maximum(left, 0)
        if self.upper is not None:
            right = where(x == self.upper, 0, right)
        if self.lower is not None:
            left = where(x == self.lower, 0, left)
        return right + left

    def restrict_direction(self, x: Array, projected_grad: Array, direction: Array) -> Array:
        """`direction`, where an active component moves only if its own derivative says so."""
        g, d = projected_grad, direction
        is_descent = ((g < 0) & (d > 0)) | ((g > 0) & (d < 0))
        return where(self.is_active(x) & ~is_descent, 0, d)

    def compute_l1_terms(self, x: Array) -> Array:
        return self.compute_l1_gradient(x) * vectors.promote_block(x)

    def compute_l1_gradient(self, x: Array) -> Array:
        sign = lax.sign(vectors.promote_block(x))
        return lax.full_like(sign, 0) if self.l1 is None else self.l1 * sign


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BoxConstraints:
    boxes: tuple[Box, ...]
    max_width: Array  # inf unless every component is bounded on both sides
    is_valid: Array  # traced values cannot raise, so an invalid one makes the loss NaN

    def map_blocks(self, method: Callable[..., Array], *arguments: tuple) -> Vector:
        """A method of `Box`, for every block."""
        return tuple(map(method, self.boxes, *arguments, strict=True))

    def clip_start(self, x: Vector) -> Vector:
        return vectors.select(self.is_valid, self.map_blocks(Box.clip, x), x)

    def flatten_bounds(self, like: Vector, dtype: Any) -> tuple[Array, Array]:
        """The lower and the upper bounds, in the order of `vectors.flatten`."""
        lower, upper = (
            vectors.flatten(self.map_blocks(Box.clip, vectors.full_like(like, value)), dtype)
            for value in (-jnp.inf, jnp.inf)
        )
        return lower, upper

    @property
    def has_l1(self) -> bool:
        return any(box.l1 is not None for box in self.boxes)


def take_step(x: Vector, step: Vector, constraints: BoxConstraints | None = None) -> Vector:
    """x + step in the dtypes of x, projected if there are constraints."""
    moved = vectors.map_blocks(lambda a, s: (vectors.promote_block(a) + s).astype(a.dtype), x, step)
    return moved if constraints is None else constraints.map_blocks(Box.project_step, moved, x)
