"""SciPy's `least_squares`, for residuals that are written in JAX."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jqn.diagnostics.gauss_newton import compute_jacobian_matrix
from jqn.diagnostics.problem import trace_residual_problem
from jqn.directions.protocol import StepProgress
from jqn.implicit_diff.local_model import replace_items
from jqn.methods import LEAST_SQUARES_NAME
from jqn.minimizer.minimizer import Minimizer
from jqn.numerics.trees import is_traced
from jqn.problem.point import Point
from jqn.result import Result
from jqn.scipy.bounds import parse_bounds
from jqn.scipy.callbacks import CallbackAdapter
from jqn.scipy.jax_adapter import validate_x0
from jqn.scipy.results import OptimizeResult
from jqn.scipy.settings import parse_derivative
from jqn.scipy.tolerances import ScipyTolerances
from jqn.solvers import Solver, run_solver
from jqn.status import ExitReason, Status
from jqn.tracing.closure import TracedFunction, trace_function
from jqn.validation import validate_choice, validate_function

# Above this many elements, `jac` is left out of the result.
_MAX_JACOBIAN_SIZE = 2**27
_FAILURE_CODE = -1  # SciPy's "improper input", for every exit code that has no code below
_STATUS_CODES = {
    Status.CONVERGED: 1,
    ExitReason.GRADIENT_TOLERANCE: 1,
    ExitReason.FUNCTION_TOLERANCE: 2,
    ExitReason.NOISE_FLOOR: 2,
    Status.PRECISION_LIMIT: 2,  # a step without a decrease meets SciPy's `ftol`
    ExitReason.STEP_TOLERANCE: 3,
    ExitReason.SMALL_NEWTON_STEP: 3,
    Status.MAX_STEPS: 0,
    Status.MAX_EVALS: 0,
    Status.STOPPED: -2,
}
# The parameters of `least_squares` that define the problem. All others are options.
_PROBLEM_NAMES = ("fun", "x0", "jac", "args", "kwargs")
_UNSUPPORTED_NAMES = ("diff_step", "tr_options", "workers")
_MAX_EVALS_MESSAGE = "The maximum number of function evaluations is exceeded. Raise max_nfev."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _LeastSquaresTolerances(ScipyTolerances):
    def measure_decrease(self, point: Point, progress: StepProgress) -> Array:
        return progress.decrease / (point.value + progress.decrease)


def least_squares(
    fun: Callable[..., Any],
    x0: Any,
    jac: Callable[..., Any] | str = "2-point",
    bounds: Any = (-np.inf, np.inf),
    method: str = "trf",
    ftol: Any = None,
    xtol: Any = None,
    gtol: Any = None,
    x_scale: Any = None,
    loss: str = "linear",
    f_scale: Any = 1.0,
    diff_step: None = None,
    tr_solver: str | None = None,
    tr_options: Mapping[str, Any] | None = None,
    jac_sparsity: Any = None,
    max_nfev: int | None = None,
    verbose: int = 0,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    callback: Callable[..., Any] | None = None,
    workers: None = None,
) -> OptimizeResult:
    """Minimize the cost of the residuals `fun(x, *args, **kwargs)`, with SciPy's arguments.

    It works inside `jit` and `vmap`. With no tolerance given it stops by jqn's default rule.

    >>> import jqn
    >>> result = jqn.scipy.least_squares(lambda x: x**2 - 2, [1])
    >>> bool(result.success), round(float(result.x[0]), 4)
    (True, 1.4142)

    Args:
        jac: A function for the dense Jacobian. Otherwise JAX differentiates `fun`.
        method, x_scale, tr_solver, jac_sparsity: They only tune SciPy's algorithms, so they have no
            effect. jqn chooses the scale and the linear solver itself.
        diff_step, tr_options, workers: Not supported.
    """
    options = {name: value for name, value in locals().items() if name not in _PROBLEM_NAMES}
    x0 = validate_x0(x0)
    residual_fn = make_residual_function(fun, jac, args, kwargs or {})
    result = solve_least_squares(residual_fn, x0, options)
    result["jac"] = None
    if result.fun.size * x0.size <= _MAX_JACOBIAN_SIZE:
        problem = trace_residual_problem(residual_fn, result.x, (), loss=loss, f_scale=f_scale)
        result["jac"] = compute_jacobian_matrix(problem.objective, problem.leaves)
    return result


_DEFAULT_OPTIONS = {
    name: parameter.default
    for name, parameter in inspect.signature(least_squares).parameters.items()
    if name not in _PROBLEM_NAMES + _UNSUPPORTED_NAMES
}


def make_residual_function(
    fun: Callable[..., Any], jac: Any, args: Any, kwargs: Mapping[str, Any]
) -> Callable[[Array], Array]:
    validate_function("fun", fun, "of x")

    def compute_residuals(x: Array) -> Array:
        residuals = jnp.atleast_1d(jnp.asarray(fun(x, *args, **kwargs)))
        if residuals.ndim > 1:
            raise ValueError(
                f"fun must return at most a 1-d array, not shape {residuals.shape}. Ravel it, or "
                "use jqn.least_squares, which takes any pytree."
            )
        return residuals

    def compute_with_jacobian(x: Array) -> Array:
        # A custom rule cannot close over traced values, so they become its arguments.
        function, shape = trace_function(
            lambda _, inputs: compute_residuals(*inputs), None, [x], is_differentiated=True
        )
        jacobian, matrix = trace_function(
            lambda _, inputs: jnp.atleast_2d(
                jnp.asarray(jac(*inputs, *args, **kwargs), shape.dtype)
            ),
            None,
            [x],
        )
        if matrix.shape != (expected := (shape.size, x.size)):
            raise ValueError(f"jac must return shape {expected}, not {matrix.shape}.")
        return _call_with_jacobian(function, jacobian, x)

    return compute_residuals if parse_derivative("jac", jac) is None else compute_with_jacobian


@jax.custom_jvp
def _call_with_jacobian(function: TracedFunction, jacobian: TracedFunction, x: Array) -> Array:
    return jnp.asarray(function([x])[0])


@functools.partial(_call_with_jacobian.defjvp, symbolic_zeros=True)
def _apply_jacobian(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (function, jacobian, x), residuals = primals, _call_with_jacobian(*primals)
    tangent = jnp.zeros_like(residuals)
    if not isinstance(tangents[2], SymbolicZero):
        tangent += jacobian([x])[0] @ tangents[2]
    pairs = enumerate(tangents[0].constants)
    if dtheta := {index: t for index, t in pairs if not isinstance(t, SymbolicZero)}:

        def evaluate(theta: dict[int, Array]) -> Array:
            return function.with_constants(replace_items(function.constants, theta))([x])[0]

        theta = {index: function.constants[index] for index in dtheta}
        tangent += jax.jvp(evaluate, (theta,), (dtheta,))[1]
    return residuals, tangent


def parse_bound_pair(bounds: Any, size: int) -> tuple[Any, Any] | None:
    """The lower and upper vectors, or None if all are infinite."""
    if not isinstance(bounds, scipy.optimize.Bounds):
        if len(bounds) != 2:
            raise ValueError("bounds must be (lower, upper), or a scipy.optimize.Bounds.")
        sides, bounds = bounds, scipy.optimize.Bounds()
        bounds.lb, bounds.ub = sides  # its constructor rejects traced values
    lower, upper = parse_bounds(bounds, size)
    is_unbounded = not is_traced((lower, upper)) and (lower == -np.inf).all()
    return None if is_unbounded and (upper == np.inf).all() else (lower, upper)


def _validate_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Every supported option, with its default if `given` omits it."""
    for name, value in given.items():
        is_empty = value is None or (isinstance(value, Mapping) and not value)
        if name not in _DEFAULT_OPTIONS and not is_empty:
            raise TypeError(
                f"jqn cannot honor {name}={value!r}: it takes exact derivatives and chooses its "
                f"own linear solver. Leave out {name}."
            )
    options = _DEFAULT_OPTIONS | dict(given)
    validate_choice("method", options["method"], ("trf", "dogbox", "lm"))
    if options["tr_solver"] is not None:
        validate_choice("tr_solver", options["tr_solver"], ("exact", "lsmr"))
    if isinstance(options["x_scale"], str):
        validate_choice("x_scale", options["x_scale"], ("jac",))
    if options["verbose"] not in (0, 1, 2):
        raise ValueError(f"verbose must be 0, 1 or 2, not {options['verbose']!r}.")
    return options


def solve_least_squares(
    residual_fn: Callable[[Array], Array], x0: Array, options: Mapping[str, Any]
) -> OptimizeResult:
    """SciPy's result, without `jac`. `options` has the keyword arguments of `least_squares`."""
    options = _validate_options(options)
    bounds = parse_bound_pair(options["bounds"], x0.size)
    if options["method"] == "lm" and (bounds is not None or options["loss"] != "linear"):
        raise ValueError("Method 'lm' supports neither bounds nor a robust loss. Use 'trf'.")
    if bounds is not None and not is_traced((x0, bounds)):
        lower, upper = (np.asarray(side, x0.dtype) for side in bounds)
        if ((np.asarray(x0) < lower) | (np.asarray(x0) > upper)).any():
            raise ValueError("Initial guess is outside of provided bounds. Move it inside.")

    def adapt_minimizer(minimizer: Minimizer) -> Minimizer:
        tolerances = _LeastSquaresTolerances(
            **vars(minimizer.tolerances),
            norm_order=np.inf,
            is_ftol_absolute=False,
            is_xtol_relative=True,
        )
        return dataclasses.replace(minimizer, tolerances=tolerances)

    adapter = CallbackAdapter(options["callback"], None, value_name="cost")
    solver_options = {name: options[name] for name in ("loss", "f_scale", "ftol", "xtol", "gtol")}
    solver_options |= {
        "bounds": bounds,
        "max_evals": options["max_nfev"],
        "progress": options["verbose"] == 2,
        "callback": adapter if adapter.is_enabled else None,
    }
    solver = Solver(residual_fn, (), LEAST_SQUARES_NAME, solver_options, adapt_minimizer)
    translated = _translate_result(run_solver(solver, x0), bounds)
    if options["verbose"]:
        jax.debug.callback(_print_summary, translated)
    return translated


def _translate_result(result: Result, bounds: tuple[Any, Any] | None) -> OptimizeResult:
    exit_code = result.state._arrays["exit_code"]
    status, success, active_mask = _get_codes(exit_code, result.params, bounds or (-np.inf, np.inf))
    translated = OptimizeResult(
        x=result.params,
        cost=result.value,
        fun=result.residuals,
        grad=result.grad,
        optimality=result.grad_norm,
        active_mask=active_mask,
        nfev=result.evals,
        njev=result.evals,
        status=status,
        success=success,
        jqn_status=result.status,
    )
    if not is_traced(status):
        if int(exit_code) == ExitReason.NONFINITE_START:
            raise ValueError(f"Residuals are not finite in the initial point. {result.message}")
        translated["message"] = _MAX_EVALS_MESSAGE if int(status) == 0 else result.message
    return translated


@jax.jit
def _get_codes(exit_code: Array, x: Array, bounds: tuple[Any, Any]) -> tuple[Array, Array, Array]:
    conditions = [exit_code == int(code) for code in _STATUS_CODES]
    status = jnp.select(conditions, list(_STATUS_CODES.values()), _FAILURE_CODE)
    return status, status > 0, (x >= bounds[1]).astype(int) - (x <= bounds[0])


def _print_summary(result: OptimizeResult) -> None:
    print(result.message)
    print(f"    cost = {result.cost:.10g} after {result.nfev} evaluations")
