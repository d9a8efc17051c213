"""The Jacobian J of the constraints: a matrix if it has few rows, or else only its products."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.constraints.problem import ConstrainedProblem
from jqn.numerics import linalg, sharding, vectors
from jqn.numerics.scalars import maximum
from jqn.numerics.vectors import Vector
from jqn.second_order.products import map_rows

# Up to this many rows, a pass for each costs less than the iterative solves with JJᵀ would.
MAX_DENSE_ROW_COUNT = 64
# Enough to estimate the norm of a row within a factor of about 2.
_NORM_PROBE_COUNT = 6

type FlatOperator = Callable[[Array], Array]


class Jacobian(Protocol):
    """It acts on flattened vectors."""

    def multiply(self, vector: Array) -> Array: ...

    def multiply_transposed(self, vector: Array) -> Array: ...

    def scale(self, rows: Array, columns: Array) -> Jacobian:
        """diag(`rows`) J diag(`columns`). A zero factor removes even a row that is not finite."""

    def estimate_row_norms(self, weights: Array) -> Array:
        """For each row, about the change of cᵢ when every variable changes by its weight."""


@dataclasses.dataclass(frozen=True)
class DenseJacobian:
    matrix: Array

    def multiply(self, vector: Array) -> Array:
        return linalg.matvec(self.matrix, vector)

    def multiply_transposed(self, vector: Array) -> Array:
        return linalg.vecmat(vector, self.matrix)

    def scale(self, rows: Array, columns: Array) -> Jacobian:
        return DenseJacobian(_scale(rows[:, None], _scale(columns[None], self.matrix)))

    def estimate_row_norms(self, weights: Array) -> Array:
        return (abs(self.matrix) * weights[None]).sum(1)


@dataclasses.dataclass(frozen=True)
class JacobianOperator:
    multiply: FlatOperator
    multiply_transposed: FlatOperator

    def scale(self, rows: Array, columns: Array) -> Jacobian:
        return JacobianOperator(
            lambda v: _scale(rows, self.multiply(columns * v)),
            lambda w: _scale(columns, self.multiply_transposed(rows * w)),
        )

    def estimate_row_norms(self, weights: Array) -> Array:
        def add_probe(index: Array, norms: Array) -> Array:
            # The first probe has no signs, so that it measures a long sum in full.
            signs = jnp.where(index == 0, 1, vectors.make_pseudorandom((weights,), index)[0])
            return maximum(norms, abs(self.multiply(weights * signs)))

        zeros = jnp.zeros_like(jax.eval_shape(self.multiply, weights))
        zeros = sharding.mark_varying(zeros, sharding.get_varying_axes(weights))
        return lax.fori_loop(0, _NORM_PROBE_COUNT, add_probe, zeros)


def make_pullback(
    problem: ConstrainedProblem, x: Vector
) -> tuple[Array, Callable[[Array], Vector]]:
    """c(x), and the function from w to Jᵀw."""
    promoted = vectors.promote(x)
    if problem.objective.autodiff_mode == "forward":
        values, matrix = linearize_constraints(problem, x)
        return values, lambda w: vectors.unflatten(matrix.multiply_transposed(w), promoted)
    values, pull_back = jax.vjp(
        lambda v: problem.evaluate_constraints(vectors.cast(v, like=x)), promoted
    )
    return values, lambda w: pull_back(w)[0]


def linearize_constraints(problem: ConstrainedProblem, x: Vector) -> tuple[Array, Jacobian]:
    """c(x) and J."""
    flat, function = problem.flatten(x), problem.function

    def evaluate(flat: Array) -> Array:
        return problem.evaluate_constraints(vectors.unflatten(flat, x))

    if problem.objective.autodiff_mode == "forward":
        matrix, values = jax.jacfwd(lambda v: (evaluate(v),) * 2, has_aux=True)(flat)
        return values, DenseJacobian(matrix)
    values, pull_back = jax.vjp(evaluate, flat)

    def multiply_transposed(vector: Array) -> Array:
        return pull_back(vector)[0]

    program = function.function.program
    if function.rows.row_count <= MAX_DENSE_ROW_COUNT:
        identity = linalg.make_diagonal_matrix(jnp.ones_like(values))
        return values, DenseJacobian(map_rows(multiply_transposed, identity, program.work))
    if "custom_vjp_call" in program.primitives:  # forward mode cannot cross such a rule
        push_forward = jax.vjp(multiply_transposed, values)[1]
        return values, JacobianOperator(lambda v: push_forward(v)[0], multiply_transposed)
    return values, JacobianOperator(jax.linearize(evaluate, flat)[1], multiply_transposed)


def _scale(factors: Array, array: Array) -> Array:
    return jnp.where(factors == 0, 0, factors * array)
