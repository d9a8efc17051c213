"""The `callback` option."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jqn.execution import host, progress
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.result_arrays import ResultArrays, compute_result_arrays
from jqn.minimizer.state import MinimizerState
from jqn.numerics import sharding, trees
from jqn.numerics.trees import PyTree
from jqn.tracing.cache_keys import HashableWrapper


@dataclasses.dataclass(frozen=True)
class Info:
    """What a callback receives after a step.

    Its arrays are JAX arrays in an eager call, and NumPy arrays under `jit`, `vmap` or `scan`.

    Attributes:
        step: The steps of this call so far, from 1. `steps` is the same.
        evals: The evaluations of this call so far.
        params: The point that the step has reached.
        value: The loss there.
        grad_norm: The largest magnitude in its gradient.
        aux: The second output of the loss under `has_aux`, or else None.
        member: In a batch, the index of this element along each `vmap`, the outermost first.
    """

    step: int
    evals: int
    params: PyTree
    value: Array
    grad_norm: Array
    aux: PyTree
    member: tuple[int, ...] = ()

    @property
    def steps(self) -> int:
        return self.step


class CallbackArrays(NamedTuple):
    """The fields of an `Info`, in a form that can cross `jit`."""

    step: Any
    evals: Any
    params: PyTree
    value: Any
    grad_norm: Any
    aux: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Callback:
    function: HashableWrapper = dataclasses.field(metadata={"static": True})
    aux_structure: Any = dataclasses.field(metadata={"static": True})
    template: PyTree

    @property
    def overrides_exit_code(self) -> bool:
        """Whether a stop after the last step of a whole solve gives `STOPPED`, as SciPy's does."""
        return getattr(self.function.wrapped, "overrides_exit_code", False) is True

    def collect_arrays(
        self, minimizer: Minimizer, state: MinimizerState, arrays: ResultArrays | None = None
    ) -> CallbackArrays:
        arrays = arrays or compute_result_arrays(minimizer, state)
        return CallbackArrays(
            step=state.step_count,
            evals=state.eval_count,
            params=trees.combine_params(self.template, arrays.params),
            value=arrays.value,
            grad_norm=arrays.grad_norm,
            aux=self.aux_structure.unflatten(arrays.aux),
        )

    def call(self, arrays: CallbackArrays) -> bool:
        """Whether to stop, for arrays that are not traced."""
        return _call_function(self.function.wrapped, arrays, ())

    def call_at_run_time(
        self, arrays: CallbackArrays, is_due: Array, bar_handle: Any = None, batch_index: tuple = ()
    ) -> Array:
        """Whether to stop, for one solve or for each element of a batch that `is_due`."""
        function = self.function.wrapped  # JAX keeps `call_each`, so it must hold no tracer

        def call_each(arrays: CallbackArrays, is_due: Any, handle: Any, outer_index: tuple) -> Any:
            should_stop = np.zeros(is_due.shape, np.int32)
            for index in map(tuple, np.argwhere(is_due)):
                element = jax.tree.map(lambda leaf: leaf[(*index, ...)], arrays)  # noqa: B023
                with progress.close_on_error(handle):
                    should_stop[index] = _call_function(function, element, (*outer_index, *index))
            return should_stop

        # Devices that share one solve must call once, and all get the same answer.
        axes = host.get_replicated_axes(is_due)
        inputs = arrays, is_due & host.is_first_device(axes), bar_handle, batch_index
        should_stop = host.call_host(
            call_each, jax.ShapeDtypeStruct(is_due.shape, np.int32), *inputs
        )
        if axes:
            should_stop = lax.psum(sharding.mark_varying(should_stop, axes), tuple(sorted(axes)))
        return is_due & (should_stop > 0)


def _call_function(function: Callable[[Info], Any], arrays: CallbackArrays, index: tuple) -> bool:
    fields = trees.unwrap_static_leaves(arrays)._asdict()
    fields |= {"step": int(arrays.step), "evals": int(arrays.evals)}
    return bool(function(Info(**fields, member=tuple(map(int, index)))))
