"""The Jacobian of a least-squares fit at its solution, and the residual variance."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jqn.gauss_newton.jacobian import Jacobian
from jqn.numerics import sharding, vectors
from jqn.problem.objective import Objective


def with_gauss_newton_hessian(objective: Objective) -> Objective:
    """`objective`, with JᵀJ in the place of its Hessian."""
    product = jax.tree_util.Partial(_multiply_gauss_newton, objective)
    return dataclasses.replace(objective, hessian_product=product)


def estimate_residual_variance(objective: Objective, leaves: list[Array]) -> Array:
    """Twice the cost over the degrees of freedom, or NaN if there are none."""
    assert objective.residuals is not None
    frozen_count = sum(block.sum() for block in objective.is_frozen or ())
    degrees = jnp.asarray(objective.residuals.exact_size - objective.layout.size) + frozen_count
    cost = objective(objective.layout.pack(leaves)).value
    return jnp.where(degrees > 0, 2 * cost / degrees.astype(cost.dtype), jnp.nan)


@jax.jit
@sharding.with_argument_mesh
def compute_jacobian_matrix(objective: Objective, leaves: list[Array]) -> Array:
    return _make_jacobian(objective, leaves).compute_matrix()


def _multiply_gauss_newton(objective: Objective, inputs: list[Array]) -> list[Array]:
    leaf_count, layout = len(inputs) // 2, objective.layout
    multiply, multiply_transposed = _make_jacobian(objective, inputs[:leaf_count]).linearize()
    vector = vectors.promote(layout.pack(inputs[leaf_count:]))
    return layout.unpack(multiply_transposed(multiply(vector)))


def _make_jacobian(objective: Objective, leaves: list[Array]) -> Jacobian:
    x = objective.layout.pack(leaves)
    return Jacobian(objective, x, vectors.full_like(vectors.promote(x), 1))
