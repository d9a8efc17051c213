"""Running a line search that is an optax transformation."""

import inspect
from typing import Any

import jax
import optax
from jax import Array, lax

from jqn.numerics import trees
from jqn.numerics.trees import PyTree
from jqn.optax.losses import LossOptions
from jqn.optax.params import Params, is_empty
from jqn.tracing.closure import TracedFunction, trace_function


def wrap_external_search(
    search: Any, loss_options: LossOptions
) -> optax.GradientTransformationExtraArgs:
    """`search`, compiled once, and given the value and the gradient if the caller omits them."""
    needs_loss = "value_fn" in inspect.signature(search.update).parameters
    search = optax.with_extra_args_support(search)

    def init(params: PyTree) -> Any:
        if is_empty(params):
            return optax.EmptyState()
        packed = Params.from_tree(params)
        return _remove_weak_types(search.init(packed.make_tree(packed.leaves)))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        if is_empty(params):
            return updates, state
        value_fn = extra.pop("value_fn", None)
        if not needs_loss and value_fn is None and loss_options.value_fn is None:
            return search.update(updates, state, params, **extra)
        packed = Params.from_tree(params)
        operands = updates, state, extra.pop("value", None), extra.pop("grad", None)
        loss, unused = loss_options.bind_arguments(value_fn, extra)

        def compute_loss(tree: PyTree) -> Array:
            whole = trees.combine_params(packed.template, jax.tree.leaves(tree))
            return loss(trees.unwrap_static_leaves(whole))

        def run_search(operands: PyTree, leaves: list[Array]) -> tuple[PyTree, Any]:
            (updates, state, value, grad), tree = operands, packed.make_tree(leaves)
            if value is None or grad is None:
                value, grad = jax.value_and_grad(compute_loss)(tree)
            grad = packed.make_tree(packed.get_leaves(grad, "grad"))
            updates, state = search.update(
                updates, state, tree, value=value, grad=grad, value_fn=compute_loss, **unused
            )
            return updates, _remove_weak_types(state)

        if trees.is_traced(operands):
            return run_search(operands, packed.leaves)
        function, shapes = trace_function(run_search, operands, packed.leaves)
        return jax.tree.unflatten(
            jax.tree.structure(shapes),
            _call_compiled(function.with_default_precision(), packed.leaves),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _remove_weak_types(state: PyTree) -> PyTree:
    """A leaf that is weak in one step and not in the next would cause a recompilation."""
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, jax.typeof(leaf).dtype), state)


_call_compiled = jax.jit(TracedFunction.__call__)
