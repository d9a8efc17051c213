"""SciPy, with exact and jitted derivatives."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.optimize
import scipy.sparse
from jax.flatten_util import ravel_pytree

import jqn
from benchmarks.problems import Task
from benchmarks.problems.constrained import ConstrainedTask
from benchmarks.solvers import NO_TARGET, Solution, Solver, StepLimitSolver

CONSTRAINED_MAX_STEPS = 2000
CONSTRAINED_TIMEOUT = 20  # seconds
# Below this size no timeout is needed, and its callback would slow the solver down.
_MIN_TIMEOUT_SIZE = 1000


def get_zero_tolerances(method: str) -> dict[str, float]:
    """Return the SciPy options that disable the termination rule of `method`."""
    return {
        "L-BFGS-B": {"maxfun": 10**8, "ftol": 0, "gtol": 0},
        "Newton-CG": {"xtol": 0},
        "trust-constr": {"gtol": 0, "xtol": 0},
    }.get(method, {"gtol": 0})


def make_scipy_solver(task: Task, method: Any = "L-BFGS-B", options: dict | None = None) -> Solver:
    """`method` may be a `jqn.scipy.method`. `max_steps=None` keeps SciPy's default limit."""
    flat_params, unravel = ravel_pytree(task.initial_params)
    dtype, initial_point = flat_params.dtype, np.asarray(flat_params, float)
    options = get_zero_tolerances(method) if options is None else options
    bounds = task.bounds and scipy.optimize.Bounds(*map(np.ravel, task.bounds))

    def loss(x, *args):
        return task.loss(unravel(x), *args)

    restore_tree = jax.jit(unravel)
    value_and_grad, hessian = jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))
    hvp = jax.jit(lambda x, v, *args: jax.jvp(lambda x: jax.grad(loss)(x, *args), (x,), (v,))[1])

    def evaluate(x, *args):
        value, grad = value_and_grad(x.astype(dtype, copy=False), *args)
        return float(value), np.asarray(grad, float)

    def solve(max_steps, target, x0=initial_point, args=task.args):
        def stop_at_target(intermediate_result):
            if intermediate_result.fun <= target:
                raise StopIteration

        second_order = {}
        if method in ("Newton-CG", "trust-ncg"):
            second_order["hessp"] = lambda *inputs: np.array(hvp(*inputs))
        elif method == "trust-exact":
            second_order["hess"] = lambda *inputs: np.array(hessian(*inputs))
        elif method == "trust-constr":
            second_order["hess"] = scipy.optimize.SR1()
        result = scipy.optimize.minimize(
            evaluate,
            x0,
            args,
            jac=True,
            method=method,
            bounds=bounds,
            callback=None if target == NO_TARGET else stop_at_target,
            options=options if max_steps is None else {"maxiter": max_steps, **options},
            **second_order,
        )
        params = result.x.astype(dtype)
        if getattr(task.initial_params, "ndim", None) != 1:
            params = restore_tree(params)
        return Solution(params, result.get("nit", 0), result.nfev, result.success)

    return solve


def make_jqn_method_solver(task: Task, method: str = "L-BFGS-B") -> Solver:
    """Run `jqn.scipy.method(method)` through the same wrapper as SciPy's own methods."""
    solve = make_scipy_solver(task, jqn.scipy.method(method), get_zero_tolerances(method))
    # A callback could compile another program than the timed one, so `target` is not passed on.
    return StepLimitSolver(lambda max_steps, _: solve(max_steps, NO_TARGET))


def make_scipy_fitter(residual_fn: Callable, **options: Any) -> Callable[..., np.ndarray]:
    """Return `fit(tolerance, x0, x, y)`. The `options` are those of `least_squares`."""
    compute_residuals, compute_jacobian = map(
        _compile_for_scipy, (residual_fn, jax.jacfwd(residual_fn))
    )

    def fit(tolerance, x0, *args):
        tolerances = dict.fromkeys(["ftol", "xtol", "gtol"], float(tolerance))
        return scipy.optimize.least_squares(
            compute_residuals,
            np.asarray(x0, float),
            compute_jacobian,
            args=args,
            **tolerances,
            **options,
        ).x

    return fit


def _compile_for_scipy(function: Callable) -> Callable:
    compiled = jax.jit(function)

    def evaluate(*args):
        output = compiled(*args)
        if isinstance(output, tuple):
            return tuple(np.asarray(array, float) for array in output)
        return np.asarray(output, float)

    return evaluate


def _make_timeout_callback() -> Callable:
    deadline = time.perf_counter() + CONSTRAINED_TIMEOUT

    def check_deadline(intermediate_result):
        if time.perf_counter() > deadline:
            raise StopIteration

    return check_deadline


def make_slsqp_solver(task: ConstrainedTask) -> Callable[..., scipy.optimize.OptimizeResult]:
    loss, default_args = _compile_for_scipy(jax.value_and_grad(task.loss)), task.get_device_args()
    constraints = [
        {"type": kind, "fun": _compile_for_scipy(f), "jac": _compile_for_scipy(jax.jacrev(f))}
        for kind, f in (("eq", task.equalities), ("ineq", task.inequalities))
        if f
    ]

    def solve(tolerance, x0=task.x0, args=default_args):
        return scipy.optimize.minimize(
            loss,
            x0,
            args,
            "SLSQP",
            jac=True,
            bounds=task.bounds and scipy.optimize.Bounds(*task.bounds),
            constraints=[constraint | {"args": args} for constraint in constraints],
            callback=_make_timeout_callback() if x0.size > _MIN_TIMEOUT_SIZE else None,
            options={"ftol": tolerance, "maxiter": CONSTRAINED_MAX_STEPS},
        )

    return solve


def make_trust_constr_solver(task: ConstrainedTask) -> Callable:
    """With Hessian-vector products, and a sparse Jacobian if `task` has its pattern."""
    args, size = task.get_device_args(), task.x0.size

    def bind(function):
        return functools.partial(_compile_for_scipy(lambda a, *xs: function(*xs, *a)), args)

    def make_hessian(function):
        def multiply(x, weights, v, *args):
            gradient = jax.grad(lambda x: (weights * function(x, *args)).sum())
            return jax.jvp(gradient, (x,), (v,))[1]

        product = bind(multiply)
        return lambda x, weights=1.0: scipy.sparse.linalg.LinearOperator(
            (size, size), lambda v: product(x, weights, v.ravel().astype(float)), dtype=float
        )

    def make_jacobian(function, columns):
        if columns is None:
            return bind(jax.jacrev(function))
        row_count, width = columns.shape
        seeds = (np.arange(size) % width == np.arange(width)[:, None]).astype(float)
        compress = bind(
            lambda x, *args: jax.vmap(jax.linearize(lambda x: function(x, *args), x)[1])(seeds)
        )
        index, pointers = (columns % width, np.arange(row_count)[:, None]), np.arange(row_count + 1)
        return lambda x: scipy.sparse.csr_array(
            (compress(x)[index].ravel(), columns.ravel(), width * pointers), (row_count, size)
        )

    kinds = (task.equalities, 0, task.equality_columns), (task.inequalities, np.inf, None)
    constraints = [
        scipy.optimize.NonlinearConstraint(
            bind(f), 0, upper, make_jacobian(f, columns), make_hessian(f)
        )
        for f, upper, columns in kinds
        if f
    ]
    loss, hessian = bind(jax.value_and_grad(task.loss)), make_hessian(task.loss)
    return lambda tolerance: scipy.optimize.minimize(
        loss,
        task.x0,
        method="trust-constr",
        jac=True,
        hess=hessian,
        bounds=task.bounds and scipy.optimize.Bounds(*task.bounds),
        constraints=constraints,
        callback=_make_timeout_callback() if size > _MIN_TIMEOUT_SIZE else None,
        options={
            "gtol": tolerance,
            "xtol": 0,
            "maxiter": CONSTRAINED_MAX_STEPS,
            "sparse_jacobian": True,
        },
    )
