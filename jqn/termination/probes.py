"""The evaluations that test a candidate where its quadratic model cannot.

Each row of a static table is a step, as a combination of a few vectors. One loop evaluates the rows
that the candidate calls for, so the loss has one call site here. A well-conditioned minimum of a
loss with a plain autodiff gradient calls for none.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.precision import get_eps
from jqn.numerics.scalars import clip, maximum, select_first, where
from jqn.numerics.vectors import Vector
from jqn.problem.box import Box, BoxConstraints, take_step
from jqn.problem.objective import Objective
from jqn.problem.point import Point
from jqn.termination.flatness import SaturationMasks
from jqn.termination.probe_outcome import Probe, ProbeOutcome, init_outcome, record_probe
from jqn.termination.probe_plan import MAX_CONSISTENCY_STEP, ProbePlan
from jqn.termination.probe_table import FIRST_MULTIPLE, LAST_DIRECTION_SEED, Group, ProbeTable

# The noise rows also move each component by up to this many ulps, so that it rounds differently.
_JITTER_ULPS = 2


class ProbeVectors(NamedTuple):
    """In scaled variables, but for the first two."""

    scale: Vector
    initial_x: Vector
    diagonal: Vector
    newton_step: Vector
    weak_direction: Vector
    is_free: Vector
    is_flat: Vector


def run_probes(
    objective: Objective,
    constraints: BoxConstraints | None,
    point: Point,
    basis: ProbeVectors,
    masks: SaturationMasks,
    plan: ProbePlan,
) -> tuple[ProbeOutcome, Array]:
    """Evaluate the enabled rows in order. Also tells whether `max_evals` left room for all."""
    table, row_count = plan.table, len(plan.table.groups)
    updates_masks = Group.CLIPPED in table.groups  # otherwise the loop need not store them
    is_confirmation = np.isin(table.groups, (Group.RADIAL, Group.RANDOM))
    is_confirmation &= table.multiples != FIRST_MULTIPLE
    is_third_direction = (table.groups == Group.RANDOM) & (table.seeds == LAST_DIRECTION_SEED)
    # As one array that depends on the candidate, since a `vmap` whose axis is explicitly sharded
    # cannot index a constant.
    constants = np.array([table.groups, *table], objective.dtype)
    columns = jnp.where(np.arange(len(constants))[:, None] == 0, plan.step_sizes[None], constants)

    def find_next_row(outcome: ProbeOutcome, last_index: Array) -> Array:
        indices = lax.iota(np.int32, row_count)
        is_due = plan.is_enabled & (indices > last_index)
        is_due &= (table.groups <= Group.FAR) | plan.is_decisive(outcome.noise)
        is_due &= ~is_confirmation | (outcome.discrepancy_rate != 0)
        if updates_masks:
            is_due &= (table.groups != Group.CLIPPED) | (plan.step_sizes < outcome.clipped_norm)
        if is_third_direction.any():
            is_due &= ~is_third_direction | outcome.is_gradient_suspect
        return where(is_due, indices, row_count).min()

    def evaluate_row(carry: tuple[Array, ProbeOutcome]) -> tuple[Array, ProbeOutcome]:
        index, outcome = carry
        step_size, group, multiple, seed = lax.dynamic_index_in_dim(columns, index, 1, False)
        x, grad, initial_x = vectors.recompute_from((point.x, point.grad, basis.initial_x), index)
        row_basis = basis._replace(initial_x=initial_x)
        if Group.RANDOM in table.groups:  # no other row keeps the diagonal in memory
            row_basis = row_basis._replace(diagonal=vectors.recompute_from(basis.diagonal, index))
        row_masks = outcome.masks if updates_masks else masks
        step = _compute_step(x, grad, row_basis, row_masks, table, group, seed, step_size)
        probe = _evaluate_probe(objective, constraints, point, basis, group, step)
        outcome = record_probe(outcome, plan, group, multiple, probe)
        is_lower = probe.change < -plan.get_min_decrease(outcome.noise)
        should_stop = is_lower & ~probe.is_ignored & (group >= Group.SCALED_UP.value)
        if updates_masks:  # each of these rows may gain more than the last
            should_stop &= group != Group.CLIPPED.value
            index -= outcome.should_repeat_row.astype(index.dtype)
        return where(should_stop, row_count, find_next_row(outcome, index)), outcome

    def has_next_row(carry: tuple[Array, ProbeOutcome]) -> Array:
        return (carry[0] < row_count) & (carry[1].eval_count < plan.max_eval_count)

    start = init_outcome(plan, basis.newton_step, masks if updates_masks else SaturationMasks(()))
    carry = objective.mark_varying((find_next_row(start, start.eval_count - 1), start))
    index, outcome = lax.while_loop(has_next_row, evaluate_row, carry)
    return outcome if updates_masks else outcome._replace(masks=masks), index == row_count


def _compute_step(
    x: Vector,
    grad: Vector,
    basis: ProbeVectors,
    masks: SaturationMasks,
    table: ProbeTable,
    group: Array,
    seed: Array,
    size: Array,
) -> Vector:
    def compute_block(
        x: Array,
        grad: Array,
        random: Array,
        is_saturated: Array,
        lacks_outward_slope: Array,
        *blocks: Array,
    ) -> Array:
        scale, initial_x, diagonal, newton_step, weak, is_free, is_flat = blocks
        eps, t = get_eps((x,)), size.astype(scale.dtype)
        x, initial_x = vectors.promote((x, initial_x))
        # For RANDOM, t is the root of the rise that each variable is to contribute.
        equilibrated = clip(t * lax.rsqrt(diagonal), -MAX_CONSISTENCY_STEP, MAX_CONSISTENCY_STEP)
        # For RAISED, the slope grows as exp(step) to −t, which is then also the gain.
        log_ratio = maximum(lax.log(t) - lax.log(abs(grad).astype(t.dtype)), 0)
        steps = {
            Group.RADIAL: where(is_flat, 0, t * x),
            Group.RANDOM: where(is_flat | (diagonal == 0), 0, equilibrated * scale * random),
            Group.SCALED_UP: t * x,
            Group.OUTWARD: where(is_flat, t * (x - initial_x), 0),
            **dict.fromkeys((Group.WEAK, Group.TAIL), t * scale * weak),
            Group.FLAT: where(is_flat, t * scale * random, 0),
            Group.ZERO: where(is_flat & (x == 0), t * scale * random, 0),
            Group.RESCALED: where(is_saturated, t * x, 0),
            Group.BACKWARD: where(is_saturated, t * (x - initial_x), 0),
            Group.RESTARTED: where(is_saturated, t * initial_x - x, 0),
            Group.RAISED: where(is_saturated & (grad < 0), log_ratio, 0),
            Group.CLIPPED: where(lacks_outward_slope, clip(x, -t, t) - x, 0),
        }
        # NOISE and FAR.
        noise_step = t * scale * newton_step + _JITTER_ULPS * eps * random * x
        cases = ((group == key.value, steps[key]) for key in steps if key in table.groups)
        return where(is_free, select_first(noise_step, *cases), 0)

    random = vectors.make_pseudorandom(basis.scale, seed)
    return vectors.map_blocks(
        compute_block, x, grad, random, masks.is_saturated, masks.lacks_outward_slope, *basis
    )


def _evaluate_probe(
    objective: Objective,
    constraints: BoxConstraints | None,
    point: Point,
    basis: ProbeVectors,
    group: Array,
    step: Vector,
) -> Probe:
    # One of the step and x is stored, or XLA repeats its computation in each user. A large step is
    # recovered from x, unless it must end exactly on a bound.
    keeps_step = constraints is not None or not vectors.has_large_array(step)
    step = vectors.materialize(step) if keeps_step else step
    x = take_step(point.x, step, constraints)
    x = x if keeps_step else vectors.materialize(x)
    value, loss_grad, _ = objective.evaluate_without_aux(x)
    grad = vectors.apply_mask(basis.is_free, point.continue_gradient(loss_grad))
    # These two take the buffers of the value's intermediate arrays.
    grad = vectors.materialize(vectors.delay(grad, value))
    taken = vectors.subtract(vectors.promote(vectors.delay(x, value)), vectors.promote(point.x))

    def compute_slope_terms(direction: Vector) -> Vector:
        # A sum computes a product on the fly only if it has no other user.
        scale = vectors.recompute_from(basis.scale, direction)
        return vectors.multiply(vectors.multiply(grad, scale), direction)

    sums = [
        vectors.multiply(point.grad, taken),
        vectors.multiply(grad, taken),
        compute_slope_terms(basis.newton_step),
        compute_slope_terms(basis.weak_direction),
    ]
    if constraints is not None and constraints.has_l1:
        sums.append(constraints.map_blocks(Box.compute_l1_terms, x))
    flat_terms = vectors.multiply(vectors.apply_mask(basis.is_flat, grad), taken)
    totals = vectors.reduce(objective.dtype, sums, [flat_terms, taken])
    initial_change, final_change, newton_slope, weak_slope, *l1_term, flat_slope, distance = totals
    change = sum(l1_term, value) - point.value
    moves_flat = (group >= Group.FLAT.value) | (group == Group.OUTWARD.value)
    step = step if keeps_step else taken
    return Probe(
        step=vectors.apply_mask(tuple((block != 0) | ~moves_flat for block in grad), step),
        change=where(lax.is_finite(change + final_change), change, np.inf),
        initial_change=initial_change,
        final_change=final_change,
        newton_slope=newton_slope,
        weak_slope=weak_slope,
        x=vectors.promote(vectors.recompute_from(point.x, grad)),
        grad=grad,
        has_moved=distance > 0,
        is_ignored=moves_flat & (flat_slope == 0),
    )
