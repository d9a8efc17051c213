"""The line search that follows a verification, or the variables that a failure reports."""

from jax import Array, lax

from jqn.line_search import setup as line_setup
from jqn.line_search.setup import LineSearchSetup, SearchDirection, SearchKind
from jqn.numerics import vectors
from jqn.numerics.scalars import invert_norm, select_first, where
from jqn.problem.box import BoxConstraints
from jqn.problem.objective import Objective
from jqn.status import RUNNING, ExitReason, Status
from jqn.termination.evidence import (
    Findings,
    Measurements,
)
from jqn.termination.state import TerminationState


def prepare_next_search(
    objective: Objective,
    constraints: BoxConstraints | None,
    setup: LineSearchSetup,
    state: TerminationState,
    exit_code: Array,
    is_last: Array,
    measurements: Measurements,
    findings: Findings,
) -> LineSearchSetup:
    """A search along the Newton step, or a single trial there or at the lowest probe."""
    candidate, flatness = measurements.candidate, measurements.flatness
    point = candidate.point
    model, evidence, is_resumed = candidate.model, findings.evidence, exit_code == RUNNING
    x, has_newton = vectors.promote(point.x), model.predicted_decrease > 0
    grad = vectors.multiply(vectors.recompute_from(point.grad), candidate.scale)
    descent = tuple(map(lax.neg, grad))
    step = vectors.select(has_newton, model.newton_step, descent)
    # Along a tail, the slope doubles over this distance.
    follows_tail = measurements.plan.follows_tail & measurements.newton.is_small
    tail = vectors.scale(model.weak_slope / model.weak_curvature, model.weak_direction)
    step = vectors.multiply(candidate.scale, vectors.select(follows_tail, tail, step))
    has_newton |= follows_tail
    initial_x = vectors.recompute_from(state.initial_x, exit_code)
    masks = measurements.outcome.masks
    is_reported = vectors.map_blocks(
        lambda saturated, unoptimized, no_slope: saturated & (unoptimized | no_slope),
        masks.is_saturated,
        flatness.is_unoptimized_if_saturated,
        masks.lacks_outward_slope,
    )
    concerned = vectors.select(
        exit_code == Status.PLATEAU.value,
        vectors.cast(is_reported, like=x),
        vectors.subtract(x, vectors.promote(initial_x)),
    )
    step = vectors.select(evidence.has_lower_point, measurements.outcome.lowest_step, step)
    step = vectors.select(is_resumed | is_last, step, concerned)
    norm = vectors.compute_max_norm(objective.dtype, step)
    direction = vectors.cast(vectors.scale(invert_norm(norm), step), setup.direction)
    search = line_setup.prepare_line_search(
        point,
        SearchDirection(vector=direction, step_size=where(has_newton, norm, 0)),
        objective.precision,
        max_x_norm=state.max_x_norm,
        is_first_search=~is_resumed,
        constraints=constraints,
    )
    search = search._replace(
        model_step_size=lax.full_like(norm, 0),
        kind=lax.full_like(search.kind, SearchKind.NEWTON.value),
    )
    single = line_setup.prepare_single_trial(
        direction, where((evidence.has_lower_point & is_resumed) | is_last, norm, 0)
    )
    kind = select_first(
        single.kind,
        (
            is_last & (exit_code == ExitReason.NOISE_FLOOR.value),
            SearchKind.LAST_STEP_AT_FLOOR.value,
        ),
        (is_last, SearchKind.LAST_STEP.value),
    )
    is_search = is_resumed & evidence.is_complete & ~evidence.has_lower_point
    return vectors.select(is_search, search, single._replace(kind=kind))
