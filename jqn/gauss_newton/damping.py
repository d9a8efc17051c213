"""The damping λ at which the step z = −(B + λI)⁻¹g has the length Δ of the trust region.

With q² = zᵀ(B + λI)⁻¹z, Newton's method on 1/‖z‖ gives λ⁺ = λ + (‖z‖/Δ − 1) ‖z‖²/q², which
converges from below (Nocedal and Wright, Algorithm 4.3). The search starts at the last step's λ. If
that is too large, one Newton step on log ‖z‖ against log λ lowers it, and cannot make it negative.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import sharding
from jqn.numerics.scalars import maximum, select_first, where

# Each trial is a factorization, so any length between these multiples of Δ is accepted.
_MIN_LENGTH_RATIO, _MAX_LENGTH_RATIO = 0.8, 1.2
_MAX_TRIAL_COUNT = 30
# By this factor λ grows after a factorization that failed.
_FAILURE_GROWTH = 10


class DampedStep(NamedTuple):
    z: Array
    squared_q: Array
    factorization: Any = ()


class DampingSearch(NamedTuple):
    step: DampedStep
    norm: Array
    damping: Array
    next_damping: Array
    trial_count: Array
    is_done: Array


def search_damping(
    solve: Callable[[Array], DampedStep], radius: Array, first_damping: Array, min_damping: float
) -> DampingSearch:
    def try_damping(old: DampingSearch) -> DampingSearch:
        damping, step = old.next_damping, solve(old.next_damping)
        squared_norm = (step.z * step.z).sum()
        norm = lax.sqrt(squared_norm)
        ratio, distance = norm / radius, squared_norm / step.squared_q
        is_short = (ratio < _MIN_LENGTH_RATIO) & (damping > min_damping) & (old.trial_count == 0)
        next_damping = select_first(
            _FAILURE_GROWTH * maximum(damping, float(np.finfo(norm.dtype).eps)),
            (is_short, jnp.fmax(damping * ratio ** (distance / damping), min_damping)),
            ((distance > 0) & lax.is_finite(ratio * distance), damping + (ratio - 1) * distance),
        )
        return DampingSearch(
            step=step,
            norm=norm,
            damping=damping,
            next_damping=next_damping,
            trial_count=old.trial_count + 1,
            is_done=(ratio <= _MAX_LENGTH_RATIO) & ~is_short,
        )

    solve = jax.jit(solve, inline=True)  # one trace serves the shapes and the loop
    first_damping = where(first_damping > min_damping, first_damping, min_damping)
    start = DampingSearch(
        step=jax.tree.map(jnp.zeros_like, solve.eval_shape(first_damping)),
        norm=radius,
        damping=first_damping,
        next_damping=first_damping,
        trial_count=lax.full_like(radius, 0, np.int32),
        is_done=lax.full_like(radius, False, bool),
    )
    return lax.while_loop(
        lambda search: ~search.is_done & (search.trial_count < _MAX_TRIAL_COUNT),
        try_damping,
        sharding.mark_varying(sharding.attach_mesh(start)),
    )
