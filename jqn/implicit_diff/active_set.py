"""The components of a solution that are on a bound, or at zero under an L1 term."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.vectors import Vector
from jqn.problem.box import Box, BoxConstraints
from jqn.problem.point import Point


class ActiveSet(NamedTuple):
    """The fields are constants. The methods take `perturbed` constraints, which have tangents."""

    constraints: BoxConstraints | None
    x: Vector
    loss_grad: Vector

    @classmethod
    def from_point(cls, constraints: BoxConstraints | None, point: Point) -> ActiveSet:
        return cls(lax.stop_gradient(constraints), point.x, point.loss_grad)

    def zero_active(self, vector: Vector) -> Vector:
        if self.constraints is None:
            return vector
        is_active = self.constraints.map_blocks(Box.is_active, self.x)
        return vectors.map_blocks(lambda mask, block: jnp.where(mask, 0, block), is_active, vector)

    def move_to_bounds(self, perturbed: BoxConstraints | None, x: Vector) -> Vector:
        """`x`, with each component that is on a bound replaced by the `perturbed` bound."""
        if self.constraints is None or perturbed is None:
            return x
        return self.constraints.map_blocks(_move_block, perturbed.boxes, self.x, self.loss_grad, x)

    def compute_residual(self, perturbed: BoxConstraints | None, loss_grad: Vector) -> Vector:
        """The gradient by the free components, with the L1 term. It is zero at a solution."""
        if perturbed is None:
            return loss_grad
        l1_gradient = perturbed.map_blocks(Box.compute_l1_gradient, self.x)
        return self.zero_active(vectors.map_blocks(jnp.add, loss_grad, l1_gradient))


def _move_block(box: Box, perturbed: Box, solution: Array, grad: Array, x: Array) -> Array:
    if perturbed.lower is not None:
        x = jnp.where(solution == box.lower, perturbed.lower, x)
    if perturbed.upper is None:
        return x
    is_at_upper = solution == box.upper
    if box.lower is not None:  # of two equal bounds, the one with a positive multiplier is active
        is_at_upper &= (solution != box.lower) | (grad + box.compute_l1_gradient(solution) < 0)
    return jnp.where(is_at_upper, perturbed.upper, x)
