"""One function for each method."""

from collections.abc import Callable
from typing import Any, Unpack

from jax.typing import ArrayLike

from jqn import options as option_types
from jqn.numerics.trees import PyTree
from jqn.problem.robust_losses import LossName
from jqn.result import Result
from jqn.solvers import minimize


def lbfgs(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    **options: Unpack[option_types.LbfgsOptions],
) -> Result:
    """Minimize `loss_fn(params, *args)` by limited-memory BFGS.

    The call compiles itself, and works inside `jit` and `vmap`. With no tolerance given, it stops
    by a rule that does not depend on the scale or offset of the loss, or on the units of `params`.

    >>> import jqn
    >>> result = jqn.lbfgs(lambda p: (p["a"] - 3) ** 2 + (p["b"] + 1) ** 2, {"a": 0.0, "b": 0.0})
    >>> bool(result.success), round(float(result.params["a"]), 4)
    (True, 3.0)

    Args:
        loss_fn: Returns a real scalar.
        params: The initial point: any pytree of floating or complex arrays, or a module of
            Equinox or Flax NNX.
        args: More arguments for `loss_fn`. Leaves that are not arrays or floats are static.

    Keyword Args:
        has_aux: `loss_fn` returns `(value, aux)`.
        value_and_grad: `loss_fn` returns `(value, grad)`, or `((value, aux), grad)`.
        autodiff_mode: "reverse" by default, or "forward" for a loss that has only forward
            derivatives.
        frozen: Booleans or boolean arrays, as a prefix of the tree `params`. An element that is
            True keeps its starting value.
        max_steps: The maximum number of steps. The default is 10,000, or 20,000 for 1,001 to
            20,000 variables.
        max_evals: The maximum number of evaluations of `loss_fn`; no limit by default.
        gtol: Stop when `max(abs(grad)) <= gtol`.
        ftol: Stop when a step lowers the loss by at most `ftol * max(abs(loss), 1)`.
        xtol: Stop when a step moves no component by more than `xtol * max(abs(params), 1)`.
        state: An earlier `result.state`. Evaluates again at `params`, and keeps the curvature.
        trace: True records each step's figures in `result.trace`, and "params" the iterates too.
        progress: Show a progress bar.
        callback: Is called with a `jqn.Info` after each step. A true return value stops the solve.
        inexact_derivatives: Differentiate a solve that did not reach a minimum, and give no NaN.

    Those are the common options of all methods. These are its own:
        line_search: `jqn.StrongWolfe()` by default.
        bounds: `(lower, upper)`, each a prefix of the tree `params`. None or inf is no bound.
        constraints: A list of `jqn.Equality(fn)` and `jqn.Inequality(fn)`, for
            `fn(params, *args) == 0` and `>= 0`.
        l1: The weight of an added `sum(l1 * abs(params))`, as a prefix of the tree `params`.
        memory: The number of pairs kept. By default up to 60, more for a costlier loss; with up
            to 16 variables, all of them, as one matrix.
        scaling: The initial matrix: "diagonal", "scalar" or "none". The default is a diagonal
            whose size also adapts to how far each step fell short.
        preconditioner: A function from v to M⁻¹v on pytrees like `params`, where M is symmetric,
            positive definite and like the Hessian.
        damping: Use Powell's damping on a pair with too little curvature, and do not skip it.
        restart_every: Reset the Hessian approximation after this many steps.
    """
    return minimize(loss_fn, params, args, "lbfgs", **options)


def bfgs(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    **options: Unpack[option_types.BfgsOptions],
) -> Result:
    """Minimize `loss_fn(params, *args)` by BFGS, with a full matrix.

    It takes the options of `lbfgs` but `memory` and `preconditioner`, and these:

    Keyword Args:
        self_scaling: Rescale the matrix at every update. True by default, unless `scaling` is
            given.
        max_matrix_bytes: Reject a problem whose matrix is larger; 4 GiB by default.
    """
    return minimize(loss_fn, params, args, "bfgs", **options)


def dfp(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    **options: Unpack[option_types.DfpOptions],
) -> Result:
    """Minimize `loss_fn(params, *args)` by the method of Davidon, Fletcher and Powell.

    It takes the options of `bfgs` but `self_scaling`. Its search is `jqn.StrongWolfe(c2=0.1)`.
    """
    return minimize(loss_fn, params, args, "dfp", **options)


def broyden(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    **options: Unpack[option_types.BroydenOptions],
) -> Result:
    """Minimize `loss_fn(params, *args)` by the self-scaled Broyden method.

    This is the choice for high accuracy with up to a few thousand variables. It takes the options
    of `bfgs` but `damping`, and `self_scaling` is True by default.
    """
    return minimize(loss_fn, params, args, "broyden", **options)


def sr1(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    **options: Unpack[option_types.Sr1Options],
) -> Result:
    """Minimize `loss_fn(params, *args)` by symmetric rank-one updates, in a trust region.

    It takes the options of `dfp` but `damping`, `line_search`, `bounds` and `l1`.
    """
    return minimize(loss_fn, params, args, "sr1", **options)


def newton(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    **options: Unpack[option_types.NewtonOptions],
) -> Result:
    """Minimize `loss_fn(params, *args)` by Newton's method, with the exact Hessian.

    A Hessian that is indefinite or singular is shifted. Besides the common options, it takes
    `line_search` and `max_matrix_bytes`. `evals` does not count Hessians.
    """
    return minimize(loss_fn, params, args, "newton", **options)


def newton_cg(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    **options: Unpack[option_types.NewtonCgOptions],
) -> Result:
    """Minimize `loss_fn(params, *args)` by Newton's method, without forming the Hessian.

    Besides the common options, it takes `line_search` and `preconditioner`. `evals` does not
    count products with the Hessian.
    """
    return minimize(loss_fn, params, args, "newton_cg", **options)


def cg(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    **options: Unpack[option_types.CgOptions],
) -> Result:
    """Minimize `loss_fn(params, *args)` by nonlinear conjugate gradients.

    Besides the common options, it takes `line_search`, `preconditioner` and
    `restart_every`. With `line_search=jqn.ExactStep()` it ends a quadratic in n steps.
    """
    return minimize(loss_fn, params, args, "cg", **options)


def gradient_descent(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    **options: Unpack[option_types.BoundedOptions],
) -> Result:
    """Minimize `loss_fn(params, *args)` by steps along the gradient.

    Besides the common options, it takes `line_search`, `bounds` and `l1`.
    """
    return minimize(loss_fn, params, args, "gradient_descent", **options)


def coordinate_descent(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    **options: Unpack[option_types.SearchOptions],
) -> Result:
    """Minimize `loss_fn(params, *args)` along one coordinate at a time. A step is a sweep.

    Besides the common options, it takes `line_search`.
    """
    return minimize(loss_fn, params, args, "coordinate_descent", **options)


def least_squares(
    residual_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...] = (),
    loss: LossName = "linear",
    f_scale: ArrayLike = 1.0,
    **options: Any,
) -> Result:
    """Minimize half the sum of squares of `residual_fn(params, *args)`, by Levenberg–Marquardt.

    It takes the common options of `lbfgs`, and `bounds`. `result.value` is the cost, and
    `result.residuals` the residuals. `evals` does not count Jacobians.

    >>> import jax.numpy as jnp, jqn
    >>> t = jnp.arange(5.0)
    >>> result = jqn.least_squares(lambda rate: jnp.exp(-rate * t) - 0.5**t, 1.0)
    >>> round(float(result.params), 4)
    0.6931

    Args:
        residual_fn: Returns any pytree of real or complex arrays.
        loss: "linear", or a robust loss ρ: "huber", "soft_l1", "cauchy" or "arctan". The cost of a
            residual r is `f_scale**2 * ρ(abs(r / f_scale) ** 2) / 2`, as in SciPy.
        f_scale: The size from which a robust loss takes a residual for an outlier.
    """
    return minimize(
        residual_fn, params, args, "least_squares", loss=loss, f_scale=f_scale, **options
    )
