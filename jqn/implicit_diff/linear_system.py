"""The linear system of an implicit derivative: H dx = b over the free components."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.implicit_diff.active_set import ActiveSet
from jqn.implicit_diff.local_model import AutodiffModel, LocalModel
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.state import MinimizerState
from jqn.numerics import linalg, vectors
from jqn.numerics.scalars import invert_norm, where
from jqn.numerics.vectors import Operator, Vector
from jqn.second_order.accuracy import ROUNDING_ULPS, AccuracyLimits, LinearSolution
from jqn.second_order.direct import solve_directly
from jqn.second_order.iterative import solve_iteratively
from jqn.second_order.products import map_rows
from jqn.tracing.promotion import call_in_float64, is_float64_available

# Up to this many variables, n products in one batch cost about as much as CG, and show any saddle.
_MAX_DENSE_SIZE = 64
# Up to this many times the final gradient, b may be the gradient of the loss itself.
_GRADIENT_NOISE_FACTOR = 64
# The error of x limits that of its derivative, which is seldom less than this many times as large.
_ERROR_AMPLIFICATION = 10
# The relative error that CG reaches: a tenth of that of x under the default rule, and at worst.
MIN_TOLERANCE, _MAX_TOLERANCE = 1e-9, 1e-6
# CG may take this many steps, and this many more for each step that the minimization took.
_BASE_MAX_STEPS, _MAX_STEPS_FACTOR = 20_000, 4


class SymmetricProduct(NamedTuple):
    """A positive semidefinite matrix. See `solve_iteratively` for the operators."""

    multiply: Operator
    make_product: Callable[[], Operator] | None = None
    approximate_inverse: Operator = lambda vector: vector
    may_be_sharded: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class HessianSystem:
    minimizer: Minimizer
    state: MinimizerState
    active_set: ActiveSet
    x: Vector  # at which `hessian_product` is taken
    hessian_product: Operator
    limits: AccuracyLimits
    # Builds `hessian_product` again from the loss, so that it can be evaluated in float64.
    make_hessian_product: Callable[[Vector], Operator] | None = None
    uses_model: Array | bool = True  # the minimizer's estimate of H⁻¹ preconditions CG

    def multiply(self, vector: Vector) -> Vector:
        """The product with H, whose rows and columns are zero for the active components."""
        return self.active_set.zero_active(
            self.hessian_product(self.active_set.zero_active(vector))
        )

    def make_product(self, x: Vector) -> Operator:
        """`multiply` at `x`, with the linearization of the loss as part of the current trace."""
        assert self.make_hessian_product is not None
        return dataclasses.replace(self, hessian_product=self.make_hessian_product(x)).multiply

    def solve(self, b: Vector, is_strict: Array) -> LinearSolution[Vector]:
        """H⁺b, which is NaN if b is not finite. For `is_strict`, see `solve_iteratively`."""
        objective, point = self.minimizer.objective, self.state.point
        product = SymmetricProduct(
            multiply=self.multiply,
            make_product=functools.partial(self.make_product, self.x)
            if self._can_promote
            else None,
            approximate_inverse=self._apply_inverse_hessian,
            may_be_sharded=objective.layout.may_be_sharded,
        )

        def solve_normalized(unit: Vector, norm: Array) -> LinearSolution[Vector]:
            # For the loss at the solution, b is the gradient, which is all rounding error.
            is_noise = norm <= _GRADIENT_NOISE_FACTOR * point.grad_norm
            rounding = where(is_noise, self._estimate_rounding_error(norm), 0)
            x_uncertainty = vectors.scale(rounding, vectors.cast(point.x, like=b))
            return self._solve_symmetric(
                product,
                unit,
                x_uncertainty,
                is_strict,
                tolerance=self._compute_tolerance(),
                extra_steps=_MAX_STEPS_FACTOR * self.state.termination.total_step_count,
            )

        return solve_with_unit_norm(solve_normalized, b, objective.dtype)

    def call_in_float64[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        """`function(*args)`, which is promoted unless the variables are float64 already."""
        if self.limits.precision.max_eps <= np.finfo(np.float64).eps:
            return function(*args)
        return call_in_float64(function, *args)

    @property
    def can_refine(self) -> bool:
        """Whether residuals from autodiff can correct x and the solution."""
        precision = self.limits.precision
        is_half_precision = precision.max_eps > precision.arithmetic_eps
        return not is_half_precision and self.make_hessian_product is not None

    @property
    def has_float64_products(self) -> Array:
        """Whether `solve` promotes float32 products where it meets a null direction."""
        jaxpr = self.minimizer.objective.function.program.jaxpr
        return is_float64_available(jaxpr) if self._can_promote else jnp.array(False)

    def _solve_symmetric(
        self,
        product: SymmetricProduct,
        b: Vector,
        x_uncertainty: Vector,
        is_strict: Array,
        *,
        tolerance: Array,
        extra_steps: Array | int = 0,
    ) -> LinearSolution[Vector]:
        """By elimination or by CG, to which the last three arguments apply."""
        if vectors.get_size(b) <= _MAX_DENSE_SIZE and not product.may_be_sharded:
            solution = self._solve_directly(product, b, x_uncertainty)
        else:
            solution = solve_iteratively(
                product.multiply,
                b,
                x_uncertainty,
                self.limits,
                approximate_inverse=product.approximate_inverse,
                tolerance=tolerance,
                is_strict=is_strict & (tolerance <= MIN_TOLERANCE),
                max_steps=_BASE_MAX_STEPS + extra_steps,
                make_product=product.make_product,
            )
        is_resolved = self.limits.can_separate_null_space(solution.inverse_norm)
        is_resolved |= self.has_float64_products
        return solution._replace(
            is_solved=solution.is_solved & (is_resolved | ~solution.may_be_singular)
        )

    def _solve_directly(
        self, product: SymmetricProduct, b: Vector, x_uncertainty: Vector
    ) -> LinearSolution[Vector]:
        dtype, work = self.minimizer.objective.dtype, self.minimizer.objective.work

        def multiply_rows(multiply: Operator, rows: Array) -> Array:
            def multiply_row(row: Array) -> Array:
                return vectors.flatten(multiply(vectors.unflatten(row, b)), dtype)

            return map_rows(multiply_row, rows, work)

        flat_b, hessian = vectors.flatten(b, dtype), None
        multiply: Callable[[Array], Array] = functools.partial(multiply_rows, product.multiply)
        if (make_product := product.make_product) is not None:
            hessian = multiply(linalg.make_diagonal_matrix(jnp.ones_like(flat_b)))
            multiply = functools.partial(
                call_in_float64, lambda rows: multiply_rows(make_product(), rows)
            )
        solution = solve_directly(
            multiply, flat_b, vectors.flatten(x_uncertainty, dtype), self.limits, hessian
        )
        x, diagonal = (vectors.unflatten(flat, b) for flat in (solution.x, solution.diagonal))
        return LinearSolution(
            x, solution.is_solved, diagonal, solution.inverse_norm, solution.may_be_singular
        )

    def _apply_inverse_hessian(self, vector: Vector) -> Vector:
        method, work = self.minimizer.method, self.minimizer.objective.work
        product = method.precondition(self.state.method_state, vector, work)[1]
        return tuple(jnp.where(self.uses_model, block, 0) for block in product)

    def _estimate_rounding_error(self, norm: Array) -> Array:
        """That of a number of order one, relative to `norm`."""
        return ROUNDING_ULPS * self.limits.precision.arithmetic_eps * invert_norm(norm)

    @property
    def _can_promote(self) -> bool:
        is_float32 = self.minimizer.objective.dtype == np.float32
        return is_float32 and self.make_hessian_product is not None

    def _compute_tolerance(self) -> Array:
        """A user's tolerance leaves an error in x, so more digits here would be wasted.

        On a quadratic, f − f* is ½‖x − x*‖² in the norm of H. So the relative error of x is the
        root of the decrease that remains over the decrease so far.
        """
        point, setup = self.state.point, self.state.setup
        if self.minimizer.tolerances.is_empty:
            return lax.full_like(point.value, MIN_TOLERANCE)
        total_decrease = self.state.termination.initial_value - point.value
        error = lax.sqrt(setup.model_step_size * abs(setup.slope) / total_decrease)
        return jnp.fmin(jnp.fmax(_ERROR_AMPLIFICATION * error, MIN_TOLERANCE), _MAX_TOLERANCE)


def solve_with_unit_norm(
    solve: Callable[[Vector, Array], LinearSolution[Vector]], b: Vector, dtype: np.dtype
) -> LinearSolution[Vector]:
    """`solve(b / ‖b‖, ‖b‖)`, scaled back. A zero b is solved whatever the matrix is."""
    total, norm = vectors.reduce(dtype, sums=[vectors.map_blocks(lax.abs, b)], max_norms=[b])
    solution = solve(vectors.scale(invert_norm(norm), b), norm)
    x = vectors.scale(where(lax.is_finite(total), norm, np.nan), solution.x)
    return solution._replace(
        x=tuple(jnp.where(total == 0, 0, block) for block in x),
        is_solved=solution.is_solved | (total == 0),
    )


def make_system(
    minimizer: Minimizer, state: MinimizerState, model: LocalModel, x: Vector
) -> HessianSystem:
    """With the Hessian of `model` at `x`, and the active set of `state`."""
    return get_system_type(minimizer)(
        minimizer=minimizer,
        state=state,
        active_set=ActiveSet.from_point(minimizer.constraints, state.point),
        x=x,
        hessian_product=model.make_hessian_product(x),
        limits=AccuracyLimits(minimizer.objective.precision, model.matrix_error),
        make_hessian_product=model.make_hessian_product
        if isinstance(model, AutodiffModel)
        else None,
    )


@functools.singledispatch
def get_system_type(minimizer: Minimizer) -> type[HessianSystem]:
    """A subclass of `Minimizer` whose Hessian is indefinite registers its own system."""
    return HessianSystem
