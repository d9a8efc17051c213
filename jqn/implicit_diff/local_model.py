"""The loss near a solution, as a function of its inputs θ and of x that JAX can differentiate."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jqn.numerics import linalg, vectors
from jqn.numerics.layout import Layout
from jqn.numerics.trees import PyTree, is_inexact
from jqn.numerics.vectors import Operator, Vector
from jqn.problem.box import BoxConstraints
from jqn.problem.gradients import DIFFERENTIATION_ERRORS
from jqn.problem.objective import Objective
from jqn.second_order import differences, products
from jqn.second_order.moduli import with_nonzero_moduli
from jqn.tracing.closure import TracedFunction

type IndexedArrays = dict[int, Array]  # some items of a list, by index


class LocalModel(Protocol):
    """`theta` replaces some constants of the loss. Only the tangents of the results are used."""

    def compute_value(self, theta: IndexedArrays, x: Vector) -> Array: ...

    def compute_gradient(self, theta: IndexedArrays, x: Vector) -> Vector: ...

    def compute_aux(self, theta: IndexedArrays, x: Vector) -> IndexedArrays: ...

    def compute_tangent(self, function: Callable[..., PyTree], primals: Any, tangents: Any) -> Any:
        """The Jacobian-vector product of a `function` that calls the methods above."""

    def make_hessian_product(self, x: Vector) -> Operator: ...

    @property
    def matrix_error(self) -> Array | float:
        """See `AccuracyLimits`."""

    @property
    def mixed_error(self) -> Array | float:
        """The largest relative error of a column of ∂g/∂θ."""


class AutodiffModel:
    """The loss itself."""

    matrix_error = mixed_error = 0.0

    def __init__(self, loss: TracedFunction, objective: Objective, aux_count: int) -> None:
        self._constants, self._objective, self._aux_count = loss.constants, objective, aux_count
        self._loss, self._gradient = with_nonzero_moduli(
            loss, objective.function, objective.autodiff_mode
        )

    def compute_value(self, theta: IndexedArrays, x: Vector) -> Array:
        return jnp.asarray(self._evaluate_loss(theta, x)[0], self._objective.dtype)

    def compute_gradient(self, theta: IndexedArrays, x: Vector) -> Vector:
        return self._get_objective(theta)(x).grad

    def compute_aux(self, theta: IndexedArrays, x: Vector) -> IndexedArrays:
        return get_inexact_items(self._evaluate_loss(theta, x)[-self._aux_count :])

    def compute_tangent(self, function: Callable[..., PyTree], primals: Any, tangents: Any) -> Any:
        if self._objective.autodiff_mode == "forward":
            return _multiply_jacobian(function, primals, tangents, self._objective.work)
        # For a `custom_vjp`, `jvp` emits a primitive that neither `vmap` nor forward mode supports.
        # The transposed pullback has none, but not every pullback can be transposed.
        if "custom_vjp_call" in self._loss.program.primitives:
            outputs, pull_back = jax.vjp(function, *primals)
            with contextlib.suppress(AssertionError, *DIFFERENTIATION_ERRORS):
                return jax.linear_transpose(pull_back, outputs)(tangents)[0]
        return jax.jvp(function, primals, tangents)[1]

    def make_hessian_product(self, x: Vector) -> Operator:
        return products.make_hessian_product(self._get_objective({}), x)

    # The loss as it was given, since differentiating it once has consumed its custom rules.
    def _evaluate_loss(self, theta: IndexedArrays, x: Vector) -> list[Array]:
        loss = self._loss.with_constants(replace_items(self._constants, theta))
        return loss(self._objective.layout.unpack(x))

    def _get_objective(self, theta: IndexedArrays) -> Objective:
        function = self._gradient.with_constants(replace_items(self._constants, theta))
        # A caller's Hessian may be approximate, which would make the derivative wrong.
        return dataclasses.replace(self._objective, function=function, hessian_product=None)


class Differences(NamedTuple):
    by_x: differences.Jacobian
    by_theta: differences.Jacobian | None
    x_error: Array  # the relative error of the x at which they are taken, beyond its rounding


class DifferenceModel:
    """The linear part of the loss's outputs at `theta` and `x`, from central differences.

    A difference along a tangent would not be linear in it, so JAX could not transpose it for
    reverse mode. This forms both Jacobians, at a few evaluations for each component of θ and of x.
    """

    def __init__(
        self,
        loss: TracedFunction,
        objective: Objective,
        constraints: BoxConstraints | None,
        theta: IndexedArrays,
        x: Vector,
    ) -> None:
        self._dtype = dtype = objective.dtype
        self._theta_indices = [index for index in theta if index < len(loss.constants)]
        self._theta_layout = Layout.from_leaves([theta[index] for index in self._theta_indices])
        self._grad_like = vectors.promote(x)
        aux = get_inexact_items(objective.make_placeholder_point(x).aux)
        self._aux_indices, self._aux_layout = list(aux), Layout.from_leaves(list(aux.values()))
        self._aux_like = self._aux_layout.pack(list(aux.values()))
        constants, packed_theta = lax.stop_gradient((loss.constants, self._pack_theta(theta)))
        eps = objective.precision.max_eps
        bounds = None if constraints is None else constraints.flatten_bounds(x, dtype)

        def evaluate(packed_theta: Vector, x: Vector) -> Array:
            leaves = self._theta_layout.unpack(packed_theta)
            replaced = replace_items(constants, dict(zip(self._theta_indices, leaves, strict=True)))
            function = objective.function.with_constants(replaced)
            value, grad, aux = dataclasses.replace(objective, function=function)(x)
            packed_aux = self._aux_layout.pack(list(get_inexact_items(aux).values()))
            return vectors.flatten((value, *grad, *packed_aux), dtype)

        def compute_differences(x: Vector) -> Differences:
            flat_x, aux_weights = vectors.flatten(x, dtype), vectors.full_like(self._aux_like, 0)
            # The value and each gᵢxᵢ have the unit of f. The choice of a step ignores aux.
            weights = vectors.flatten(
                (jnp.ones(()), differences.get_scale(flat_x), *aux_weights), dtype
            )
            by_x = differences.compute_jacobian(
                lambda z: evaluate(packed_theta, vectors.unflatten(z, x)),
                flat_x,
                weights,
                eps,
                bounds,
            )
            by_theta = None
            if packed_theta:
                by_theta = differences.compute_jacobian(
                    lambda z: evaluate(vectors.unflatten(z, packed_theta), lax.stop_gradient(x)),
                    vectors.flatten(packed_theta, dtype),
                    weights,
                    max(eps, *(float(jnp.finfo(block.dtype).eps) for block in packed_theta)),
                )
            return Differences(by_x, by_theta, x_error=jnp.zeros((), dtype))

        self.compute_differences, self.differences = compute_differences, compute_differences(x)
        self._grad_slice = slice(1, 1 + vectors.get_size(x))

    def with_differences(self, differences: Differences) -> DifferenceModel:
        model = copy.copy(self)
        model.differences = differences
        return model

    def compute_value(self, theta: IndexedArrays, x: Vector) -> Array:
        return self._multiply(theta, x, slice(1))[0]

    def compute_gradient(self, theta: IndexedArrays, x: Vector) -> Vector:
        return vectors.unflatten(self._multiply(theta, x, self._grad_slice), self._grad_like)

    def compute_aux(self, theta: IndexedArrays, x: Vector) -> IndexedArrays:
        if not self._aux_indices:
            return {}
        flat = self._multiply(theta, x, slice(self._grad_slice.stop, None))
        leaves = self._aux_layout.unpack(vectors.unflatten(flat, self._aux_like))
        return dict(zip(self._aux_indices, leaves, strict=True))

    def compute_tangent(self, function: Callable[..., PyTree], primals: Any, tangents: Any) -> Any:
        return jax.jvp(function, primals, tangents)[1]

    def make_hessian_product(self, x: Vector) -> Operator:
        return lambda v: self.compute_gradient({}, v)

    @property
    def matrix_error(self) -> Array:
        hessian, errors = (matrix[:, self._grad_slice] for matrix in self.differences.by_x)
        diagonal = abs(linalg.get_diagonal(hessian))
        scale = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
        return (scale[:, None] * errors * scale[None]).max()

    @property
    def mixed_error(self) -> Array | float:
        _, by_theta, x_error = self.differences
        if by_theta is None:
            return x_error
        sizes, errors = (abs(matrix[:, self._grad_slice]).sum(1) for matrix in by_theta)
        # A column that does not exceed its error is that of an input which g does not depend on.
        return x_error + jnp.where(errors < sizes, errors / sizes, 0).max()

    def _pack_theta(self, theta: IndexedArrays) -> Vector:
        return self._theta_layout.pack([theta[index] for index in self._theta_indices])

    def _multiply(self, theta: IndexedArrays, x: Vector, outputs: slice) -> Array:
        by_x, by_theta, _ = self.differences
        result = linalg.vecmat(vectors.flatten(x, self._dtype), by_x.columns[:, outputs])
        if by_theta is None or not theta:
            return result
        flat_theta = vectors.flatten(self._pack_theta(theta), self._dtype)
        return result + linalg.vecmat(flat_theta, by_theta.columns[:, outputs])


def get_inexact_items(items: list[Any]) -> IndexedArrays:
    return {index: jnp.asarray(item) for index, item in enumerate(items) if is_inexact(item)}


def get_nonzero_tangents(tangents: list[Any]) -> IndexedArrays:
    """For a rule with `symbolic_zeros=True`."""
    return {
        index: tangent
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero) and is_inexact(tangent)
    }


def replace_items(items: list[Any], replacements: IndexedArrays) -> list[Any]:
    return [replacements.get(index, item) for index, item in enumerate(items)]


def _multiply_jacobian(
    function: Callable[..., PyTree], primals: Any, tangents: Any, work: int
) -> Any:
    """`jax.jvp` in a form that reverse mode can transpose, at a pass for each input component."""
    leaves, structure = jax.tree.flatten(tangents)
    layout = Layout.from_leaves(leaves).with_block_per_leaf()
    packed = layout.pack(leaves)
    flat = vectors.flatten(packed, jnp.result_type(*packed))
    indices, like = lax.iota(np.int32, len(flat)), lax.stop_gradient(packed)

    def compute_column(index: Array) -> PyTree:
        unit = layout.unpack(vectors.unflatten(indices == index, like))
        return jax.jvp(function, primals, jax.tree.unflatten(structure, unit))[1]

    return jax.tree.map(
        lambda columns: linalg.contract(flat.astype(columns.dtype), columns, ((0,), (0,))),
        products.map_rows(compute_column, indices, work),
    )
