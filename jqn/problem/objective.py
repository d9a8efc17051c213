"""The user's loss and preconditioner, as functions of packed vectors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.numerics import sharding, trees, vectors
from jqn.numerics.layout import Layout
from jqn.numerics.precision import MachinePrecision
from jqn.numerics.trees import PyTree
from jqn.numerics.vectors import Vector
from jqn.problem import frozen
from jqn.problem.gradients import AutodiffMode, trace_gradient
from jqn.problem.point import Evaluation, Point
from jqn.problem.residuals import Residuals
from jqn.tracing import rewrites
from jqn.tracing.cache_keys import CUSTOM_DERIVATIVE_CALLS
from jqn.tracing.closure import TracedFunction, trace_function

_NOT_TRACEABLE_HINT = (
    "jqn compiles the loss, so write it in JAX: jax.numpy for numpy, jnp.where for an `if` on "
    "params or on a float in args, and no float(). For a loss in NumPy, call "
    'scipy.optimize.minimize with method=jqn.scipy.method("L-BFGS-B").'
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    function: TracedFunction  # from the leaves to the value, the gradient's leaves and those of aux
    layout: Layout
    # The gradient was supplied, or passes through a custom rule or `stop_gradient`.
    has_custom_gradient: bool = dataclasses.field(default=False, metadata={"static": True})
    has_supplied_gradient: bool = dataclasses.field(default=False, metadata={"static": True})
    autodiff_mode: AutodiffMode = dataclasses.field(default="reverse", metadata={"static": True})
    # From the leaves of x and of v to those of ∇²f(x) v, in the place of autodiff. A pytree.
    hessian_product: Callable[[list[Array]], list[Array]] | None = None
    is_frozen: Vector | None = None  # by a mask; the loss ignores these variables
    residuals: Residuals | None = None  # if the loss is their cost

    def __call__(self, x: Vector) -> Evaluation:
        return self.evaluate_leaves(self.layout.unpack(x))

    def evaluate_leaves(self, leaves: list[Array]) -> Evaluation:
        return self._pack_outputs(self.function.with_reordered_products()(leaves))

    def evaluate_without_aux(self, x: Vector) -> Evaluation:
        """For call sites outside the iteration, which share one form of a long program.

        XLA then optimizes it once, but hoists nothing out of it into an enclosing loop.
        """
        evaluate = _evaluate_in_call if self.function.program.is_long else _evaluate_without_aux
        return evaluate(self, x)

    def evaluate_desaturated(self, x: Vector) -> Evaluation:
        """The evaluation with the derivatives of exp, tanh and their kin kept above zero."""
        outputs = rewrites.DESATURATION.evaluate(self.function, self.layout.unpack(x))
        return self._pack_outputs(outputs)

    def _pack_outputs(self, outputs: list[Array]) -> Evaluation:
        value, *rest = outputs
        leaf_count = len(self.layout.shapes)
        grad = self.layout.pack_gradient(rest[:leaf_count])
        aux = list(map(jnp.asarray, rest[leaf_count:]))  # a constant is a Python number
        # An aux that all devices share has to fit the carry of a solve that varies.
        return sharding.mark_varying(Evaluation(jnp.asarray(value, self.dtype), grad, aux))

    def mark_varying(self, tree: PyTree) -> PyTree:
        """`tree` as a loop's carry: varying over the same axes of a `shard_map` as the loss."""
        return sharding.mark_varying(sharding.attach_mesh(tree), self.varying_axes)

    def make_placeholder_point(self, x: Vector) -> Point:
        """The point at `x` before its first evaluation."""
        aux_types = self.function.program.output_types[1 + len(self.layout.shapes) :]
        zero = jnp.zeros((), self.dtype)
        return Point(
            x=x,
            value=zero,
            grad=vectors.full_like(vectors.promote(x), 0),
            # Inside `shard_map`, `zeros_like` rejects an abstract value.
            aux=[jnp.zeros_like(jax.ShapeDtypeStruct.like(aval)) for aval in aux_types],
            x_norm=zero,
            grad_norm=zero,
            sensitivity=zero,
        )

    @property
    def varying_axes(self) -> frozenset[Any]:
        """The axes of a `shard_map` along which the devices have different problems."""
        return self.function.program.output_types[0].manual_axis_type.varying

    @property
    def has_difference_gradient(self) -> bool:
        """Whether the host takes the gradient by finite differences of the value."""
        return self.has_supplied_gradient and not self.has_custom_gradient

    @property
    def value_dtype(self) -> np.dtype:
        return self.function.program.output_types[0].dtype

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the solver's scalars."""
        real_dtypes = (jnp.finfo(dtype).dtype for dtype in self.layout.dtypes)
        return vectors.get_arithmetic_dtype(self.value_dtype, *real_dtypes)

    @property
    def precision(self) -> MachinePrecision:
        return MachinePrecision.from_dtypes(self.value_dtype, self.layout.dtypes)

    @property
    def work(self) -> int:
        """About how many array elements one evaluation touches."""
        return self.function.program.work


def _evaluate_without_aux(objective: Objective, x: Vector) -> Evaluation:
    return objective(x)._replace(aux=[])


_evaluate_in_call = jax.jit(_evaluate_without_aux, inline=jax.Inline.XLA_LATE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Preconditioner:
    function: TracedFunction
    layout: Layout

    def __call__(self, vector: Vector) -> Vector:
        product = self.layout.pack(self.function(self.layout.unpack(vector)))
        return vectors.cast(product, like=vector)


def trace_objective(
    loss_fn: Callable[..., Any],
    leaves: list[Array],
    template: PyTree,
    layout: Layout,
    args: tuple[Any, ...],
    *,
    has_aux: bool,
    value_and_grad: bool,
    autodiff_mode: AutodiffMode = "reverse",
    offset: Array | None = None,
) -> tuple[Objective, Any]:
    """Trace the loss with the values that it reads now. Also gives the structure of its aux.

    `offset` is added to the value.
    """

    def call_loss(operands: PyTree, leaves: list[Array]) -> tuple[Array, list[Array], PyTree]:
        template, args, offset = operands
        output = call_user_function(loss_fn, template, leaves, args)
        grad, aux = [], None
        if value_and_grad:
            output, tree = _unpack_pair(output, "value_and_grad=True", "(value, grad)")
            grad = trees.get_matching_leaves(tree, template, leaves, "The gradient from loss_fn")
        if has_aux:
            output, aux = _unpack_pair(output, "has_aux=True", "(value, aux)")
        value = _validate_real_scalar(output)
        value = value if offset is None else value + offset.astype(value.dtype)
        return value, grad, trees.wrap_static_leaves(aux)

    def derive(loss: TracedFunction, leaves: list[Array], shapes: Any) -> tuple[Objective, Any]:
        function = loss if value_and_grad else trace_gradient(loss, leaves, autodiff_mode)
        objective = make_objective(
            function, leaves, template, layout, autodiff_mode, has_supplied_gradient=value_and_grad
        )
        return objective, jax.tree.structure(shapes[-1])

    operands = template, trees.wrap_static_leaves(args), offset
    return trace_in_mesh(call_loss, operands, leaves, not value_and_grad, derive)


def call_user_function(
    function: Callable[..., Any], template: PyTree, leaves: list[Array], args: tuple[Any, ...]
) -> Any:
    params = trees.combine_params(template, leaves)
    try:
        return function(*trees.unwrap_static_leaves((params, *args)))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        error.add_note(_NOT_TRACEABLE_HINT)
        raise


def make_objective(
    function: TracedFunction,
    leaves: list[Array],
    template: PyTree,
    layout: Layout,
    autodiff_mode: AutodiffMode,
    has_supplied_gradient: bool = False,
) -> Objective:
    primitives = (function.program.source or function.program).primitives
    has_rule = bool(primitives & {*CUSTOM_DERIVATIVE_CALLS, "stop_gradient"})
    return Objective(
        function,
        layout,
        has_custom_gradient=has_supplied_gradient or has_rule,
        has_supplied_gradient=has_supplied_gradient,
        autodiff_mode=autodiff_mode,
        is_frozen=frozen.pack_masks(template, leaves, layout),
    )


# No closure, since a recursive one is freed late. Until `loss` is, JAX keeps its trace, and goes on
# using the float32 copy in it of any float64 NumPy array, whatever that array holds by then.
def trace_in_mesh[Derived](
    loss: Callable[..., Any],
    operands: PyTree,
    leaves: list[Array],
    is_differentiated: bool,
    derive: Callable[[TracedFunction, list[Array], PyTree], Derived],
) -> Derived:
    """`derive` of the traced `loss`, the leaves that it takes, and the shapes of its outputs."""
    function, shapes = trace_function(loss, operands, leaves, is_differentiated=is_differentiated)
    mesh = sharding.get_explicit_mesh((function, leaves))
    if mesh is not None and jax.sharding.get_abstract_mesh().empty:
        with jax.sharding.use_abstract_mesh(mesh):  # so that the loss's constants get it too
            return trace_in_mesh(loss, operands, leaves, is_differentiated, derive)
    axes = _get_problem_axes(function, leaves)
    if any(axes - sharding.get_varying_axes(leaf) for leaf in leaves):
        # Each device has its own problem. The gradient at a common start would be their sum.
        leaves = sharding.mark_varying(leaves, axes)
        return trace_in_mesh(loss, operands, leaves, is_differentiated, derive)
    return derive(function, leaves, shapes)


def _get_problem_axes(loss: TracedFunction, leaves: list[Array]) -> frozenset[Any]:
    """The axes of a `shard_map` along which the devices have different problems."""
    axes = loss.program.output_types[0].manual_axis_type.varying
    is_split = sharding.get_varying_axes(leaves) - axes
    if is_split and "psum_invariant" in loss.program.primitives:
        raise ValueError(
            "The loss is summed over the devices of shard_map, but the parameters or an option, "
            "such as bounds or constraints, differ between them. For one problem with sharded "
            "parameters or constraints, pass sharded arrays, without shard_map."
        )
    return axes


def trace_preconditioner(
    preconditioner: Callable[[PyTree], PyTree],
    leaves: list[Array],
    template: PyTree,
    layout: Layout,
) -> Preconditioner:
    def apply(_: None, leaves: list[Array]) -> list[Array]:
        product = preconditioner(trees.combine_gradient(template, leaves))
        return trees.get_matching_leaves(product, template, leaves, "The preconditioner's result")

    return Preconditioner(trace_function(apply, None, leaves)[0], layout)


def _unpack_pair(output: Any, option: str, expected_form: str) -> tuple[Any, Any]:
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise TypeError(
            f"With {option}, loss_fn must return {expected_form}, or ((value, aux), grad) with "
            "both has_aux and value_and_grad. Return that pair, or drop the option."
        )
    return output[0], output[1]


def _validate_real_scalar(value: Any) -> Array:
    if isinstance(value, tuple | list):
        actual = f"a {type(value).__name__}"
        hint = "Pass has_aux=True for (value, aux), or value_and_grad=True for (value, grad)"
    elif not isinstance(value, Array | np.ndarray | np.number | int | float | complex):
        actual = "None" if value is None else f"a {type(value).__name__}"
        hint = "Return the loss as one number"
    elif jnp.shape(value) != ():
        actual = f"an array of shape {jnp.shape(value)}"
        hint = "Reduce it with jnp.sum or jnp.mean"
    elif jnp.iscomplexobj(value):
        actual = "a complex number"
        hint = "Return its real part or its squared modulus"
    elif not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        actual = f"dtype {jnp.result_type(value)}, which has no gradient"
        hint = "Compute the loss in floats"
    else:
        return jnp.asarray(value)
    raise TypeError(f"loss_fn must return a real scalar, but it returned {actual}. {hint}.")
