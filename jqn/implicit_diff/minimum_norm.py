"""The shortest solution of a singular system Hz = b.

Elimination and preconditioned CG leave an arbitrary null component in z. The solution without one
is the limit of (H + λI)⁻¹b, so it is the derivative under a ridge penalty that is too small to
measure. CG without a preconditioner converges to it, since its iterates stay in the range of H.
Its right-hand side is Hz, since the error of x leaves a part of b outside that range.
"""

import jax.numpy as jnp

from jqn.implicit_diff.refinement import invert_diagonal
from jqn.numerics import vectors
from jqn.numerics.conjugate_gradient import init_cg
from jqn.numerics.scalars import invert_norm
from jqn.numerics.vectors import Operator, Vector
from jqn.second_order.accuracy import (
    MAX_RELATIVE_ERROR,
    ROUNDING_ULPS,
    AccuracyLimits,
    LinearSolution,
)
from jqn.second_order.monitored_cg import run_monitored_cg, weight_squares

# Badly scaled variables need a preconditioner, so more steps would seldom succeed.
_MAX_STEPS = 1000


def remove_null_component(
    multiply: Operator, b: Vector, solution: LinearSolution[Vector], limits: AccuracyLimits
) -> Vector:
    """The shortest solution if it is as accurate as `solution.x`, or else that."""
    dtype, eps = solution.inverse_norm.dtype, limits.precision.arithmetic_eps
    norm = vectors.compute_max_norm(dtype, b)
    z = vectors.scale(invert_norm(norm), solution.x)
    b = multiply(z)
    # Differences give a null direction a curvature near their error, which CG must not resolve.
    tolerance = eps + jnp.full_like(norm, limits.matrix_error) ** 0.5 / ROUNDING_ULPS
    shortest = run_monitored_cg(
        multiply,
        lambda residual: residual,
        init_cg(dtype, lambda residual: residual, b),
        diagonal=solution.diagonal,
        uncertainty=0 * tolerance,
        limits=limits,
        residual_tolerance=tolerance,
        strict_tolerance=tolerance,
        max_steps=_MAX_STEPS,
    ).x
    inverse_diagonal = invert_diagonal(solution.diagonal)
    residual = multiply(vectors.subtract(shortest, z))
    squared_residual, energy, squared_length = vectors.reduce(
        dtype,
        sums=[
            weight_squares(inverse_diagonal, residual),
            vectors.multiply(b, z),
            weight_squares(solution.diagonal, z),
        ],
    )
    # Bounds on the squared change outside the null space, in the norms of H and of its diagonal.
    change = squared_residual * solution.inverse_norm
    is_accurate = change <= (eps + ROUNDING_ULPS * limits.matrix_error) * energy
    is_accurate &= change * solution.inverse_norm <= MAX_RELATIVE_ERROR**2 * squared_length
    return vectors.select(is_accurate, vectors.scale(norm, shortest), solution.x)
