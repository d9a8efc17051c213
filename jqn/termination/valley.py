"""Searching a narrow curved valley, along which the quadratic model is no guide.

If the floor of a valley has the tangent b and the second derivative γ, the curvature of f along it
is bᵀHb + gᵀγ. Rounding x leaves a gradient g of some eps times the largest curvature, so a smaller
curvature is lost in that second term. The Newton step then looks small, and any straight probe
leaves the floor.

So this evaluates the profile φ(t): the minimum of f after the pivot, one variable, has grown by the
fraction t. It predicts along b, and corrects by Newton's method. After φ(0), φ(t) and φ(−t), it
shortens t if a cubic may show a decrease. If φ is flat, it continues toward a zero pivot, since
a valley whose terms grow and cancel flattens toward infinity.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.precision import get_eps
from jqn.numerics.scalars import clip, maximum, minimum, select_first, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import BoxConstraints
from jqn.problem.objective import Objective
from jqn.second_order import dense
from jqn.termination import iterative_model, valley_differences
from jqn.termination.candidate import Candidate
from jqn.termination.probe_outcome import ProbeOutcome
from jqn.termination.thresholds import FAR_STEP, NEGLIGIBLE_FRACTION, SIGNIFICANCE
from jqn.termination.valley_floor import (
    MAX_CG_STEPS,
    Valley,
    compute_correction,
    compute_initial_fraction,
    find_valley,
    make_valley_hessian,
)

# Enough for the quadratic convergence from the prediction to the floor.
_MAX_CORRECTION_COUNT = 8
# The factor on t after both signs, and the least t.
_SHRINK_FACTOR, _MIN_DISTANCE = 0.25, 1e-3
# A flat valley is followed until the pivot has shrunk to this fraction, or to its initial value.
_MIN_PIVOT_FRACTION = 0.02
# A smaller fraction than so many ulps would round to the previous one, and never end the search.
_MIN_PIVOT_ULPS = 16
# Few candidates need a search, so it may take this many times the products that count as free,
_CG_BUDGET_FACTOR = 8
# and at least the corrections that φ(0), φ(t) and φ(−t) need.
_MIN_CORRECTION_BUDGET = 8
# The search allocates ten vectors. A larger problem is bound by memory.
_MAX_CG_SIZE = 10_000
# With products by differences it compiles the loss three more times, too slow for a large network.
_MAX_DIFFERENCES_SIZE = 1000
_EVALS_PER_DIFFERENCE = 2  # which is central


class _Search(NamedTuple):
    """The steps are in scaled variables."""

    is_done: Array
    distance: Array  # t
    step: Array  # the next one to evaluate
    correction_count: Array
    last_step: Array  # to the floor at the previous t
    last_rise: Array  # of f, there
    outcome: ProbeOutcome


def can_search_valley(objective: Objective, candidate: Candidate) -> bool:
    """In float64, such a valley would need an f below 1e-14 of the energy of x."""
    if candidate.model.factorization is not None:
        return objective.precision.is_narrow
    max_size = _MAX_CG_SIZE if candidate.differences is None else _MAX_DIFFERENCES_SIZE
    is_small = objective.layout.size <= max_size
    return objective.precision.is_narrow and is_small and not objective.layout.may_be_sharded


def _compute_eval_budget(objective: Objective, candidate: Candidate) -> int | None:
    """None means no limit, for a problem that is small enough for a dense model."""
    size = objective.layout.size
    if candidate.model.factorization is not None:
        return None
    if candidate.differences is not None:
        return _MIN_CORRECTION_BUDGET * _EVALS_PER_DIFFERENCE * MAX_CG_STEPS
    free_count = iterative_model.count_free_products(objective.work, size)
    return max(_CG_BUDGET_FACTOR * free_count // MAX_CG_STEPS, _MIN_CORRECTION_BUDGET)


def search_valley(
    objective: Objective,
    constraints: BoxConstraints | None,
    candidate: Candidate,
    initial_x: Vector,
    outcome: ProbeOutcome,
    max_eval_count: Array,
    is_due: Array,
) -> tuple[ProbeOutcome, Array]:
    """`outcome` with any lower point of the valley, and whether `max_evals` left room for all."""
    dtype, value, noise = objective.dtype, abs(candidate.point.value), outcome.noise
    z = vectors.flatten(candidate.scaled_x, dtype)
    valley = find_valley(objective, candidate, z, initial_x)
    min_gain = maximum(2 * noise, NEGLIGIBLE_FRACTION / SIGNIFICANCE * value)
    is_due &= value > min_gain  # a value that is zero to within noise is that of an exact fit
    evals_per_product = 0 if candidate.differences is None else _EVALS_PER_DIFFERENCE
    uses_cg = candidate.model.factorization is None
    max_eval_count -= evals_per_product * (
        MAX_CG_STEPS if uses_cg else dense.MAX_PASS_COUNT * z.size
    )
    is_complete, budget = jnp.array(True), _compute_eval_budget(objective, candidate)
    if candidate.differences is not None:
        has_slope = FAR_STEP * valley.max_slope > min_gain
        is_dominant = valley_differences.mark_dominant_variable(candidate)
        fraction = compute_initial_fraction(is_dominant, candidate, initial_x)
        is_due &= has_slope | (fraction < _MIN_PIVOT_FRACTION)
        is_due &= valley_differences.is_model_uncertain(candidate)
        is_complete = ~is_due | (outcome.eval_count < max_eval_count)
        is_due &= is_complete
        hessian = make_valley_hessian(objective, constraints, candidate, valley, candidate.point)
        model = valley_differences.measure_tangent(candidate, hessian, is_due)
        candidate = candidate._replace(model=model)
        eval_count = outcome.eval_count + evals_per_product * model.product_count
        outcome = outcome._replace(eval_count=eval_count)
        valley = find_valley(objective, candidate, z, initial_x)
    # Far out in a valley that flattens toward infinity, the slope says nothing about the gain.
    is_far_out = valley.initial_fraction < _MIN_PIVOT_FRACTION

    first_eval_count = outcome.eval_count

    def evaluate_step(search: _Search) -> _Search:
        scaled_step = vectors.unflatten(search.step, candidate.scale)
        step, outcome = vectors.multiply(candidate.scale, scaled_step), search.outcome
        change, correction, decrease, product_count = compute_correction(
            objective, constraints, candidate, valley, step
        )
        is_lowest = change < minimum(outcome.lowest_change, -min_gain)
        corrected = search._replace(
            step=search.step + correction,
            correction_count=search.correction_count + 1,
            outcome=outcome._replace(
                is_refuted=outcome.is_refuted | is_lowest,
                lowest_change=where(is_lowest, change, outcome.lowest_change),
                lowest_step=vectors.select(is_lowest, step, outcome.lowest_step),
                eval_count=outcome.eval_count + 1 + evals_per_product * product_count,
            ),
        )
        is_above_floor = SIGNIFICANCE * decrease > noise
        is_exhausted = search.correction_count >= _MAX_CORRECTION_COUNT
        predicted = _predict_step(corrected, change, min_gain, valley, z)
        search = vectors.select(is_above_floor & ~is_exhausted, corrected, predicted)
        if budget is None:
            return search
        is_over_budget = search.outcome.eval_count - first_eval_count >= budget
        return search._replace(is_done=search.is_done | (is_over_budget & ~is_far_out))

    def is_running(search: _Search) -> Array:
        return ~search.is_done & (search.outcome.eval_count < max_eval_count)

    is_due &= (valley.tangent != 0).any()
    is_due &= is_far_out | (FAR_STEP * valley.max_slope > min_gain)
    start = _Search(
        is_done=~is_due,
        distance=lax.full_like(noise, 0),
        step=lax.full_like(z, 0),
        correction_count=lax.full_like(outcome.eval_count, 0),
        last_step=valley.tangent,
        last_rise=noise,
        outcome=outcome,
    )
    end = lax.while_loop(is_running, evaluate_step, objective.mark_varying(start))
    return end.outcome, end.is_done & is_complete


def _predict_step(
    search: _Search, rise: Array, min_gain: Array, valley: Valley, z: Array
) -> _Search:
    """The next t and its first step, once `search` is on the floor at φ(t) = f + `rise`."""
    t, step = search.distance, search.step
    resolution = _MIN_PIVOT_ULPS * get_eps((z,))
    min_fraction = clip(valley.initial_fraction, resolution, _MIN_PIVOT_FRACTION)
    is_followed = (t <= -FAR_STEP) & (1 + t > min_fraction)
    is_followed &= maximum(rise, search.last_rise) <= min_gain
    # The parabola gains difference² / (8 total). That is NaN after a step out of the domain.
    # The cubic term, which two points cannot measure, may hide a difference of |t| · total.
    total = rise + search.last_rise
    difference = abs(rise - search.last_rise) + abs(t * total)
    is_bracketed = ~(difference * (difference / maximum(total, min_gain)) <= 8 * min_gain)
    next_t = select_first(
        lax.full_like(t, 0),
        (search.outcome.is_refuted, 0),
        (t == 0, FAR_STEP),
        (t > 0, -t),
        (is_followed, t - FAR_STEP * (1 + t)),
        (is_bracketed & (t >= -FAR_STEP) & (t < -_MIN_DISTANCE), -_SHRINK_FACTOR * t),
    )
    # Each variable continues a geometric sequence, which is exact for a power law.
    last_step = where(t < -FAR_STEP, search.last_step, 0)
    ratios = clip(jnp.nan_to_num((z + step) / (z + last_step), nan=1), 0.5, 2)
    return search._replace(
        is_done=next_t == 0,
        distance=next_t,
        step=where(is_followed, step + ratios * (step - last_step), next_t * valley.tangent),
        correction_count=lax.full_like(search.correction_count, 0),
        last_step=step,
        last_rise=rise,
    )
