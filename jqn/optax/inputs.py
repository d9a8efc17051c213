"""Validating the value and the gradient that a caller passes to `update`.

`optax.value_and_grad_from_state` returns those at the end of the last search. They are stale if a
later transformation or a projection has put the parameters elsewhere.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqn.numerics import vectors
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Vector
from jqn.optax.params import Params
from jqn.problem.objective import Objective
from jqn.problem.point import Evaluation

# Two computations of one gradient may differ by this much, relative to the largest so far.
_GRADIENT_ULPS = 16


class UpdateArguments(NamedTuple):
    """The caller's arguments, with None for those that were omitted."""

    updates: list[Array]
    value: Array | None
    grad: list[Array] | None

    def pack_gradient(self, params: Params) -> Vector:
        """`grad`, which for complex parameters the caller may or may not have conjugated."""
        if self.grad is None:
            return params.pack(self.updates)
        pairs = zip(self.grad, self.updates, strict=True)
        agreement = sum(jnp.sum(g.imag * u.imag) for g, u in pairs if jnp.iscomplexobj(g))
        return params.pack(
            [jnp.where(agreement < 0, g.conj(), g) if jnp.iscomplexobj(g) else g for g in self.grad]
        )


class VerifiedInputs(NamedTuple):
    evaluation: Evaluation
    updates: Vector
    is_displaced: Array  # the parameters are not where the last search ended
    is_altered: Array  # the updates are not the gradient, apart from components set to zero


def verify_inputs(
    objective: Objective,
    params: Params,
    arguments: UpdateArguments,
    *,
    cached: Evaluation,
    cached_x: Vector,
    max_grad_norm: Array,
) -> VerifiedInputs:
    """The value, the gradient and the updates at `params`, from a new evaluation if necessary."""
    x, updates, eps = params.x, params.pack(arguments.updates), objective.precision.max_eps
    displacement, discrepancy = vectors.reduce(
        objective.dtype,
        max_norms=[
            vectors.subtract(x, cached_x),
            _copy_zeros(updates, vectors.subtract(updates, cached.grad)),
        ],
    )
    is_displaced, has_cache = displacement > 0, lax.is_finite(cached.value)
    is_cached_point = has_cache & ~is_displaced
    is_from_cache = discrepancy == 0
    if arguments.value is not None:
        is_from_cache |= jnp.asarray(arguments.value).astype(cached.value.dtype) == cached.value
    is_stale = has_cache & is_displaced & is_from_cache

    if arguments.grad is not None and _has_full_precision(arguments.value, objective):
        value, grad, should_evaluate = arguments.value, arguments.pack_gradient(params), is_stale
    else:
        value, grad = cached.value, cached.grad
        # A gradient that differs from the cached one shows that the loss has new data.
        is_current = is_cached_point & (discrepancy <= _GRADIENT_ULPS * eps * max_grad_norm)
        should_evaluate = ~(is_current & _has_full_precision(value, objective))

    given = Evaluation(value=jnp.asarray(value).astype(objective.dtype), grad=grad, aux=[])
    evaluation = vectors.run_if(should_evaluate, objective, objective.mark_varying(given), x)
    updates = vectors.select(is_stale, _copy_zeros(updates, evaluation.grad), updates)
    return VerifiedInputs(
        evaluation=evaluation,
        updates=updates,
        is_displaced=is_displaced,
        is_altered=is_cached_point & (discrepancy > eps**0.5 * max_grad_norm),
    )


def _copy_zeros(updates: Vector, vector: Vector) -> Vector:
    """`vector`, with zeros where an earlier transformation has frozen a component."""
    return vectors.map_blocks(lambda u, block: where(u == 0, 0, block), updates, vector)


def _has_full_precision(value: Array | None, objective: Objective) -> bool:
    if value is None:
        return False
    return float(jnp.finfo(jnp.result_type(value, 0.0)).eps) <= objective.precision.value_eps
