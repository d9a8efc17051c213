"""Making each secant pair conjugate to the last, after Vlček and Lukšan (2015).

    s ← s − (sᵀy₋ / s₋ᵀy₋) s₋        y ← y − (yᵀs₋ / s₋ᵀy₋) y₋

On a quadratic an exact line search would do that, and no update would spoil the one before. Where
the loss is nearly quadratic, this does it without an evaluation.
"""

from typing import NamedTuple

from jax import Array

from jqn.numerics import vectors
from jqn.numerics.precision import get_eps
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Vector

# sᵀy₋ and yᵀs₋ are equal on a quadratic. They may differ by this fraction.
_MAX_ASYMMETRY = 0.15
# From this size on, a step is bound by memory traffic, and extra passes cost more than they save.
_MAX_SIZE = 2**14


def should_conjugate_pairs(size: int, memory: int) -> bool:
    return memory > 1 and size < _MAX_SIZE


class NormalizedPair(NamedTuple):
    """A secant pair as it is stored."""

    s: Vector
    y: Vector
    rho: Array  # 1 / sᵀy, or zero for a pair that is missing or skipped
    norm_ratio: Array  # the divisor of s over the divisor of y


class Conjugation(NamedTuple):
    pair: NormalizedPair
    last_norm_ratio: Array  # with this, the model still maps the step's own y to its s
    y_weight: Array  # the multiple of the last y that was subtracted


def conjugate_pair(new: NormalizedPair, last: NormalizedPair) -> Conjugation:
    """`new`, less its component along `last`. If the two fit no quadratic, nothing changes."""
    products = [vectors.multiply(new.s, last.y), vectors.multiply(new.y, last.s)]
    s_weight, y_weight = (last.rho * p for p in vectors.reduce(new.rho.dtype, products))
    remaining_fraction = 1 - s_weight * y_weight * (new.rho / last.rho)  # of sᵀy
    norm_ratio = new.norm_ratio * (s_weight / y_weight)
    asymmetry = abs(norm_ratio / last.norm_ratio - 1) + get_eps(new.s) ** 0.5
    is_quadratic = (asymmetry < _MAX_ASYMMETRY) & (asymmetry < remaining_fraction)
    conjugated = new._replace(
        s=vectors.add_scaled(new.s, -s_weight, last.s),
        y=vectors.add_scaled(new.y, -y_weight, last.y),
        rho=new.rho / remaining_fraction,
    )
    return Conjugation(
        pair=vectors.select(is_quadratic, conjugated, new),
        last_norm_ratio=where(is_quadratic, norm_ratio, last.norm_ratio),
        y_weight=where(is_quadratic, y_weight, 0),
    )
