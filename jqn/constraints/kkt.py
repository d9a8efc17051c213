"""The KKT system of the active constraints, by the null-space method.

    H p − Jᵀq = b          J p = d

With the projector P = I − Jᵀ(JJᵀ)⁺J onto the null space of J (Nocedal and Wright, section 16.2):

    p₀ = Jᵀ(JJᵀ)⁺d          PHP z = P(b − Hp₀)          p = p₀ + z          q = (JJᵀ)⁺J(Hp − b)

The pseudo-inverse admits redundant rows. Everything is scaled so that it is of order one: x by s,
c by r and f by κ, as `scales.py` defines them. Rows and columns that do not take part are zero.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jqn.constraints.banded import make_banded_preconditioner
from jqn.constraints.functions import RowLayout
from jqn.constraints.jacobian import MAX_DENSE_ROW_COUNT, DenseJacobian, FlatOperator, Jacobian
from jqn.constraints.problem import ConstrainedProblem
from jqn.constraints.scales import Scales
from jqn.numerics import linalg
from jqn.numerics.conjugate_gradient import solve_truncated_cg
from jqn.second_order import dense

# A unit row is redundant if it is within eps to this power of the span of the others.
RANK_EXPONENT = 2 / 3
# CG on JJᵀ reduces its residual to eps to this power, in at most so many steps for each row.
_GRAM_TOLERANCE_EXPONENT, _GRAM_STEPS_PER_ROW = 0.8, 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActiveJacobian:
    """The scaled Jacobian of the active rows by the free variables."""

    jacobian: Jacobian
    row_factors: Array  # 1 / r, or zero for an inactive row
    column_factors: Array  # s, or zero for a variable on an active bound
    solve_gram: FlatOperator  # (JJᵀ)⁺

    def scale_gradient(self, grad: Array, scales: Scales) -> Array:
        factors = self.column_factors
        return jnp.where(factors == 0, 0, grad * (factors / scales.curvature))

    def solve_least_norm(self, rows: Array) -> Array:
        return self.jacobian.multiply_transposed(self.solve_gram(rows))

    def solve_least_squares(self, vector: Array) -> Array:
        """The q that minimizes ‖Jᵀq − `vector`‖."""
        return self.solve_gram(self.jacobian.multiply(vector))

    def project(self, vector: Array) -> Array:
        return vector - self.solve_least_norm(self.jacobian.multiply(vector))

    def solve_kkt(
        self,
        multiply_hessian: FlatOperator,
        b: Array,
        d: Array,
        solve_reduced: Callable[[Array], tuple[Array, Array]],
    ) -> tuple[Array, Array, Array]:
        """p, q and the second result of `solve_reduced`, which inverts PHP on the range of P."""
        normal_step = self.solve_least_norm(d)
        # Most of b is in the range of Jᵀ, so one projection leaves a large relative error.
        reduced = self.project(self.project(b - multiply_hessian(normal_step)))
        tangent_step, report = solve_reduced(reduced)
        step = normal_step + tangent_step
        return step, self.solve_least_squares(multiply_hessian(step) - b), report


def factorize_jacobian(
    problem: ConstrainedProblem,
    jacobian: Jacobian,
    scales: Scales,
    is_active: Array,
    is_free: Array,
) -> ActiveJacobian:
    eps = problem.precision.max_eps
    row_factors = jnp.where(is_active, 1 / scales.rows, 0)
    column_factors = jnp.where(is_free, scales.variables, 0)
    scaled = jacobian.scale(row_factors, column_factors)
    if isinstance(scaled, DenseJacobian) and len(is_active) <= MAX_DENSE_ROW_COUNT:
        solve_gram = _factorize_gram(scaled.matrix, is_active, eps)
    else:
        solve_gram = _make_iterative_solver(scaled, column_factors, problem.function.rows, eps)
    return ActiveJacobian(
        jacobian=scaled,
        row_factors=row_factors,
        column_factors=column_factors,
        solve_gram=solve_gram,
    )


def _factorize_gram(matrix: Array, is_active: Array, eps: float) -> FlatOperator:
    """Applying J first resolves its condition number, and not only the square root of that."""

    def multiply_rows(rows: Array) -> Array:
        return linalg.compute_inner_products((rows[:, :, None] * matrix[None]).sum(1), matrix)

    return dense.factorize_hessian(
        multiply_rows,
        is_active,
        matrix[:, 0],
        eps,
        eps ** (2 * RANK_EXPONENT),
        dense.MAX_PASS_COUNT,
        skip_resolved_rows=False,
    ).solve


def _make_iterative_solver(
    jacobian: Jacobian, column_factors: Array, layout: RowLayout, eps: float
) -> FlatOperator:
    def multiply(rows: Array) -> Array:
        return jacobian.multiply(jacobian.multiply_transposed(rows))

    norms = jacobian.estimate_row_norms(jnp.ones_like(column_factors))
    precondition = make_banded_preconditioner(multiply, norms**2, layout, eps)

    def solve(rows: Array) -> Array:
        return solve_truncated_cg(
            lambda v: (multiply(v[0]),),
            lambda v: (precondition(v[0]),),
            (rows,),
            jnp.asarray(eps**_GRAM_TOLERANCE_EXPONENT, rows.dtype),
            _GRAM_STEPS_PER_ROW * len(rows),
        ).x[0]

    return solve
