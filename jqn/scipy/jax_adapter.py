"""`minimize`, for objectives that are written in JAX."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jqn.minimizer.minimizer import Minimizer
from jqn.scipy.callbacks import CallbackAdapter
from jqn.scipy.constraints import parse_constraints
from jqn.scipy.results import OptimizeResult, print_summary, translate_constraints, translate_result
from jqn.scipy.settings import (
    NEWTON,
    TRUST_CONSTR,
    has_constraints,
    parse_derivative,
    parse_hessian,
    parse_settings,
)
from jqn.solvers import Solver, run_solver
from jqn.tracing.closure import TracedFunction, trace_function
from jqn.validation import validate_function


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str | None = None,
    jac: Callable[..., Any] | bool | str | None = None,
    hess: Callable[..., Any] | str | None = None,
    hessp: Callable[..., Any] | None = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: Any = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResult:
    """Minimize `fun(x, *args)`, in the place of SciPy's or `jax.scipy`'s `minimize`.

    It works inside `jit` and `vmap`. With no tolerance given it stops by jqn's default rule.

    >>> import jqn
    >>> result = jqn.scipy.minimize(lambda x: ((x - 3) ** 2).sum(), [0, 0], method="L-BFGS-B")
    >>> bool(result.success), [round(x, 4) for x in result.x.tolist()]
    (True, [3.0, 3.0])

    Args:
        fun: Written in JAX. For a NumPy function use `jqn.scipy.method`.
        x0: The initial point, a vector.
        args: More arguments for `fun`, `jac`, `hess` and `hessp`, which get them unchanged.
        method: "BFGS", "L-BFGS-B", "CG", "Newton-CG", "SLSQP", "trust-constr", or a method of
            `jqn.minimize`. The default is SLSQP with constraints, L-BFGS-B with bounds, or BFGS.
        jac: A function for the gradient, or True if `fun` returns `(value, grad)`. Otherwise JAX
            differentiates `fun`.
        hess: For Newton-CG, a function for the Hessian. Otherwise JAX differentiates the gradient.
        hessp: The same, as `hessp(x, p, *args)`, which multiplies p by the Hessian. It is ignored
            if `hess` is given.
        bounds: A `scipy.optimize.Bounds` or (min, max) pairs, except for CG and Newton-CG.
        constraints: For SLSQP and trust-constr: dicts, `LinearConstraint` or `NonlinearConstraint`,
            written in JAX. JAX differentiates them, so their `jac` and `hess` are ignored.
        tol: Sets the tolerances that it sets in SciPy.
        callback: `callback(x)` or `callback(intermediate_result)`, called after each step. It may
            raise `StopIteration`.
        options: As in SciPy.
    """
    x0, args = validate_x0(x0), args if isinstance(args, tuple) else (args,)
    default_method = "bfgs" if bounds is None else "lbfgs"
    default_method = "SLSQP" if has_constraints(constraints) else default_method
    settings = parse_settings(
        default_method if method is None else method,
        x0.size,
        bounds=bounds,
        constraints=constraints,
        has_hessian=hess is not None or hessp is not None,
        tol=tol,
        options=options,
    )
    validate_function("fun", fun, "of x")
    jac = jac if jac is True else parse_derivative("jac", jac)
    is_newton = settings.scipy_method is NEWTON
    product = _trace_hessian_product(hess, hessp, x0, args) if is_newton else None
    iterates = [x0] if settings.options.get("return_all") else None
    adapter = CallbackAdapter(callback, iterates, takes_state=settings.scipy_method is TRUST_CONSTR)
    intervals = parse_constraints(constraints, x0)

    # `args` is in the closure, since a solver would trace the floats and NumPy arrays in its own.
    def evaluate_loss(x: Array) -> Any:
        if jac is None:
            return _squeeze_value(fun(x, *args))
        value, grad = fun(x, *args) if jac is True else (fun(x, *args), jac(x, *args))
        return _squeeze_value(value), jnp.atleast_1d(jnp.asarray(grad, x.dtype))

    def adapt_minimizer(minimizer: Minimizer) -> Minimizer:
        objective = dataclasses.replace(minimizer.objective, hessian_product=product)
        return settings.adapt_minimizer(dataclasses.replace(minimizer, objective=objective))

    solver_options = {
        **settings.solver_options,
        "value_and_grad": jac is not None,
        "constraints": [part for item in intervals for part in item.make_constraints()] or None,
        "callback": adapter if adapter.is_enabled else None,
    }
    solver = Solver(evaluate_loss, (), settings.method, solver_options, adapt_minimizer)
    solution = run_solver(solver, x0)
    result = translate_result(solution, settings)
    if settings.takes_constraints:
        result.update(translate_constraints(solution, settings, intervals))
    is_traced = isinstance(result.status, jax.core.Tracer)
    if is_newton:
        result["nhev"] = result.nit + 1  # the Hessian is linearized or formed once at each iterate
    if adapter.iterates is not None:
        if is_traced:
            raise ValueError("return_all makes a list of unknown length, so it fails under jit.")
        result["allvecs"] = adapter.iterates
    if settings.options.get("disp") and is_traced:
        jax.debug.callback(print_summary, result)
    elif settings.options.get("disp"):
        print_summary(result)
    return result


def validate_x0(x0: Any) -> Array:
    if isinstance(x0, dict):
        raise TypeError("x0 must be a vector. To optimize a pytree, use jqn.minimize.")
    x0 = x0 if isinstance(x0, Array) else jnp.array(x0)
    if x0.ndim > 1:
        raise ValueError(f"x0 must be a vector, but has shape {x0.shape}. Use jqn.minimize.")
    x0 = x0 if x0.ndim else x0[None]
    return x0 if jnp.issubdtype(x0.dtype, jnp.inexact) else x0.astype(float)


def _trace_hessian_product(
    hess: Any, hessp: Any, x0: Array, args: tuple[Any, ...]
) -> TracedFunction | None:
    hess, hessp = parse_hessian(hess, hessp)

    def multiply_hessian(_: None, inputs: list[Array]) -> Array:
        x, p = inputs
        if hess is None:
            product = jnp.asarray(hessp(x, p, *args), x.dtype)
        else:
            product = jnp.atleast_2d(jnp.asarray(hess(x, *args), x.dtype)) @ p
        if product.size != x.size:
            raise ValueError(f"hessp must return shape {x.shape}, like x, not {product.shape}.")
        return product.reshape(x.shape)

    if hess is None and hessp is None:
        return None
    return trace_function(multiply_hessian, None, [x0, x0])[0]


def _squeeze_value(value: Any) -> Any:
    return value.reshape(()) if isinstance(value, Array) and value.size == 1 else value
