"""Optimistix."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.solvers import Solution, compile_solver, exceeds_gtol, run_loop


def solve_optimistix(
    loss,
    x0,
    args,
    max_steps,
    target=None,
    *,
    method="LBFGS",
    gtol=None,
    tolerance=0,
    linear_tolerance=None,
    is_direct=False,
) -> Solution:
    """The options are those of `solve_jaxopt`. Each step of Optimistix is one evaluation."""
    import equinox
    import lineax
    import optimistix

    def loss_with_aux(params, args):
        return loss(params, *args), None

    solver, tags = getattr(optimistix, method)(rtol=tolerance, atol=tolerance), frozenset()
    if target is None:
        linear_solver = (
            lineax.Cholesky() if is_direct else lineax.CG(linear_tolerance, linear_tolerance)
        )
        result = optimistix.minimise(
            loss_with_aux,
            solver,
            x0,
            args,
            has_aux=True,
            max_steps=max_steps,
            adjoint=optimistix.ImplicitAdjoint(linear_solver),
            tags=frozenset({lineax.positive_semidefinite_tag}),
            throw=False,
        )
        return Solution(result.value, result.stats["num_steps"], result.stats["num_steps"])

    value_struct = jax.ShapeDtypeStruct((), jnp.result_type(float))
    state = solver.init(loss_with_aux, x0, args, {}, value_struct, None, tags)
    state, static_state = equinox.partition(state, equinox.is_array)

    def step(carry):
        state = equinox.combine(carry[1], static_state)
        params, state, _ = solver.step(loss_with_aux, carry[0], args, {}, state, tags)
        return params, equinox.filter(state, equinox.is_array)

    def should_continue(carry):
        is_running = carry[1].f_info.f > target
        is_running &= exceeds_gtol(carry[1].f_info.grad, gtol)
        return is_running & ~carry[1].terminate if tolerance else is_running

    steps, (params, state) = run_loop(step, (x0, state), should_continue, max_steps)
    success = state.terminate & (state.result == optimistix.RESULTS.successful)
    return Solution(params, steps, steps, success)


make_optimistix_solver = functools.partial(compile_solver, solve_optimistix)


def fit_optimistix(residual_fn, tolerance, x0, x, y) -> jax.Array:
    """Levenberg–Marquardt, which has no bounds."""
    import optimistix

    solver = optimistix.LevenbergMarquardt(rtol=tolerance, atol=tolerance)
    return optimistix.least_squares(
        lambda p, data: residual_fn(p, *data), solver, x0, (x, y), throw=False
    ).value
