"""The `progress` option: a bar on the host, and the means to update it from compiled code."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy from tqdm.auto import tqdm

from jqn.execution import host
from jqn.execution.chunks import ChunkSizeController
from jqn.minimizer.result_arrays import get_status
from jqn.minimizer.state import MinimizerState
from jqn.status import format_statuses
from jqn.termination.rule import NO_LIMIT

_UNOPENED, _HIDDEN = -1, -2  # handles that stand for no bar


class ProgressSnapshot(NamedTuple):
    """What a bar shows. The arrays are those of one solve, or of some elements of a batch."""

    count: Any  # of steps, or of batch elements that are done
    value: Any
    grad_norm: Any
    status: Any

    @classmethod
    def from_state(cls, state: MinimizerState, count: Any) -> ProgressSnapshot:
        value = jnp.where(state.eval_count > 0, state.point.value, np.nan)
        return cls(
            count=count, value=value, grad_norm=state.point.grad_norm, status=get_status(state)
        )


class BarOptions(NamedTuple):
    label: str = ""
    # The caller has set it. The default limit says nothing of how long the solve will take.
    has_max_steps: bool = False


class ProgressBar:
    """Counts the steps of a solve, or the finished elements of a batch. `show` opens it."""

    def __init__(self, options: BarOptions | None) -> None:
        self.options = options or BarOptions()
        self._tqdm: Any = None

    def show(
        self, snapshot: ProgressSnapshot, is_last: bool, max_steps: Any, batch_size: int | None
    ) -> None:
        count, figures = int(snapshot.count), _format_figures(snapshot, is_last)
        if self._tqdm is None:
            (label, has_max_steps), limit = self.options, int(np.max(max_steps, initial=0))
            total = batch_size or (limit if has_max_steps and limit < NO_LIMIT else None)
            unit = " steps" if batch_size is None else " solves"
            self._tqdm = tqdm(
                desc=label, total=total, unit=unit, initial=count, postfix=figures, miniters=0
            )
        self._tqdm.set_postfix_str(figures, refresh=False)
        self._tqdm.update(count - self._tqdm.n)
        if is_last:
            self.close()

    def close(self) -> None:
        if self._tqdm is not None:
            self._tqdm.close()
            self._tqdm = None


def _format_figures(snapshot: ProgressSnapshot, is_last: bool) -> str:
    value, grad_norm, status = (np.ravel(array) for array in snapshot[1:])
    is_known = ~np.isnan(value)
    medians = [np.median(x[is_known]) if is_known.any() else np.nan for x in (value, grad_norm)]
    figures = f"{'median ' * (value.size > 1)}value={medians[0]:.7g}, grad_norm={medians[1]:.2g}"
    if not is_last:
        return figures
    return f"{figures}, {format_statuses(status if status.size > 1 else status[0])}"


_open_bars: host.HandleTable[tuple[ProgressBar, ChunkSizeController]] = host.HandleTable()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ProgressState:
    """A bar as compiled code sees it. Each run of a program has a handle, and a bar, of its own.

    At each update the host says how many evaluations are to pass before the next.
    """

    options: BarOptions = dataclasses.field(metadata={"static": True})
    batch_size: int | None = dataclasses.field(metadata={"static": True})
    first_chunk_size: int = dataclasses.field(metadata={"static": True})
    max_steps: Array
    handle: Array
    remaining_evals: Array

    @classmethod
    def create(
        cls, options: BarOptions, batch_size: int | None, first_chunk_size: int, max_steps: Array
    ) -> ProgressState:
        return cls(
            options=options,
            batch_size=batch_size,
            first_chunk_size=first_chunk_size,
            max_steps=jnp.max(max_steps, initial=0),
            handle=jnp.int32(_UNOPENED),
            remaining_evals=jnp.int32(first_chunk_size),
        )

    def hide_if(self, condition: Array) -> ProgressState:
        return dataclasses.replace(self, handle=jnp.where(condition, _HIDDEN, self.handle))

    def advance(
        self, eval_count: Array, get_snapshot: Callable[[], ProgressSnapshot]
    ) -> ProgressState:
        state = dataclasses.replace(self, remaining_evals=self.remaining_evals - eval_count)
        return lax.cond(
            state.remaining_evals > 0, lambda: state, lambda: state.update(get_snapshot())
        )

    def update(self, snapshot: ProgressSnapshot, is_last: bool = False) -> ProgressState:
        show = functools.partial(_show_by_handle, is_last)
        # One array, since XLA cannot partition a host call that returns several.
        pair = jax.ShapeDtypeStruct((2,), np.int32)
        handle, chunk_size = host.call_host(show, pair, self, host.is_first_device(), snapshot)
        # The zeros keep the types that a `shard_map` has given these.
        handle, chunk_size = 0 * self.handle + handle, 0 * self.remaining_evals + chunk_size
        return dataclasses.replace(self, handle=handle, remaining_evals=chunk_size)


def _show_by_handle(
    is_last: bool, state: ProgressState, is_first_device: Any, snapshot: ProgressSnapshot
) -> tuple[int, int]:
    if state.handle == _HIDDEN or not is_first_device:  # a `shard_map` shows one bar
        return _HIDDEN, NO_LIMIT
    handle, chunk_size = int(state.handle), state.first_chunk_size
    if handle == _UNOPENED:
        bar = ProgressBar(state.options)
        handle = _open_bars.register((bar, ChunkSizeController(chunk_size)))
    else:
        chunk_size = _open_bars[handle][1].update_size()
    with close_on_error(handle):
        _open_bars[handle][0].show(snapshot, is_last, state.max_steps, state.batch_size)
    if is_last:
        del _open_bars[handle]
    return handle, chunk_size


@contextlib.contextmanager
def close_on_error(handle: Any) -> Iterator[None]:
    """An error ends the compiled program, which then never gets to close its bar."""
    try:
        yield
    except BaseException:
        if handle is not None and int(handle) in _open_bars:
            _open_bars.pop(int(handle))[0].close()
        raise
