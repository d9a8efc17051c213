"""From a function that returns residuals to the objective that is their cost."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import sharding, trees
from jqn.numerics.layout import Layout
from jqn.numerics.trees import PyTree
from jqn.problem import objective as objectives
from jqn.problem.gradients import DIFFERENTIATION_ERRORS, AutodiffMode, trace_gradient
from jqn.problem.objective import Objective
from jqn.problem.residuals import JacobianMode, Residuals
from jqn.problem.robust_losses import RobustLoss
from jqn.tracing import jaxprs, rows
from jqn.tracing.closure import TracedFunction, trace_function

# From this many residuals on, the cost is summed in chunks. Its second derivatives would otherwise
# keep more arrays of that length than the Jacobian has columns. A CPU runs chunks of under 4,096
# elements in one kernel.
_MIN_CHUNKED_SIZE, _CHUNK_SIZE = 2**18, 4000
# Each chunk has a gradient of its own, so this is for problems with few variables.
_MAX_CHUNKED_VARIABLE_COUNT = 1024
# With only one mode of autodiff there is no matrix-free form, so the Jacobian's size has a limit.
_MAX_PASS_COUNT = 20_000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ResidualFunction:
    """The user's function."""

    source: TracedFunction  # from the leaves to the cost, `f_scale`, the residuals and aux
    structure: Any = dataclasses.field(metadata={"static": True})

    def __call__(self, leaves: list[Array]) -> PyTree:
        # Custom rules count only under differentiation, and would defeat the cache of `jit`.
        if trees.is_traced((self, leaves)):
            return _evaluate_residuals(self, leaves)
        return _evaluate_compiled(
            ResidualFunction(self.source.without_rules_in_key(), self.structure), leaves
        )


@sharding.with_argument_mesh
def _evaluate_residuals(function: ResidualFunction, leaves: list[Array]) -> PyTree:
    structure = function.structure
    return structure.unflatten(function.source(leaves)[2 : 2 + structure.num_leaves])


_evaluate_compiled = jax.jit(_evaluate_residuals)


class LeastSquaresProblem(NamedTuple):
    objective: Objective
    aux_structure: Any
    residual_function: ResidualFunction


def trace_least_squares(
    residual_fn: Callable[..., Any],
    leaves: list[Array],
    template: PyTree,
    layout: Layout,
    args: tuple[Any, ...],
    *,
    has_aux: bool,
    autodiff_mode: AutodiffMode,
    loss: RobustLoss,
    f_scale: Any,
) -> LeastSquaresProblem:
    """Trace `residual_fn` once, with the values that it reads now, and derive the rest."""

    def call_residual_fn(operands: PyTree, leaves: list[Array]) -> tuple[Any, ...]:
        template, args, f_scale = operands
        output, aux = objectives.call_user_function(residual_fn, template, leaves, args), None
        if has_aux:
            output, aux = _unpack_aux(output)
        residuals = _validate_residuals(output)
        value = sum(loss.compute_costs(r, f_scale).sum() for r in jax.tree.leaves(residuals))
        return value, f_scale, residuals, trees.wrap_static_leaves(aux)

    if autodiff_mode == "forward" and layout.size > _MAX_PASS_COUNT:
        raise ValueError(
            f'With autodiff_mode="forward", a dense Jacobian takes a pass for each of the '
            f"{layout.size:,} variables, and the limit is {_MAX_PASS_COUNT:,}. Use reverse mode."
        )

    def derive(source: TracedFunction, leaves: list[Array], shapes: Any) -> LeastSquaresProblem:
        # Each derived function would take its own copy of NumPy's data.
        source = source.with_constants([_convert_large_array(c) for c in source.constants])
        *_, residual_shapes, aux = shapes
        structure = jax.tree.structure(residual_shapes)
        derivation = _Derivation(loss, len(jax.tree.leaves(residual_shapes)))
        cost, _ = trace_function(
            derivation.compute_cost, source, leaves, is_differentiated=True, lift_numbers=False
        )
        gradient = trace_gradient(cost, leaves, autodiff_mode)
        if autodiff_mode == "reverse" and layout.size <= _MAX_CHUNKED_VARIABLE_COUNT:
            gradient = _trace_chunked_gradient(derivation, source, cost, leaves) or gradient
        objective = objectives.make_objective(gradient, leaves, template, layout, autodiff_mode)
        residuals = _trace_product(derivation, source, leaves, autodiff_mode)
        return LeastSquaresProblem(
            objective=dataclasses.replace(objective, residuals=residuals),
            aux_structure=jax.tree.structure(aux),
            residual_function=ResidualFunction(source, structure),
        )

    operands = template, trees.wrap_static_leaves(args), f_scale
    return objectives.trace_in_mesh(call_residual_fn, operands, leaves, True, derive)


@functools.cache  # with the same jitted methods, JAX reuses its trace of an equal source
class _Derivation:
    """Functions of a source and the leaves."""

    def __init__(self, loss: RobustLoss, leaf_count: int) -> None:
        self._loss, self._residuals = loss, slice(2, 2 + leaf_count)
        self.compute_cost = jax.jit(self._compute_cost)
        self.compute_gradient = jax.jit(self._compute_gradient)
        self.multiply = jax.jit(self._multiply)
        self.multiply_transposed = jax.jit(self._multiply_transposed)
        self.multiply_by_pullback = jax.jit(functools.partial(self._multiply, uses_pullback=True))

    def get_residual_types(self, source: TracedFunction) -> list[Any]:
        return source.program.output_types[self._residuals]

    def _compute_cost(self, source: TracedFunction, leaves: list[Array]) -> list[Array]:
        outputs = source(leaves)
        return [outputs[0], *outputs[self._residuals.stop :]]

    def _compute_gradient(self, source: TracedFunction, leaves: list[Array]) -> Any:
        """The outputs of an objective's function, summed in chunks; or None if rows are coupled."""

        def compute_costs(*leaves: Array) -> list[Array]:
            outputs = source(list(leaves))
            costs = (self._loss.compute_costs(r, outputs[1]) for r in outputs[self._residuals])
            return [jnp.concatenate([cost.ravel() for cost in costs])]

        segments = rows.split_rows(compute_costs, leaves, keeps_custom_rules=True)
        if not can_chunk(segments, len(leaves), _CHUNK_SIZE):
            return None
        totals = rows.sum_segments(functools.partial(_sum_in_chunks, leaves), segments, _CHUNK_SIZE)
        has_aux = len(source.program.output_types) > self._residuals.stop
        aux = source(leaves)[self._residuals.stop :] if has_aux else []
        return totals, aux

    def _evaluate(self, source: TracedFunction, leaves: list[Array]) -> tuple[list[Array], Array]:
        outputs = source(leaves)
        return list(map(jnp.asarray, outputs[self._residuals])), jnp.asarray(outputs[1])

    def _weigh(self, residuals: list[Array], f_scale: Array, arrays: list[Array]) -> list[Array]:
        pairs = zip(arrays, residuals, strict=True)
        weighted = [self._loss.apply_weights(array, r, f_scale) for array, r in pairs]
        return [p for a in weighted for p in ((a.real, a.imag) if jnp.iscomplexobj(a) else (a,))]

    def _multiply(
        self, source: TracedFunction, inputs: list[Array], uses_pullback: bool = False
    ) -> list[Array]:
        x, v = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
        evaluate = functools.partial(self._evaluate, source)
        if uses_pullback:
            residuals, pull_back, f_scale = jax.vjp(evaluate, x, has_aux=True)
            (products,) = jax.linear_transpose(pull_back, residuals)((v,))
        else:
            residuals, products, f_scale = jax.jvp(evaluate, (x,), (v,), has_aux=True)
        weigh = functools.partial(self._weigh, residuals, f_scale)
        return weigh(residuals) + weigh(products)

    def _multiply_transposed(self, source: TracedFunction, inputs: list[Array]) -> list[Array]:
        x, u = inputs[: len(source.input_types)], inputs[len(source.input_types) :]
        evaluate = functools.partial(self._evaluate, source)
        residuals, pull_back, f_scale = jax.vjp(evaluate, x, has_aux=True)
        weighted, unweigh = jax.vjp(functools.partial(self._weigh, residuals, f_scale), residuals)
        return weighted + pull_back(*unweigh(u))[0]


def _trace_chunked_gradient(
    derivation: Any, source: TracedFunction, cost: TracedFunction, leaves: list[Array]
) -> TracedFunction | None:
    types = derivation.get_residual_types(source)
    is_long = sum(jaxprs.count_elements(array.shape) for array in types) >= _MIN_CHUNKED_SIZE
    if not (is_long and can_slice_rows(types)) or source.program.jaxpr.effects:
        return None
    gradient, outputs = trace_function(
        derivation.compute_gradient, source, leaves, lift_numbers=False
    )
    return None if outputs is None else gradient.with_source(cost)


def _trace_product(
    derivation: Any, source: TracedFunction, leaves: list[Array], autodiff_mode: AutodiffMode
) -> Residuals:
    def trace(function: Callable[..., Any], others: list[Any], mode: JacobianMode) -> Residuals:
        product, _ = trace_function(function, source, leaves + others, lift_numbers=False)
        shared_count = len(source.constants)
        return Residuals(
            product=dataclasses.replace(product, constants=product.constants[:-shared_count]),
            shared_count=shared_count,
            array_count=len(real_types),
            mode=mode,
        )

    real_types = [
        array.update(dtype=jnp.finfo(array.dtype).dtype)
        for array in derivation.get_residual_types(source)
        for _ in range(2 if array.dtype.kind == "c" else 1)
    ]
    if autodiff_mode == "forward":
        return trace(derivation.multiply, leaves, "forward")
    if "custom_vjp_call" not in source.program.primitives:
        return trace(derivation.multiply, leaves, "both")
    with contextlib.suppress(AssertionError, *DIFFERENTIATION_ERRORS):  # not every pullback can
        return trace(derivation.multiply_by_pullback, leaves, "both")
    if (count := sum(jaxprs.count_elements(a.shape) for a in real_types)) > _MAX_PASS_COUNT:
        raise ValueError(
            "residual_fn has only reverse derivatives, so a dense Jacobian takes a pass for each "
            f"of its {count:,} residuals, and the limit is {_MAX_PASS_COUNT:,}. Give it forward "
            "derivatives, as with diffrax.ForwardMode(), or use jqn.lbfgs on the sum of squares."
        )
    return trace(derivation.multiply_transposed, real_types, "reverse")


def can_slice_rows(types: list[Any]) -> bool:
    """Not if the arrays have a symbolic size, or a sharding in their type."""
    is_concrete = all(isinstance(size, int) for array in types for size in array.shape)
    meshes = jax.sharding.get_abstract_mesh(), *(array.sharding.mesh for array in types)
    return is_concrete and not any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes)


def can_chunk(segments: list[rows.Segment], variable_count: int, chunk_size: int) -> bool:
    """Whether a chunk costs far less than the whole. Data that may be sharded stays whole."""
    is_separable = all(s.estimate_shared_work(variable_count) <= 8 * chunk_size for s in segments)
    return is_separable and sharding.get_device_count() == 1


def _sum_in_chunks(
    leaves: list[Array], segment: rows.Segment, chunk_size: int
) -> tuple[Array, list[Array]]:
    """The cost of a segment, and its gradient."""

    def sum_costs(leaves: list[Array], start: Array, count: int, is_new: Array) -> Array:
        (costs,) = segment.bind(leaves)(start, count)
        return lax.select(is_new, costs, jnp.zeros_like(costs)).sum()

    @functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=2)
    def run_chunk(_: None, start: Array, count: int, is_new: Array) -> tuple[None, Any]:
        return None, jax.value_and_grad(sum_costs)(leaves, start, count, is_new)

    # A running total would have the rounding errors of all chunks.
    _, parts = segment.scan_chunks(run_chunk, None, chunk_size)
    return jax.tree.map(lambda part: part.sum(0), parts)


def _convert_large_array(constant: Any) -> Any:
    is_large = isinstance(constant, np.ndarray) and constant.size >= _CHUNK_SIZE
    return jax.device_put(constant) if is_large else constant


def _unpack_aux(output: Any) -> tuple[Any, Any]:
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise TypeError(
            "With has_aux=True, residual_fn must return (residuals, aux). Return that pair, or "
            "drop the option."
        )
    return output[0], output[1]


def _validate_residuals(output: PyTree) -> PyTree:
    def validate_leaf(path: Any, leaf: Any) -> Array:
        is_array = isinstance(leaf, Array | np.ndarray | np.number | int | float | complex)
        if not (is_array and trees.is_inexact(leaf)):
            actual = f"dtype {jnp.result_type(leaf)}" if is_array else f"type {type(leaf).__name__}"
            raise TypeError(
                "residual_fn must return real or complex arrays, but "
                f"residuals{jax.tree_util.keystr(path)} has {actual}. Compute the residuals in "
                "floats, and return other outputs with has_aux=True."
            )
        return jnp.asarray(leaf)

    residuals = jax.tree.map_with_path(validate_leaf, output)
    if not any(jaxprs.count_elements(leaf.shape) for leaf in jax.tree.leaves(residuals)):
        raise ValueError(
            "residual_fn returned no residuals. Check that it returns an array, and that the data "
            "has at least one row."
        )
    return residuals
