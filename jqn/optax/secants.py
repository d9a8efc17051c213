"""Updating the Hessian approximation from one call of `update` to the next.

A secant pair is the difference of two calls' parameters and input updates, so it is valid whatever
the transformations before and after this one have done. For the same reason the step is measured
here, and is not taken from the line search that proposed it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.directions.protocol import DirectionMethod
from jqn.line_search.protocol import Line, Sample
from jqn.line_search.setup import SearchDirection
from jqn.line_search.step_info import StepInfo
from jqn.numerics import vectors
from jqn.numerics.precision import MachinePrecision
from jqn.numerics.scalars import invert_norm, maximum, where
from jqn.numerics.vectors import Vector
from jqn.optax.methods import MethodFactory
from jqn.optax.params import Params
from jqn.problem.point import Point

# The rounding error of a step that is measured as a difference, in ulps of x.
_STEP_ERROR_ULPS = 2


class SecantScalars(NamedTuple):
    """With g for the input updates, and p = −Hg for the method's full step."""

    updates_norm: Array  # ‖g‖∞
    value: Array  # infinite if it cannot be compared with the next one
    model_slope: Array  # gᵀp, or zero if the method had no curvature information
    model_step_norm: Array  # ‖p‖∞


class SecantState(NamedTuple):
    """The last call. No field has a name that programs pass to `optax.tree.get`."""

    x: Vector
    input_updates: Vector
    stacked_scalars: Array  # one array, since a jitted step takes time for each array of its state
    method_state: Any

    @property
    def scalars(self) -> SecantScalars:
        return SecantScalars(*self.stacked_scalars)

    @property
    def point(self) -> Point:
        """What a method reads of a point, with the input updates as the gradient."""
        norm, value, *_ = self.scalars
        zero = lax.full_like(norm, 0)
        return Point(
            x=self.x,
            value=value,
            grad=self.input_updates,
            aux=[],
            x_norm=zero,
            grad_norm=norm,
            sensitivity=zero,
        )


def init_secants(params: Params, factory: MethodFactory) -> SecantState:
    x = tuple(map(jnp.zeros_like, params.x))
    scalars = jnp.zeros(len(SecantScalars._fields), params.dtype)
    state = SecantState(
        x=x, input_updates=vectors.promote(x), stacked_scalars=scalars, method_state=None
    )
    return state._replace(method_state=factory.init_state(params.layout, state.point))


def update_secants(
    method: DirectionMethod,
    state: SecantState,
    x: Vector,
    updates: Vector,
    *,
    has_pair: Array,
    should_reset: Array,
    value: Any = 0.0,
    noise: Any = np.inf,
    update_mask: Array | None = None,
    assumed_fraction: Array | None = None,
) -> tuple[SecantState, SearchDirection]:
    """The state with a new call, unless `update_mask` is false, and the direction from there.

    If `assumed_fraction` is positive, x moved by that fraction of the method's full step, and y is
    what the method predicted, whatever the updates did.
    """
    previous, dtype = state.scalars, state.stacked_scalars.dtype
    value, noise = (jnp.asarray(scalar).astype(dtype) for scalar in (value, noise))
    precision = MachinePrecision.from_dtypes(dtype, [block.dtype for block in x])
    promoted = vectors.promote(x)
    s = vectors.subtract(promoted, vectors.promote(state.x))
    # The norms only keep products in range or decide tests, so no derivative flows through them.
    magnitudes = tuple(map(abs, vectors.multiply(state.input_updates, promoted)))
    sensitivity, length, updates_norm, x_norm = vectors.reduce(
        dtype, *lax.stop_gradient(([magnitudes], [s, updates, promoted]))
    )
    products = [vectors.multiply(g, s) for g in (state.input_updates, updates)]
    slope, new_slope = vectors.reduce(dtype, products)

    # The step is a multiple of p if the slopes and the norms give the same multiple.
    is_descent = has_pair & (slope < 0) & (previous.model_slope < 0)
    fraction = slope / where(is_descent, previous.model_slope, -1)
    weighted_size = sensitivity * length / abs(lax.stop_gradient(slope))
    tolerance = precision.max_eps**0.5 * length
    tolerance += _STEP_ERROR_ULPS * precision.max_eps * (x_norm + weighted_size)
    is_along = is_descent & (abs(fraction * previous.model_step_norm - length) <= tolerance)
    unit_step_size = where(weighted_size < x_norm, weighted_size, x_norm)

    def normalize(factor: Array, vector: Vector) -> Vector:
        scaled = method.cast_to_history_dtype(vectors.scale(factor, vector))
        return vectors.materialize(tuple(where(has_pair, block, 0) for block in scaled))

    one = lax.full_like(length, 1)
    weights, y = (one, one), vectors.subtract(updates, state.input_updates)
    if assumed_fraction is not None:
        is_assumed = assumed_fraction > 0
        weights = where(is_assumed, assumed_fraction, 1), where(is_assumed, 0, one)
        y = vectors.add_scaled(vectors.scale(weights[1], updates), -weights[0], state.input_updates)
        new_slope = where(is_assumed, slope * (1 - assumed_fraction), new_slope)
    s_scale, y_scale = (
        invert_norm(length),
        invert_norm(maximum(updates_norm, previous.updates_norm)),
    )
    step_size, change = where(has_pair, length, 0), value - previous.value
    current = state.point._replace(x=x, value=value, grad=updates, grad_norm=updates_norm)
    step = StepInfo(
        previous=state.point,
        current=current,
        direction=normalize(s_scale, s),
        direction_norm=one,
        step_size=step_size,
        y=normalize(y_scale, y),
        y_scale=y_scale,
        gradient_weights=weights,
        line=Line(
            slope=where(has_pair, slope * s_scale, 0),
            noise=where(lax.is_finite(change), noise, np.inf),
            resolution=precision.min_eps * unit_step_size,
            is_proposed=is_along,
        ),
        trial=Sample(t=step_size, change=change, slope=where(has_pair, new_slope * s_scale, 0)),
        model_step_fraction=where(is_along, fraction, 0),
        is_accepted=has_pair,
        is_below_precision=step_size <= precision.min_secant_step * unit_step_size,
        has_failed=should_reset,
        should_reset=should_reset,
    )
    method_state = method.update_where(update_mask, state.method_state, step)
    return _compute_direction(
        method, method_state, vectors.select(update_mask, current, state.point)
    )


def _compute_direction(
    method: Any, method_state: Any, point: Point
) -> tuple[SecantState, SearchDirection]:
    method_state, direction = method.compute_direction(method_state, point, None)
    vector, dtype = direction.vector, point.value.dtype
    slope = vectors.dot(dtype, point.grad, vectors.cast(vectors.materialize(vector), point.grad))
    norm = vectors.compute_max_norm(dtype, lax.stop_gradient(vector))
    scalars = SecantScalars(
        updates_norm=point.grad_norm,
        value=point.value,
        model_slope=where(direction.is_steepest_descent, 0, direction.step_size * slope),
        model_step_norm=direction.step_size * norm,
    )
    state = SecantState(
        x=point.x,
        input_updates=point.grad,
        stacked_scalars=jnp.stack(scalars),
        method_state=method_state,
    )
    return state, direction
