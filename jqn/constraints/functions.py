"""The option `constraints`: validating the user's functions, and tracing them as one."""

import annotationlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.numerics import trees, vectors
from jqn.numerics.trees import PyTree
from jqn.tracing.closure import TracedFunction, trace_function


@dataclasses.dataclass(frozen=True)
class Equality:
    """The constraint `fn(params, *args) == 0`, for each element of a pytree of real arrays."""

    fn: Callable[..., PyTree]


@dataclasses.dataclass(frozen=True)
class Inequality:
    """The constraint `fn(params, *args) >= 0`, for each element of a pytree of real arrays."""

    fn: Callable[..., PyTree]


type Constraint = Equality | Inequality


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class RowLayout:
    """How the outputs of all constraints are flattened into one vector. An element is a row."""

    structure: Any  # of the tuple of outputs
    shapes: tuple[tuple[int, ...], ...]  # this and the next two have an entry for each leaf
    dtypes: tuple[np.dtype, ...]
    is_inequality: tuple[bool, ...]

    @property
    def sizes(self) -> list[int]:
        return list(map(math.prod, self.shapes))

    @property
    def row_count(self) -> int:
        return sum(self.sizes)

    def make_inequality_mask(self) -> Array:
        return jnp.concatenate(list(map(jnp.full, self.sizes, self.is_inequality, strict=True)))

    def find_violated_index(self, values: np.ndarray) -> int:
        """The index of the constraint with the largest violation."""
        counts = [child.num_leaves for child in self.structure.children()]
        indices = np.repeat(np.repeat(np.arange(len(counts)), counts), self.sizes)
        is_inequality = np.repeat(self.is_inequality, self.sizes)
        return int(indices[np.where(is_inequality, -values, abs(values)).argmax()])

    def unpack(self, rows: Array) -> tuple[PyTree, ...]:
        """One pytree for each constraint. The leading axes of `rows` are those of a batch."""
        pieces = jnp.split(rows, np.cumsum(self.sizes)[:-1], -1)
        return self.structure.unflatten(
            piece.reshape(rows.shape[:-1] + shape).astype(dtype)
            for piece, shape, dtype in zip(pieces, self.shapes, self.dtypes, strict=True)
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConstraintFunction:
    """c, as a function from the leaves of the parameters to a vector of rows."""

    function: TracedFunction
    rows: RowLayout

    def __call__(self, leaves: list[Array], dtype: Any) -> Array:
        return vectors.flatten(tuple(map(jnp.asarray, self.function(leaves))), dtype)

    def compute_violations(self, values: Array) -> Array:
        return abs(jnp.where(self.rows.make_inequality_mask() & (values > 0), 0, values))


def validate_constraints(value: Any) -> tuple[Constraint, ...]:
    """The constraints as a tuple, which is empty for None."""
    if value is None:
        return ()
    if not isinstance(value, list | tuple):
        raise TypeError(
            "constraints must be a list or tuple of jqn.Equality(fn) and jqn.Inequality(fn), not "
            f"a {type(value).__name__}. Write constraints=[...] for a single one too."
        )
    for index, constraint in enumerate(value):
        if not isinstance(constraint, Equality | Inequality):
            raise TypeError(
                f"constraints[{index}] must be jqn.Equality(fn) or jqn.Inequality(fn), not a "
                f"{type(constraint).__name__}. For SciPy's forms, use jqn.scipy.minimize."
            )
        if not callable(constraint.fn):
            raise TypeError(
                f"constraints[{index}] must hold a function of (params, *args), not a "
                f"{type(constraint.fn).__name__}."
            )
    return tuple(value)


def trace_constraints(
    constraints: Sequence[Constraint], leaves: list[Array], template: PyTree, args: tuple[Any, ...]
) -> ConstraintFunction:
    """Trace the constraints with the values that they read now."""

    def call_constraints(operands: PyTree, leaves: list[Array]) -> tuple[PyTree, ...]:
        template, args = operands
        inputs = trees.unwrap_static_leaves((trees.combine_params(template, leaves), *args))
        return tuple(call_constraint(i, c.fn, inputs) for i, c in enumerate(constraints))

    operands = template, trees.wrap_static_leaves(args)
    function, outputs = trace_function(call_constraints, operands, leaves)
    types, structure = jax.tree.flatten(outputs)
    rows = RowLayout(
        structure=structure,
        shapes=tuple(leaf.shape for leaf in types),
        dtypes=tuple(leaf.dtype for leaf in types),
        is_inequality=tuple(
            isinstance(constraint, Inequality)
            for constraint, output in zip(constraints, outputs, strict=True)
            for _ in jax.tree.leaves(output)
        ),
    )
    return ConstraintFunction(function.with_rules_in_key(), rows)


def _validate_signature(index: int, fn: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        signature = inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)
    except ValueError:  # some built-in functions have no signature
        return
    try:
        signature.bind(*arguments)
    except TypeError as error:
        raise TypeError(
            f"constraints[{index}] is called as fn(params, *args), with len(args) = "
            f"{len(arguments) - 1}, but its signature is {signature}: {error}."
        ) from None


def call_constraint(index: int, fn: Callable[..., Any], arguments: tuple[Any, ...]) -> PyTree:
    """`fn(*arguments)`, validated. An error names the `index` of the constraint."""
    try:
        output = fn(*arguments)
    except Exception as error:
        # Only now, since the signature of a decorated function can differ from what it accepts.
        if isinstance(error, TypeError):
            _validate_signature(index, fn, arguments)
        error.add_note(f"Raised while tracing constraints[{index}], which must be written in JAX.")
        raise
    for path, leaf in jax.tree.leaves_with_path(output):
        is_array = isinstance(leaf, Array | np.ndarray | np.number | int | float | complex)
        if not is_array or not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            actual = f"dtype {jnp.result_type(leaf)}" if is_array else f"a {type(leaf).__name__}"
            raise TypeError(
                f"constraints[{index}] must return real floating-point arrays, but output"
                f"{jax.tree_util.keystr(path)} has {actual}. Return the difference of the two "
                "sides, not a comparison, and split a complex value into its two parts."
            )
    if not any(map(np.size, jax.tree.leaves(output))):
        raise ValueError(
            f"constraints[{index}] returned an empty output. Return at least one number, or "
            "remove it from constraints."
        )
    return output
