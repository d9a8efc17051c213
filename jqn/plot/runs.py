"""Reading results, and drawing a line for each batch element."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jqn.numerics import trees
from jqn.result import Result

_MAX_LINE_COUNT = 200  # of one batch; more lines would only overlap
# The opacity of a line decreases with the number of lines, down to this value.
_MIN_ALPHA = 0.2


class Run(NamedTuple):
    """A result, and which elements of its batch to draw."""

    result: Result
    label: str | None
    batch_indices: list[tuple[int, ...]]

    def get_rows(self, recorded: Any) -> list[np.ndarray]:
        """For each batch element, the rows of a trace's array that its solve has filled."""
        array, steps = np.asarray(recorded), np.asarray(self.result.steps)
        return [array[batch_index][: steps[batch_index] + 1] for batch_index in self.batch_indices]

    def draw_lines(
        self, ax: Axes, xs: Sequence[Any], ys: Sequence[Any], **style: Any
    ) -> list[Line2D]:
        """Lines of one color. Each ends in a dot if its solve succeeded, or else in a cross."""
        success, lines = np.asarray(self.result.success), []
        if len(self.batch_indices) > 1:
            style |= {"linewidth": 0.9, "alpha": max(_MIN_ALPHA, len(self.batch_indices) ** -0.25)}
        for batch_index, x, y in zip(self.batch_indices, xs, ys, strict=True):
            marker = "o" if success[batch_index] else "x"
            lines += ax.plot(x, y, marker=marker, markevery=[-1], markersize=7, **style)
            style["color"] = lines[0].get_color()
        if self.label is not None:
            lines[0].set_label(self.label)
        return lines


def read_runs(
    results: Sequence[Result], labels: Sequence[str] | str | None, trace: str
) -> list[Run]:
    """`trace` is the value of that option which the plot needs."""
    if not results:
        raise TypeError("Give at least one result to plot.")
    for result in results:
        _validate_result(result, trace)
    names: list[str | None] = [None]
    if labels is not None:
        names = [labels] if isinstance(labels, str) else list(map(str, labels))
    elif len(results) > 1:
        names = [f"result {index + 1}" for index in range(len(results))]
    if len(names) != len(results):
        raise ValueError(f"Give one label for each result: {len(results)}, not {len(names)}.")
    return list(map(_make_run, results, names, strict=True))


def _validate_result(result: Any, trace: str) -> None:
    if not isinstance(result, Result):
        raise TypeError(
            f"Expected a jqn.Result, not a {type(result).__name__}. Unpack several results with *, "
            "and give labels and args by keyword."
        )
    if trees.is_traced(result):
        raise TypeError("A plot reads the values of a result. Draw it outside jit or vmap.")
    if result.trace is None or (trace != "True" and result.trace.params is None):
        raise ValueError(f"This result has no trace to plot. Solve with trace={trace}.")
    if result.status.size == 0:
        raise ValueError("This result is an empty batch, so there is nothing to plot.")


def _make_run(result: Result, label: str | None) -> Run:
    size, shape = result.status.size, result.status.shape
    flat_indices = np.linspace(0, size - 1, min(size, _MAX_LINE_COUNT)).round().astype(int)
    if size > _MAX_LINE_COUNT:
        label = f"{label + ', ' if label else ''}{_MAX_LINE_COUNT} of {size:,} solves"
    return Run(
        result=result,
        label=label,
        batch_indices=[tuple(map(int, np.unravel_index(i, shape))) for i in flat_indices],
    )


def get_axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def add_legend(ax: Axes, runs: Sequence[Run], lines: Sequence[Line2D]) -> None:
    """Labels are plain text, though matplotlib would hide `_a` and typeset `$a$`."""
    run_labels = {
        line: run.label for run, line in zip(runs, lines, strict=True) if run.label is not None
    }
    if run_labels:
        existing = zip(*ax.get_legend_handles_labels(), strict=True)
        entries = {
            handle: text for handle, text in existing if handle not in run_labels
        } | run_labels
        legend = ax.legend(list(entries), list(entries.values()))
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True):
            text.set_parse_math(False)
            if isinstance(handle, Line2D):
                handle.set(alpha=1, marker="")
