"""Comparing jaxprs by structure. What cannot be compared counts as different."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jqn.numerics.trees import is_inexact
from jqn.tracing.jaxprs import bind_equation

CUSTOM_DERIVATIVE_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
# Rules whose derivatives have not begun to repeat by this order count as different.
_MAX_RULE_ORDER = 4
# A constant up to this size, like the tableau of an ODE solver, is compared by value.
_MAX_COMPARED_SIZE = 1024

# Gives the part of a key that stands for the rule of a call with a custom derivative.
type RuleKey = Callable[[JaxprEqn], Hashable]


class HashableWrapper:
    """Compares like its object, or by identity if that is not hashable."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped  # kept alive, so that its identity is not reused
        try:
            self._key: Any = hash(wrapped), type(wrapped), wrapped
        except TypeError:
            self._key = (id(wrapped),)

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HashableWrapper) and self._key == other._key


def ignore_rule(equation: JaxprEqn) -> None:
    return None


def identify_rule(equation: JaxprEqn) -> Hashable:
    """A rule equals only itself."""
    return _compute_key({**equation.params, "call_jaxpr": None}, ignore_rule)


def trace_rule(equation: JaxprEqn, lower_orders: tuple[Hashable, ...] = ()) -> Hashable:
    """The jaxpr of the derivative, and so on for the rules in that, until one recurs."""
    try:
        derivative = _trace_derivative(equation)
    except Exception:  # a rule may reject an input that is never going to be differentiated
        return object()
    key = _compute_key(derivative, ignore_rule)
    if key in lower_orders:
        return lower_orders.index(key)
    if len(lower_orders) == _MAX_RULE_ORDER:
        return object()
    next_order = functools.partial(trace_rule, lower_orders=(*lower_orders, key))
    return _compute_key(derivative, next_order)


def compute_jaxpr_key(jaxpr: Jaxpr, rule_key: RuleKey) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    indices: dict[Var, Hashable] = {variable: index for index, variable in enumerate(inputs)}

    def get_operand_key(operand: Any) -> Hashable:
        if isinstance(operand, Literal):
            return operand.aval, np.asarray(operand.val).tobytes()
        return indices[operand]

    equations = []
    for position, equation in enumerate(jaxpr.eqns):
        params = equation.params
        if equation.primitive.name in CUSTOM_DERIVATIVE_CALLS:
            params = {"call_jaxpr": params["call_jaxpr"], "rule": rule_key(equation)}
        operands = tuple(map(get_operand_key, equation.invars))
        # JAX itself takes the same jitted function to have the same rules.
        is_cached_call = rule_key is not ignore_rule and equation.primitive.name == "jit"
        params_key = _compute_key(params, identify_rule if is_cached_call else rule_key)
        equations.append((equation.primitive, operands, params_key))
        indices.update((out, (position, index)) for index, out in enumerate(equation.outvars))
    outputs = tuple(map(get_operand_key, jaxpr.outvars))
    constants = _compute_key(jaxpr.consts, rule_key)
    return tuple(v.aval for v in inputs), tuple(equations), outputs, constants


def _trace_derivative(equation: JaxprEqn) -> Jaxpr:
    def differentiate(operands: list[Any]) -> Any:
        # The rule does not cover what the function closed over.
        constant_count = equation.params["num_consts"]
        inputs = {i: x for i, x in enumerate(operands) if i >= constant_count and is_inexact(x)}

        def call(inputs: dict[int, Any]) -> list[Any]:
            outputs = bind_equation(equation, [inputs.get(i, x) for i, x in enumerate(operands)])
            return list(filter(is_inexact, outputs))

        if equation.primitive.name == "custom_jvp_call":
            return jax.jvp(call, (inputs,), (jax.tree.map(jax.lax.neg, inputs),))
        outputs, pull_back = jax.vjp(call, inputs)
        return outputs, pull_back(jax.tree.map(jax.lax.neg, outputs))

    return jax.make_jaxpr(differentiate)([operand.aval for operand in equation.invars])


def _is_small_constant(array: Any) -> bool:
    is_numeric = jax.dtypes.issubdtype(array.dtype, np.number)
    is_concrete = not isinstance(array, jax.core.Tracer)
    return is_numeric and is_concrete and array.size <= _MAX_COMPARED_SIZE


def _compute_key(value: Any, rule_key: RuleKey) -> Any:
    if isinstance(value, Jaxpr):
        return compute_jaxpr_key(value, rule_key)
    if isinstance(value, dict):
        return tuple((name, _compute_key(item, rule_key)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(_compute_key(item, rule_key) for item in value)
    if isinstance(value, np.ndarray | jax.Array) and _is_small_constant(value):
        return jax.typeof(value), np.asarray(value).tobytes()
    if value is None or type(value) in (int, bool, str):  # most parameters, so worth a shortcut
        return type(value), value
    return HashableWrapper(value)
