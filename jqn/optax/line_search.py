"""One update with a jqn line search: update the method, search, and record where that ended.

A training loop continues after convergence, and that should be cheap. So after `MAX_STALL_COUNT`
consecutive searches without progress the optimizer is idle, until its inputs change.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jqn.line_search import setup as line_setup
from jqn.line_search.conditions import CURVATURE_CONDITION_C2, SUFFICIENT_DECREASE_C1
from jqn.line_search.driver import DEFAULT_MAX_TRIALS, LineSearchDriver
from jqn.line_search.noise import carry_noise, estimate_initial_noise
from jqn.line_search.protocol import LineSearch, starts_at_exact_step
from jqn.line_search.setup import LineSearchSetup, SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.numerics import vectors
from jqn.numerics.precision import MachinePrecision
from jqn.numerics.scalars import invert_norm, maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.optax.inputs import UpdateArguments, verify_inputs
from jqn.optax.methods import MethodFactory
from jqn.optax.params import Params
from jqn.optax.secants import SecantState, init_secants, update_secants
from jqn.problem.objective import Objective
from jqn.problem.point import Evaluation, Point, make_point

# One search with the Hessian approximation, and one along −g after a reset.
MAX_STALL_COUNT = 2
# A search can succeed on rounding error forever. That is no progress after this many calls with no
# new best f or ‖g‖, plus a fraction of all calls, since a slow solve also stagnates for long.
_MAX_STAGNATION_COUNT, _STAGNATION_FRACTION = 50, 0.25
# While idle, one call in this many evaluates the loss, since new data would not show in the cache.
_IDLE_EVALUATION_PERIOD = 4
# While idle, a gradient that grows by this factor has changed by more than its rounding error.
_MIN_GRADIENT_GROWTH = 4
# A search that failed may have underestimated the noise, so the last one allows this much more.
_RETRY_NOISE_FACTOR = 16
# The loss may change between calls, so an observed noise decays by this factor in each.
_NOISE_DECAY = 0.5
# An idle update wastes an unrolled trial, so that is only for a loss of at most this much work.
_MAX_UNROLLED_TRIAL_WORK = 10**7

type SearchReport = optax.ScaleByZoomLinesearchState  # with the gradient as a list of leaves


class Statistics(NamedTuple):
    max_x_norm: Array
    max_grad_norm: Array
    max_value: Array
    noise: Array  # of f, as the last search observed it
    reference_value: Array  # f when it last changed by more than its noise
    min_updates_norm: Array  # since then

    def record_point(self, point: Point) -> Statistics:
        def update_maximum(old: Array, new: Array) -> Array:
            return where(lax.is_finite(new), maximum(old, new), old)

        return self._replace(
            max_x_norm=update_maximum(self.max_x_norm, point.x_norm),
            max_grad_norm=update_maximum(self.max_grad_norm, point.grad_norm),
            max_value=update_maximum(self.max_value, point.value),
        )

    def record_noise(self, noise: Array, decrease: Array) -> Statistics:
        noise = _NOISE_DECAY * carry_noise(noise, decrease)
        return self._replace(noise=where(lax.is_finite(noise), noise, 0))


class SearchMemory(NamedTuple):
    secants: SecantState
    stacked_statistics: Array
    stagnation_count: Array  # the calls with no new best f or ‖g‖
    stall_count: Array  # the calls since a search last made progress
    end_x: Vector  # where the last search ended
    pending: dict[str, Array]  # under a mask, the search that spans several calls


def init_memory(params: Params, factory: MethodFactory) -> SearchMemory:
    secants, count = init_secants(params, factory), jnp.zeros((), jnp.int32)
    zero = jnp.zeros((), params.dtype)
    statistics = Statistics(**dict.fromkeys(Statistics._fields, zero))
    return SearchMemory(
        secants=secants,
        stacked_statistics=jnp.stack(statistics._replace(max_value=zero - np.inf)),
        stagnation_count=count,
        stall_count=count,
        end_x=secants.x,
        pending={},
    )


def is_finite(point: Point) -> Array:
    return lax.is_finite(point.value) & lax.is_finite(point.sensitivity)


def prepare_search(
    point: Point,
    direction: SearchDirection,
    precision: MachinePrecision,
    statistics: Statistics,
    learning_rate: Any,
) -> LineSearchSetup:
    """The first trial is `learning_rate` times the usual one. A zero there skips the search."""
    dtype, max_decrease = point.value.dtype, direction.max_decrease
    direction = direction._replace(
        step_size=direction.step_size.astype(dtype),
        max_decrease=None if max_decrease is None else max_decrease.astype(dtype),
    )
    setup = line_setup.prepare_line_search(
        point,
        direction,
        precision,
        max_x_norm=statistics.max_x_norm,
        is_first_search=point.value == statistics.max_value,
    )
    step_size = jnp.asarray(learning_rate).astype(dtype) * setup.initial_step_size
    return setup._replace(initial_step_size=where(is_finite(point) & (step_size > 0), step_size, 0))


def run_update(
    factory: MethodFactory,
    search: LineSearch,
    objective: Objective,
    params: Params,
    arguments: UpdateArguments,
    learning_rate: Any,
    count: Array,
    memory: SearchMemory,
    report: SearchReport,
) -> tuple[Vector, SearchMemory, SearchReport]:
    layout, precision, previous = params.layout, objective.precision, memory.secants
    statistics = Statistics(*memory.stacked_statistics.astype(objective.dtype))
    inputs = verify_inputs(
        objective,
        params,
        arguments,
        cached=Evaluation(value=report.value, grad=layout.pack_gradient(report.grad), aux=[]),
        cached_x=memory.end_x,
        max_grad_norm=statistics.max_grad_norm,
    )
    point, _ = make_point(layout, params.x, inputs.evaluation)
    statistics = statistics.record_point(point)
    noise = estimate_initial_noise(point, precision, statistics.noise)
    updates = vectors.materialize(tuple(where(is_finite(point), u, 0) for u in inputs.updates))
    secants, direction = update_secants(
        factory.build(layout, previous.method_state, inputs.is_altered),
        previous,
        point.x,
        updates,
        has_pair=is_finite(point) & (previous.scalars.updates_norm > 0),
        should_reset=memory.stall_count > 0,
        value=point.value,
        noise=noise,
    )

    norm, previous_norm = (s.scalars.updates_norm.astype(noise.dtype) for s in (secants, previous))
    # After a displacement, or at a learning rate of zero, a constant f shows no convergence.
    has_changed = inputs.is_displaced | (learning_rate == 0)
    has_changed |= ~(abs(point.value - statistics.reference_value) <= 2 * noise)
    has_grown = norm > _MIN_GRADIENT_GROWTH * previous_norm
    has_changed |= has_grown & (memory.stall_count >= MAX_STALL_COUNT)
    stall_count = where(has_changed, 0, memory.stall_count)
    has_improved = has_changed | (norm < statistics.min_updates_norm)
    stagnation_count = where(has_improved, 0, memory.stagnation_count + 1)
    statistics = statistics._replace(
        reference_value=where(has_changed, point.value, statistics.reference_value),
        min_updates_norm=where(has_changed, norm, minimum(norm, statistics.min_updates_norm)),
    )

    setup = prepare_search(point, direction, precision, statistics, learning_rate)
    should_search = (stall_count < MAX_STALL_COUNT) & (setup.initial_step_size > 0)
    if starts_at_exact_step(search):
        setup = line_setup.start_at_exact_step(setup, objective, point.x)
    setup = setup._replace(initial_step_size=where(should_search, setup.initial_step_size, 0))
    should_evaluate = (stall_count % _IDLE_EVALUATION_PERIOD == MAX_STALL_COUNT) & is_finite(point)
    evaluation = line_setup.prepare_single_trial((), lax.full_like(noise, 0))
    scalars = vectors.select(should_evaluate, evaluation, setup._replace(direction=()))
    is_retry = stall_count == MAX_STALL_COUNT - 1
    driver = LineSearchDriver(
        layout=layout,
        precision=precision,
        search=search,
        origin=point,
        setup=scalars._replace(direction=setup.direction),
        observed_noise=where(is_retry, _RETRY_NOISE_FACTOR * noise, statistics.noise),
        max_trials=jnp.int32(DEFAULT_MAX_TRIALS),
    )
    is_cheap = objective.function.program.is_pure and objective.work <= _MAX_UNROLLED_TRIAL_WORK
    buffers = point._replace(x=memory.end_x, grad=vectors.full_like(point.grad, 0))
    trial, search_state = driver.run_search(objective, buffers, unrolls_first_trial=is_cheap)
    step = driver.describe_step(trial, search_state)

    decrease = point.value - step.current.value
    has_progress = should_search & (step.is_accepted | (decrease > step.line.noise))
    has_progress &= stagnation_count < _MAX_STAGNATION_COUNT + _STAGNATION_FRACTION * count
    statistics = statistics.record_noise(where(is_retry, noise, step.line.noise), decrease)
    updates = vectors.subtract(step.current.x, point.x)
    memory = SearchMemory(
        secants=secants,
        stacked_statistics=jnp.stack(statistics),
        stagnation_count=stagnation_count,
        stall_count=where(has_progress, 0, stall_count + 1),
        end_x=vectors.map_blocks(lax.add, point.x, updates),  # as `optax.apply_updates` rounds it
        pending=memory.pending,
    )
    report = optax.ScaleByZoomLinesearchState(
        learning_rate=step.step_size * invert_norm(setup.initial_step_size),
        value=step.current.value,
        grad=layout.unpack_gradient(step.current.grad),
        info=_make_search_info(step, search_state.trial_count),
    )
    return updates, memory, report


def _make_search_info(step: StepInfo, trial_count: Array) -> optax.ZoomLinesearchInfo:
    """The errors are those of the strong Wolfe conditions with the usual constants."""
    slope, change = step.line.slope, step.current.value - step.previous.value
    final_slope = where(step.step_size > 0, step.trial.slope, slope)
    decrease_error = change - SUFFICIENT_DECREASE_C1 * step.step_size * slope
    curvature_error = abs(final_slope) + CURVATURE_CONDITION_C2 * slope
    return optax.ZoomLinesearchInfo(
        num_linesearch_steps=trial_count,
        decrease_error=where(step.is_accepted, 0, maximum(decrease_error, 0)),
        curvature_error=where(step.is_accepted, 0, maximum(curvature_error, 0)),
    )
