"""The iterates of solves, over the contours of the loss."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap

from jqn import validation
from jqn.diagnostics.problem import Problem, format_subscript, trace_problem
from jqn.numerics import sharding, trees, vectors
from jqn.plot.runs import Run, add_legend, get_axes, read_runs
from jqn.problem.gradients import AutodiffMode
from jqn.problem.objective import Objective
from jqn.result import Result

_MAX_RESOLUTION = 2000  # four million evaluations, and more points than a screen has pixels
_MAX_MARKER_COUNT = 300  # more markers would hide the line
_LEVEL_COUNT = 14  # as many shades of gray as are easy to distinguish
_MARGIN_FRACTION = 0.2  # of the range of the iterates, so that the contours enclose them


class _Plane(NamedTuple):
    """The points `origin + coordinates @ basis`. It is a line if there is only one variable."""

    origin: np.ndarray
    basis: np.ndarray
    names: list[str]


def path(
    loss_fn: Callable[..., Any],
    result: Result,
    *others: Result,
    args: tuple[Any, ...] = (),
    has_aux: bool | None = None,
    value_and_grad: bool = False,
    autodiff_mode: AutodiffMode = "reverse",
    labels: Sequence[str] | str | None = None,
    entries: tuple[int, int] | None = None,
    resolution: int = 100,
    ax: Axes | None = None,
) -> Axes:
    """Plot the iterates of solves run with `trace="params"`, over `loss_fn(params, *args)`.

    With one variable the loss is a curve, and with two it has contours. With more, the plot shows
    the plane through the first solution in which the iterates vary most.

    >>> import jqn
    >>> def loss(p):
    ...     return (p["a"] - 1) ** 2 + 10 * (p["b"] - p["a"] ** 2) ** 2
    >>> result = jqn.lbfgs(loss, {"a": -1.0, "b": 1.0}, trace="params")
    >>> jqn.plot.path(loss, result).get_xlabel()
    "params['a']"

    Keyword Args:
        args: As for the solve. For a batch, those of one element.
        has_aux, value_and_grad, autodiff_mode: As for the solve. `has_aux` is read from `result`
            by default.
        labels: One for each result.
        entries: Two indices in `ravel_pytree` order, to draw the plane of those variables.
        resolution: The loss is evaluated this many times along each axis.
        ax: Where to draw; a new figure by default.
    """
    runs = read_runs((result, *others), labels, '"params"')
    resolution = max(2, validation.validate_size("resolution", resolution, _MAX_RESOLUTION))
    batch_index = runs[0].batch_indices[0]
    params = jax.tree.map(lambda x: x[batch_index] if isinstance(x, Array) else x, result.params)
    has_aux = result.aux is not None if has_aux is None else has_aux
    problem = trace_problem(
        loss_fn,
        params,
        args,
        has_aux=has_aux,
        value_and_grad=value_and_grad,
        autodiff_mode=autodiff_mode,
    )

    iterates = [_get_iterates(run, problem) for run in runs]
    plane = _choose_plane([rows for run in iterates for rows in run], problem, entries)
    tracks = [[(rows - plane.origin) @ plane.basis.T for rows in run] for run in iterates]
    points = np.concatenate([track for run in tracks for track in run])
    grids = [_make_grid(coordinates, resolution) for coordinates in points.T]
    values = _evaluate_on_plane(problem, plane, np.stack(np.meshgrid(*grids), -1))

    ax = get_axes(ax)
    if len(grids) == 1:
        ax.plot(grids[0], values, color="0.6")
        tracks = [[np.c_[t, _evaluate_on_plane(problem, plane, t)] for t in run] for run in tracks]
    else:
        _draw_contours(ax, grids, values)
    legend_lines = []
    for run, run_tracks in zip(runs, tracks, strict=True):
        legend_lines.append(
            run.draw_lines(ax, [t[:, 0] for t in run_tracks], [t[:, 1] for t in run_tracks])[0]
        )
        color, all_points = legend_lines[-1].get_color(), np.concatenate(run_tracks)
        if len(all_points) <= _MAX_MARKER_COUNT:
            ax.scatter(all_points[:, 0], all_points[:, 1], s=6, color=color, zorder=2)
        starts = np.array([track[0] for track in run_tracks])
        ax.scatter(starts[:, 0], starts[:, 1], s=36, facecolor="white", edgecolor=color, zorder=3)
    ax.set_xlabel(plane.names[0], parse_math=False)
    ax.set_ylabel([*plane.names, "Loss"][1], parse_math=False)
    add_legend(ax, runs, legend_lines)
    return ax


def _get_iterates(run: Run, problem: Problem) -> list[np.ndarray]:
    """For each batch element, a row of real variables for each step."""
    trace: Any = run.result.trace
    like: list[Any] = [
        jax.ShapeDtypeStruct((*trace.value.shape, *leaf.shape), leaf.dtype)
        for leaf in problem.leaves
    ]
    parts = []
    for leaf in trees.get_matching_leaves(
        trace.params, problem.template, like, "Each result's trace"
    ):
        parts += [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf]
    return [
        np.hstack([rows.reshape(len(rows), -1).astype(float) for rows in element])
        for element in zip(*map(run.get_rows, parts), strict=True)
    ]


def _choose_plane(
    iterates: list[np.ndarray], problem: Problem, entries: Sequence[int] | None
) -> _Plane:
    points = np.concatenate(iterates)
    points = points[np.isfinite(points).all(1)]
    if not len(points):
        raise ValueError("No iterate is finite, so there is no path to plot. Check the start.")
    end = next((rows[-1] for rows in iterates if np.isfinite(rows[-1]).all()), points[0])
    size = len(end)
    if entries is not None and not (len(entries) == len(set(entries) & set(range(size))) == 2):
        raise ValueError(f"entries must be two different indices below {size}, not {entries!r}.")
    if entries is not None or size <= 2 or not np.any(points - end):
        indices = list(range(min(size, 2)) if entries is None else entries)
        basis = (np.arange(size) == np.array(indices)[:, None]).astype(float)
        return _Plane(
            origin=end * (1 - basis.sum(0)),
            basis=basis,
            names=[_format_variable(problem, i) for i in indices],
        )
    _, singular_values, directions = np.linalg.svd(points - end, full_matrices=False)
    variance_fractions = (singular_values / np.linalg.norm(singular_values)) ** 2
    names = [
        f"Principal direction {i + 1} ({variance_fractions[i]:.0%} of the variance)"
        for i in range(2)
    ]
    return _Plane(origin=end, basis=directions[:2], names=names)


def _format_variable(problem: Problem, index: int) -> str:
    for leaf_path, leaf in zip(trees.get_leaf_paths(problem.template), problem.leaves, strict=True):
        for part in (".real", ".imag") if jnp.iscomplexobj(leaf) else ("",):
            if index < leaf.size:
                subscript = format_subscript(index, leaf.shape)
                return f"params{jax.tree_util.keystr(leaf_path)}{subscript}{part}"
            index -= leaf.size
    raise IndexError(index)


def _make_grid(coordinates: np.ndarray, resolution: int) -> np.ndarray:
    finite = coordinates[np.isfinite(coordinates)]
    low, high = finite.min(), finite.max()
    is_point = math.isclose(low, high, rel_tol=1e-6)
    margin = (abs(high) / 2 or 1.0) if is_point else _MARGIN_FRACTION * (high - low)
    return np.linspace(low - margin, high + margin, resolution)


def _evaluate_on_plane(problem: Problem, plane: _Plane, coordinates: np.ndarray) -> np.ndarray:
    flat = coordinates.reshape(-1, len(plane.basis))
    values = _compute_values(problem.objective, problem.leaves, plane.origin, plane.basis, flat)
    return np.ma.masked_invalid(np.asarray(values, float).reshape(coordinates.shape[:-1]))


@functools.partial(jax.jit, keep_unused=True)  # the leaves may be all that names the devices
@sharding.with_argument_mesh
def _compute_values(
    objective: Objective, leaves: list[Array], origin: Any, basis: Any, coordinates: Any
) -> Array:
    like = objective.layout.pack(leaves)

    def compute_value(point: Array) -> Array:
        return objective(vectors.unflatten(origin + (point[:, None] * basis).sum(0), like)).value

    return lax.map(compute_value, coordinates)


def _draw_contours(ax: Axes, grids: list[np.ndarray], values: Any) -> None:
    """The levels are quantiles, denser near the minimum, which suits any sign and range of loss."""
    if not values.count() or values.min() == values.max():
        return
    levels = np.unique(np.quantile(values.compressed(), np.linspace(0, 1, _LEVEL_COUNT + 1) ** 2))
    grays = ListedColormap(np.linspace([1, 1, 1], [0.62, 0.65, 0.7], len(levels) - 1))
    bands = ax.contourf(*grids, values, levels, cmap=grays, norm=BoundaryNorm(levels, grays.N))
    ax.contour(*grids, values, levels, colors="0.55", linewidths=0.4, linestyles="solid")
    digits = 2 + math.ceil(math.log10(abs(levels[:2]).max() / (levels[1] - levels[0])))
    ax.figure.colorbar(bands, ax=ax, label="Loss", format=f"%.{max(digits, 3)}g")
