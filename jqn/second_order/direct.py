"""Solving Hx = b for a small Hessian, which may be singular, with an estimate of the error.

Each pass measures M = BHBᵀ in the current basis B, and `dense.eliminate` updates B so that M is the
identity on the rows with positive curvature. Then x = Bᵀc with c = Bb over those rows. The next
pass measures the residual E = M − I, and ‖Ec‖ is the error of x in the norm of H. This is iterative
refinement (Higham, Accuracy and Stability of Numerical Algorithms, chapter 12), applied to B.

A row whose curvature a new measurement does not reproduce is null. The products along a null
direction need not be accurate: along the free shift of a softmax, their terms cancel to an error of
eps, which exceeds a real curvature of uncentered data. Elimination leaves an arbitrary multiple of
such a direction in each row. So each later pass measures twice, and chooses the multiples that
minimize the difference. That leaves too much noise in float32, so a caller should compute the
products of the later passes in float64. `accuracy` has the notation.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import linalg, sharding, vectors
from jqn.numerics.scalars import maximum, minimum, where
from jqn.second_order import accuracy, dense
from jqn.second_order.accuracy import AccuracyLimits, ErrorTerms, LinearSolution

# Two passes resolve λ down to eps², one corrects a pivot at the noise level, and one measures E.
_MAX_PASS_COUNT = 4
# Each measurement scales its rows by this factor, so that its products are rounded differently.
_ROW_SCALE_RATIO = 0.9
# A curvature whose two measurements differ by more than this fraction is rounding error.
_MAX_CURVATURE_DEVIATION = 0.1
# A residual up to this fraction of the allowed error needs no further pass.
_CONVERGED_ERROR_FRACTION = 0.25


class _RefinementState(NamedTuple):
    basis: Array  # B
    null_curvature: Array  # Σ|Mᵢⱼ| over the rows that are not positive, at unit length in D
    residual: Array  # E, for the previous basis
    is_positive: Array
    diagonal: Array  # D, or zero for a variable whose row of H is zero
    pass_count: Array
    is_converged: Array


def solve_directly(
    multiply_rows: Callable[[Array], Array],
    b: Array,
    x_uncertainty: Array,
    limits: AccuracyLimits,
    hessian: Array | None = None,
) -> LinearSolution[Array]:
    """x, and whether it is an accurate solution at a minimum. `multiply_rows(B)` is BH.

    The residual may be as large as a change of `x_uncertainty` in the variables would explain.
    A variable whose row of H is zero has no equation, and its component of x is zero.
    `hessian` replaces the products of the first pass, the only one if H is well-conditioned.
    """
    axes = sharding.get_varying_axes(b)
    state = _refine_basis(multiply_rows, hessian, b.dtype, len(b), limits, axes)
    basis, is_positive, diagonal = state.basis, state.is_positive, state.diagonal
    b = where(diagonal == 0, 0, b)
    projections = (basis * b[None]).sum(1)
    coefficients = where(is_positive, projections, 0)
    squared_lengths = _compute_squared_lengths(basis, diagonal)

    null_weights = where(is_positive | (diagonal == 0), 0, lax.rsqrt(squared_lengths))
    roots = lax.sqrt(diagonal)
    allowed = limits.null_space_tolerance * abs(b) / where(roots > 0, roots, 1)
    excess = null_weights * abs(projections) - allowed - abs(x_uncertainty) * roots
    terms = ErrorTerms(
        energy=(coefficients**2).sum(),
        product_error=((state.residual * coefficients[None]).sum(1) ** 2).sum(),
        x_uncertainty=(diagonal * x_uncertainty**2).sum(),
        inverse_trace=where(is_positive, squared_lengths, 0).sum(),
    )
    is_minimum = state.null_curvature <= accuracy.MAX_NEGATIVE_CURVATURE
    is_solved = is_minimum & (excess.sum() <= 0) & limits.is_accurate(terms)
    x = (coefficients[:, None] * basis).sum(0)
    inverse_norm = where(is_positive, squared_lengths, 0).max()
    is_singular = (~is_positive & (diagonal > 0)).any()
    return LinearSolution(x, is_solved, diagonal, inverse_norm, is_singular)


def _refine_basis(
    multiply_rows: Callable[[Array], Array],
    hessian: Array | None,
    dtype: np.dtype,
    size: int,
    limits: AccuracyLimits,
    varying_axes: frozenset[str],
) -> _RefinementState:
    eps = limits.precision.arithmetic_eps
    identity = linalg.make_diagonal_matrix(jnp.ones(size, dtype))
    minimize_row_noise = functools.partial(_minimize_row_noise, eps=eps)

    def run_pass(old: _RefinementState) -> _RefinementState:
        is_first, is_last = old.pass_count == 0, old.pass_count == _MAX_PASS_COUNT - 1
        products, errors = _measure_products(multiply_rows, hessian, old.basis, old.pass_count)
        measured = linalg.compute_inner_products(old.basis, products)
        deviation = linalg.compute_inner_products(old.basis, errors)
        diagonal = where(is_first, _get_positive_diagonal(measured), old.diagonal)
        # Noise can repeat itself by chance, so the larger of the two residuals counts.
        residual, other = measured - identity, measured + deviation - identity
        residual = where(abs(other) > abs(residual), other, residual)

        # Rows of unit length in D make the pivots decrease in λ, so noise is eliminated last.
        scale = _invert_lengths(old.basis, diagonal)
        scaled, deviation = (scale[:, None] * m * scale[None] for m in (measured, deviation))
        curvatures = abs(linalg.get_diagonal(scaled))
        is_weak = curvatures < eps**0.5
        noise = _estimate_curvature_noise(scaled, deviation / eps, is_weak, eps)
        min_pivots = limits.min_curvature + maximum(
            accuracy.ROUNDING_ULPS * eps * curvatures, accuracy.MIN_SIGNAL_TO_NOISE * noise
        )
        is_reproduced = abs(linalg.get_diagonal(residual)) < _MAX_CURVATURE_DEVIATION
        schur_complement, basis, is_positive = dense.eliminate(
            0.5 * (scaled + scaled.T),
            scale[:, None] * old.basis,
            where(is_last & ~(old.is_positive & is_reproduced), np.inf, min_pivots),
        )
        is_kept = old.is_positive & is_positive
        residual = where(is_kept[:, None] & is_kept[None], residual, 0)
        weights = _invert_lengths(basis, diagonal)

        # The first pass has no residual. Its error is tr(DH⁻¹) times that of the elements of H.
        element_error = maximum(noise.max(), limits.precision.max_eps)
        first_error = element_error * _compute_squared_lengths(basis, diagonal).sum()
        is_confirmed = (is_positive == old.is_positive) & (
            (residual**2).sum(1) < (_CONVERGED_ERROR_FRACTION * limits.max_error) ** 2
        )
        # The second pass separates noise from curvature, so only the third can confirm a rank.
        is_converged = where(is_first, first_error < eps**0.5, is_confirmed.all())
        is_converged &= (is_positive | (diagonal == 0)).all() | (old.pass_count > 1)
        is_converged |= is_last

        # A negative curvature beyond the noise is no null direction.
        is_null = ~is_positive & (
            linalg.get_diagonal(schur_complement) > -accuracy.ROUNDING_ULPS * min_pivots
        )
        is_null &= ~is_first & ~is_converged
        errors = where(is_weak, scale / eps, 0)[:, None] * errors
        operands = basis, errors, diagonal, is_weak, is_null
        return _RefinementState(
            basis=vectors.run_if(is_null.any(), minimize_row_noise, basis, *operands),
            null_curvature=(weights[:, None] * abs(schur_complement) * weights[None]).sum(),
            residual=residual,
            is_positive=is_positive,
            diagonal=diagonal,
            pass_count=old.pass_count + 1,
            is_converged=is_converged,
        )

    start = _RefinementState(
        basis=identity,
        null_curvature=jnp.zeros((), dtype),
        residual=0 * identity,
        is_positive=jnp.zeros(size, bool),
        diagonal=jnp.zeros(size, dtype),
        pass_count=jnp.zeros((), np.int32),
        is_converged=jnp.zeros((), bool),
    )
    start = sharding.mark_varying(sharding.attach_mesh(start), varying_axes)
    return lax.while_loop(lambda state: ~state.is_converged, run_pass, start)


def _measure_products(
    multiply_rows: Callable[[Array], Array], hessian: Array | None, basis: Array, pass_index: Array
) -> tuple[Array, Array]:
    """BH, and how another measurement differs from it. The first pass has only one."""

    def measure_again(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        scale = _ROW_SCALE_RATIO ** (index + 1).astype(basis.dtype)
        products = multiply_rows(scale * basis) / scale
        return products, where(index > 0, carry[0] - products, 0)

    count = where(pass_index > 0, 0 * pass_index + 2, int(hessian is None))
    start = sharding.mark_varying((basis if hessian is None else hessian, 0 * basis))
    return lax.fori_loop(0 * pass_index, count, measure_again, start)


def _estimate_curvature_noise(matrix: Array, deviation: Array, is_weak: Array, eps: float) -> Array:
    """The error of each diagonal element, from its row's asymmetry and `deviation`, in eps.

    The error of Mᵢⱼ grows like √max(λᵢ, λⱼ), and like the larger noise of the two rows. So that of
    a stiffer or noisier row j is scaled down to row i.
    """

    def compute_ratios(levels: Array) -> Array:
        return where(levels[None] > levels[:, None], levels[:, None] / levels[None], 1)

    ratios = minimum(
        compute_ratios(abs(linalg.get_diagonal(matrix))),
        compute_ratios(jnp.where(is_weak[None], deviation**2, 0).sum(1)),
    )
    return (maximum(abs(matrix - matrix.T), eps * abs(deviation)) * lax.sqrt(ratios)).max(1)


def _minimize_row_noise(
    basis: Array, errors: Array, diagonal: Array, is_weak: Array, is_null: Array, eps: float
) -> Array:
    """B, with the multiples of its null rows that minimize ‖`errors` b‖² + eps bᵀDb in each row b.

    This is Gram–Schmidt in that norm, noisiest row first. It leaves BHBᵀ unchanged. `errors` are
    those of products, in eps. The second term keeps a row short where they are all negligible.
    """
    noise = jnp.where(is_weak[:, None], linalg.compute_inner_products(basis, errors), 0)
    gram = linalg.compute_inner_products(noise, noise)
    gram += eps * linalg.compute_inner_products(basis, basis * diagonal[None])
    min_pivots = where(is_null, accuracy.ROUNDING_ULPS * eps * linalg.get_diagonal(gram), np.inf)
    return dense.eliminate(gram, basis, min_pivots)[1]


def _get_positive_diagonal(matrix: Array) -> Array:
    """The diagonal, with the largest element of a nonzero row in the place of a zero."""
    diagonal = abs(linalg.get_diagonal(matrix))
    return where(diagonal == 0, abs(matrix).max(1), diagonal)


def _compute_squared_lengths(basis: Array, diagonal: Array) -> Array:
    return (basis * basis * diagonal[None]).sum(1)


def _invert_lengths(basis: Array, diagonal: Array) -> Array:
    squared_lengths = _compute_squared_lengths(basis, diagonal)
    return where(squared_lengths > 0, lax.rsqrt(squared_lengths), 1)
