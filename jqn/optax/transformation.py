"""The `init` and `update` functions: with a jqn line search, and with none."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jqn.line_search.protocol import LineSearch
from jqn.numerics import sharding, vectors
from jqn.numerics.scalars import invert_norm, minimum, where
from jqn.numerics.trees import PyTree
from jqn.optax import line_search, masked
from jqn.optax.inputs import UpdateArguments
from jqn.optax.losses import LossOptions, trace_loss, trace_masked_loss
from jqn.optax.methods import MethodFactory
from jqn.optax.params import Params, is_empty, is_masked
from jqn.optax.secants import init_secants, update_secants
from jqn.problem.objective import Objective


class QuasiNewtonState(NamedTuple):
    count: Array  # type: ignore[assignment]  # optax's name, which hides a method of tuple
    # A `SearchMemory`, or a `SecantState` if there is no jqn search. With no parameters it is a
    # scalar, which `optax.tree_map_params` takes for a prefix of either.
    memory: Any


# The three parts of optax's chain: the Hessian approximation, the learning rate and the search.
type ChainState = tuple[QuasiNewtonState, optax.EmptyState, optax.ScaleByZoomLinesearchState]


def make_scaling(factory: MethodFactory) -> optax.GradientTransformation:
    """The transformation from g to Hg."""

    def init(params: PyTree) -> QuasiNewtonState:
        if is_empty(params):
            return _init_state(jnp.zeros(()))
        return _allocate(_init_scaling, params, factory)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        if is_empty(params):
            return updates, state
        packed = Params.from_tree(params)
        return _update_scaling(factory, packed, packed.get_leaves(updates, "updates"), state)

    return optax.GradientTransformation(init, update)


def make_optimizer(
    factory: MethodFactory, search: LineSearch, learning_rate: Any, loss_options: LossOptions
) -> optax.GradientTransformationExtraArgs:
    def init(params: PyTree) -> ChainState:
        if not is_empty(params):
            return _allocate(_init_optimizer, params, factory, search)
        zero = jnp.zeros(())
        report = optax.ScaleByZoomLinesearchState(
            learning_rate=zero, value=zero, grad=params, info=zero
        )
        return _init_state(zero), optax.EmptyState(), report

    def update(
        updates: PyTree,
        state: ChainState,
        params: PyTree = None,
        *,
        value: Any = None,
        grad: PyTree = None,
        value_fn: Any = None,
        **extra: Any,
    ) -> tuple[PyTree, ChainState]:
        if is_empty(params):
            return updates, state
        packed, objective = Params.from_tree(params), None
        arguments = UpdateArguments(
            updates=packed.get_leaves(updates, "updates"),
            value=value,
            grad=None if grad is None else packed.get_leaves(grad, "grad"),
        )
        has_loss = value_fn is not None or loss_options.value_fn is not None
        if not is_masked(params):
            loss, unused = loss_options.bind_arguments(value_fn, extra)
            if unused:
                raise TypeError(
                    f"update got {', '.join(unused)}, which value_fn does not take. Extra keyword "
                    "arguments must be named as in the signature of value_fn."
                )
            objective = trace_loss(loss, packed)
        elif has_loss and (grad is None or is_masked(grad)):
            # Unused arguments may be for the optimizers of other groups.
            objective = trace_masked_loss(loss_options.bind_arguments(value_fn, extra)[0], packed)
        rate = 1.0 if learning_rate is None else learning_rate
        rate = rate(state[0].count) if callable(rate) else rate
        return _update_optimizer(factory, search, objective, packed, arguments, rate, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _allocate(init: Callable[..., PyTree], params: PyTree, *options: Any) -> PyTree:
    packed = Params.from_tree(params)
    if packed.layout.may_be_sharded and sharding.get_explicit_mesh(packed) is None:
        # Under `jit` the zeros would not follow an automatic sharding. The copies allow donation.
        return jax.tree.map(jnp.copy, init(packed, *options))
    return _allocate_compiled(init, packed, options)


@functools.partial(jax.jit, static_argnums=(0, 2), keep_unused=True)
def _allocate_compiled(init: Callable[..., PyTree], params: Params, options: Any) -> PyTree:
    return sharding.with_argument_mesh(lambda params: init(params, *options))(params)


def _init_state(memory: Any) -> QuasiNewtonState:
    return QuasiNewtonState(count=jnp.zeros((), jnp.int32), memory=memory)


def _init_scaling(params: Params, factory: MethodFactory) -> QuasiNewtonState:
    return _init_state(init_secants(params, factory))


def _init_optimizer(params: Params, factory: MethodFactory, search: LineSearch) -> ChainState:
    memory = line_search.init_memory(params, factory)
    if is_masked(params.template):
        pending = masked.init_pending(factory, search, params, memory.secants)
        memory = memory._replace(pending=pending)
    inf = jnp.full((), jnp.inf, jnp.finfo(params.leaves[0].dtype).dtype)
    report = optax.ScaleByZoomLinesearchState(
        learning_rate=jnp.ones_like(inf),
        value=inf,
        grad=params.make_tree(list(map(jnp.zeros_like, params.leaves))),
        info=optax.ZoomLinesearchInfo(
            num_linesearch_steps=jnp.zeros((), jnp.int32), decrease_error=inf, curvature_error=inf
        ),
    )
    return _init_state(memory), optax.EmptyState(), report


@functools.partial(jax.jit, static_argnums=0)
def _update_scaling(
    factory: MethodFactory, params: Params, leaves: list[Array], state: QuasiNewtonState
) -> tuple[PyTree, QuasiNewtonState]:
    updates, is_first = params.pack(leaves), state.count == 0
    secants, direction = update_secants(
        factory.build(params.layout, state.memory.method_state),
        state.memory,
        params.x,
        updates,
        has_pair=~is_first,
        should_reset=jnp.array(False),
    )
    vector, factor = vectors.cast(direction.vector, like=updates), direction.step_size
    if factory.is_rescaled:  # optax's first step is the updates, clipped to a 2-norm of 1
        constant = lax.stop_gradient(vector)
        limit = invert_norm(lax.sqrt(vectors.dot(factor.dtype, constant, constant)))
        factor = where(is_first, minimum(secants.scalars.updates_norm, limit), factor)
    product = params.make_tree(params.layout.unpack(vectors.scale(-factor, vector)))
    return product, QuasiNewtonState(count=optax.safe_increment(state.count), memory=secants)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update_optimizer(
    factory: MethodFactory,
    search: LineSearch,
    objective: Objective | None,
    params: Params,
    arguments: UpdateArguments,
    learning_rate: Any,
    state: ChainState,
) -> tuple[PyTree, ChainState]:
    (count, memory), _, report = state
    report = report._replace(grad=jax.tree.leaves(report.grad))
    if objective is None:
        updates, memory, report = masked.run_update(
            factory, search, params, arguments, learning_rate, memory, report
        )
    else:
        if is_masked(params.template):  # the caller's value may have terms that this loss lacks
            arguments = arguments._replace(value=None)
            report = report._replace(value=jnp.full_like(report.value, jnp.inf))
        updates, memory, report = line_search.run_update(
            factory, search, objective, params, arguments, learning_rate, count, memory, report
        )
    new_state = (
        QuasiNewtonState(count=optax.safe_increment(count), memory=memory),
        optax.EmptyState(),
        report._replace(grad=params.make_tree(report.grad)),
    )
    # With the same dtypes, and none of them weak, the next step needs no recompilation.
    new_state = jax.tree.map(lambda a, b: lax.convert_element_type(a, b.dtype), new_state, state)
    return params.make_tree(params.layout.unpack(updates)), new_state
