"""The gradient of a traced loss, in reverse or in forward mode."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.tracing.closure import TracedFunction, trace_function

type AutodiffMode = Literal["reverse", "forward"]

# What JAX raises for a primitive that it cannot differentiate.
DIFFERENTIATION_ERRORS = (NotImplementedError, TypeError, ValueError)

_HINTS = {
    "reverse": "If loss_fn has only forward derivatives, as with lax.while_loop or "
    'diffrax.ForwardMode(), pass autodiff_mode="forward".',
    "forward": "If loss_fn has only reverse derivatives, as with jax.custom_vjp or diffrax's "
    'default adjoint, pass autodiff_mode="reverse".',
}


def trace_gradient(loss: TracedFunction, leaves: list[Any], mode: AutodiffMode) -> TracedFunction:
    """A function from the leaves to the value, the gradient's leaves and those of aux."""
    try:
        return trace_function(_JITTED_FUNCTIONS[mode], loss, leaves, lift_numbers=False)[0]
    except DIFFERENTIATION_ERRORS as error:
        error.add_note(f"{_HINTS[mode]} To supply the gradient, pass value_and_grad=True.")
        raise


def _compute_reverse(loss: TracedFunction, leaves: list[Array]) -> tuple[Any, ...]:
    def compute_value_and_aux(leaves: list[Array]) -> tuple[Array, list[Array]]:
        value, *aux = loss(leaves)
        return jnp.asarray(value), aux

    (value, aux), grad = jax.value_and_grad(compute_value_and_aux, has_aux=True)(leaves)
    return value, grad, aux


def _compute_forward(loss: TracedFunction, leaves: list[Array]) -> tuple[Any, ...]:
    def join(parts: list[list[Array]]) -> list[Array]:
        return [lax.complex(*part) if len(part) == 2 else part[0] for part in parts]

    def compute_outputs(parts: list[list[Array]]) -> tuple[Array, list[Array]]:
        outputs = loss(join(parts))
        return jnp.asarray(outputs[0]), outputs

    parts = [[leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf] for leaf in leaves]
    slopes, (value, *aux) = jax.jacfwd(compute_outputs, has_aux=True)(parts)
    pairs = zip(join(slopes), leaves, strict=True)
    return value, [slope.conj().astype(leaf.dtype) for slope, leaf in pairs], aux  # as `jax.grad`


# The same function objects for all calls, so that JAX reuses its trace of an equal loss.
GRADIENT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "reverse": _compute_reverse,
    "forward": _compute_forward,
}
_JITTED_FUNCTIONS = {mode: jax.jit(f, inline=True) for mode, f in GRADIENT_FUNCTIONS.items()}
