"""Checking a gradient, leaf by leaf."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn import validation
from jqn.diagnostics.problem import format_subscript, trace_problem
from jqn.diagnostics.step_size_sweep import LineEvaluation, SlopeComparison, StepSizeSweep
from jqn.numerics import sharding, trees
from jqn.numerics.trees import PyTree
from jqn.problem.gradients import AutodiffMode
from jqn.tracing.closure import TracedFunction

_MAX_COMPONENTWISE_SIZE = 256  # up to this many variables, checking each takes about a second
_MAX_DIRECTION_COUNT = 1_000_000  # more would take hours, so it is taken for a mistake
_MAX_LISTED_LEAF_COUNT = 8  # keeps a printed check on one screen
# The default `rtol` is eps to this power, well above the eps^(2/3) of a central difference, and at
# least `_MIN_DEFAULT_RTOL`, which allows for a gradient from an iterative method.
_RTOL_EXPONENT, _MIN_DEFAULT_RTOL = 0.4, 1e-5
# One kind of random direction limits each component's slope to this quantile of them all.
_SLOPE_QUANTILE = 0.1


@dataclasses.dataclass(frozen=True, repr=False)
class GradientCheck:
    """What `check_gradient` found. It is true if `ok`, and printing it says what is wrong.

    Attributes:
        ok: Whether `error` is within the tolerance.
        error: The largest relative error of a slope; inf if the loss or gradient is not finite.
        worst: The path of the leaf with that error, as `jax.tree_util.keystr` writes it.
        errors: The largest error of each leaf, by path.
    """

    ok: bool
    error: float
    worst: str
    errors: dict[str, float]
    _details: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        summary = f"GradientCheck(ok={self.ok}, error={self.error:.2g}, worst={self.worst!r})"
        return "\n".join([summary, *self._details])


class _LeafReport(NamedTuple):
    error: float
    error_message: str
    is_unresolved: bool = (
        False  # no difference could distinguish the gradient from one of half the size
    )


def check_gradient(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    *,
    has_aux: bool = False,
    value_and_grad: bool = False,
    autodiff_mode: AutodiffMode = "reverse",
    rtol: float | None = None,
    directions: int = 8,
    seed: int = 0,
) -> GradientCheck:
    """Compare the gradient of `loss_fn(params, *args)` with central differences. Not for `jit`.

    Each step is searched for, so that the check depends on neither the scale or offset of the loss
    nor the units of `params`. Each leaf is checked separately.

    >>> import jqn
    >>> def loss(p):
    ...     return p["a"] ** 2 + p["b"] ** 3, {"a": 2 * p["a"], "b": 2 * p["b"] ** 2}
    >>> check = jqn.check_gradient(loss, {"a": 1.0, "b": 2.0}, value_and_grad=True)
    >>> check.ok, check.worst, round(check.error, 2)
    (False, "['b']", 0.33)

    Keyword Args:
        has_aux, value_and_grad, autodiff_mode: As for `lbfgs`.
        rtol: The relative error to allow, beyond what the differences can resolve. By default
            1e-5 in float64 and 1.7e-3 in float32.
        directions: With more than 256 variables in all, how many random directions are used for the
            elements of a larger leaf.
        seed: Of those directions.
    """
    objective, leaves, template = trace_problem(
        loss_fn,
        params,
        args,
        has_aux=has_aux,
        value_and_grad=value_and_grad,
        autodiff_mode=autodiff_mode,
    )
    if trees.is_traced((objective, leaves)):
        raise TypeError("check_gradient reads the values of the loss. Call it outside jit or vmap.")
    if rtol is not None and not 0 < rtol < 1:
        raise ValueError(f"rtol must be between 0 and 1, or None, not {rtol!r}.")
    direction_count = validation.validate_size("directions", directions, _MAX_DIRECTION_COUNT)
    if objective.layout.size <= _MAX_COMPONENTWISE_SIZE:
        direction_count = _MAX_COMPONENTWISE_SIZE
    function, rng = jax.tree.map(jnp.asarray, objective.function), np.random.default_rng(seed)
    value, *gradient = _evaluate_with_gradient(function, leaves)

    def check_leaf(index: int) -> _LeafReport:
        eps = max(objective.precision.value_eps, float(jnp.finfo(leaves[index].dtype).eps))
        leaf = _LeafChecker(
            function=function,
            leaves=leaves,
            index=index,
            value=float(value),
            gradient=_flatten_real(gradient[index]),
            eps=eps,
        )
        with np.errstate(all="ignore"):  # long steps overflow
            return leaf.check_slopes(
                rtol or max(_MIN_DEFAULT_RTOL, eps**_RTOL_EXPONENT), direction_count, rng
            )

    paths = map(jax.tree_util.keystr, trees.get_leaf_paths(template))
    return _summarize_reports(
        {path: check_leaf(i) for i, path in enumerate(paths) if leaves[i].size}
    )


def _summarize_reports(reports: dict[str, _LeafReport]) -> GradientCheck:
    ranked = sorted(
        reports, key=lambda p: (bool(reports[p].error_message), reports[p].error), reverse=True
    )
    messages = [
        f"  params{path}{reports[path].error_message}"
        for path in ranked
        if reports[path].error_message
    ]
    unresolved = [f"params{path}" for path in ranked if reports[path].is_unresolved]
    details = _truncate_list(messages)
    if messages:
        details.append(
            "Check a gradient that you return, custom_jvp and custom_vjp rules, stop_gradient, and "
            "NaN in the data or in the branch that a jnp.where leaves out."
        )
    if unresolved:
        details.append(
            f"The gradient of {', '.join(_truncate_list(unresolved))} is too small for "
            "differences to confirm, as at a minimum or in a huge loss. Check at another point "
            "too, or in float64."
        )
    errors = {path: report.error for path, report in reports.items()}
    return GradientCheck(
        ok=not messages,
        error=errors[ranked[0]],
        worst=ranked[0],
        errors=errors,
        _details=tuple(details),
    )


def _truncate_list(items: list[str]) -> list[str]:
    omitted_count = len(items) - _MAX_LISTED_LEAF_COUNT
    return items[:_MAX_LISTED_LEAF_COUNT] + (
        [f"and {omitted_count} more"] if omitted_count > 0 else []
    )


@dataclasses.dataclass(frozen=True)
class _LeafChecker:
    """The loss as a function of one leaf."""

    function: TracedFunction
    leaves: list[Array]
    index: int
    value: float
    gradient: np.ndarray
    eps: float

    def check_slopes(
        self, rtol: float, direction_count: int, rng: np.random.Generator
    ) -> _LeafReport:
        x = _flatten_real(self.leaves[self.index])
        if not (is_finite := np.isfinite(self.gradient)).all():
            component = int(is_finite.argmin())
            name = self._format_component(component)
            message = f"{name}: the gradient is {self.gradient[component]}"
            return _LeafReport(error=math.inf, error_message=message)
        if not math.isfinite(self.value):
            return _LeafReport(error=math.inf, error_message=f": the loss is {self.value}")

        comparisons = [
            (self._compare_slopes(x, direction, rtol), direction)
            for direction in _generate_directions(x, self.gradient, direction_count, rng)
        ]
        worst, direction = max(comparisons, key=lambda pair: pair[0].compute_error(rtol))
        if not worst.is_mismatch(rtol):
            is_unresolved = all(
                comparison.error_bound > comparison.magnitude / 2 for comparison, _ in comparisons
            )
            return _LeafReport(
                error=worst.compute_error(rtol), error_message="", is_unresolved=is_unresolved
            )
        location, slope, measured = ", along a random direction", worst.slope, worst.measured
        if len(components := np.flatnonzero(direction)) == 1:
            location, slope = (
                self._format_component(int(components[0])),
                self.gradient[components[0]],
            )
            measured = slope + (worst.measured - worst.slope) / direction[components[0]]
        slopes = f"the gradient gives {slope:.6g}, but differences give {measured:.6g}"
        return _LeafReport(error=worst.compute_error(rtol), error_message=f"{location}: {slopes}")

    def _compare_slopes(self, x: np.ndarray, direction: np.ndarray, rtol: float) -> SlopeComparison:
        leaf = self.leaves[self.index]
        real = jnp.finfo(leaf.dtype).dtype

        def evaluate_at(t: float) -> LineEvaluation:
            # A step that the dtype represents exactly, with either sign.
            length = (abs(x) + abs(t * direction)).astype(real).astype(float) - abs(x)
            step = np.copysign(length, t * direction)
            moved = (x + step).astype(real).view(leaf.dtype).reshape(leaf.shape)
            leaves = list(self.leaves)
            leaves[self.index] = jax.device_put(moved, leaf.sharding if leaf.committed else None)
            value, *gradient = _evaluate_with_gradient(self.function, leaves)
            slope = _flatten_real(gradient[self.index]) @ step
            return LineEvaluation(
                value=float(value),
                slope=float(slope / t),
                initial_slope=float(self.gradient @ step / t),
            )

        is_at_zero = not x[direction != 0].any()
        return StepSizeSweep(evaluate_at, self.value, self.eps, is_at_zero).compare_slopes(rtol)

    def _format_component(self, component: int) -> str:
        leaf, part = self.leaves[self.index], ""
        if jnp.iscomplexobj(leaf):
            component, part = component // 2, (".real", ".imag")[component % 2]
        return format_subscript(component, leaf.shape) + part


def _generate_directions(
    x: np.ndarray, gradient: np.ndarray, direction_count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Directions whose components are about as large as those of `x`."""
    sizes = np.where(x == 0, 1, abs(x))
    if x.size <= direction_count:
        yield from (
            np.where(np.arange(x.size) == component, sizes, 0) for component in range(x.size)
        )
        return
    typical = np.mean(abs(x)) or 1.0
    sizes = np.where(x == 0, typical, sizes)
    for index in range(direction_count):
        weights = rng.uniform(0.5, 1.5, x.size) * rng.choice([-1, 1], x.size)
        if index % 4 == 0:
            yield weights * sizes
        elif index % 4 == 1:  # along the gradient, so that a small error in every component adds up
            yield np.where(gradient == 0, weights, np.copysign(weights, gradient)) * sizes
        elif index % 4 == 2:  # so that components near zero direction_count as much as the rest
            yield weights * typical
        else:  # so that large slopes do not dominate the rest
            slopes = abs(gradient) * sizes
            yield weights * sizes * np.fmin(1, np.quantile(slopes, _SLOPE_QUANTILE) / slopes)


def _flatten_real(array: Array) -> np.ndarray:
    """The real variables in float64, each imaginary part after its real part."""
    return (
        np.asarray(array).astype(complex if jnp.iscomplexobj(array) else float).ravel().view(float)
    )


@jax.jit
@sharding.with_argument_mesh
def _evaluate_with_gradient(function: TracedFunction, leaves: list[Array]) -> list[Array]:
    """The value, and then for each leaf the direction of steepest ascent."""
    return [jnp.conj(output) for output in function(leaves)[: 1 + len(leaves)]]
