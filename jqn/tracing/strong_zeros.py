"""Evaluating a function in an arithmetic where zero times infinity is zero."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from jqn.numerics.trees import PyTree, is_inexact
from jqn.tracing import jaxprs

_CONTROL_FLOW_PRIMITIVES = frozenset({"closed_call", "cond", "jit", "remat2", "scan", "while"})


def call_with_strong_zeros(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)`, where a zero factor or numerator gives zero in the place of NaN."""
    jaxpr, output_types = jax.make_jaxpr(function, return_shape=True)(*args)
    outputs = _interpret(jaxpr, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(output_types), outputs)


def _interpret(jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    return jaxprs.interpret_jaxpr(jaxpr, inputs, _bind)


def _bind(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    name = equation.primitive.name
    if name in _CONTROL_FLOW_PRIMITIVES:
        params = {key: _rewrite_param(value) for key, value in equation.params.items()}
        equation = equation.replace(params=params)
    outputs = jaxprs.bind_equation(equation, operands)
    if name not in ("mul", "div") or not is_inexact(outputs[0]):
        return outputs
    has_zero = (operands[0] == 0) | (operands[1] == 0) if name == "mul" else operands[0] == 0
    # Any other result stays, and so keeps its derivative.
    return [jnp.where(has_zero & jnp.isnan(outputs[0]), 0, outputs[0])]


def _rewrite_param(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_rewrite_param, param))
    if not isinstance(param, Jaxpr):
        return param
    return jax.make_jaxpr(functools.partial(_interpret, param))(*param.in_avals)
