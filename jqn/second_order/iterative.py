"""Solving Hx = b for a large Hessian, which may be singular, with an estimate of the error.

This is CG with the preconditioner M⁻¹ = wK + βD⁻¹. K is the minimizer's own estimate of H⁻¹, and w
makes bᵀ(wK)b equal to bᵀD⁻¹b. K alone is not enough: after a warm start it lacks the scales of the
variables, and a residual in wrong scales looks small early. K can also be so large along a null
direction that CG breaks down before it has found a small real curvature. So the solve is repeated
without K if it fails, or breaks down at a large residual.

In float32, any breakdown can hide a real curvature: a product along the free shift of a softmax has
an error of eps, and uncentered data has a λ down to eps². So the repeat is in float64. Rounding has
left a part of b in the null space, which can hide such a direction too. Hz has no such part, so a
run on Hz, for a pseudorandom z, measures tr(DH⁺) first. `accuracy` has the notation.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import sharding, vectors
from jqn.numerics.conjugate_gradient import init_cg
from jqn.numerics.scalars import invert_norm, maximum, where
from jqn.numerics.vectors import Operator, Vector
from jqn.second_order.accuracy import ROUNDING_ULPS, AccuracyLimits, LinearSolution
from jqn.second_order.diagonal import estimate_diagonal
from jqn.second_order.monitored_cg import run_monitored_cg, weight_squares
from jqn.tracing.promotion import call_in_float64

# Three probes reduce the error in the logarithm of a scale to an eighth, and three are averaged.
_DIAGONAL_PROBE_COUNT = 6
# β: large enough to bound M⁻¹ from below, and small enough to keep the benefit of a good K.
_DIAGONAL_WEIGHT = 0.1
# A component of x along a direction of curvature λ leaves √λ times its size in the residual. For a
# λ near eps², rounding b can cancel that. The residual is reduced to this many eps, and the chance
# that such a direction stays hidden is of the same order.
_MIN_RESIDUAL_ULPS = 1e-4
# A direction of curvature λ holds about λ / √n of Hz. The residual is reduced to this fraction of
# that, for the least λ that is not null.
_PROBE_RESIDUAL_FRACTION = 0.1


class _System(NamedTuple):
    b: Vector  # of unit norm in D⁻¹, so that the square of a converged residual cannot underflow
    diagonal: Vector
    inverse_diagonal: Vector  # zero for a variable without an equation
    uncertainty: Array  # see `ErrorTerms.x_uncertainty`
    residual_tolerance: Array
    strict_tolerance: Array
    max_steps: Array | int
    limits: AccuracyLimits


class _Attempt(NamedTuple):
    x: Vector
    is_solved: Array
    inverse_trace: Array
    is_converged: Array
    is_complete: Array  # see `CgResult`


type _Outcome = tuple[Vector, Array, Array, Array]  # the first four fields of `_Attempt`


class _Progress(NamedTuple):
    """Of a loop over two runs, which compiles CG only once."""

    x: Vector
    is_solved: Array
    inverse_trace: Array  # the largest so far
    is_converged: Array
    is_first_run: Array
    is_pending: Array


def solve_iteratively(
    product: Operator,
    b: Vector,
    x_uncertainty: Vector,
    limits: AccuracyLimits,
    *,
    approximate_inverse: Operator,
    tolerance: Array,
    max_steps: Array | int,
    make_product: Callable[[], Operator] | None = None,
    is_strict: Array | bool = False,
) -> LinearSolution[Vector]:
    """x, and whether it is an accurate solution. `tolerance` is the relative error to reach.

    The residual may be as large as a change of `x_uncertainty` in the variables would explain.
    A variable whose row of H is zero has no equation, and its component of x is zero.
    `make_product()` builds a float32 `product` again from the loss, for the repeat in float64.
    `is_strict` reduces the residual beyond `tolerance`, as far as rounding allows. An error along a
    curvature λ leaves a residual of only λ times its size, and nothing else shows it if b has no
    component there.
    """
    dtype = vectors.get_arithmetic_dtype(*(block.dtype for block in b))
    diagonal = estimate_diagonal(product, b, _DIAGONAL_PROBE_COUNT)
    has_equation = tuple(block > 0 for block in diagonal)
    inverse_diagonal = vectors.apply_mask(has_equation, tuple(1 / block for block in diagonal))
    b = vectors.apply_mask(has_equation, b)

    model_b = approximate_inverse(b)
    model_norm, diagonal_norm, uncertainty = vectors.reduce(
        dtype,
        sums=[
            vectors.multiply(b, model_b),
            weight_squares(inverse_diagonal, b),
            weight_squares(diagonal, x_uncertainty),
        ],
    )
    b_scale, eps = invert_norm(lax.sqrt(diagonal_norm)), limits.precision.arithmetic_eps
    tolerance = tolerance.astype(dtype)
    system = _System(
        b=vectors.scale(b_scale, b),
        diagonal=diagonal,
        inverse_diagonal=inverse_diagonal,
        uncertainty=uncertainty * b_scale * b_scale,
        residual_tolerance=where(tolerance < eps, _MIN_RESIDUAL_ULPS * eps, tolerance),
        strict_tolerance=jnp.where(is_strict, _MIN_RESIDUAL_ULPS * eps, tolerance),
        max_steps=max_steps,
        limits=limits,
    )
    weight = diagonal_norm / model_norm
    has_model = (weight > 0) & (weight < np.inf)
    run_attempt = functools.partial(
        _run_attempt, system, product, approximate_inverse, vectors.scale(b_scale, model_b), weight
    )
    if make_product is None:
        x, is_solved, inverse_trace, is_converged = _solve_with_repeat(
            system, run_attempt, has_model
        )
    else:
        first = run_attempt(has_model)
        repeat = functools.partial(_repeat_solve, system, make_product)
        x, is_solved, inverse_trace, is_converged = vectors.run_if(
            ~(first.is_converged & first.is_solved),
            functools.partial(call_in_float64, repeat),
            (first.x, first.is_solved, first.inverse_trace, first.is_converged),
            first,
        )
    x = vectors.scale(1 / b_scale, x)
    return LinearSolution(x, is_solved, diagonal, inverse_trace, may_be_singular=~is_converged)


def _run_attempt(
    system: _System,
    product: Operator,
    approximate_inverse: Operator,
    model_b: Vector,
    weight: Array,
    use_model: Array,
) -> _Attempt:
    """One run of CG. `approximate_inverse` is K, `model_b` is Kb and `weight` is w."""

    def add_diagonal_term(r: Vector, model_r: Vector) -> Vector:
        def combine_blocks(inverse: Array, r: Array, model_r: Array) -> Array:
            model_term = jnp.where(
                use_model & (inverse > 0), vectors.scale_block(weight, model_r), 0
            )
            return model_term + _DIAGONAL_WEIGHT * inverse * r

        return vectors.map_blocks(combine_blocks, system.inverse_diagonal, r, model_r)

    result = run_monitored_cg(
        product,
        lambda r: add_diagonal_term(r, approximate_inverse(r)),
        init_cg(weight.dtype, lambda r: add_diagonal_term(r, model_b), system.b),
        diagonal=system.diagonal,
        uncertainty=system.uncertainty,
        limits=system.limits,
        residual_tolerance=system.residual_tolerance,
        strict_tolerance=system.strict_tolerance,
        max_steps=system.max_steps,
    )
    return _Attempt(
        x=result.x,
        is_solved=result.is_solved & system.limits.is_accurate(result.terms),
        inverse_trace=result.terms.inverse_trace,
        is_converged=result.is_converged,
        is_complete=result.is_complete,
    )


def _solve_with_repeat(
    system: _System, run_attempt: Callable[[Array], _Attempt], has_model: Array
) -> _Outcome:
    """An attempt with K and, if that is not conclusive, one without."""

    def run_next(old: _Progress) -> _Progress:
        use_model = old.is_first_run & has_model
        attempt = run_attempt(use_model)
        return old._replace(
            x=attempt.x,
            is_solved=attempt.is_solved,
            inverse_trace=maximum(old.inverse_trace, attempt.inverse_trace),
            is_converged=attempt.is_converged,
            is_pending=use_model & ~(attempt.is_solved & attempt.is_complete),
        )

    return _run_while_pending(system, run_next)


def _repeat_solve(
    system: _System, make_product: Callable[[], Operator], first: _Attempt
) -> _Outcome:
    """A run on Hz and, unless that confirms `first`, one on b."""
    product, limits, b = make_product(), system.limits, system.b
    precondition = functools.partial(vectors.multiply, system.inverse_diagonal)
    scale = tuple(map(lax.sqrt, system.inverse_diagonal))
    probe = product(vectors.multiply(scale, vectors.make_pseudorandom(b, 0)))
    probe_tolerance = _PROBE_RESIDUAL_FRACTION * limits.min_curvature / vectors.get_size(b) ** 0.5

    def run_next(old: _Progress) -> _Progress:
        is_probe = old.is_first_run
        result = run_monitored_cg(
            product,
            precondition,
            init_cg(system.uncertainty.dtype, precondition, vectors.select(is_probe, probe, b)),
            diagonal=system.diagonal,
            uncertainty=system.uncertainty,
            limits=limits,
            residual_tolerance=where(is_probe, probe_tolerance, system.residual_tolerance),
            strict_tolerance=system.strict_tolerance,
            max_steps=system.max_steps,
            smooths_iterates=True,
        )
        inverse_trace = maximum(old.inverse_trace, result.terms.inverse_trace)
        terms = result.terms._replace(inverse_trace=inverse_trace)
        # Every curvature then exceeds the error of a float32 product, so `first` has missed none.
        is_resolved = ROUNDING_ULPS * limits.precision.arithmetic_eps * inverse_trace < 1
        return old._replace(
            x=vectors.select(is_probe, first.x, result.x),
            is_solved=is_probe | (result.is_solved & limits.is_accurate(terms)),
            inverse_trace=inverse_trace,
            is_converged=where(is_probe, first.is_converged, result.is_converged),
            is_pending=is_probe & ~(is_resolved & first.is_solved & first.is_complete),
        )

    return _run_while_pending(system, run_next)


def _run_while_pending(system: _System, run_next: Callable[[_Progress], _Progress]) -> _Outcome:
    start = _Progress(
        x=system.b,
        is_solved=jnp.zeros((), bool),
        inverse_trace=jnp.zeros_like(system.uncertainty),
        is_converged=jnp.zeros((), bool),
        is_first_run=jnp.ones((), bool),
        is_pending=jnp.ones((), bool),
    )
    end = lax.while_loop(
        lambda progress: progress.is_pending,
        lambda old: run_next(old)._replace(is_first_run=jnp.zeros_like(old.is_first_run)),
        sharding.mark_varying(sharding.attach_mesh(start)),
    )
    return end.x, end.is_solved, end.inverse_trace, end.is_converged
