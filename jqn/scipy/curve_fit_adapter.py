"""SciPy's `curve_fit`, for models that are written in JAX."""

import annotationlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array

from jqn.diagnostics.uncertainty import covariance
from jqn.numerics.trees import is_traced
from jqn.scipy.jax_adapter import validate_x0
from jqn.scipy.least_squares_adapter import (
    make_residual_function,
    parse_bound_pair,
    solve_least_squares,
)
from jqn.scipy.results import OptimizeResult
from jqn.scipy.settings import LIBRARY_DIRECTORIES, parse_derivative
from jqn.validation import validate_choice, validate_function


class _Data(NamedTuple):
    x: Any
    y: Any
    sigma: Any
    is_kept: Array | None = None  # for each row, if traced data may have rows to omit


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-np.inf, np.inf),
    method: str | None = None,
    jac: Callable[..., Any] | str | None = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Fit `f(xdata, *params)` to `ydata`, with SciPy's arguments. Returns `(popt, pcov)`.

    `pcov` is infinite if the data does not determine every parameter. Inside `jit` and `vmap` a
    failed fit cannot raise, so it has an infinite `pcov` too, and `full_output` has no message.

    >>> import jqn
    >>> popt, pcov = jqn.scipy.curve_fit(lambda x, a, b: a * x + b, [0, 1, 2], [1, 3.3, 5])
    >>> [round(p, 4) for p in popt.tolist()]
    [2.0, 1.1]

    Args:
        kwargs: Options of `jqn.scipy.least_squares`, or `maxfev` for its `max_nfev`.
    """
    validate_function("f", f, "of xdata and the parameters")
    if "args" in kwargs:
        raise ValueError("'args' is not a supported keyword argument. Let f close over its data.")
    p0 = validate_x0(_choose_start(f, bounds) if p0 is None else p0)
    data = _prepare_data(xdata, ydata, sigma, check_finite, nan_policy)
    is_lm = method == "lm" or (method is None and parse_bound_pair(bounds, p0.size) is None)
    if is_lm and 1 < data.y.size < p0.size:
        raise TypeError(
            f"The number of func parameters={p0.size} must not exceed the number of data "
            f"points={data.y.size}. Give more data, or pass method='trf'."
        )
    whiten = _make_whitening(data)
    model_jacobian = parse_derivative("jac", jac)
    residual_fn = make_residual_function(
        lambda p: whiten((jnp.asarray(f(data.x, *p)) - data.y).ravel()),
        model_jacobian and (lambda p: whiten(jnp.asarray(model_jacobian(data.x, *p)))),
        (),
        {},
    )
    if "maxfev" in kwargs:
        kwargs["max_nfev"] = kwargs.pop("maxfev") or None  # for SciPy's 'lm', 0 is the default
    options = kwargs | {"bounds": bounds, "method": method or "trf"}
    result = solve_least_squares(residual_fn, p0, options)
    if not is_traced(result.success) and not result.success:
        error = RuntimeError(f"Optimal parameters not found: {result.message}")
        error.add_note(f"The lowest cost was {result.cost} at {result.x}.")
        raise error
    loss_options = {name: value for name, value in kwargs.items() if name in ("loss", "f_scale")}
    pcov = _estimate_covariance(residual_fn, result, data, absolute_sigma, loss_options)
    if not full_output:
        return result.x, pcov
    information = {"nfev": result.nfev, "fvec": result.fun}
    return result.x, pcov, information, result.get("message"), result.status


def _choose_start(f: Callable[..., Any], bounds: Any) -> Array:
    """Ones; or the middle of two bounds, or a distance of 1 from a single one."""
    signature = inspect.signature(f, annotation_format=annotationlib.Format.FORWARDREF)
    size = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values()) - 1
    if size < 1:
        raise ValueError("Unable to determine number of fit parameters. Pass p0.")
    if (pair := parse_bound_pair(bounds, size)) is None:
        return jnp.ones(size)
    lower, upper = map(jnp.asarray, pair)
    has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)
    starts = [(lower + upper) / 2, lower + 1, upper - 1]
    return jnp.select([has_lower & has_upper, has_lower, has_upper], starts, 1.0)


def _prepare_data(
    x: Any, y: Any, sigma: Any, check_finite: bool | None, nan_policy: str | None
) -> _Data:
    namespace: Any = jnp if is_traced((x, y, sigma)) else np
    is_array = isinstance(x, list | tuple | np.ndarray | Array)
    x, y = namespace.asarray(x, float) if is_array else x, namespace.asarray(y, float)
    sigma = None if sigma is None else namespace.asarray(sigma, float)
    if y.size == 0:
        raise ValueError("`ydata` must not be empty!")
    if sigma is not None and sigma.size != 1 and sigma.shape not in ((y.size,), (y.size, y.size)):
        raise ValueError(
            f"`sigma` has incorrect shape {sigma.shape}. For {y.size} data points it must be a "
            f"scalar, or have the shape {(y.size,)} or {(y.size, y.size)}."
        )
    if nan_policy is not None:
        validate_choice("nan_policy", nan_policy, ("raise", "omit"))
    should_check = nan_policy is None if check_finite is None else check_finite
    for name, array in {"ydata": y, **({"xdata": x} if is_array else {})}.items():
        if namespace is np and should_check and not np.isfinite(array).all():
            raise ValueError(f"{name} must not contain infs or NaNs. Pass nan_policy='omit'.")
        if namespace is np and nan_policy == "raise" and np.isnan(array).any():
            raise ValueError(f"The input contains nan values, in {name}. Pass nan_policy='omit'.")
    data = _Data(x, y, sigma)
    return _omit_nan_rows(data, namespace) if nan_policy == "omit" else data


def _omit_nan_rows(data: _Data, namespace: Any) -> _Data:
    x, y, sigma, _ = data
    if y.ndim != 1 or np.shape(x)[-1:] != y.shape:
        raise ValueError(
            "With nan_policy='omit', ydata must be a vector, and xdata an array with that length "
            "along its last axis."
        )
    is_kept = ~(namespace.isnan(x).reshape(-1, y.size).any(0) | namespace.isnan(y))
    has_rows = sigma is not None and sigma.size > 1
    if namespace is np:
        sigma = sigma[np.ix_(*[is_kept] * sigma.ndim)] if has_rows else sigma
        return _Data(x[..., is_kept], y[is_kept], sigma)
    # A traced shape cannot change, so an omitted row repeats a valid one, and has no weight.
    x = jnp.where(is_kept, x, x[..., is_kept.argmax(), None])
    if has_rows and sigma.ndim == 2:
        sigma = jnp.where(is_kept[:, None] & is_kept[None], sigma, jnp.eye(y.size))
    elif has_rows:
        sigma = jnp.where(is_kept, sigma, 1)
    return _Data(x, jnp.where(is_kept, y, 0), sigma, is_kept)


def _make_whitening(data: _Data) -> Callable[[Array], Array]:
    """A function of the residuals, or of the Jacobian, that gives them a unit covariance."""
    sigma, factor = data.sigma, None
    if sigma is not None and sigma.ndim == 2 and sigma.size > 1:
        factor = jnp.linalg.cholesky(sigma)
        if not is_traced(factor) and not np.isfinite(factor).all():
            raise ValueError("`sigma` must be positive definite.")

    def whiten(array: Array) -> Array:
        shape = (-1,) + (1,) * (array.ndim - 1)
        if data.is_kept is not None:
            array = jnp.where(data.is_kept.reshape(shape), array, 0)
        if factor is not None:
            return jax.scipy.linalg.solve_triangular(factor, array, lower=True)
        return array if sigma is None else array / sigma.reshape(shape)

    return whiten


def _estimate_covariance(
    residual_fn: Callable[[Array], Array],
    result: OptimizeResult,
    data: _Data,
    absolute_sigma: bool,
    loss_options: dict[str, Any],
) -> Array:
    size, unscaled = result.x.size, jnp.full((result.x.size,) * 2, np.nan, result.x.dtype)
    if result.fun.size >= size:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            unscaled = covariance(
                residual_fn, result.x, least_squares=True, absolute_sigma=True, **loss_options
            )
    row_count = result.fun.size if data.is_kept is None else data.is_kept.sum()
    pcov = _scale_covariance(
        unscaled, result.cost, row_count - size, result.success, absolute_sigma
    )
    if not is_traced(pcov) and np.isinf(pcov).any():
        warnings.warn(
            "Covariance of the parameters could not be estimated: the data does not determine all "
            "of them, or leaves no degree of freedom.",
            scipy.optimize.OptimizeWarning,
            skip_file_prefixes=LIBRARY_DIRECTORIES,
        )
    return pcov


@jax.jit
def _scale_covariance(
    unscaled: Array, cost: Array, degrees: Array, success: Array, absolute_sigma: Array
) -> Array:
    pcov = unscaled * jnp.where(absolute_sigma, 1, 2 * cost / degrees).astype(unscaled.dtype)
    is_valid = success & (absolute_sigma | (degrees > 0)) & jnp.isfinite(pcov).all()
    return jnp.where(is_valid, pcov, np.inf)
