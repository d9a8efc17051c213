"""The limits that decide whether a solve with the Hessian H is accepted.

D is the diagonal of H, and the relative curvature of a direction p is λ = pᵀHp / pᵀDp. Errors are
in the norm ‖x‖ = √(xᵀHx), which for a least-squares fit is the norm of the predictions.
"""

import dataclasses
from typing import NamedTuple

from jax import Array, lax

from jqn.numerics.precision import MachinePrecision

# A rounding error is at most about this many eps.
ROUNDING_ULPS = 16
# Data within this many eps of being collinear is taken to be collinear.
_COLLINEARITY_ULPS = 2
# A curvature is rounding error unless it is this many times the asymmetry of the products.
MIN_SIGNAL_TO_NOISE = 3
# Beside a curved set of minima λ can be slightly negative. Below −this, the point is a saddle.
MAX_NEGATIVE_CURVATURE = 0.01
# The relative error of an accepted result.
MAX_RELATIVE_ERROR = 0.01
# The fraction of a right-hand side that rounding and an inexact minimizer put in the null space.
_NULL_SPACE_FRACTION = 1e-3
# With half-precision variables both of these limits are at least this many eps.
_HALF_PRECISION_ULPS = 10


class ErrorTerms(NamedTuple):
    """What a solve of Hx = b has measured. The first three are squared norms."""

    energy: Array  # xᵀHx
    product_error: Array  # of x, from the inconsistency of the products with H
    x_uncertainty: Array  # uᵀDu, where a residual up to Hu is rounding error
    inverse_trace: Array  # Σ 1/λ over conjugate directions, which is the trace of DH⁺


class LinearSolution[Values](NamedTuple):
    x: Values
    is_solved: Array
    diagonal: Values  # D, or zero for a variable without an equation
    inverse_norm: Array  # about 1/λ for the least λ that the solve has found
    may_be_singular: Array  # the solve has met a direction without measurable curvature


@dataclasses.dataclass(frozen=True)
class AccuracyLimits:
    precision: MachinePrecision
    # The error of λ if H is a matrix of differences. Its products repeat that error exactly.
    matrix_error: Array | float = 0.0

    @property
    def min_curvature(self) -> Array | float:
        """A direction with a smaller λ is null.

        A loss applies its data A to p first. Ap has a relative error of eps / √λ, so a product
        resolves λ down to about eps², although a matrix resolves it only down to eps.
        """
        return (_COLLINEARITY_ULPS * self.precision.arithmetic_eps) ** 2 + self.matrix_error

    @property
    def null_space_tolerance(self) -> float:
        return max(_NULL_SPACE_FRACTION, _HALF_PRECISION_ULPS * self.precision.max_eps)

    @property
    def max_error(self) -> float:
        return max(MAX_RELATIVE_ERROR, _HALF_PRECISION_ULPS * self.precision.max_eps)

    def estimate_rounding_error(self, inverse_trace: Array) -> Array:
        """The relative error of x from rounding each component of b, and from `matrix_error`.

        Since bᵢ² ≤ Dᵢ xᵀHx, independent errors of eps bᵢ give at most eps √tr(DH⁺).
        """
        rounding = self.precision.arithmetic_eps * lax.sqrt(inverse_trace)
        return rounding + self.matrix_error * inverse_trace

    def can_separate_null_space(self, inverse_norm: Array) -> Array:
        """Whether products in the working precision tell null directions from the others.

        Along a null direction, the terms of a product can cancel to an error of eps, which limits λ
        as the rounding of a matrix does. `matrix_error` adds to that.
        """
        return (self.precision.arithmetic_eps + self.matrix_error) * inverse_norm < self.max_error

    def is_accurate(self, terms: ErrorTerms) -> Array:
        tolerance = self.max_error - self.estimate_rounding_error(terms.inverse_trace)
        allowed = tolerance**2 * terms.energy + terms.x_uncertainty * terms.inverse_trace
        return (tolerance > 0) & (terms.product_error <= allowed)
