"""The map from dθ to dx as one linear operator, whose evaluation may be nonlinear.

With B = ∂g/∂θ, the tangents solve a block-triangular system:

    ⎡I  0⎤ ⎡z_θ⎤   ⎡dθ⎤
    ⎣B  H⎦ ⎣dx ⎦ = ⎣0 ⎦

`custom_linear_solve` takes the higher derivatives from that matrix. So its two solves are free to
test their result, and to refine it in float64 with B included.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.implicit_diff.failure import Failure
from jqn.implicit_diff.hidden_curvature import solve_with_null_space_test
from jqn.implicit_diff.linear_system import HessianSystem
from jqn.implicit_diff.local_model import IndexedArrays
from jqn.implicit_diff.manual_axes import solve_linear, sum_except
from jqn.implicit_diff.minimum_norm import remove_null_component
from jqn.implicit_diff.refinement import (
    CompensatedVector,
    Refinement,
    Residuals,
    Solver,
    is_rounding_harmless,
    solve_with_refinement,
)
from jqn.minimizer.result_arrays import is_at_minimum
from jqn.numerics import sharding, vectors
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Operator, Vector
from jqn.problem.gradients import DIFFERENTIATION_ERRORS

type _Blocks = tuple[IndexedArrays, Vector]  # the components for θ and for x


@dataclasses.dataclass(frozen=True, kw_only=True)
class TangentMap:
    system: HessianSystem
    failure: Failure
    inexact: bool
    max_order: Array  # of the derivative to which this one contributes
    mixed_error: Array | float  # see `LocalModel`
    # Both take x first, and are zero for the active components.
    compute_gradient: Callable[[Vector], Vector]
    multiply_mixed: Callable[[Vector, IndexedArrays], Vector]  # by B

    def apply(self, dtheta: IndexedArrays) -> Vector:
        """dx. Unless `inexact`, it is NaN if there is no accurate solution."""
        tested = functools.partial(solve_with_null_space_test, self.system, self.compute_gradient)
        solve, transpose_solve = jax.jit(tested), None  # one trace serves both modes
        zero = vectors.full_like(vectors.promote(lax.stop_gradient(self.system.x)), 0)
        # A loss may have only forward derivatives by θ, which only tracing shows.
        with contextlib.suppress(*DIFFERENTIATION_ERRORS):
            jax.eval_shape(self._multiply_mixed_transposed, self.system.x, dtheta, zero)
            transpose_solve = functools.partial(self._solve_reverse, solve)
        forward_solve = functools.partial(self._solve_forward, solve)
        blocks = dtheta, zero
        return solve_linear(self._multiply_blocks, blocks, forward_solve, transpose_solve)[1]

    def _multiply_hessian(self, vector: Vector) -> Vector:
        return self.failure.attach_dummy_primal(self.system.multiply(vector), vector)

    def _multiply_blocks(self, z: _Blocks) -> _Blocks:
        mixed = self.multiply_mixed(self.system.x, z[0])
        product = _multiply_symmetric(self._multiply_hessian, z[1])
        return z[0], vectors.map_blocks(lax.add, mixed, product)

    def _multiply_mixed_transposed(
        self, x: Vector, like: IndexedArrays, u: Vector
    ) -> IndexedArrays:
        return jax.linear_transpose(functools.partial(self.multiply_mixed, x), like)(u)[0]

    def _estimate_unrefined_error(self) -> Array:
        """The relative error of B, from the rounding of x and from finite differences."""
        return self.system.limits.precision.max_eps / 2 + jnp.asarray(self.mixed_error)

    def _solve_forward(self, solve: Solver, right_hand_side: _Blocks) -> _Blocks:
        dtheta, offset = right_hand_side

        def compute_b(x: Vector) -> Vector:
            return vectors.subtract(offset, self.multiply_mixed(x, dtheta))

        b = self.failure.zero_if_failed(compute_b(self.system.x))
        result = self._refine(solve, lambda x, _: (compute_b(x), []), b, offset, [])
        solution, limits = result.solution, self.system.limits
        if not self.system.can_refine:
            error = result.amplification * self._estimate_unrefined_error()
            solution = solution._replace(is_solved=solution.is_solved & ~(error > limits.max_error))
        can_shorten = solution.is_solved & limits.can_separate_null_space(solution.inverse_norm)
        dx = vectors.run_if(
            solution.may_be_singular & can_shorten,
            functools.partial(remove_null_component, self.system.multiply, limits=limits),
            solution.x,
            b,
            solution,
        )
        return dtheta, self._nan_unless(solution.is_solved, dx)

    def _solve_reverse(self, solve: Solver, right_hand_side: _Blocks) -> _Blocks:
        offset, v = right_hand_side[0], self.failure.zero_if_failed(right_hand_side[1])

        def compute_cotangents(x: Vector, u: Vector) -> list[Array]:
            product = self._multiply_mixed_transposed(x, offset, u)
            return jax.tree.leaves(jax.tree.map(lax.sub, offset, product))

        leaves, structure = jax.tree.flatten(offset)
        result = self._refine(solve, lambda x, u: (v, compute_cotangents(x, u)), v, leaves, leaves)
        u = self._nan_unless(result.solution.is_solved, result.solution.x)
        is_unrefined = ~(result.is_refined & result.solution.is_solved)
        cotangents = [
            jnp.where(sum_except(is_unrefined, sharding.get_varying_axes(plain)), plain, refined)
            for plain, refined in zip(
                compute_cotangents(self.system.x, u), result.cotangents, strict=True
            )
        ]

        # Only a higher derivative reads u, and multiplies it by the derivatives of B and H. That
        # cancels as many digits as Bᵀu does, but is not refined. So the rounding of u counts.
        multiply = functools.partial(self._multiply_mixed_transposed, self.system.x, offset)
        is_reusable = is_rounding_harmless(result, multiply, cotangents)
        if not self.system.can_refine:  # an error in B counts like the same relative error in u
            result = result._replace(z_error=self._estimate_unrefined_error())
            max_error = self.system.limits.max_error
            is_accurate = is_rounding_harmless(result, multiply, cotangents, max_error)
            u = self._nan_unless(is_accurate, u)
            cotangents = compute_cotangents(self.system.x, u)
        return jax.tree.unflatten(structure, cotangents), self._nan_unless(is_reusable, u)

    def _refine(
        self,
        solve: Solver,
        evaluate: Callable[[Vector, Vector], tuple[Vector, list[Array]]],
        b: Vector,
        offset: Sequence[Array],
        cotangents_like: list[Array],
    ) -> Refinement:
        """`evaluate(x, z)` gives the right-hand side of Hz = b, and any cotangents of θ.

        `offset` is the block of the right-hand side that is zero in a first derivative.
        """
        system, precision = self.system, self.system.limits.precision
        dtype = system.minimizer.objective.dtype
        axes = sharding.get_varying_axes(system.x)
        is_higher_order = jnp.stack([sum_except((x != 0).any(), axes) for x in offset]).any()

        def compute_residuals(x_parts: CompensatedVector, z_parts: CompensatedVector) -> Residuals:
            x, z = x_parts.compute_sum(), z_parts.compute_sum()
            b, cotangents = evaluate(x, z)
            return Residuals(
                negative_gradient=vectors.map_blocks(lax.neg, self.compute_gradient(x)),
                linear_residual=vectors.subtract(b, system.make_product(x)(z)),
                cotangents=cotangents,
            )

        precise = functools.partial(system.call_in_float64, compute_residuals)
        x_error = jnp.asarray(precision.step_tolerance, dtype)
        x = vectors.promote(system.x)
        return solve_with_refinement(
            solve,
            precise if system.can_refine else None,
            b,
            x=x,
            hessian_x=system.multiply(x),
            # `inexact` derivatives of an unfinished solve are those at its last point.
            x_error=where(is_at_minimum(system.state), x_error, 0),
            eps=precision.arithmetic_eps,
            max_order=self.max_order,
            is_b_computed=is_higher_order,
            cotangents_like=cotangents_like,
        )

    def _nan_unless(self, is_accurate: Array, vector: Vector) -> Vector:
        return tuple(jnp.where(is_accurate | self.inexact, block, np.nan) for block in vector)


def _multiply_symmetric(multiply: Operator, vector: Vector) -> Vector:
    """`multiply(vector)`, declared as its own transpose, since JAX cannot transpose every loss.

    The product y = Hv solves the symmetric system y − Hw = 0, w = v.
    """

    def multiply_pair(pair: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        return vectors.subtract(pair[1], multiply(pair[0])), pair[0]

    def solve_pair(pair: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        return pair[1], vectors.map_blocks(lax.add, pair[0], multiply(pair[1]))

    pair = vectors.subtract(vector, vector), vector
    return solve_linear(multiply_pair, pair, solve_pair, symmetric=True)[1]
