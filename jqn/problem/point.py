"""One evaluation of the objective, with the norms that the rest of the solver reads."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jqn.numerics import vectors
from jqn.numerics.layout import Layout
from jqn.numerics.scalars import invert_norm
from jqn.numerics.vectors import Vector


class Evaluation(NamedTuple):
    value: Array
    grad: Vector
    aux: list[Array]


class Point(NamedTuple):
    x: Vector
    value: Array  # with the L1 term
    grad: Vector  # the projected gradient, if there is a box
    aux: list[Array]
    x_norm: Array  # ‖x‖∞
    grad_norm: Array  # ‖g‖∞
    sensitivity: Array  # Σ|gᵢxᵢ|: the change of f when each component changes by its own size
    loss_grad: Vector = ()  # the gradient of the loss alone, if there is a box

    @property
    def normalized_negative_gradient(self) -> Vector:
        return vectors.scale(-invert_norm(self.grad_norm), self.grad)

    def continue_gradient(self, loss_grad: Vector) -> Vector:
        """The gradient at a nearby point with this `loss_grad`, for the components that moved.

        The L1 term has the slope that it has here, since no step passes through zero.
        """
        if not self.loss_grad:
            return loss_grad
        return vectors.map_blocks(lambda g, a, b: g + (a - b), self.grad, loss_grad, self.loss_grad)


def make_point(
    layout: Layout, x: Vector, evaluation: Evaluation, extra_sums: Sequence[Vector] = ()
) -> tuple[Point, list[Array]]:
    """The point, and the sum of each vector in `extra_sums`, from one fused reduction."""
    value, grad, aux = evaluation
    promoted = vectors.promote(x)
    *totals, sensitivity, x_norm, grad_norm = vectors.reduce(
        value.dtype,
        sums=[*extra_sums, vectors.map_blocks(lambda g, x: abs(g * x), grad, promoted)],
        max_norms=[layout.compute_moduli(promoted), layout.compute_moduli(grad)],
    )
    point = Point(
        x=x,
        value=value,
        grad=grad,
        aux=aux,
        x_norm=x_norm,
        grad_norm=grad_norm,
        sensitivity=sensitivity,
    )
    return point, totals
