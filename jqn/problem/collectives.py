"""Rejecting a function that communicates between devices which solve different problems.

Those devices evaluate it different numbers of times, so they would deadlock.
"""

from typing import Any

import jax

from jqn.tracing import jaxprs
from jqn.tracing.closure import TracedFunction


def validate_collectives(name: str, function: TracedFunction, axes: frozenset[Any]) -> None:
    """The problems differ along `axes`."""
    if not axes:
        return
    if shared := axes & _find_collective_axes(function.program.jaxpr):
        raise ValueError(
            f"Each device along the axis {min(shared)!r} of shard_map has its own problem, but "
            f"{name} applies a collective over that axis, which would deadlock. For one problem, "
            "the loss and the constraints must be the same on all devices, as after psum. For one "
            "on each device, apply the collective to the data before the solve, or to the result."
        )


def _find_collective_axes(jaxpr: Any) -> set[Any]:
    """JAX lists the use of a named axis as an effect. `axis_index` has one too, but no operand."""
    return {
        getattr(effect, "name", None)
        for equation in jaxprs.iterate_equations(jaxpr)
        if equation.invars and not any(hasattr(p, "eqns") for p in jax.tree.leaves(equation.params))
        for effect in equation.effects
    }
