"""A method's estimate of the inverse Hessian, as users see it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jqn import options, validation
from jqn.directions.protocol import DirectionMethod
from jqn.numerics import sharding, trees, vectors
from jqn.numerics.layout import Layout
from jqn.numerics.scalars import invert_norm
from jqn.numerics.trees import PyTree
from jqn.problem import frozen
from jqn.problem.point import Point


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class InverseHessian:
    """What the method took the inverse Hessian to be when it ended.

    It is good for taking steps, and too rough for standard errors. Only that of `newton` is exact,
    and only if the Hessian is positive definite.

    For a batch of results, vectors and matrices have the batch's axes in front.
    """

    _method: DirectionMethod
    _state: Any
    _point: Point
    _layout: Layout
    _template: PyTree

    def matvec(self, vector: PyTree) -> PyTree:
        """The estimate times `vector`, which is a pytree like the parameters."""
        like = self._layout.get_leaf_types(self._point.value.shape)
        leaves = trees.get_matching_leaves(vector, self._template, like, "The vector for matvec")
        return trees.combine_gradient(self._template, self._map_over_batch(_multiply, leaves))

    def to_dense(self, *, max_matrix_bytes: float = options.MAX_MATRIX_BYTES) -> Array:
        """The estimate as a matrix, in the order of `ravel_pytree`.

        A complex leaf counts as its real parts followed by its imaginary parts. The row and
        the column of a frozen element are zero.
        """
        size, dtype = self._get_size(), self._point.value.dtype
        validation.validate_matrix_size("to_dense", size, dtype, max_matrix_bytes, "Use matvec")
        return self._map_over_batch(_compute_matrix)

    def _map_over_batch(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        for _ in self._point.value.shape:
            function = jax.vmap(function)
        return function(self, *args)

    def _get_size(self) -> int:
        return frozen.get_full_layout(self._template, self._layout, self._point.value.ndim).size

    def __repr__(self) -> str:
        return f"InverseHessian(size={self._get_size()})"


@jax.jit
@sharding.with_argument_mesh
def _multiply(estimate: InverseHessian, leaves: list[Array]) -> list[Array]:
    layout, dtype = estimate._layout, estimate._point.value.dtype
    vector = vectors.promote(layout.pack(leaves))
    norm = vectors.compute_max_norm(dtype, vector)
    unit = vectors.scale(invert_norm(norm), vector)
    factor, product = estimate._method.apply_inverse_hessian(estimate._state, unit)
    return layout.unpack(
        vectors.scale(factor * norm * _reject_derivative(estimate._point.value), product)
    )


@jax.jit
@sharding.with_argument_mesh
def _compute_matrix(estimate: InverseHessian) -> Array:
    layout, dtype = estimate._layout, estimate._point.value.dtype
    leaf_layout = layout.with_block_per_leaf()
    like = leaf_layout.pack(layout.unpack(estimate._point.x))

    def compute_column(unit: Array) -> Array:
        product = _multiply(estimate, leaf_layout.unpack(vectors.unflatten(unit, like)))
        return vectors.flatten(leaf_layout.pack(product), dtype)

    matrix = jax.vmap(compute_column)(jnp.eye(layout.size, dtype=dtype))
    return frozen.expand_matrix(estimate._template, layout, matrix)


# The value has a tangent just when the solve is differentiated. The estimate would give zero.
@jax.custom_jvp
def _reject_derivative(value: Array) -> Array:
    return jnp.ones_like(value)


@_reject_derivative.defjvp
def _(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError(
        "result.inverse_hessian is a rough estimate and has no derivative. Use "
        "jax.lax.stop_gradient(result).inverse_hessian, or jax.hessian of the loss."
    )
