"""The inverse Hessian as a dense matrix, with one update for the self-scaled Broyden family.

    H⁺ = (H − Hy(Hy)ᵀ/yᵀHy + φ (yᵀHy) vvᵀ)/τ + ssᵀ/sᵀy        v = s/sᵀy − Hy/yᵀHy

φ = 1 is BFGS and φ = 0 is DFP (Nocedal and Wright, section 6.3), and τ is the self-scaling factor.
A step makes one product with the matrix, and updates it in place in one more pass.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.directions.conjugacy import NormalizedPair, conjugate_pair
from jqn.directions.initial_hessian import InitialHessian, SecantPair
from jqn.directions.protocol import DirectionMethod
from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.numerics import linalg, vectors
from jqn.numerics.scalars import maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Objective
from jqn.problem.point import Point

# DFP cannot grow a matrix that is this many times too small, so it is scaled up.
_DFP_RESCALE_RATIO = 100
# The first trial may predict this multiple of the last decrease (Nocedal and Wright, equation
# 3.60). A matrix that is too large is cheap to correct, but its step overshoots.
_MAX_DECREASE_GROWTH = 2.02

# From b = sᵀBs / sᵀy, h = yᵀHy / sᵀy and the number of variables, to φ and τ.
type BroydenParameterRule = Callable[[Array, Array, int], tuple[Array, Array]]


def choose_bfgs_parameters(b: Array, h: Array, size: int) -> tuple[Array, Array]:
    return lax.full_like(b, 1), minimum(1 / b, 1)


def choose_dfp_parameters(b: Array, h: Array, size: int) -> tuple[Array, Array]:
    return lax.full_like(b, 0), lax.full_like(b, 1)


def choose_al_baali_parameters(b: Array, h: Array, size: int) -> tuple[Array, Array]:
    """Al-Baali's rule (1998), with a = bh − 1 and φ = (1 − θ) / (1 + θa)."""
    a = b * h - 1
    # Where s is parallel to Hy, as always with one variable, all members agree and θ is 0 / 0.
    is_distinct = a > float(np.finfo(a.dtype).eps) ** 0.5
    rho_minus = minimum(h / ((1 + a) * (1 + lax.sqrt(a / (1 + a)))), 1)  # h(1 − c), stably
    rho_plus = minimum(1 / b, 1)
    theta_plus = minimum(1 / rho_minus, (1 - b) / b)
    theta = where(is_distinct, maximum((rho_minus - 1) / a, theta_plus), 0)
    sigma = where(is_distinct, maximum(rho_minus, 1 + theta_plus * a), 1)
    sigma_n = sigma ** (1 / min(1 - size, -1))
    tau = where(
        theta <= 0, minimum(rho_plus * sigma_n, sigma), rho_plus * minimum(sigma_n, 1 / theta)
    )
    return (1 - theta) / sigma, tau


class BroydenState(NamedTuple):
    """H = matrix_scale · matrix, where the scale keeps the matrix in range."""

    matrix: Array
    matrix_scale: Array
    preconditioned_gradient: Array  # the matrix times the gradient over its norm
    last_decrease: Array  # of f, by the slopes; zero if it is no guide to the next
    is_empty: Array  # the next pair starts from the initial matrix
    last_pair: NormalizedPair | None = None  # if pairs are made conjugate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class BroydenFamily(DirectionMethod):
    parameter_rule: BroydenParameterRule = dataclasses.field(metadata={"static": True})
    is_self_scaling: bool = dataclasses.field(metadata={"static": True})
    initial_hessian: InitialHessian  # makes the matrix from the first pair
    inflate_initial_matrix: bool = dataclasses.field(default=False, metadata={"static": True})
    conjugates_pairs: bool = dataclasses.field(default=False, metadata={"static": True})
    initial_matrix: Array | None = None  # takes the place of `initial_hessian`, until a reset

    @property
    def needs_strict_termination(self) -> bool:
        return self.parameter_rule is choose_dfp_parameters

    def init(self, point: Point) -> BroydenState:
        one = jnp.ones_like(point.value)
        ones = jnp.ones_like(vectors.flatten(point.grad, one.dtype))
        matrix = self.initial_matrix
        no_pair = NormalizedPair(s=(ones,), y=(ones,), rho=0 * one, norm_ratio=one)
        return BroydenState(
            matrix=linalg.make_diagonal_matrix(ones) if matrix is None else matrix * one,
            matrix_scale=one,
            preconditioned_gradient=ones,
            last_decrease=0 * one,
            is_empty=lax.full_like(one, matrix is None, bool),
            last_pair=no_pair if self.conjugates_pairs else None,
        )

    def compute_direction(
        self, state: BroydenState, point: Point, objective: Objective | None
    ) -> tuple[BroydenState, SearchDirection]:
        vector = vectors.unflatten(-state.preconditioned_gradient, point.grad)
        return state, SearchDirection(
            vector=vectors.select(state.is_empty, point.normalized_negative_gradient, vector),
            step_size=state.matrix_scale * point.grad_norm,
            is_steepest_descent=state.is_empty,
            max_decrease=_MAX_DECREASE_GROWTH * state.last_decrease,
        )

    def apply_inverse_hessian(self, state: BroydenState, vector: Vector) -> tuple[Array, Vector]:
        return state.matrix_scale, vectors.unflatten(_multiply_matrix(state, vector), vector)

    def warm_start(self, previous_state: BroydenState, point: Point) -> BroydenState:
        product = _multiply_matrix(previous_state, point.normalized_negative_gradient)
        zero = jnp.zeros_like(previous_state.last_decrease)
        last = previous_state.last_pair  # of another loss, so no pair is made conjugate to it
        return previous_state._replace(
            preconditioned_gradient=-product,
            last_decrease=zero,
            last_pair=last and last._replace(rho=zero),
        )

    def update(self, state: BroydenState, step: StepInfo) -> BroydenState:
        """In the units used here, the new matrix maps the normalized y to the normalized s."""
        pair, dtype, is_first = SecantPair.from_step(step), state.matrix_scale.dtype, state.is_empty
        s, y = pair.s_scale * vectors.flatten(pair.s, dtype), vectors.flatten(pair.y, dtype)
        g = -vectors.flatten(step.current.normalized_negative_gradient, dtype)
        matrix_g = _multiply_matrix(state, (g,))
        matrix_y = step.compute_product_with_y(
            state.preconditioned_gradient, matrix_g, lambda y: _multiply_matrix(state, y)
        )
        diagonal = vectors.compute_if(
            is_first, lambda: self._make_initial_diagonal(pair), abs(s) + 1
        )
        rescale = state.matrix_scale / pair.norm_ratio
        hy = where(is_first, diagonal * y, rescale * matrix_y)
        hg = where(is_first, diagonal * g, rescale * matrix_g)
        sums = s * y, abs(s * y), y * hy, s * s / diagonal
        sy, sy_scale, y_hy, s_b0s = vectors.reduce(dtype, [(terms,) for terms in sums])
        sy = pair._replace(s_scale=lax.full_like(sy, 1)).admit(sy, sy_scale)
        s_bs = -step.model_step_fraction * step.line.slope * step.y_scale * pair.s_scale
        phi, inverse_tau = self._choose_parameters(where(is_first, s_b0s, s_bs), sy, y_hy, state)
        new = NormalizedPair(s=(s,), y=(y,), rho=1 / sy, norm_ratio=pair.norm_ratio)
        if state.last_pair is not None:
            new, _, y_weight = conjugate_pair(new, state.last_pair)
            # Subtracting the last s from Hy would amplify its rounding error at every step.
            hy = where(is_first, hy, rescale * _multiply_matrix(state, new.y))
            # Scaling would undo the secant equations that conjugate pairs preserve.
            inverse_tau = where(y_weight != 0, 1, inverse_tau)
        (s,), (y,), rho, _ = new
        y_hy, sg, hyg = vectors.reduce(dtype, [(y * hy,), (s * g,), (hy * g,)])

        # Expanded, H⁺ = H/τ + suᵀ + usᵀ + c Hy(Hy)ᵀ, where u = as + b Hy.
        b = -inverse_tau * phi * rho
        a, c = 0.5 * rho * (1 - b * y_hy), inverse_tau * (phi - 1) / y_hy
        is_valid = (sy > 0) & (y_hy > 0) & lax.is_finite(a + c + rescale)
        is_valid &= ~step.should_reset & (is_first | ~step.is_below_precision)
        # The barriers keep XLA from repeating this logic in each vector and matrix element.
        is_valid, a, b, c, inverse_tau = lax.optimization_barrier((is_valid, a, b, c, inverse_tau))
        u = a * s + b * hy
        new_hg = inverse_tau * hg + (a * sg + b * hyg) * s + sg * u + (c * hyg) * hy
        factor = where(is_valid, inverse_tau * where(is_first, 0, rescale), 1)
        diagonal = where(is_valid & is_first, inverse_tau * diagonal, 0)
        factor, diagonal, s, u, hy, c = lax.optimization_barrier(
            (factor, diagonal, *(where(is_valid, term, 0) for term in (s, u, hy, c)))
        )
        matrix = where(factor > 0, factor * state.matrix, linalg.make_diagonal_matrix(diagonal))
        matrix += s[:, None] * u[None] + u[:, None] * s[None]
        if self.parameter_rule is not choose_bfgs_parameters:
            matrix += c * (hy[:, None] * hy[None])

        decrease = -0.5 * step.step_size * (step.line.slope + minimum(step.trial.slope, 0))
        # A valid pair with yᵀHy ≤ 0 shows that rounding error has made the matrix indefinite.
        is_corrupt = (sy > 0) & ~step.is_below_precision
        return BroydenState(
            matrix=matrix,
            matrix_scale=where(is_valid, pair.norm_ratio, state.matrix_scale),
            preconditioned_gradient=where(is_valid, new_hg, matrix_g),
            last_decrease=where(step.line.is_proposed | is_first, decrease, 0),
            is_empty=step.should_reset | (~is_valid & (is_first | is_corrupt)),
            last_pair=state.last_pair and jax.tree.map(lambda a: where(is_valid, a, 0), new),
        )

    def _make_initial_diagonal(self, pair: SecantPair) -> Array:
        one, scaling = lax.full_like(pair.norm_ratio, 1), self.initial_hessian
        state, _ = scaling.update(scaling.init(pair.y, one), pair, one < 0)
        gamma, diagonal = scaling.get_diagonal(state, pair.y, self.inflate_initial_matrix)
        return diagonal * (gamma / pair.norm_ratio)

    def _choose_parameters(
        self, s_bs: Array, sy: Array, y_hy: Array, state: BroydenState
    ) -> tuple[Array, Array]:
        """φ and 1/τ."""
        # Off the model's own line Bs is unknown. These values leave plain BFGS, or DFP.
        b, h = where(s_bs > 0, s_bs / sy, 1), where(s_bs > 0, y_hy / sy, 1)
        phi, tau = self.parameter_rule(b, h, len(state.matrix))
        inverse_tau = 1 / tau if self.is_self_scaling else lax.full_like(tau, 1)
        if self.parameter_rule is choose_dfp_parameters and self.inflate_initial_matrix:
            # A matrix from another loss can be that small.
            inverse_tau = where((h < 1 / _DFP_RESCALE_RATIO) & ~state.is_empty, 1 / h, inverse_tau)
        return phi, inverse_tau


def _multiply_matrix(state: BroydenState, vector: Vector) -> Array:
    return linalg.matvec(state.matrix, vectors.flatten(vector, state.matrix.dtype))
