"""A line search in ask/tell form, for a part of the parameters.

`optax.masked` and `optax.partition` hide the other parameters from an optimizer, so it cannot call
a loss of them all. But each call passes the value and the gradient where the last one led. So each
update is one trial, and the next call processes it.

The other parameters may be moving too. A pause, which is an update of zero, measures how much that
changes the gradient. A trial that changed it little more is neither judged nor used as a pair.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.line_search.driver import LineSearchDriver, LineSearchState
from jqn.line_search.noise import estimate_initial_noise
from jqn.line_search.protocol import LineSearch
from jqn.line_search.setup import LineSearchSetup, prepare_single_trial
from jqn.numerics import vectors
from jqn.numerics.precision import MachinePrecision
from jqn.numerics.scalars import invert_norm, maximum, minimum, where
from jqn.numerics.vectors import Vector
from jqn.optax.inputs import UpdateArguments
from jqn.optax.line_search import (
    MAX_STALL_COUNT,
    SearchMemory,
    SearchReport,
    Statistics,
    is_finite,
    prepare_search,
)
from jqn.optax.methods import MethodFactory
from jqn.optax.params import Params
from jqn.optax.secants import SecantState, update_secants
from jqn.problem.point import Evaluation, Point, make_point
from jqn.serialization import schema

# Fewer than a solver's, since each is a step of the training loop.
_MAX_TRIALS = 12
# A search of this many trials suggests that the other parameters move, so a pause follows it.
_LONG_SEARCH_TRIAL_COUNT = 3
# While they move, one call in this many is a pause.
_PAUSE_PERIOD = 8
# A change is the trial's own if it is this many times the change during a pause.
_MIN_SIGNAL_TO_NOISE = 3


class _PendingSearch(NamedTuple):
    origin: Point
    setup: LineSearchSetup
    search: LineSearchState
    external_grad_change: Array  # during the last pause
    external_value_change: Array
    calls_since_pause: Array


def init_pending(
    factory: MethodFactory, search: LineSearch, params: Params, secants: SecantState
) -> dict[str, Array]:
    """An inactive search. It is a flat dict, so that `optax.tree.get` finds no field in it."""
    placeholder = _make_placeholder(factory, search, params, secants)
    return jax.tree.map(jnp.zeros_like, schema.encode(placeholder))


def run_update(
    factory: MethodFactory,
    search: LineSearch,
    params: Params,
    arguments: UpdateArguments,
    learning_rate: Any,
    memory: SearchMemory,
    report: SearchReport,
) -> tuple[Vector, SearchMemory, SearchReport]:
    layout, dtype, previous = params.layout, params.dtype, memory.secants
    placeholder = _make_placeholder(factory, search, params, previous)
    origin, setup, state, grad_change, value_change, calls_since_pause = schema.decode(
        memory.pending, placeholder
    )
    driver = _make_driver(search, params, arguments.value, origin, setup)
    value = jnp.asarray(0 if arguments.value is None else arguments.value).astype(dtype)
    evaluation = Evaluation(value=value, grad=arguments.pack_gradient(params), aux=[])
    point, _ = make_point(layout, params.x, evaluation)
    change = vectors.compute_max_norm(dtype, vectors.subtract(point.grad, origin.grad))
    has_paused = ~state.is_active & (origin.grad_norm > 0)
    grad_change = where(has_paused & lax.is_finite(change), change, grad_change)
    value_change = where(has_paused & is_finite(point), abs(value - origin.value), value_change)
    calls_since_pause = where(has_paused, 0, calls_since_pause + 1)
    has_external_change = grad_change > 0

    # Tell. If others move, the slopes give the trial's own effect, unless f rose far beyond theirs.
    step_size, slope = _measure_trial(origin, setup, point)
    trial_value = origin.value + step_size * (setup.slope + slope) / 2
    if arguments.value is not None:
        own_value = maximum(trial_value, value - _MIN_SIGNAL_TO_NOISE * value_change)
        trial_value = where(has_external_change, own_value, value)
    is_trial = state.is_active & (step_size > 0)
    is_unresolved = is_trial & (change < _MIN_SIGNAL_TO_NOISE * grad_change)
    is_unresolved &= trial_value <= origin.value
    _, state = driver.process_trial(
        state._replace(next_step_size=step_size),
        driver.compute_trial_point(step_size),
        evaluation._replace(value=trial_value),
    )
    is_judged = is_trial & ~is_unresolved
    continues, has_ended = is_judged & state.is_active, is_judged & ~state.is_active
    starts = ~(continues | (has_ended & ~state.has_moved))
    has_progress = (has_ended & state.is_accepted) | (has_paused & has_external_change)
    stall_count = where(has_progress, 0, memory.stall_count) + (has_ended & ~state.is_accepted)

    # Prepare the search from this point, which replaces the pending one if it `starts`.
    statistics = Statistics(*memory.stacked_statistics)
    observed = statistics.record_noise(state.noise, origin.value - trial_value)
    statistics = vectors.select(has_ended, observed, statistics)
    statistics = vectors.select(starts, statistics.record_point(point), statistics)
    secants, direction = update_secants(
        factory.build(layout, previous.method_state),
        previous,
        point.x,
        tuple(where(is_finite(point), block, 0) for block in params.pack(arguments.updates)),
        has_pair=is_finite(point) & (previous.scalars.updates_norm > 0),
        should_reset=stall_count > 0,
        value=where(has_external_change | (arguments.value is None), np.inf, value),
        noise=estimate_initial_noise(point, driver.precision, statistics.noise),
        update_mask=starts,
        assumed_fraction=where(is_unresolved, step_size * invert_norm(setup.nominal_step_size), 0),
    )
    new_setup = prepare_search(point, direction, driver.precision, statistics, learning_rate)
    new_setup = _limit_steepest_descent(new_setup, setup)
    new_state = dataclasses.replace(
        driver, origin=point, setup=new_setup, observed_noise=statistics.noise
    ).init_state()
    pauses = has_ended & (state.trial_count >= _LONG_SEARCH_TRIAL_COUNT)
    pauses |= has_external_change & (calls_since_pause >= _PAUSE_PERIOD)
    pauses |= stall_count >= MAX_STALL_COUNT
    origin, setup, state = vectors.select(
        starts, (point, new_setup, new_state), (origin, setup, state)
    )
    state = state._replace(is_active=continues | (starts & new_state.is_active & ~pauses))

    # Ask.
    next_step_size = where(state.is_active, state.next_step_size, 0)
    driver = dataclasses.replace(driver, origin=origin, setup=setup)
    end_x = vectors.select(state.is_active, driver.compute_trial_point(next_step_size), origin.x)
    is_rejected = starts & ~new_state.is_active & (learning_rate != 0)
    pending = _PendingSearch(
        origin=origin,
        setup=setup,
        search=state,
        external_grad_change=grad_change,
        external_value_change=value_change,
        calls_since_pause=calls_since_pause,
    )
    memory = memory._replace(
        secants=secants,
        stacked_statistics=jnp.stack(statistics),
        stall_count=stall_count + (is_rejected & (stall_count < MAX_STALL_COUNT)),
        end_x=end_x,
        pending=schema.encode(pending),
    )
    report = report._replace(
        learning_rate=next_step_size * invert_norm(setup.initial_step_size),
        value=np.inf if arguments.value is None else value,
        grad=layout.unpack_gradient(point.grad),
        info=report.info._replace(num_linesearch_steps=state.trial_count + 1),
    )
    return vectors.subtract(end_x, point.x), memory, report


def _make_driver(
    search: LineSearch, params: Params, value: Any, origin: Point, setup: LineSearchSetup
) -> LineSearchDriver:
    value_dtype = params.dtype if value is None else jnp.result_type(value, 0.0)
    return LineSearchDriver(
        layout=params.layout,
        precision=MachinePrecision.from_dtypes(value_dtype, params.layout.dtypes),
        search=search,
        origin=origin,
        setup=setup,
        observed_noise=lax.full_like(origin.value, 0),
        max_trials=jnp.int32(_MAX_TRIALS),
    )


def _make_placeholder(
    factory: MethodFactory, search: LineSearch, params: Params, secants: SecantState
) -> _PendingSearch:
    """It has the structure and the types of a pending search."""
    origin, method = secants.point, factory.build(params.layout, secants.method_state)
    setup = prepare_single_trial(method.cast_to_history_dtype(origin.grad), origin.value)
    state = _make_driver(search, params, None, origin, setup).init_state()
    return _PendingSearch(
        origin=origin,
        setup=setup,
        search=state,
        external_grad_change=origin.value,
        external_value_change=origin.value,
        calls_since_pause=state.trial_count,
    )


def _measure_trial(origin: Point, setup: LineSearchSetup, point: Point) -> tuple[Array, Array]:
    """The t nearest to `point`, since a later transformation may change the step, and φ'(t)."""
    s = vectors.subtract(vectors.promote(point.x), vectors.promote(origin.x))
    d = vectors.cast(setup.direction, like=s)
    products = [vectors.multiply(vector, d) for vector in (s, d, point.grad)]
    sd, dd, slope = vectors.reduce(origin.value.dtype, products)
    return sd * invert_norm(dd), slope


def _limit_steepest_descent(setup: LineSearchSetup, previous: LineSearchSetup) -> LineSearchSetup:
    """Without curvature information the first trial is long, and would undo a convergence."""
    limit = previous.initial_step_size * previous.direction_norm / setup.direction_norm
    is_limited = (setup.model_step_size == 0) & (limit > 0)
    step_size = where(is_limited, minimum(setup.initial_step_size, limit), setup.initial_step_size)
    return setup._replace(initial_step_size=step_size)
