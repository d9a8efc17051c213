"""The solver interface that all wrappers implement, and the wrappers of jqn.

A traceable wrapper is `solve_<library>(loss, x0, args, max_steps, target, **options)`. It stops
after `max_steps` steps or once the loss is at most `target`. A factory
`make_<library>_solver(task, **options)` returns a `Solver`, which is `solve(max_steps, target)`.
The data are arguments of the compiled program, never constants.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jqn
from benchmarks.problems import Task

MAX_STEPS = 20_000
NO_TARGET = -np.inf


class Solution(NamedTuple):
    params: Any
    steps: Any
    evals: Any = None
    success: Any = None


type Solver = Callable[[int, float], Solution]
type SolverFactory = Callable[[Task], Solver]


class StepLimitSolver(functools.partial):
    """Marks a `Solver` that ignores `target`, so its step count needs a search on `max_steps`."""


def compile_solver(solve: Callable[..., Solution], task: Task, **options: Any) -> Solver:
    """Jit a traceable wrapper. Each library's program has the same inputs and outputs."""

    @jax.jit
    def run(*inputs):
        return Solution(*solve(task.loss, *inputs, **options)[:3])

    to_device = functools.cache(jnp.asarray)  # so that no transfer is timed
    return lambda max_steps, target, x0=task.initial_params: run(
        x0, task.args, to_device(max_steps), to_device(target)
    )


def run_loop(step, carry, should_continue, max_steps):
    """Return the step count and the last carry. The first step is unconditional."""
    return jax.lax.while_loop(
        lambda loop: (loop[0] < max_steps) & ((loop[0] == 0) | should_continue(loop[1])),
        lambda loop: (loop[0] + 1, step(loop[1])),
        (0, carry),
    )


def exceeds_gtol(grad, gtol):
    return gtol is None or abs(grad).max() > gtol


def solve_jqn(release: ModuleType, loss, x0, args, max_steps=None, _=None, **options) -> Solution:
    """`max_steps=None` keeps the default limit."""
    if max_steps is not None:
        options["max_steps"] = max_steps
    result = release.minimize(loss, x0, args, **options)
    return Solution(result.params, result.steps, result.evals)


def make_jqn_solver(release: ModuleType, task: Task, **options: Any) -> Solver:
    if task.bounds:
        options["bounds"] = task.bounds
    return StepLimitSolver(compile_solver(functools.partial(solve_jqn, release), task, **options))


def make_jqn_eager_solver(task: Task) -> Solver:
    """Call jqn outside `jit`, so that each call traces the loss."""
    return StepLimitSolver(solve_jqn, jqn, *task[:3])


def make_jqn_stepping_solver(task: Task) -> Solver:
    """Call `jqn.solver(...).step` from a Python loop that reads the loss after each step.

    Evaluations are counted only if there is a `target`. Timed runs have none.
    """
    solver = jqn.solver(task.loss, task.args)

    def solve(max_steps, target):
        state, step_count = solver.init(task.initial_params), 0
        while step_count < max_steps and float(state.value) > target and not state.done:
            state, step_count = solver.step(state), step_count + 1
        evaluation_count = solver.result(state).evals if target > NO_TARGET else None
        return Solution(state.params, step_count, evaluation_count)

    return solve
