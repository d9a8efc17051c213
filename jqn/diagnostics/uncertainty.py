"""The covariance of a fit, as the inverse of the Hessian of its negative log-likelihood."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jqn import validation
from jqn.diagnostics.gauss_newton import estimate_residual_variance, with_gauss_newton_hessian
from jqn.diagnostics.inverse_factor import InverseFactor, factorize_inverse_hessian
from jqn.diagnostics.problem import Problem, trace_problem, trace_residual_problem
from jqn.numerics import sharding, trees, vectors
from jqn.numerics.linalg import contract
from jqn.numerics.trees import Placeholder, PyTree
from jqn.numerics.vectors import Vector
from jqn.problem.frozen import expand_matrix, flatten_masks, get_full_layout
from jqn.problem.gradients import AutodiffMode
from jqn.problem.objective import Objective
from jqn.problem.robust_losses import LossName
from jqn.second_order.differences import add_rules_to_key
from jqn.second_order.moduli import with_nonzero_moduli

_MAX_MATRIX_BYTES = 2**30  # about eight such matrices are allocated at once

_NOT_DEFINITE_MESSAGE = (
    "The Hessian of loss_fn is not positive definite, or is singular to within rounding, so the "
    "result is NaN. Check that params is a minimum and that the data determines every parameter: "
    "drop collinear features and redundant parameters, or add a penalty. In float32, center the "
    "features or use float64."
)
_RANK_DEFICIENT_MESSAGE = (
    "The Jacobian of the residuals is not finite, or is rank-deficient to within rounding, so the "
    "result is NaN. Check that the data determines every parameter: drop or freeze the redundant "
    "ones. In float32, center the features or use float64."
)


def covariance(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    *,
    has_aux: bool = False,
    value_and_grad: bool = False,
    autodiff_mode: AutodiffMode = "reverse",
    frozen: PyTree = None,
    least_squares: bool = False,
    loss: LossName = "linear",
    f_scale: ArrayLike = 1.0,
    absolute_sigma: bool = False,
    max_matrix_bytes: float = _MAX_MATRIX_BYTES,
) -> Array:
    """The inverse of the Hessian of `loss_fn(params, *args)`, in `ravel_pytree` order.

    It is the covariance of a fit if the loss is a negative log-likelihood, summed over the data,
    and `params` is its minimum. A complex leaf counts as its real and then its imaginary parts.
    Every element is NaN if the Hessian is not positive definite, or is singular to within rounding.

    >>> import jqn
    >>> round(float(jqn.covariance(lambda x: 0.5 * (x / 3) ** 2, 0.0)[0, 0]), 4)
    9.0

    Keyword Args:
        has_aux, value_and_grad, autodiff_mode: As for `lbfgs`.
        frozen: As for `lbfgs`. The row and the column of a frozen element are zero.
        least_squares: `loss_fn` returns residuals, and the covariance is s² (JᵀJ)⁻¹. s² is twice
            the cost over the degrees of freedom.
        loss, f_scale: As for `least_squares`. They weigh the rows of J as in SciPy.
        absolute_sigma: The residuals have a unit variance, so s² is 1.
        max_matrix_bytes: Raise `ValueError` if the matrix is larger; 1 GiB by default.
    """
    problem = _trace_fit(
        (loss_fn, params, args, frozen),
        least_squares,
        {"loss": loss, "f_scale": f_scale, "absolute_sigma": absolute_sigma},
        has_aux=has_aux,
        value_and_grad=value_and_grad,
        autodiff_mode=autodiff_mode,
    )
    size = get_full_layout(problem.template, problem.objective.layout).size
    return _run_with_checks(_compute_covariance, problem, size, max_matrix_bytes, absolute_sigma)


def standard_errors(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    *,
    has_aux: bool = False,
    value_and_grad: bool = False,
    autodiff_mode: AutodiffMode = "reverse",
    frozen: PyTree = None,
    least_squares: bool = False,
    loss: LossName = "linear",
    f_scale: ArrayLike = 1.0,
    absolute_sigma: bool = False,
    max_matrix_bytes: float = _MAX_MATRIX_BYTES,
) -> PyTree:
    """The square root of the diagonal of `covariance`, shaped like `params`.

    A complex element holds the errors of its real and its imaginary part. A frozen element is zero,
    and a leaf of a module that is no parameter is None.

    >>> import jqn
    >>> errors = jqn.standard_errors(lambda p: 0.5 * (p["a"] / 3) ** 2, {"a": 0.0})
    >>> round(float(errors["a"]), 4)
    3.0
    """
    problem = _trace_fit(
        (loss_fn, params, args, frozen),
        least_squares,
        {"loss": loss, "f_scale": f_scale, "absolute_sigma": absolute_sigma},
        has_aux=has_aux,
        value_and_grad=value_and_grad,
        autodiff_mode=autodiff_mode,
    )
    size = problem.objective.layout.size
    errors = _run_with_checks(
        _compute_standard_errors, problem, size, max_matrix_bytes, absolute_sigma
    )
    return trees.combine_gradient(problem.template, errors)


def _trace_fit(
    inputs: tuple[Any, Any, Any, Any],
    least_squares: bool,
    fit_options: dict[str, Any],
    **loss_options: Any,
) -> Problem:
    absolute_sigma = validation.validate_bool("absolute_sigma", fit_options["absolute_sigma"])
    if not validation.validate_bool("least_squares", least_squares):
        f_scale = fit_options["f_scale"]
        if (
            absolute_sigma
            or fit_options["loss"] != "linear"
            or trees.is_traced(f_scale)
            or f_scale != 1
        ):
            raise TypeError("loss, f_scale and absolute_sigma need least_squares=True.")
        return trace_problem(*inputs, **loss_options)
    problem = trace_residual_problem(*inputs, **(fit_options | loss_options))
    objective = problem.objective
    assert objective.residuals is not None
    row_count, size = objective.residuals.size, objective.layout.size
    if objective.is_frozen is None and row_count < size + (not absolute_sigma):
        raise ValueError(
            f"The covariance of {size} parameters needs at least {size + (not absolute_sigma)} "
            f"residuals, but there are {row_count}. Give more data, or freeze some parameters."
        )
    if trees.is_traced(problem):  # the result may be differentiated
        product = objective.residuals.product.with_rules_in_key()
        residuals = dataclasses.replace(objective.residuals, product=product)
        objective = dataclasses.replace(objective, residuals=residuals)
    return problem._replace(objective=with_gauss_newton_hessian(objective))


def _run_with_checks(
    function: Callable[..., Any],
    problem: Problem,
    size: int,
    max_bytes: float,
    absolute_sigma: bool,
) -> Any:
    objective, is_fit = problem.objective, problem.objective.residuals is not None
    hint = "Pass the parameters of interest alone, and the rest in args"
    validation.validate_matrix_size("The covariance", size, objective.dtype, max_bytes, hint)
    if not is_fit:
        _, gradient = with_nonzero_moduli(
            objective.function.get_source(), objective.function, objective.autodiff_mode
        )
        objective = dataclasses.replace(objective, function=add_rules_to_key(objective, gradient))
    placeholders = list(trees.get_placeholders(problem.template).values())
    result, is_accurate = function(
        objective, problem.leaves, placeholders, is_fit and not absolute_sigma
    )
    if sharding.is_readable(is_accurate) and not is_accurate:
        message = _RANK_DEFICIENT_MESSAGE if is_fit else _NOT_DEFINITE_MESSAGE
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return result


@jax.jit(static_argnums=3)
@sharding.with_argument_mesh
def _compute_covariance(
    objective: Objective,
    leaves: list[Array],
    placeholders: list[Placeholder],
    estimates_variance: bool,
) -> tuple[Array, Array]:
    _, (scale, scaled, is_accurate) = _factorize(
        objective, leaves, placeholders, estimates_variance
    )
    matrix = scale[:, None] * contract(scaled, scaled, ((0,), (0,))) * scale[None]
    matrix = jnp.triu(matrix) + jnp.triu(matrix, 1).T  # exactly symmetric
    return expand_matrix(placeholders, objective.layout, matrix), is_accurate


@jax.jit(static_argnums=3)
@sharding.with_argument_mesh
def _compute_standard_errors(
    objective: Objective,
    leaves: list[Array],
    placeholders: list[Placeholder],
    estimates_variance: bool,
) -> tuple[list[Array], Array]:
    x, (scale, scaled, is_accurate) = _factorize(
        objective, leaves, placeholders, estimates_variance
    )
    errors = scale * jnp.linalg.norm(scaled, axis=0)
    return objective.layout.unpack(vectors.unflatten(errors, x)), is_accurate


def _factorize(
    objective: Objective,
    leaves: list[Array],
    placeholders: list[Placeholder],
    estimates_variance: bool,
) -> tuple[Vector, InverseFactor]:
    """The packed parameters and the factor, whose scale is NaN unless it is accurate."""
    x = objective.layout.pack(leaves)
    factor = factorize_inverse_hessian(objective, x, flatten_masks(placeholders, objective.layout))
    scale = factor.scale * jnp.where(factor.is_accurate, 1, jnp.nan)
    if estimates_variance:
        scale *= jnp.sqrt(estimate_residual_variance(objective, leaves))
    return x, factor._replace(scale=scale)
