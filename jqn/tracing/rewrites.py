"""Evaluating a traced function with the operands of some primitives replaced."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jqn.tracing import jaxprs
from jqn.tracing.cache_keys import CUSTOM_DERIVATIVE_CALLS
from jqn.tracing.closure import HashableJaxpr, TracedFunction

# For each primitive that saturates, the |u| at which its derivative has decayed to exp(−depth).
_SATURATION_LIMITS: dict[str, Callable[[float], float]] = {
    **dict.fromkeys(("exp", "expm1", "logistic"), lambda depth: depth),
    **dict.fromkeys(("erf", "erfc"), math.sqrt),
    "exp2": lambda depth: depth / math.log(2),
    "tanh": lambda depth: depth / 2,
}


@dataclasses.dataclass(frozen=True)
class OperandRewrite:
    """Replaces every use of u, the first operand of an equation that `matches`, by `replace`."""

    matches: Callable[[JaxprEqn], bool]
    replace: Callable[[JaxprEqn, Any], Any]
    is_differentiated: bool  # custom rules must then stay

    def applies_to(self, program: HashableJaxpr) -> bool:
        return self._has_match(program.jaxpr)

    def evaluate(self, function: TracedFunction, inputs: list[Any]) -> list[Any]:
        return self._interpret(function.program.jaxpr, *function.constants, *inputs)

    def _has_match(self, jaxpr: Any) -> bool:
        return isinstance(jaxpr, Jaxpr) and any(map(self.matches, jaxprs.iterate_equations(jaxpr)))

    def _interpret(self, jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
        matches = [e for e in jaxpr.eqns if self.matches(e) and isinstance(e.invars[0], Var)]
        match_by_operand = {equation.invars[0]: equation for equation in matches}

        def bind(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            operands = [
                self.replace(match_by_operand[variable], operand)
                if isinstance(variable, Var) and variable in match_by_operand
                else operand
                for variable, operand in zip(equation.invars, operands, strict=True)
            ]
            if equation.primitive.name not in CUSTOM_DERIVATIVE_CALLS:
                params = {name: self._rewrite(value) for name, value in equation.params.items()}
                equation = equation.replace(params=params)
            elif not self.is_differentiated:
                return self._interpret(equation.params["call_jaxpr"], *operands)
            return jaxprs.bind_equation(equation, operands)

        return jaxprs.interpret_jaxpr(jaxpr, inputs, bind)

    def _rewrite(self, param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(self._rewrite, param))
        if not self._has_match(param):
            return param
        return jax.make_jaxpr(functools.partial(self._interpret, param))(*param.in_avals)


def _is_complex_modulus(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "abs" and jnp.iscomplexobj(equation.invars[0].aval)


def _move_off_zero(_: JaxprEqn, z: Any) -> Any:
    offset = float(jnp.finfo(z.dtype).tiny) ** 0.25  # its square and its cube are still in range
    return jnp.where(z == 0, z + offset, z)


def _can_saturate(equation: JaxprEqn) -> bool:
    is_listed = equation.primitive.name in _SATURATION_LIMITS
    return is_listed and not jnp.iscomplexobj(equation.invars[0].aval)


def _clip_to_unsaturated(equation: JaxprEqn, u: Any) -> Any:
    depth = -0.5 * math.log(float(jnp.finfo(u.dtype).eps))
    limit = _SATURATION_LIMITS[equation.primitive.name](depth)
    return jnp.clip(u, -limit, limit)


# JAX finds no curvature in `abs(z) ** 2` at a complex z of exactly zero, which is where a
# least-squares solve tends to end. This moves z off zero, by far less than any rounding error.
NONZERO_MODULI = OperandRewrite(_is_complex_modulus, _move_off_zero, is_differentiated=True)

# In the jaxpr of a gradient, this keeps the derivatives of exp, tanh and their kin above √eps. A
# component that is zero only through underflow or rounding is then no longer zero. An entropy's
# log-probability is such an operand too, and once clipped it does not pass for an amplitude.
DESATURATION = OperandRewrite(_can_saturate, _clip_to_unsaturated, is_differentiated=False)


def may_saturate(program: HashableJaxpr) -> bool:
    """Whether it has an operation that saturates, or could hide one."""
    return program.is_opaque or DESATURATION.applies_to(program)
