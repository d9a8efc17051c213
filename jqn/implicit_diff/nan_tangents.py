"""Marking outputs that depend on a solve's inputs, but that no rule differentiates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jqn.implicit_diff.failure import Failure
from jqn.numerics import sharding
from jqn.numerics.trees import PyTree, copy_tracers, is_inexact


def with_nan_derivatives(outputs: PyTree, inputs: PyTree) -> PyTree:
    """`outputs`, with NaN for the derivative where JAX would give zero.

    The NaN reaches only a derivative that uses them, so they can still be returned beside another.
    """
    traced = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.core.Tracer)]
    return _attach_inputs(outputs, copy_tracers(list(filter(is_inexact, traced))))


@jax.custom_jvp
def _attach_inputs(outputs: PyTree, inputs: list[Array]) -> PyTree:
    return outputs


def _compute_nan_tangents(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    outputs = _attach_inputs(*primals)
    nonzero_tangents = [t for t in tangents[1] if not isinstance(t, SymbolicZero)]
    if not nonzero_tangents:
        return outputs, zero_from_primal(outputs, symbolic_zeros=True)
    has_failed = sharding.mark_varying(jnp.array(True), sharding.get_varying_axes(outputs))
    failure = Failure.from_tangents(has_failed, jnp.zeros((), jnp.float32), nonzero_tangents)

    def make_tangent(output: Array) -> Any:
        if not is_inexact(output):
            return zero_from_primal(output, symbolic_zeros=True)
        return failure.nan_if_failed(jnp.zeros_like(output))

    return outputs, jax.tree.map(make_tangent, outputs)


_attach_inputs.defjvp(_compute_nan_tangents, symbolic_zeros=True)
