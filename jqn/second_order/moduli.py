"""Second derivatives of a loss that takes the modulus of a complex zero."""

from jax import Array

from jqn.problem.gradients import AutodiffMode, trace_gradient
from jqn.tracing.closure import TracedFunction, trace_function
from jqn.tracing.rewrites import NONZERO_MODULI


def with_nonzero_moduli(
    loss: TracedFunction, gradient: TracedFunction, mode: AutodiffMode
) -> tuple[TracedFunction, TracedFunction]:
    """`loss`, and the `gradient` that was derived from it, after the rewrite `NONZERO_MODULI`."""
    if not NONZERO_MODULI.applies_to(loss.program):
        return loss, gradient
    rewritten = trace_function(_evaluate, loss, loss.input_types, lift_numbers=False)[0]
    if loss.program == gradient.program:  # the loss returns its own gradient
        return rewritten, rewritten
    return rewritten, trace_gradient(rewritten, loss.input_types, mode)


def _evaluate(loss: TracedFunction, inputs: list[Array]) -> list[Array]:
    return NONZERO_MODULI.evaluate(loss, inputs)
