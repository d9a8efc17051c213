"""What follows a subproblem that minimizes the violation alone.

A verified minimum of the scaled violation above zero shows that the problem is locally infeasible.
One more subproblem then minimizes the violation in the user's units, which the result reports.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jqn.constraints import subproblem as schedule
from jqn.constraints.outcome import Decision, Outcome
from jqn.constraints.problem import ConstrainedProblem
from jqn.constraints.state import Phase, is_feasible
from jqn.numerics import vectors
from jqn.numerics.scalars import select_first, where
from jqn.status import RUNNING, Status

# A least violation shows infeasibility if it is this many times the tolerance.
_INFEASIBILITY_FACTOR = 10


def continue_restoration(problem: ConstrainedProblem, outcome: Outcome) -> Decision:
    inner, subproblem, best = outcome.inner, outcome.subproblem, outcome.best
    rows = subproblem.scales.rows
    zeros, has_feasible = jnp.zeros_like(rows), is_feasible(problem, subproblem.scales, best.values)
    is_violated = abs(outcome.residuals).max() > _INFEASIBILITY_FACTOR * problem.tolerance
    is_stalled = (outcome.is_verified | outcome.has_failed) & is_violated
    is_last = subproblem.is_in_phase(Phase.LEAST_VIOLATION)

    x = vectors.select((is_stalled | is_last) & has_feasible, best.point.x, inner.point.x)
    resumed = schedule.start_at(schedule.raise_penalty(subproblem), Phase.OPTIMIZATION, x, zeros)
    resumed = resumed._replace(initial_residual=lax.full_like(resumed.initial_residual, np.inf))
    unscaled = schedule.start_at(subproblem, Phase.LEAST_VIOLATION, best.point.x, zeros)
    unscaled = unscaled._replace(penalty=unscaled.penalty._replace(rows=zeros + rows.max()))
    unscaled = unscaled._replace(initial_residual=schedule.compute_norm(outcome.residuals))
    following = vectors.select(is_stalled & ~has_feasible, unscaled, resumed)

    # The last subproblem can reach another region, where the scaled violation is lower too.
    norm = schedule.measure_violation(problem, subproblem.scales, best.values)
    is_lower = norm < schedule.STALLED_REDUCTION * subproblem.initial_residual
    repeated = schedule.start_at(subproblem, Phase.RESTORATION, best.point.x, zeros)
    following = vectors.select(is_last & ~has_feasible, repeated, following)
    is_infeasible = is_last & ~has_feasible & ~is_lower
    violations = problem.function.compute_violations(best.values)
    tolerance = problem.tolerance * where(violations == violations.max(), rows, 0).max()
    return Decision(
        exit_code=select_first(
            lax.full_like(inner.exit_code, RUNNING),
            (is_infeasible, Status.INFEASIBLE.value),
            (is_stalled & outcome.has_failed & ~has_feasible & ~is_last, inner.exit_code),
        ),
        iterate=best,
        best=best,
        subproblem=following,
        resets_method=jnp.array(True),
        measured=where(is_infeasible, violations.max(), inner.termination.measured),
        threshold=where(is_infeasible, tolerance, inner.termination.threshold),
    )
