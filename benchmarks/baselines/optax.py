"""optax. `optimizer` may also be one of `jqn.optax`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.problems import Task
from benchmarks.solvers import NO_TARGET, Solution, Solver, compile_solver, run_loop


def _run_step(optimizer, loss, params, state, args):
    def value_fn(params):
        return loss(params, *args)

    value, grad = optax.value_and_grad_from_state(value_fn)(params, state=state)
    updates, state = optimizer.update(
        grad, state, params, value=value, grad=grad, value_fn=value_fn
    )
    return optax.apply_updates(params, updates), state


def solve_optax(loss, x0, args, max_steps, target=None, *, optimizer=None, gtol=None) -> Solution:
    """optax has no termination rule. With `gtol`, stop once ‖g‖∞ <= `gtol`."""
    optimizer = optimizer or optax.lbfgs()

    def step(carry):
        params, state = _run_step(optimizer, loss, *carry[:2], args)
        trial_count = optax.tree.get(state, "num_linesearch_steps", 0)
        return params, state, carry[2] + jnp.asarray(trial_count, int)

    def compute_grad_norm(state):
        return abs(optax.tree.get(state, "grad")).max()

    def should_continue(carry):
        is_running = target is None or optax.tree.get(carry[1], "value") > target
        return is_running if gtol is None else is_running & (compute_grad_norm(carry[1]) > gtol)

    carry = x0, optimizer.init(x0), 1
    steps, (params, state, evals) = run_loop(step, carry, should_continue, max_steps)
    return Solution(params, steps, evals, gtol is not None and compute_grad_norm(state) <= gtol)


make_optax_solver = functools.partial(compile_solver, solve_optax)


def make_optax_descent_solver(task: Task) -> Solver:
    line_search = optax.scale_by_backtracking_linesearch(100, store_grad=True)
    return make_optax_solver(task, optimizer=optax.chain(optax.sgd(1.0), line_search))


def make_optax_python_loop(task: Task, optimizer: Any = None) -> Solver:
    """Call a jitted step from Python, as a training loop does.

    Evaluations are counted only if there is a `target`. Timed runs have none.
    """
    optimizer = optimizer or optax.lbfgs()
    step = jax.jit(functools.partial(_run_step, optimizer, task.loss))

    def solve(max_steps, target, x0=task.initial_params):
        params, state, step_count, evaluation_count = x0, optimizer.init(x0), 0, 1
        while step_count == 0 or (step_count < max_steps and float(state[2].value) > target):
            params, state = step(params, state, task.args)
            step_count += 1
            if target > NO_TARGET:
                evaluation_count += int(state[2].info.num_linesearch_steps)
        return Solution(params, step_count, evaluation_count if target > NO_TARGET else None)

    return solve
