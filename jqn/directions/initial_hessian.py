"""The initial inverse Hessian H₀ of a quasi-Newton method."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jqn.line_search.step_info import StepInfo
from jqn.numerics import vectors
from jqn.numerics.precision import get_eps
from jqn.numerics.scalars import clip, invert_norm, maximum, where
from jqn.numerics.vectors import Vector
from jqn.problem.objective import Preconditioner

# An inflated H₀ is larger by eps to this power, which is as much as the matrix's precision allows.
_INFLATION_EXPONENT = -0.375
# The diagonal stays within the dtype's range to this power, so that products of two are in range.
_DIAGONAL_RANGE_EXPONENT = 0.4


class SecantPair(NamedTuple):
    """The step and the change of the gradient, each divided by about its norm.

    The normalized step is `s_scale * s`. Whoever uses it forms that product, which saves a pass.
    """

    s: Vector
    y: Vector
    s_scale: Array
    norm_ratio: Array  # the divisor of s over the divisor of y; zero if there is no pair

    @classmethod
    def from_step(cls, step: StepInfo) -> SecantPair:
        return cls(
            s=step.direction,
            y=step.y,
            s_scale=invert_norm(step.direction_norm),
            norm_ratio=step.step_size * step.direction_norm * step.y_scale,
        )

    def admit(self, sy: Array, rounding_scale: Array) -> Array:
        """The normalized sᵀy, or zero to skip a pair that rounding could have made positive."""
        is_valid = (rounding_scale > 0) & (self.norm_ratio > 0) & (self.norm_ratio < np.inf)
        return where((sy > get_eps(self.s) * rounding_scale) & is_valid, self.s_scale * sy, 0)


class InitialHessian:
    """A matrix H₀ that is updated from the secant pairs."""

    def init(self, like: Vector, one: Array) -> Any:
        raise NotImplementedError

    def update(self, state: Any, pair: SecantPair, should_reset: Array) -> tuple[Any, Array]:
        """The new state, and the normalized sᵀy: zero for a pair that is skipped."""
        raise NotImplementedError

    def apply(self, state: Any, vector: Vector) -> tuple[Array, Vector]:
        """H₀v, as a factor and a vector."""
        raise NotImplementedError

    def update_from_step(self, state: Any, step: StepInfo) -> tuple[Any, Array]:
        return self.update(state, SecantPair.from_step(step), step.should_reset)

    def get_biggs_factor(self, state: Any) -> Array | None:
        """A factor on the newest s, for the next direction alone."""
        return None

    def get_diagonal(self, state: Any, like: Vector, inflate: bool = False) -> tuple[Array, Array]:
        """An H₀ without a preconditioner, as a factor and a flat diagonal.

        A first pair shows mostly the direction of largest curvature, and a dense matrix that starts
        too small takes many steps to grow. So it can be inflated.
        """
        gamma, diagonal = self.apply(state, vectors.full_like(like, 1))
        factor = get_eps(like) ** _INFLATION_EXPONENT if inflate else 1
        return factor * gamma, vectors.flatten(diagonal, gamma.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScalarScaling(InitialHessian):
    """H₀ = γM⁻¹, with γ = sᵀy / yᵀM⁻¹y if `is_rescaled`, or else 1. M is I by default.

    Nocedal and Wright, equation 7.20.
    """

    preconditioner: Preconditioner | None = None
    is_rescaled: bool = dataclasses.field(default=True, metadata={"static": True})

    def init(self, like: Vector, one: Array) -> Array:
        return one

    def update(self, gamma: Array, pair: SecantPair, should_reset: Array) -> tuple[Array, Array]:
        s, y = pair.s, pair.y
        factors = [(s, y), (s, s), (y, y), (y, self.apply(gamma, y)[1])]
        sy, ss, yy, y_my = vectors.reduce(gamma.dtype, [vectors.multiply(*f) for f in factors])
        sy = pair.admit(sy, lax.sqrt(ss) * lax.sqrt(yy))
        return where((sy > 0) & self.is_rescaled, pair.norm_ratio * (sy / y_my), gamma), sy

    def apply(self, gamma: Array, vector: Vector) -> tuple[Array, Vector]:
        return gamma, vector if self.preconditioner is None else self.preconditioner(vector)


class DiagonalState(NamedTuple):
    gamma: Array
    hessian_diagonal: Vector  # of D⁻¹
    isotropic_scale: Array  # what the diagonal would be if no pair had told the components apart


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class DiagonalScaling(InitialHessian):
    """H₀ = γD, with the diagonal D of Gilbert and Lemaréchal (1989), and γ = sᵀy / yᵀDy.

        1/Dᵢ ← (yᵀDy / sᵀy) (1/Dᵢ) (1 − sᵢ² / (Dᵢ sᵀD⁻¹s)) + yᵢ² / sᵀy

    That is the diagonal of the BFGS update of D⁻¹, so it follows the scale of each variable.
    Components within `dead_band_ratio` of the isotropic scale count as equal to it, and the rest
    as that much nearer.
    """

    dead_band_ratio: float | None = None

    def init(self, like: Vector, one: Array) -> DiagonalState:
        ones = vectors.full_like(like, 1)
        return DiagonalState(gamma=one, hessian_diagonal=ones, isotropic_scale=one)

    def update(
        self, state: DiagonalState, pair: SecantPair, should_reset: Array
    ) -> tuple[DiagonalState, Array]:
        s, y, diagonal = pair.s, pair.y, state.hessian_diagonal
        factors = [
            (s, y),
            (s, vectors.multiply(s, diagonal)),
            (y, vectors.map_blocks(lax.div, y, diagonal)),
        ]
        sy, s_bs, y_dy = vectors.reduce(state.gamma.dtype, [vectors.multiply(*f) for f in factors])
        sy = pair.admit(sy, lax.sqrt(s_bs) * lax.sqrt(y_dy))

        def commit(old: Array, new: Array) -> Array:
            limit = float(np.finfo(old.dtype).max) ** _DIAGONAL_RANGE_EXPONENT
            return where(should_reset, 1, where(sy > 0, clip(new, 1 / limit, limit), old))

        def update_block(old: Array, s: Array, y: Array) -> Array:
            eps = float(np.finfo(old.dtype).eps)
            kept = old * maximum(1 - vectors.scale_block(1 / s_bs, s) * old * s, eps)
            added = vectors.scale_block(1 / sy, y * y)
            return commit(old, vectors.scale_block(y_dy / sy, kept) + added)

        diagonal = vectors.materialize(vectors.map_blocks(update_block, diagonal, s, y))
        new = state._replace(hessian_diagonal=diagonal)
        if self.dead_band_ratio is not None:
            scale = state.isotropic_scale
            new = new._replace(isotropic_scale=commit(scale, scale * (y_dy / sy)))
        new_y_dy = vectors.dot(sy.dtype, y, self.apply(new, y)[1])
        return new._replace(gamma=where(sy > 0, pair.norm_ratio * (sy / new_y_dy), state.gamma)), sy

    def apply(self, state: DiagonalState, vector: Vector) -> tuple[Array, Vector]:
        diagonal, ratio = state.hessian_diagonal, self.dead_band_ratio
        if ratio is not None:
            relative = vectors.scale(1 / state.isotropic_scale, diagonal)
            vector = vectors.multiply(vector, tuple(clip(r, 1 / ratio, ratio) for r in relative))
        return state.gamma, vectors.map_blocks(lax.div, vector, diagonal)
