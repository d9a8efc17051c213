"""A constrained problem: minimize f(x) within a box, where each cᵢ(x) is = 0 or ≥ 0."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jqn.constraints.functions import ConstraintFunction
from jqn.numerics import vectors
from jqn.numerics.precision import MachinePrecision
from jqn.numerics.vectors import Vector
from jqn.problem.box import Box, BoxConstraints
from jqn.problem.objective import Objective
from jqn.problem.point import Evaluation, Point, make_point


class Iterate(NamedTuple):
    """An evaluation of f and c. `point.grad` is the projected gradient of the Lagrangian."""

    point: Point
    values: Array  # c(x)
    multipliers: Array  # λ


@dataclasses.dataclass(frozen=True)
class ConstrainedProblem:
    objective: Objective
    function: ConstraintFunction
    box: BoxConstraints | None

    @property
    def value_dtype(self) -> jnp.dtype:
        """The least precise dtype of f and c, or that of f if the variables are as imprecise."""
        dtypes = (self.objective.value_dtype, *self.function.rows.dtypes)
        coarsest = max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps))
        real_dtypes = (jnp.finfo(dtype).dtype for dtype in self.objective.layout.dtypes)
        is_compatible = vectors.get_arithmetic_dtype(coarsest, *real_dtypes) == self.objective.dtype
        return coarsest if is_compatible else self.objective.value_dtype

    @property
    def precision(self) -> MachinePrecision:
        return MachinePrecision.from_dtypes(self.value_dtype, self.objective.layout.dtypes)

    @property
    def tolerance(self) -> float:
        """The relative accuracy of the least precise variable under the default rule."""
        precision = self.precision
        return dataclasses.replace(precision, min_eps=precision.max_eps).step_tolerance

    def evaluate_constraints(self, x: Vector) -> Array:
        return self.function(self.objective.layout.unpack(x), self.objective.dtype)

    def flatten(self, vector: Vector) -> Array:
        return vectors.flatten(vector, self.objective.dtype)

    def project_gradient(self, x: Vector, grad: Vector) -> Vector:
        if self.box is None:
            return grad
        return self.box.map_blocks(Box.compute_projected_gradient, x, grad)

    def find_active_bounds(self, x: Vector) -> Array:
        """Which flattened variables are on a bound, or at zero under an L1 term."""
        if self.box is None:
            return jnp.zeros(self.objective.layout.size, bool)
        return vectors.flatten(self.box.map_blocks(Box.is_active, x), bool)

    def add_l1_term(self, x: Vector, value: Array) -> Array:
        if self.box is None or not self.box.has_l1:
            return value
        return value + self.flatten(self.box.map_blocks(Box.compute_l1_terms, x)).sum()

    def make_point(self, x: Vector, loss: Evaluation, projected_grad: Vector) -> Point:
        evaluation = loss._replace(value=self.add_l1_term(x, loss.value), grad=projected_grad)
        point, _ = make_point(self.objective.layout, x, evaluation, [])
        return point._replace(loss_grad=loss.grad)


jax.tree_util.register_dataclass(ConstrainedProblem)
