"""SciPy's definitions of `gtol`, `ftol`, `xtol` and `xrtol`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.directions.protocol import StepProgress
from jqn.numerics import vectors
from jqn.numerics.scalars import invert_norm, maximum
from jqn.numerics.vectors import Vector
from jqn.problem.point import Point
from jqn.termination.tolerances import Tolerances


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ScipyTolerances(Tolerances):
    norm_order: float = dataclasses.field(metadata={"static": True})
    is_ftol_absolute: bool = dataclasses.field(metadata={"static": True})  # as in `jax.scipy`
    is_xtol_relative: bool = dataclasses.field(metadata={"static": True})  # it is BFGS's `xrtol`

    def measure_gradient(self, point: Point) -> Array:
        if self.norm_order == np.inf:
            return point.grad_norm
        return _compute_norm(point.grad, self.norm_order, point.value.dtype)

    def measure_decrease(self, point: Point, progress: StepProgress) -> Array:
        if self.is_ftol_absolute:
            return progress.decrease
        previous_value = point.value + progress.decrease
        return progress.decrease / maximum(maximum(abs(point.value), abs(previous_value)), 1)

    def measure_step(self, point: Point, progress: StepProgress) -> Array:
        """‖s‖₂ / (xrtol + ‖x‖₂) for BFGS, and the mean of |sᵢ| for Newton-CG."""
        step, dtype = progress.displacement, point.value.dtype
        if not self.is_xtol_relative:
            return _compute_norm(step, 1, dtype) / vectors.get_size(step)
        x_size = _compute_norm(point.x, 2, dtype) + jnp.asarray(self.xtol, dtype)
        return _compute_norm(step, 2, dtype) / x_size


def _compute_norm(vector: Vector, order: float, dtype: Any) -> Array:
    """The p-norm, scaled so that no power overflows or underflows."""
    flat = vectors.flatten(vector, dtype)
    max_norm = abs(flat).max()
    return max_norm * jnp.linalg.norm(flat * invert_norm(max_norm), order)
