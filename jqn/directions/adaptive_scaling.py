"""The default H₀ of L-BFGS: a diagonal that also adapts to how each line search turned out."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jqn.directions.initial_hessian import (
    DiagonalScaling,
    DiagonalState,
    InitialHessian,
    SecantPair,
)
from jqn.line_search.step_info import StepInfo
from jqn.numerics import vectors
from jqn.numerics.scalars import clip, where
from jqn.numerics.vectors import Vector

_MAX_GAMMA_MULTIPLIER = 100
# Among many variables, differences in the diagonal up to this factor are mostly chance. Following
# them would lead out of the span of the gradients, which is small in a fit to few rows.
_DEAD_BAND_RATIO = 1.5
# Above this range of sizes a pair hardly changes a component, and the dead band costs a vector.
_DEAD_BAND_SIZES = range(17, 100_000)
# One line search is trusted to show that a step should have been this much longer or shorter.
_MAX_CORRECTION = 4
# The values of f refine the curvature only if they resolve it to this many times their noise.
_MIN_SIGNAL_TO_NOISE = 100


class AdaptiveState(NamedTuple):
    diagonal: DiagonalState
    gamma_multiplier: Array
    biggs_factor: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AdaptiveScaling(InitialHessian):
    """H₀ = multiplier · γD.

    γ suits the directions of large curvature, which the pairs already cover. So the multiplier
    grows while the model's steps fall short of the minimizer on their lines, and shrinks if they
    overshoot.

    Biggs's factor (1971): a secant gives the mean curvature over a step, and the values of f show
    how that differs from the curvature at its end.
    """

    def init(self, like: Vector, one: Array) -> AdaptiveState:
        diagonal = _make_diagonal_scaling(like).init(like, one)
        return AdaptiveState(diagonal=diagonal, gamma_multiplier=one, biggs_factor=one)

    def update_from_step(self, state: AdaptiveState, step: StepInfo) -> tuple[AdaptiveState, Array]:
        line, (t, _, slope), fraction = step.line, step.trial, step.model_step_fraction
        # A tiny step shows only rounding error, unless the model's step was too short.
        is_noise = step.is_below_precision & (fraction > 0) & (fraction <= 1)
        pair = SecantPair.from_step(step)
        pair = pair._replace(norm_ratio=where(is_noise, 0, pair.norm_ratio))
        scaling = _make_diagonal_scaling(pair.s)
        diagonal, sy = scaling.update(state.diagonal, pair, step.should_reset)
        slope_change = slope - line.slope
        is_valid = (sy > 0) & (slope_change > 0) & ~step.should_reset

        shortfall = _clip_correction(-fraction * line.slope / slope_change)
        multiplier = state.gamma_multiplier * lax.sqrt(lax.sqrt(shortfall))
        multiplier = where(
            is_valid & (fraction > 0),
            clip(multiplier, 1, _MAX_GAMMA_MULTIPLIER),
            where(step.should_reset, 1, state.gamma_multiplier),
        )

        # On a short step the curvature ratio is 1 but for rounding error.
        is_long = line.resolution < float(np.finfo(t.dtype).eps) ** (2 / 3) * t
        is_resolved = is_valid & is_long & (t * slope_change > _MIN_SIGNAL_TO_NOISE * line.noise)
        factor = where(is_resolved, 1 / _clip_correction(compute_curvature_ratio(step)), 1)
        return AdaptiveState(
            diagonal=diagonal, gamma_multiplier=multiplier, biggs_factor=factor
        ), sy

    def apply(self, state: AdaptiveState, vector: Vector) -> tuple[Array, Vector]:
        gamma, product = _make_diagonal_scaling(vector).apply(state.diagonal, vector)
        return state.gamma_multiplier * gamma, product

    def get_biggs_factor(self, state: AdaptiveState) -> Array:
        return state.biggs_factor


def compute_curvature_ratio(step: StepInfo) -> Array:
    """The curvature of the cubic through both ends, at the new one, over that of the secant."""
    initial_slope, (t, change, slope) = step.line.slope, step.trial
    return 1 + 3 * (initial_slope + slope - 2 * change / t) / (slope - initial_slope)


def _clip_correction(factor: Array) -> Array:
    return clip(factor, 1 / _MAX_CORRECTION, _MAX_CORRECTION)


def _make_diagonal_scaling(like: Vector) -> DiagonalScaling:
    return DiagonalScaling(_DEAD_BAND_RATIO if vectors.get_size(like) in _DEAD_BAND_SIZES else None)
