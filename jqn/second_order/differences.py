"""Jacobians by central differences, for a gradient that JAX cannot differentiate.

Column j of the Jacobian of F is (F(z + h eⱼ) − F(z − h eⱼ)) / 2h (Nocedal and Wright, equation
8.7). The scale of zⱼ and the noise of F are unknown, so h decreases geometrically, and the result
is the difference that agrees best with its predecessor. Their disagreement estimates its error.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import sharding, vectors
from jqn.numerics.vectors import Vector
from jqn.problem.gradients import DIFFERENTIATION_ERRORS
from jqn.problem.objective import Objective
from jqn.second_order import products
from jqn.tracing.closure import TracedFunction

# The first h is eps to this power, relatively. It is above the optimal 1/3, since h only decreases.
_FIRST_STEP_EXPONENT = 1 / 4
# A relative disagreement of eps to this power is accepted. The attainable power is 2/3.
_TOLERANCE_EXPONENT = 0.6
# Each step size reduces the truncation error by 16, and all of them span ten decades.
_STEP_RATIO, _MAX_STEP_COUNT = 4, 17
# Below this relative disagreement the truncation error falls with h, so any increase is noise.
_ASYMPTOTIC_DISAGREEMENT = 0.01

# By the gradient's jaxpr, since the test takes seconds for an ODE solver.
_has_autodiff_failed: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class Jacobian(NamedTuple):
    columns: Array  # row j is ∂F/∂zⱼ
    errors: Array


class _StepSearch(NamedTuple):
    step_count: Array
    last_difference: Array
    best: Jacobian
    best_disagreement: Array
    is_done: Array


def needs_differences(objective: Objective) -> bool:
    """Whether autodiff cannot give the derivative of the gradient."""
    if products.has_reliable_hessian(objective):
        return False
    if objective.has_supplied_gradient and "stop_gradient" in objective.function.program.primitives:
        return True

    def multiply(objective: Objective, leaves: list[Array]) -> Vector:
        x = objective.layout.pack(leaves)
        return products.make_hessian_product(objective, x)(vectors.promote(x))

    if (jaxpr := objective.function.program.jaxpr) not in _has_autodiff_failed:
        try:
            jax.make_jaxpr(multiply)(objective, objective.function.input_types)
            _has_autodiff_failed[jaxpr] = False
        except DIFFERENTIATION_ERRORS:
            _has_autodiff_failed[jaxpr] = True
    return _has_autodiff_failed[jaxpr]


def add_rules_to_key(objective: Objective, function: TracedFunction) -> TracedFunction:
    """`function`, with a cache key that holds for second derivatives of `objective`.

    Differences use no further rule, and one that JAX cannot trace would defeat the cache.
    """
    return function if needs_differences(objective) else function.with_rules_in_key()


def compute_jacobian(
    function: Callable[[Array], Array],
    z: Array,
    weights: Array,
    eps: float,
    bounds: tuple[Array, Array] | None = None,
    step_factor: Array | float = 1.0,
) -> Jacobian:
    """The Jacobian of `function` at `z`. `weights` bring its outputs to a common unit.

    Each evaluation is within `bounds`, unless they are equal. The result has no derivative.
    """
    z = _reject_derivatives(z)  # before JAX fails in `function` with a message of its own
    lower, upper = bounds or (z - np.inf, z + np.inf)
    lower, upper = (jnp.where(lower < upper, *pair) for pair in ((lower, -np.inf), (upper, np.inf)))
    first_steps = step_factor * eps**_FIRST_STEP_EXPONENT * get_scale(z)
    indices = lax.iota(np.int32, len(z))

    def try_step(index: Array, old: _StepSearch) -> _StepSearch:
        h = first_steps / _STEP_RATIO ** old.step_count.astype(z.dtype)
        shifted = (jnp.clip(z - h, lower, upper), jnp.clip(z + h, lower, upper))
        points = jnp.stack([jnp.where(indices == index, point, z) for point in shifted])
        left, right = lax.map(function, points)
        difference = (right - left) / (points[1, index] - points[0, index]).astype(weights.dtype)
        errors = abs(difference - old.last_difference)
        # A zero difference gives NaN here, since a step that is too long or too short also has one.
        disagreement = (weights * errors).sum() / (weights * abs(difference)).sum()
        is_best = disagreement < old.best_disagreement
        candidate = Jacobian(columns=difference, errors=jnp.where(is_best, errors, 0))
        is_noisy = ~is_best & (old.best_disagreement < _ASYMPTOTIC_DISAGREEMENT)
        return _StepSearch(
            step_count=old.step_count + 1,
            last_difference=difference,
            best=vectors.select(is_best | (old.step_count == 0), candidate, old.best),
            best_disagreement=jnp.where(is_best, disagreement, old.best_disagreement),
            is_done=(disagreement < eps**_TOLERANCE_EXPONENT) | is_noisy,
        )

    def compute_column(index: Array) -> Jacobian:
        start = _StepSearch(
            step_count=jnp.zeros((), np.int32),
            last_difference=jnp.full_like(weights, np.nan),
            best=Jacobian(columns=weights, errors=weights),
            best_disagreement=jnp.full((), np.inf, weights.dtype),
            is_done=jnp.zeros((), bool),
        )
        return lax.while_loop(
            lambda search: ~search.is_done & (search.step_count < _MAX_STEP_COUNT),
            functools.partial(try_step, index),
            sharding.mark_varying(start),
        ).best

    return _reject_derivatives(lax.map(compute_column, indices))


def compute_hessian(objective: Objective, x: Vector, step_factor: Array | float = 1.0) -> Array:
    """∇²f(x), in the order of `vectors.flatten`."""

    def compute_gradient(z: Array) -> Array:
        return vectors.flatten(objective(vectors.unflatten(z, x)).grad, objective.dtype)

    z, eps = vectors.flatten(x, objective.dtype), objective.precision.max_eps
    columns = compute_jacobian(compute_gradient, z, get_scale(z), eps, None, step_factor).columns
    return 0.5 * (columns + columns.T)


def get_scale(z: Array) -> Array:
    """The size to which a step in each component is relative."""
    return jnp.maximum(abs(z), 1)


@jax.custom_jvp
def _reject_derivatives(tree: Any) -> Any:
    return tree


@_reject_derivatives.defjvp
def _raise_for_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "JAX cannot differentiate the gradient of loss_fn, so its Hessian comes from finite "
        "differences and has no derivative. Take only first derivatives of the solution, and apply "
        "jax.lax.stop_gradient to the inputs of covariance and standard_errors."
    )
