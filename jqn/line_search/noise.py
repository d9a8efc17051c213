"""The rounding error of f as a line search sees it. Each estimate is local to the current point."""

from jax import Array, lax

from jqn.line_search.protocol import Sample
from jqn.numerics.precision import VALUE_ERROR_ULPS, MachinePrecision
from jqn.numerics.scalars import maximum, minimum, where
from jqn.problem.point import Point

# A change of f is rounding error if it is this many times what the slopes explain,
_UNEXPLAINED_FACTOR = 4
# and at most this many ulps of the terms that may have cancelled in f.
_MAX_CANCELLATION_ULPS = 64
# A nonzero f is seldom this many times smaller than its own error. A larger rise is a pole.
_MAX_RELATIVE_RISE = 16
# A step that lowers f by this many times the noise has left the region where that was measured.
_EXPIRY_FACTOR = 100


def estimate_initial_noise(point: Point, precision: MachinePrecision, observed: Array) -> Array:
    """The error from rounding f or from rounding x, unless a larger one has been `observed`."""
    from_value = VALUE_ERROR_ULPS * precision.value_eps * abs(point.value)
    return maximum(maximum(from_value, precision.min_eps * point.sensitivity), observed)


def update_noise(
    noise: Array,
    sample: Sample,
    *,
    value: Array,
    initial_slope: Array,
    unit_step_size: Array,
    precision: MachinePrecision,
) -> Array:
    """Raise `noise` if f changed, over a short distance, by far more than its slopes explain.

    A loss whose terms cancel has errors far above its last digit. The terms are about as large as
    the change of f over the size of x, which the curvature along the line gives.
    """
    jump = abs(sample.change)
    explained = sample.t * maximum(abs(sample.slope), abs(initial_slope))
    # Across a discontinuity the curvature would seem unbounded, hence the limit on the ratio.
    ratio = minimum(unit_step_size / sample.t, precision.value_eps**-0.5)
    term_size = abs(value) + abs(sample.slope - initial_slope) * unit_step_size * ratio
    is_noise = (ratio * precision.local_step >= 1) & (jump > _UNEXPLAINED_FACTOR * explained)
    is_noise &= jump <= _MAX_CANCELLATION_ULPS * precision.value_eps * term_size
    is_noise &= (sample.change <= _MAX_RELATIVE_RISE * abs(value)) | (value == 0)
    return where(is_noise & lax.is_finite(2 * jump), maximum(noise, 2 * jump), noise)


def carry_noise(noise: Array, decrease: Array) -> Array:
    """The noise to assume in the next line search, after a step with this decrease of f."""
    return where(decrease <= _EXPIRY_FACTOR * noise, noise, 0)
