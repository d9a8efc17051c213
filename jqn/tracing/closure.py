"""Closure conversion: turning a user's function into a value that `jit` can cache on.

`jit` caches on the identity of a function. That compiles again for every new lambda, and it misses
a change in what an old function reads. So each call traces the function again, takes the arrays
and numbers that it read as arguments, and compares what remains by its structure.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jqn.numerics.trees import PyTree, is_inexact, snapshot_array
from jqn.tracing import cache_keys, jaxprs, matrix_order, matrix_precision

_ARITHMETIC_PRIMITIVES = ("add", "sub", "mul", "div")
# A longer program takes about as long to compile as the solver's own code.
_LONG_EQUATION_COUNT = 1000
_HOST_CALL_PRIMITIVES = frozenset(
    {"pure_callback", "io_callback", "debug_callback", "buffer_callback", "ffi_call"}
)


class HashableJaxpr:
    """A jaxpr that equals any other jaxpr of the same computation."""

    def __init__(
        self, jaxpr: Jaxpr, rule_key: cache_keys.RuleKey, source: HashableJaxpr | None = None
    ) -> None:
        self.jaxpr = jaxpr
        # What this was derived from. It is not compared, so it is stale inside a `jit`.
        self.source = source
        self._key = cache_keys.compute_jaxpr_key(jaxpr, rule_key)
        self._hash = hash(self._key)

    @property
    def output_types(self) -> list[Any]:
        return [output.aval for output in self.jaxpr.outvars]

    @functools.cached_property
    def work(self) -> int:
        """About how many array elements one evaluation touches."""
        return jaxprs.estimate_work(self.jaxpr)

    @functools.cached_property
    def is_long(self) -> bool:
        return sum(1 for _ in jaxprs.iterate_equations(self.jaxpr)) > _LONG_EQUATION_COUNT

    @functools.cached_property
    def primitives(self) -> set[str]:
        return {equation.primitive.name for equation in jaxprs.iterate_equations(self.jaxpr)}

    @functools.cached_property
    def precise_evaluator(self) -> Callable[..., list[Any]]:
        return matrix_precision.make_precise_evaluator(self.jaxpr)

    @functools.cached_property
    def with_reordered_products(self) -> HashableJaxpr:
        jaxpr = matrix_order.reorder_products(self.jaxpr)
        return self if jaxpr is self.jaxpr else HashableJaxpr(jaxpr, cache_keys.identify_rule)

    @functools.cached_property
    def is_differentiable(self) -> bool:
        """Whether forward mode can cross every primitive in it."""

        def differentiate(inputs: list[Any]) -> Any:
            variables = {i: x for i, x in enumerate(inputs) if is_inexact(x)}

            def evaluate(variables: dict[int, Any]) -> list[Any]:
                operands = (variables.get(i, x) for i, x in enumerate(inputs))
                return list(filter(is_inexact, jax.core.eval_jaxpr(self.jaxpr, [], *operands)))

            return jax.jvp(evaluate, (variables,), (variables,))

        try:
            jax.make_jaxpr(differentiate)(self.jaxpr.in_avals)
        except NotImplementedError, TypeError, ValueError, jax.errors.UnexpectedTracerError:
            return False
        return True

    @functools.cached_property
    def with_rules_in_key(self) -> HashableJaxpr:
        """Cached, since a rule that cannot be traced makes each such key unique."""
        return HashableJaxpr(self.jaxpr, cache_keys.trace_rule, self.source)

    @functools.cached_property
    def without_rules_in_key(self) -> HashableJaxpr:
        if not self.primitives & cache_keys.CUSTOM_DERIVATIVE_CALLS:
            return self
        return HashableJaxpr(self.jaxpr, cache_keys.ignore_rule, self.source)

    @property
    def is_opaque(self) -> bool:
        """Whether it calls code outside JAX, which cannot be differentiated or inspected."""
        return bool(self.primitives & _HOST_CALL_PRIMITIVES)

    @property
    def has_side_effects(self) -> bool:
        """JAX also lists the use of a named axis as an effect, which does not count."""
        return any(not hasattr(effect, "name") for effect in self.jaxpr.effects)

    @property
    def is_pure(self) -> bool:
        """Whether an extra evaluation cannot be observed."""
        return not (self.is_opaque or self.has_side_effects)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HashableJaxpr) and self._key == other._key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A function from a list of arrays to a list of arrays, as a pytree of what it reads."""

    program: HashableJaxpr = dataclasses.field(metadata={"static": True})
    constants: list[Any]
    raises_precision: bool = dataclasses.field(default=True, metadata={"static": True})

    def __call__(self, inputs: list[jax.Array]) -> list[jax.Array]:
        if self.raises_precision:
            return self.program.precise_evaluator(*self.constants, *inputs)
        return jax.core.eval_jaxpr(self.program.jaxpr, [], *self.constants, *inputs)

    @property
    def input_types(self) -> list[Any]:
        return [variable.aval for variable in self.program.jaxpr.invars[len(self.constants) :]]

    def get_source(self) -> TracedFunction:
        """The function that this was derived from, or else itself. Call it outside `jit`."""
        program = self.program.source or self.program
        constant_count = len(program.jaxpr.invars) - len(self.input_types)
        constants = self.constants[len(self.constants) - constant_count :]
        return dataclasses.replace(self, program=program, constants=constants)

    def with_source(self, source: TracedFunction) -> TracedFunction:
        """This function, as if derived from `source`, whose constants must be its last ones."""
        program = copy.copy(self.program)
        program.source = source.program
        return dataclasses.replace(self, program=program)

    def with_constants(self, constants: list[Any]) -> TracedFunction:
        """This function, with other values for those that its source reads."""
        own_constants = self.constants[: len(self.constants) - len(constants)]
        return dataclasses.replace(self, constants=own_constants + constants)

    def with_default_precision(self) -> TracedFunction:
        """This function, with its matrix products as JAX computes them outside jqn."""
        return dataclasses.replace(self, raises_precision=False)

    def with_reordered_products(self) -> TracedFunction:
        """This function, in a form that is faster to evaluate."""
        return dataclasses.replace(self, program=self.program.with_reordered_products)

    def without_rules_in_key(self) -> TracedFunction:
        """This function, equal to all those that have the same values."""
        return dataclasses.replace(self, program=self.program.without_rules_in_key)

    def with_rules_in_key(self) -> TracedFunction:
        """This function, equal only to those whose derivatives of all orders are the same too."""
        return dataclasses.replace(self, program=self.program.with_rules_in_key)


def call_precisely(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)`, with the precision raised once for all traced functions in `args`.

    That only saves time: JAX would differentiate and batch both platforms' forms of each call.
    """
    nodes, structure = jax.tree.flatten(args, lambda node: isinstance(node, TracedFunction))
    programs = (node.program for node in nodes if isinstance(node, TracedFunction))
    equations = (e for program in programs for e in jaxprs.iterate_equations(program.jaxpr))
    if not any(map(matrix_precision.has_implicit_precision, equations)):
        return function(*args)
    nodes = [n.with_default_precision() if isinstance(n, TracedFunction) else n for n in nodes]
    args = jax.tree.unflatten(structure, nodes)
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    outputs = matrix_precision.make_precise_evaluator(jaxpr)(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


# JAX reuses its trace of a function of an equal program, such as the gradient of a loss.
_derived_programs: weakref.WeakKeyDictionary[Jaxpr, HashableJaxpr] = weakref.WeakKeyDictionary()


def trace_function(
    function: Callable[..., PyTree],
    operands: PyTree,
    inputs: list[Any],
    *,
    is_differentiated: bool = False,
    lift_numbers: bool = True,
) -> tuple[TracedFunction, PyTree]:
    """Trace `function(operands, inputs)`, and bind its operands. Also gives the output's shapes.

    Custom derivative rules count only if the result `is_differentiated`, and then they make it
    differ from every other trace. If `operands` is a traced function of the same inputs, it is the
    source of the result.
    """
    if isinstance(operands, TracedFunction):
        operands = operands.with_default_precision()  # a call of the result raises it
    jaxpr, shapes = _make_jaxpr(function, operands, inputs)
    if _has_nested_constants(jaxpr):
        jaxpr = jaxprs.inline_calls(jaxpr, {"jit": "jaxpr"})
    equations, numbers = _lift_numbers(jaxpr.eqns) if lift_numbers else (jaxpr.eqns, {})
    arrays = map(snapshot_array, (*jaxpr.consts, *jax.tree.leaves(operands)))
    rule_key = cache_keys.identify_rule if is_differentiated else cache_keys.ignore_rule
    source = operands.program if isinstance(operands, TracedFunction) else None
    if (program := _derived_programs.get(jaxpr)) is None:
        converted = jaxprs.convert_constants_to_inputs(jaxpr, equations, list(numbers))
        program = HashableJaxpr(converted, rule_key, source)
    if source is not None and not lift_numbers:
        _derived_programs[jaxpr] = program
    return TracedFunction(program, [*numbers.values(), *arrays]), shapes


def _make_jaxpr(function: Callable[..., PyTree], *args: PyTree) -> tuple[Jaxpr, PyTree]:
    """A jitted `function` finds an earlier trace ten times as fast as `make_jaxpr` does."""
    if isinstance(function, jax.stages.Wrapped):
        traced = function.trace(*args)
        # Otherwise `jit` has made inputs of tracers that the function closed over.
        if len(traced.jaxpr.invars) == len(jax.tree.leaves(args)):
            return traced.jaxpr, traced.out_info
    return jax.make_jaxpr(function, return_shape=True)(*args)


def _has_nested_constants(jaxpr: Jaxpr) -> bool:
    """Whether a jitted function in `jaxpr` holds arrays that it closed over."""
    calls = (e.params["jaxpr"] for e in jaxpr.eqns if e.primitive.name == "jit")
    return any(call.consts or _has_nested_constants(call) for call in calls)


def _lift_numbers(equations: Sequence[JaxprEqn]) -> tuple[list[JaxprEqn], dict[Var, Any]]:
    """Make variables of the floats in plain arithmetic, so that a new weight needs no compile."""
    numbers: dict[Var, Any] = {}

    def lift_operand(operand: Any) -> Any:
        if not isinstance(operand, Literal) or np.asarray(operand.val).dtype.kind not in "fc":
            return operand
        variable = Var(operand.aval)
        numbers[variable] = operand.val
        return variable

    lifted = [
        equation.replace(invars=list(map(lift_operand, equation.invars)))
        if equation.primitive.name in _ARITHMETIC_PRIMITIVES
        else equation
        for equation in equations
    ]
    return lifted, numbers
