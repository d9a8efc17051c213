"""Continuing from an earlier state.

A resumed solve begins like any other, by evaluating its start. The earlier state is then applied to
that evaluation, so the iteration knows nothing of resuming.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.line_search.noise import estimate_initial_noise
from jqn.minimizer.minimizer import Minimizer
from jqn.minimizer.result_arrays import is_interrupted
from jqn.minimizer.state import MinimizerState
from jqn.numerics import trees, vectors
from jqn.numerics.precision import MachinePrecision
from jqn.numerics.scalars import where
from jqn.problem.point import Point
from jqn.status import CANDIDATE, Status


def limit_to_first_evaluation(minimizer: Minimizer, condition: Array | None = None) -> Minimizer:
    max_evals: Any = np.int32(1)
    if condition is not None:
        max_evals = jnp.where(condition, 1, minimizer.max_evals)
    return dataclasses.replace(minimizer, max_evals=max_evals)


def apply_warm_start(
    minimizer: Minimizer, state: MinimizerState, previous: MinimizerState
) -> MinimizerState:
    """`state`, from `limit_to_first_evaluation`, with what the `previous` solve has found.

    If that evaluation repeats the one that `previous` ended on, the solve continues as if it had
    never stopped. Otherwise only the method's curvature is kept, and termination starts again.
    """
    point, previous = state.point, minimizer.objective.mark_varying(previous)
    is_same = _repeats_evaluation(point, previous, minimizer.objective.precision)
    adapted = minimizer.method.warm_start(previous.method_state, point)
    adapted = vectors.select(_has_nan(adapted), state.method_state, adapted)
    method_state = vectors.select(is_same, previous.method_state, adapted)
    # A solve that has ended is verified again, with no memory of the verifications that ended it.
    verification = vectors.select(
        is_interrupted(previous), previous.termination.verification, state.termination.verification
    )
    termination = previous.termination._replace(verification=verification)
    termination = vectors.select(is_same, termination, state.termination)
    is_first_search = point.value == termination.initial_value
    prepared = minimizer.prepare_next_search(method_state, point, termination, is_first_search)
    has_next_search = ~previous.setup.is_single_trial
    has_next_search |= previous.setup.initial_step_size > 0
    setup = vectors.select(is_same & has_next_search, previous.setup, prepared[1])

    exit_code = minimizer.rule.check_limits(state.step_count, state.eval_count)
    is_candidate = (point.grad_norm == 0) | (is_same & ~is_interrupted(previous))
    is_candidate |= is_same & previous.is_candidate
    exit_code = where(is_candidate & (exit_code != Status.MAX_EVALS.value), CANDIDATE, exit_code)
    # A pending last step ends the solve with the figures of its verification.
    source = vectors.select(setup.is_last_step, termination, state.termination)
    return state._replace(
        method_state=prepared[0],
        setup=setup,
        termination=termination._replace(measured=source.measured, threshold=source.threshold),
        exit_code=where(state.exit_code == Status.MAX_EVALS.value, exit_code, state.exit_code),
    )


def _repeats_evaluation(new: Point, previous: MinimizerState, precision: MachinePrecision) -> Array:
    """Another program may have rounded the earlier evaluation differently."""
    old = previous.point
    max_difference = precision.min_eps**0.5 * old.grad_norm
    noise = estimate_initial_noise(old, precision, previous.termination.noise)
    tests = [abs(new.value - old.value) <= noise]
    tests += [(a == b).all() for a, b in zip(new.x, old.x, strict=True)]
    tests += [
        (abs(block) <= max_difference).all() for block in vectors.subtract(new.grad, old.grad)
    ]
    return functools.reduce(jnp.logical_and, tests)


def _has_nan(tree: trees.PyTree) -> Array:
    """True of the method's state after a solve that began at a NaN."""
    leaves = filter(trees.is_inexact, jax.tree.leaves(tree))
    # `stack` would fail under a `vmap` whose axis is explicitly sharded.
    tests = (jnp.isnan(leaf).any() for leaf in leaves)
    return functools.reduce(jnp.logical_or, tests, jnp.array(False))
