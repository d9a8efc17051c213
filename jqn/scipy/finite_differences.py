"""Gradients by finite differences (Nocedal and Wright, section 8.1).

The bias of forward differences keeps a solver from reaching a minimum, and from verifying one. They
are used while the gradient is far greater than their error, and central differences after that.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

# Forward differences are used while the gradient is this many times their estimated error.
_MIN_SIGNAL_TO_ERROR_RATIO = 1000
# A central step is at most this fraction of max(|xᵢ|, 1), which limits the truncation error.
_MAX_RELATIVE_STEP = 0.01
# It is at least this fraction of eps^(1/3) |xᵢ|, since the noise in f may exceed one ulp.
_MIN_STEP_FRACTION = 0.03
# A change of f of fewer ulps has under two digits, and is measured again with a longer step.
_MIN_CHANGE_ULPS = 100
# Values on the two sides of x that agree to this many ulps differ only by rounding error.
_ZERO_SLOPE_ULPS = 4


class FiniteDifferences:
    """The gradients of one solve. Each call adapts the steps of the next."""

    def __init__(
        self,
        evaluate_points: Callable[[Iterable[np.ndarray]], list[float]],
        x0: np.ndarray,
        *,
        bounds: tuple[Any, Any],
        absolute_step: Any,
        relative_step: Any,
        is_central: bool,
    ) -> None:
        """The steps are SciPy's `eps`, which takes precedence, and `finite_diff_rel_step`."""
        self._evaluate_points, (self._lower, self._upper) = evaluate_points, bounds
        self._absolute_step, self._relative_step = absolute_step, relative_step
        self._is_central = is_central
        self._min_scale = np.where(x0 == 0, 1, np.minimum(np.abs(x0), 1))  # of an xᵢ near zero
        self._central_step: Any = 0.0
        self._previous: tuple[np.ndarray, np.ndarray] | None = None  # x and its forward differences
        self._curvature = 0.0

    def compute_gradient(self, x: np.ndarray, value: float, eps: float) -> np.ndarray:
        """The gradient at x, where f is `value` with a relative precision of `eps`."""
        user_step = self._get_user_step(x)
        if not self._is_central:
            step = np.where(user_step > 0, user_step, eps**0.5 * np.maximum(np.abs(x), 1))
            grad = self._compute_slopes(x, value, self._make_feasible_step(x, step))
            if self._is_forward_accurate(x, grad, step, eps * abs(value)):
                return grad
            self._is_central = True
        return self._compute_central_gradient(x, value, eps, user_step)

    def _compute_central_gradient(
        self, x: np.ndarray, value: float, eps: float, user_step: np.ndarray
    ) -> np.ndarray:
        """A default step is tuned to change f by eps^(-1/3) ulps. An unresolved one is grown."""
        ulp = eps * abs(value)
        min_step = _MIN_STEP_FRACTION * eps ** (1 / 3) * np.maximum(np.abs(x), self._min_scale)
        max_step = np.maximum(_MAX_RELATIVE_STEP * np.maximum(np.abs(x), 1), user_step)
        step = np.where(user_step > 0, user_step, np.clip(self._central_step, min_step, max_step))
        while True:
            # Next to a bound both points are on one side, which is also of second order.
            with np.errstate(over="ignore"):
                is_two_sided = (x - step >= self._lower) & (x + step <= self._upper)
            outer_step = np.where(is_two_sided, step, self._make_feasible_step(x, 2 * step))
            outer = self._compute_slopes(x, value, outer_step)
            inner = self._compute_slopes(x, value, np.where(is_two_sided, -step, outer_step / 2))
            with np.errstate(all="ignore"):
                change = step * np.fmax(np.abs(outer), np.abs(inner))
                growth = np.sqrt(eps ** (-1 / 3) * ulp / np.maximum(change, ulp))
                grad = np.where(is_two_sided, (outer + inner) / 2, 2 * inner - outer)
                is_finite = np.isfinite(grad)
                self._central_step = np.where(is_finite & (growth > 0), step * growth, 0)
            is_unresolved = is_finite & (change < _MIN_CHANGE_ULPS * ulp) & (step < max_step)
            if not (is_unresolved & (outer_step != 0)).any():
                break
            adapted_step = np.clip(self._central_step, min_step, max_step)
            step = np.where(
                is_unresolved, np.maximum(adapted_step, np.minimum(2 * step, max_step)), step
            )
        # At the boundary of the objective's domain only one side is finite.
        grad = np.where(is_finite, grad, np.where(np.isfinite(outer), outer, inner))
        is_free = self._find_free_variables(x, grad)
        is_zero = (np.abs(grad) <= _ZERO_SLOPE_ULPS * ulp / (2 * step))[is_free].all()
        return np.where(is_zero & is_free, 0, grad)

    def _compute_slopes(self, x: np.ndarray, value: float, step: np.ndarray) -> np.ndarray:
        """(f(x + hᵢeᵢ) − f(x)) / hᵢ, or zero for a variable that its bounds fix."""
        with np.errstate(over="ignore"):
            shifted = np.clip(x + step, self._lower, self._upper)
        indices = np.flatnonzero(shifted != x)

        def generate_points() -> Iterator[np.ndarray]:
            for index in indices:
                point = x.copy()
                point[index] = shifted[index]
                yield point

        values, slopes = np.array(self._evaluate_points(generate_points())), np.zeros_like(x)
        with np.errstate(all="ignore"):
            slopes[indices] = (values - value) / (shifted[indices] - x[indices])
        return slopes

    def _make_feasible_step(self, x: np.ndarray, step: np.ndarray) -> np.ndarray:
        """`step`, reversed or shortened to stay within the bounds."""
        forward, backward = np.minimum(self._upper - x, step), np.minimum(x - self._lower, step)
        return np.where(forward >= backward, forward, -backward)

    def _find_free_variables(self, x: np.ndarray, grad: np.ndarray) -> np.ndarray:
        return ~(((x == self._lower) & (grad >= 0)) | ((x == self._upper) & (grad <= 0)))

    def _get_user_step(self, x: np.ndarray) -> np.ndarray:
        """Zero where there is none, or where it is too short to change x."""
        if self._absolute_step is not None:
            step = np.abs(self._absolute_step)
        else:
            step = 0 if self._relative_step is None else np.abs(self._relative_step * x)
        return np.where(np.abs(x) + step == np.abs(x), 0, step)

    @np.errstate(all="ignore")
    def _is_forward_accurate(
        self, x: np.ndarray, grad: np.ndarray, step: np.ndarray, ulp: float
    ) -> bool:
        """Whether `grad` far exceeds its truncation error plus its rounding error."""
        if not np.isfinite(grad).all():
            return False
        if self._previous is not None and (distance := np.abs(x - self._previous[0]).max()) > 0:
            secant_curvature = np.abs(grad - self._previous[1]).max() / distance
            self._curvature = max(self._curvature / 2, secant_curvature)
        self._previous = x, grad
        error = step * self._curvature / 2 + ulp / step
        signal = np.abs(grad * self._find_free_variables(x, grad)).max()
        return bool(signal > _MIN_SIGNAL_TO_ERROR_RATIO * error.max())
