"""Interpreting and inspecting a jaxpr."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

# The size assumed for a symbolic dimension of `jax.export`, when estimating work.
_SYMBOLIC_DIMENSION_SIZE = 1000

type EquationRule = Callable[[JaxprEqn, list[Any]], list[Any]]


def bind_equation(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    with equation.ctx.manager:
        primitive = equation.primitive
        outputs = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def interpret_jaxpr(jaxpr: Jaxpr, inputs: Sequence[Any], rule: EquationRule) -> list[Any]:
    """The outputs of `jaxpr`, where `rule(equation, operands)` gives those of each equation."""
    values = evaluate_equations(jaxpr, jaxpr.eqns, inputs, rule)
    return _read_operands(values, jaxpr.outvars)


def evaluate_equations(
    jaxpr: Jaxpr, equations: Sequence[JaxprEqn], inputs: Sequence[Any], rule: EquationRule
) -> dict[Var, Any]:
    """The values of the constants and inputs of `jaxpr`, and of the outputs of `equations`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *inputs], strict=True))
    for equation in equations:
        outputs = rule(equation, _read_operands(values, equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))
    return values


def _read_operands(values: Mapping[Var, Any], operands: Sequence[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in operands]


def inline_calls(jaxpr: Jaxpr, calls: Mapping[str, str]) -> Jaxpr:
    """`jaxpr` with the equations and the constants of each function that it calls.

    `calls` has the names of the primitives to inline, and of the parameters that hold their jaxprs.
    Tracing them again would make new objects of their custom rules, which no cache key matches.
    """
    equations: list[JaxprEqn] = []
    constants: dict[Var, Any] = {}

    def append_equations(inner: Jaxpr, operands: Sequence[Any]) -> list[Any]:
        renamed = dict(zip(inner.invars, operands, strict=True))
        for variable, constant in zip(inner.constvars, inner.consts, strict=True):
            renamed[variable] = Var(variable.aval)
            constants[renamed[variable]] = constant

        def rename(operands: Sequence[Any]) -> list[Any]:
            return [x if isinstance(x, Literal) else renamed[x] for x in operands]

        for equation in inner.eqns:
            if (name := calls.get(equation.primitive.name)) is not None:
                outputs = append_equations(equation.params[name], rename(equation.invars))
            else:
                outputs = [Var(variable.aval) for variable in equation.outvars]
                equations.append(equation.replace(rename(equation.invars), outputs))
            renamed.update(zip(equation.outvars, outputs, strict=True))
        return rename(inner.outvars)

    outputs = append_equations(jaxpr, jaxpr.invars)
    inputs, values = [*constants, *jaxpr.invars], list(constants.values())
    debug_info = jaxpr.debug_info.with_unknown_names()
    return Jaxpr([], inputs, outputs, equations, jaxpr.effects, debug_info).with_consts(values)


def convert_constants_to_inputs(
    jaxpr: Jaxpr, equations: Sequence[JaxprEqn], new_inputs: Sequence[Var]
) -> Jaxpr:
    """`jaxpr` with these equations, and with `new_inputs` and its constants as its first inputs.

    It holds no value of a constant, and so keeps no tracer alive.
    """
    inputs = [*new_inputs, *jaxpr.constvars, *jaxpr.invars]
    debug_info = jaxpr.debug_info.with_unknown_names()
    return Jaxpr([], inputs, jaxpr.outvars, equations, jaxpr.effects, debug_info)


def replace_equations(node: Any, replace: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """A jaxpr, an equation or a parameter, with `replace` applied to each equation at any depth.

    It is the same object if nothing in it changes.
    """
    if isinstance(node, JaxprEqn):
        values = tuple(node.params.values())
        if (replaced := replace_equations(values, replace)) is not values:
            node = node.replace(params=dict(zip(node.params, replaced, strict=True)))
        return replace(node)
    if isinstance(node, Jaxpr):
        equations = tuple(node.eqns)
        if (replaced := replace_equations(equations, replace)) is not equations:
            return node.replace(eqns=replaced)
    elif isinstance(node, tuple):
        items = tuple(replace_equations(item, replace) for item in node)
        if any(new is not old for new, old in zip(items, node, strict=True)):
            return getattr(node, "_make", tuple)(items)
    return node


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All equations, those of nested jaxprs included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


def estimate_work(jaxpr: Jaxpr) -> int:
    """The size of the largest array in each equation, summed, with scans unrolled."""
    return sum(map(estimate_equation_work, jaxpr.eqns))


def count_largest_result(jaxpr: Jaxpr, inputs: Sequence[Var]) -> int:
    """The size of the largest array that `jaxpr` computes from `inputs`."""
    dependent, size = set(inputs), 0
    for equation in jaxpr.eqns:
        flags = [isinstance(operand, Var) and operand in dependent for operand in equation.invars]
        if any(flags):
            dependent.update(equation.outvars)
            for result in equation.outvars:
                size = max(size, count_elements(get_shape(result)))
            for inner in jaxprs_in_params(equation.params):
                # The last operands of a call, a branch or a loop's body are its inputs.
                pairs = zip(reversed(inner.invars), reversed(flags), strict=False)
                size = max(size, count_largest_result(inner, [v for v, flag in pairs if flag]))
    return size


def estimate_equation_work(equation: JaxprEqn) -> int:
    inner = list(jaxprs_in_params(equation.params))
    if inner and not equation.primitive.name.startswith("scatter"):
        return count_elements([equation.params.get("length", 1)]) * sum(map(estimate_work, inner))
    shapes = map(get_shape, (*equation.invars, *equation.outvars))
    return max(map(count_elements, shapes), default=0)


def get_shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def count_elements(shape: Sequence[Any]) -> int:
    return math.prod(size if isinstance(size, int) else _SYMBOLIC_DIMENSION_SIZE for size in shape)
