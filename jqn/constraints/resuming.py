"""`state=` for a constrained solve. It applies after the first evaluation."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.constraints.problem import ConstrainedProblem
from jqn.constraints.state import OuterState, Phase
from jqn.minimizer.result_arrays import is_at_minimum, is_interrupted
from jqn.minimizer.state import MinimizerState
from jqn.numerics import vectors
from jqn.numerics.scalars import where
from jqn.second_order.accuracy import ROUNDING_ULPS
from jqn.status import RUNNING


def apply_previous_state(
    problem: ConstrainedProblem, state: MinimizerState, previous: MinimizerState | None
) -> tuple[MinimizerState, Array]:
    """`state` with what `previous` has found, and whether it continues that solve.

    It does if that was interrupted, and the first evaluation repeats its result. Otherwise only the
    multipliers and the method's curvature are kept.
    """
    if previous is None:
        return state, jnp.array(False)
    previous = problem.objective.mark_varying(previous)
    new: OuterState = state.method_state
    old: OuterState = previous.method_state
    is_start = new.subproblem.is_in_phase(Phase.START)
    is_continued = is_start & ~old.subproblem.is_in_phase(Phase.START)
    is_continued &= is_interrupted(previous)
    is_continued &= _repeats_evaluation(problem, state, previous)

    is_inequality = problem.function.rows.make_inequality_mask()
    is_valid = lax.is_finite(old.multipliers) & ~(is_inequality & (old.multipliers < 0))
    is_valid &= is_at_minimum(previous)
    penalty = new.subproblem.penalty._replace(multipliers=where(is_valid, old.multipliers, 0))
    restarted = new._replace(
        method_state=old.method_state, subproblem=new.subproblem._replace(penalty=penalty)
    )
    continued = old._replace(exit_code=lax.full_like(old.exit_code, RUNNING))
    outer = vectors.select(is_continued, continued, vectors.select(is_start, restarted, new))
    setup, termination = vectors.select(
        is_continued, (previous.setup, previous.termination), (state.setup, state.termination)
    )
    return state._replace(method_state=outer, setup=setup, termination=termination), is_continued


def _repeats_evaluation(
    problem: ConstrainedProblem, state: MinimizerState, previous: MinimizerState
) -> Array:
    """Another program may have rounded the earlier evaluation differently."""
    new, old = state.method_state, previous.method_state
    rounding, scales = ROUNDING_ULPS * problem.precision.max_eps, old.subproblem.scales
    value_scale = abs(previous.point.value) + scales.curvature
    tests = [
        abs(state.point.value - previous.point.value) <= rounding * value_scale,
        (abs(new.values - old.values) <= rounding * (abs(old.values) + scales.rows)).all(),
        *((a == b).all() for a, b in zip(state.point.x, previous.point.x, strict=True)),
    ]
    return jax.tree.reduce(jnp.logical_and, tests)
