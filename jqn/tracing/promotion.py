"""Evaluating a float32 function in float64, also where JAX's 64-bit mode is off."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jqn.numerics.trees import PyTree
from jqn.tracing import jaxprs
from jqn.tracing.cache_keys import CUSTOM_DERIVATIVE_CALLS

# Any other primitive stays in float32. JAX lowers some by tracing Python code, which mixes the two
# dtypes once the 64-bit mode is off again, and a callback or a bit cast depends on the dtype.
_ARITHMETIC = "abs add add_any clamp div dot_general integer_pow max min mul neg sign square sub"
_FUNCTIONS = "cos exp expm1 log log1p logistic pow rsqrt sin sqrt tanh"
_COMPARISONS = "eq ge gt is_finite le lt ne select_n"
_REDUCTIONS = "conv_general_dilated reduce reduce_max reduce_min reduce_sum scatter-add"
_COLLECTIVES = "psum psum_invariant"
_DATA_MOVEMENT = (
    "broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice "
    "gather optimization_barrier pad pvary reshape reshard rev scatter sharding_constraint slice "
    "split squeeze stack stop_gradient tile transpose unstack"
)
_CONTROL_FLOW = "cond scan while"
_PROMOTED_PRIMITIVES = frozenset(
    f"{_ARITHMETIC} {_FUNCTIONS} {_COMPARISONS} {_REDUCTIONS} {_COLLECTIVES} {_DATA_MOVEMENT} "
    f"{_CONTROL_FLOW}".split()
)
_REFERENCE_PRIMITIVES = frozenset({"addupdate", "get", "swap"})
# The parameter that holds the body of each call that is inlined.
_CALL_BODIES = {"jit": "jaxpr", "remat2": "jaxpr"} | dict.fromkeys(
    ("closed_call", *CUSTOM_DERIVATIVE_CALLS), "call_jaxpr"
)


def call_in_float64(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)` with float64 in the place of float32, rounded back at the end.

    That includes the operations on what it closes over. The result has no derivative. A TPU has no
    native float64, and runs `function` as it is.
    """
    traced, output_types = jax.make_jaxpr(function, return_shape=True)(*args)
    if not _can_promote(traced):
        return function(*args)
    jaxpr = jaxprs.convert_constants_to_inputs(traced, traced.eqns, [])
    evaluate = functools.partial(jax.core.eval_jaxpr, jaxpr, [])

    @jax.jit
    def evaluate_promoted(*inputs: Any) -> list[Any]:
        with jax.enable_x64(True):
            return _restore_dtypes(_interpret(jaxpr, *inputs), jaxpr.outvars)

    @jax.custom_batching.custom_vmap
    def call(*inputs: Any) -> list[Any]:
        return lax.platform_dependent(*inputs, tpu=evaluate, default=evaluate_promoted)

    # JAX's batching rules would truncate float64, so they are applied to the float32 function.
    @call.def_vmap
    def call_batched(_: int, is_batched: Sequence[bool], *inputs: Any) -> tuple[Any, list[bool]]:
        batched = jax.vmap(evaluate, tuple(0 if flag else None for flag in is_batched))
        return call_in_float64(batched, *inputs), [True] * len(jaxpr.outvars)

    outputs = call(*traced.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(output_types), outputs)


def is_float64_available(jaxpr: Jaxpr) -> jax.Array:
    """Whether `call_in_float64` promotes a function that evaluates `jaxpr`."""
    can_promote = np.bool_(_can_promote(jaxpr))
    return lax.platform_dependent(tpu=lambda: np.False_, default=lambda: can_promote)


def _can_promote(jaxpr: Jaxpr) -> bool:
    """A `jax.Ref` has a fixed dtype, and `custom_vmap` cannot use the named axis of a `vmap`."""
    axes = {effect.name for effect in jaxpr.effects if hasattr(effect, "name")}
    primitives = (equation.primitive.name for equation in jaxprs.iterate_equations(jaxpr))
    is_manual = axes.issubset(jax.sharding.get_abstract_mesh().manual_axes)
    return is_manual and _REFERENCE_PRIMITIVES.isdisjoint(primitives)


def _interpret(jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    return list(map(_promote, jaxprs.interpret_jaxpr(jaxpr, list(map(_promote, inputs)), _bind)))


def _bind(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    name = equation.primitive.name
    if name in _CALL_BODIES:
        return _interpret(equation.params[_CALL_BODIES[name]], *operands)
    if name not in _PROMOTED_PRIMITIVES or _mixes_float_dtypes(equation):
        outputs = jaxprs.bind_equation(equation, _restore_dtypes(operands, equation.invars))
    else:
        params = {key: _promote_param(value) for key, value in equation.params.items()}
        outputs = jaxprs.bind_equation(equation.replace(params=params), [*map(_promote, operands)])
    return list(map(_promote, outputs))


def _mixes_float_dtypes(equation: JaxprEqn) -> bool:
    """As a product of half-precision operands with a float32 result does."""
    if equation.primitive.name in (*_CONTROL_FLOW.split(), "convert_element_type"):
        return False
    types: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    return len({t.dtype for t in types if jax.dtypes.issubdtype(t.dtype, np.inexact)}) > 1


def _promote_param(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_promote_param, param))
    if isinstance(param, Jaxpr):
        types = (t.update(dtype=_promote_param(t.dtype)) for t in param.in_avals)
        return jax.make_jaxpr(functools.partial(_interpret, param))(*types)
    return np.dtype(np.float64) if isinstance(param, np.dtype) and param == np.float32 else param


def _promote(value: Any) -> Any:
    is_float32 = jax.typeof(value).dtype == np.float32
    return lax.convert_element_type(value, np.float64) if is_float32 else value


def _restore_dtypes(values: list[Any], variables: Sequence[Any]) -> list[Any]:
    return [
        lax.convert_element_type(value, np.float32) if variable.aval.dtype == np.float32 else value
        for value, variable in zip(values, variables, strict=True)
    ]
