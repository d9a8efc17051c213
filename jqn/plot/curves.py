"""The progress of solves, step by step."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jqn import validation
from jqn.numerics.precision import VALUE_ERROR_ULPS
from jqn.plot.runs import Run, add_legend, get_axes, read_runs
from jqn.result import Result

# A loss that has decreased to this fraction of its initial value is taken to converge to zero.
_ZERO_VALUE_FRACTION = 1e-6

_X_NAMES = {"steps": "Steps", "evals": "Evaluations"}
_Y_NAMES = {
    "value": "Loss",
    "gap": "Loss above the lowest found",
    "grad_norm": "Largest entry of the gradient",
    "step_size": "Step size",
}


def convergence(
    *results: Result,
    labels: Sequence[str] | str | None = None,
    x: str = "steps",
    y: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the progress of solves that were run with `trace=True`, with a color for each result.

    >>> import jqn
    >>> result = jqn.lbfgs(lambda x: (x - 2) ** 4 + x**2, 0.0, trace=True)
    >>> jqn.plot.convergence(result).get_ylabel()
    'Loss above the lowest found'

    Keyword Args:
        labels: One for each result.
        x: "steps" or "evals".
        y: "value", "gap", "grad_norm" or "step_size". The gap is the loss minus the lowest that any
            of the results found for the same batch element. The default is the value if it
            decreases to zero or no solve succeeded, and otherwise the gap.
        ax: Where to draw; a new figure by default.
    """
    runs = read_runs(results, labels, "True")
    validation.validate_choice("x", x, _X_NAMES)
    if y is None:  # lines that are added to an earlier plot use its quantity
        shown = (key for key, name in _Y_NAMES.items() if ax and ax.get_ylabel() == name)
        y = next(shown, None) or _choose_quantity(runs)
    validation.validate_choice("y", y, _Y_NAMES)
    ax, legend_lines, drawn = get_axes(ax), [], []
    for run in runs:
        ys = _compute_gaps(run, runs) if y == "gap" else _get_trace_rows(run, y)
        xs = _get_trace_rows(run, x) if x == "evals" else [np.arange(len(row)) for row in ys]
        legend_lines.append(run.draw_lines(ax, xs, ys)[0])
        drawn += ys

    y_values = np.concatenate(drawn)
    if np.any(y_values > 0) and not np.any(y_values < 0):
        ax.set_yscale("log")  # a line that reaches zero ends below the axes
    ax.set(xlabel=_X_NAMES[x], ylabel=_Y_NAMES[y])
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.grid(alpha=0.3)
    add_legend(ax, runs, legend_lines)
    return ax


def _get_trace_rows(run: Run, field: str) -> list[np.ndarray]:
    rows = run.get_rows(getattr(run.result.trace, field))
    return [np.where(np.isfinite(row), row.astype(float), np.nan) for row in rows]


def _choose_quantity(runs: Sequence[Run]) -> str:
    rows = [row for run in runs for row in _get_trace_rows(run, "value")]
    is_positive = not any(np.any(row < 0) for row in rows)
    if is_positive and any(row[-1] <= _ZERO_VALUE_FRACTION * row[0] for row in rows):
        return "value"
    # The gap to a point that is no minimum would look like convergence.
    return "gap" if any(np.any(run.result.success) for run in runs) else "value"


def _compute_gaps(run: Run, runs: Sequence[Run]) -> list[np.ndarray]:
    """Results with the same shape of batch are taken to solve the same problems."""
    comparable = [
        _get_trace_rows(other, "value")
        for other in runs
        if other.batch_indices == run.batch_indices
    ]
    lowest = [np.fmin.reduce(np.concatenate(rows)) for rows in zip(*comparable, strict=True)]
    relative_error = VALUE_ERROR_ULPS * float(
        jnp.finfo(run.result.value.dtype).eps
    )  # a smaller gap is rounding
    pairs = zip(_get_trace_rows(run, "value"), lowest, strict=True)
    return [np.maximum(row - low, relative_error * abs(low)) for row, low in pairs]
