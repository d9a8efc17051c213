"""Evaluating a jaxpr with its float32 matrix products at full precision.

An accelerator rounds their operands to 10 bits or fewer by default, which is more noise than a line
search can tolerate. A CPU never does, and is up to ten times slower if asked for full precision.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jqn.tracing.jaxprs import replace_equations

_PRODUCT_PRIMITIVES = ("dot_general", "ragged_dot_general", "conv_general_dilated")


def make_precise_evaluator(jaxpr: Jaxpr) -> Callable[..., list[Any]]:
    """A function of the inputs of `jaxpr`. A precision that the user has set is unchanged."""
    evaluate = functools.partial(jax.core.eval_jaxpr, jaxpr, jaxpr.consts)
    precise = replace_equations(jaxpr, _raise_precision)
    if precise is jaxpr:
        return evaluate
    evaluate_precise = functools.partial(jax.core.eval_jaxpr, precise, jaxpr.consts)
    select = functools.partial(lax.platform_dependent, cpu=evaluate, default=evaluate_precise)
    return jax.jit(select, inline=True)  # so that all call sites share one trace


def has_implicit_precision(equation: JaxprEqn) -> bool:
    operands: list[Any] = [variable.aval for variable in equation.invars]
    # JAX has already written `jax_default_matmul_precision`, if set, into the equation.
    return (
        equation.primitive.name in _PRODUCT_PRIMITIVES
        and equation.params["precision"] is None
        and any(operand.dtype in (np.float32, np.complex64) for operand in operands)
    )


def _raise_precision(equation: JaxprEqn) -> JaxprEqn:
    if not has_implicit_precision(equation):
        return equation
    return equation.replace(params={**equation.params, "precision": (lax.Precision.HIGHEST,) * 2})
