"""The accelerator's branch of each `lax.platform_dependent` gives the results of the CPU's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support import make_random_quadratic, quadratic

import jqn
import jqn.optax
from jqn import Status
from jqn.execution import lockstep, placement

RNG = np.random.default_rng(0)


def run_branch(name, function, *args):
    """`function(*args)`, with the branch `name` on whatever platform runs the test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lax, "platform_dependent", lambda *xs, **branches: branches[name](*xs))
        jax.clear_caches()
        try:
            return jax.block_until_ready(jax.jit(function)(*args))
        finally:
            jax.clear_caches()


def assert_same_leaves(actual, expected):
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*(np.array(x, float) for x in leaves), rtol=1e-5, atol=1e-8)


def convex_loss(x, matrix, center):
    return quadratic(x, matrix, center) + jnp.cosh(3 * (x - center)).sum()


@pytest.mark.slow
def test_a_solve_has_the_same_steps_trace_and_state():
    """The callback ends a chunk at each step, so the rounds that follow it are masked."""
    args, steps = make_random_quadratic(0, 12, 100), []
    options = {"memory": 4, "bounds": (-1.0, 9.0), "line_search": jqn.StrongWolfe(c2=0.3)}

    def record_step(info):
        steps.append(int(info.step))
        return info.step == 9

    def solve():
        return jqn.lbfgs(
            convex_loss,
            np.zeros(12),
            args,
            max_steps=20,
            trace=True,
            callback=record_step,
            **options,
        )

    actual, expected = (run_branch(name, solve) for name in ("default", "cpu"))
    assert steps == 2 * list(range(1, 10))
    assert expected.status == Status.STOPPED and expected.evals > 12  # some trials were rejected
    assert_same_leaves(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lbfgs", "coordinate_descent", "newton"])
def test_a_stepped_solver_has_the_same_states(method):
    """Through rejected trials, verification, and the steps after the end."""
    matrix, center = make_random_quadratic(0, 3, 3)

    def loss(x):
        return convex_loss(x, matrix, center), jax.random.key(0)

    def run_steps(start):
        def take_step(state, _):
            state = solver.step(state)
            return state, (state.params, state.steps, solver.result(state).evals, state.done)

        solver = jqn.solver(loss, method=method, has_aux=True)
        return lax.scan(take_step, solver.init(start), length=40)[1]

    actual, expected = (run_branch(name, run_steps, center + 2) for name in ("default", "cpu"))
    params, _, _, done = actual
    assert done[-2]
    np.testing.assert_allclose(params[-1], center, atol=1e-7)
    assert_same_leaves(actual, expected)


@pytest.mark.slow
def test_optax_has_the_same_updates_until_it_is_idle():
    matrix, center = make_random_quadratic(0, 3, 10)
    optimizer = jqn.optax.lbfgs(learning_rate=4.0)  # so that first trials are rejected

    def loss(x):
        return convex_loss(x, matrix, center)

    def take_step(carry, _):
        x, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(x, state=state)
        updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=loss)
        return (x + updates, state), (x, state[2].info.num_linesearch_steps)

    def run_steps(start):
        return lax.scan(take_step, (start, optimizer.init(start)), length=100)[1]

    (params, trial_counts), expected = (
        run_branch(name, run_steps, center + 2) for name in ("default", "cpu")
    )
    assert trial_counts.max() > 1 and trial_counts[-4:].sum() == 1
    np.testing.assert_allclose(params[-1], center, atol=1e-7)
    assert_same_leaves((params, trial_counts[:10]), (expected[0], expected[1][:10]))


@pytest.mark.slow
def test_a_compacted_batch_has_the_same_results(monkeypatch):
    """Two elements are slow and one fails."""
    matrix, _ = make_random_quadratic(0, 6, 100)
    centers, limits = RNG.normal(size=(6, 11, 6)), RNG.integers(6, size=(6, 11))
    centers.flat[0], limits.flat[[3, 40]] = np.nan, 500

    @jax.vmap
    @jax.vmap
    def solve(center, limit):
        result = jqn.lbfgs(convex_loss, np.zeros(6), (matrix, center), memory=3, max_steps=limit)
        return result.params, result.status, jnp.minimum(result.steps, 6)

    params, status, _ = expected = run_branch("cpu", solve, centers, limits)
    assert (status[limits == 500] == Status.CONVERGED).all()
    np.testing.assert_allclose(params[limits == 500], centers[limits == 500], atol=1e-7)
    monkeypatch.setattr(lockstep, "_MIN_COMPACTION_WORK", 0)
    assert_same_leaves(run_branch("default", solve, centers, limits), expected)


@pytest.mark.slow
@pytest.mark.parametrize("first_step_count", [0, 2, 11])
def test_a_batch_with_a_truncated_history_has_the_same_states(monkeypatch, first_step_count):
    """Elements end in each stage and after the ring has wrapped. Some resume with a full one."""
    matrix, _ = make_random_quadratic(0, 30, 100)
    centers, limits = RNG.normal(size=(2, 8, 30)), np.arange(16).reshape(2, 8)

    @jax.vmap
    @jax.vmap
    def solve(center, limit):
        run = functools.partial(jqn.lbfgs, convex_loss, args=(matrix, center), memory=12)
        if not first_step_count:
            return run(np.zeros(30), max_steps=limit)
        first = run(np.zeros(30), max_steps=jnp.minimum(limit, first_step_count))
        return run(first.params, state=first.state, max_steps=15 - limit)

    expected = run_branch("default", solve, centers, limits)
    monkeypatch.setattr(placement, "has_accelerator", lambda: True)
    monkeypatch.setattr(lockstep, "_MIN_TRUNCATION_WORK", 0)
    monkeypatch.setattr(lockstep, "_TRUNCATED_MEMORIES", (5, 8))
    assert_same_leaves(run_branch("default", solve, centers, limits), expected)


@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_a_loss_with_tf32_products_converges_to_their_noise_floor(dtype):
    x, labels = RNG.normal(size=(200, 8)), RNG.integers(4, size=200)

    def compute_loss(w, round_operand):
        logits = round_operand(jnp.asarray(x)) @ round_operand(w)
        return -jax.nn.log_softmax(logits)[np.arange(200), labels].mean()

    result = jqn.lbfgs(compute_loss, np.zeros((8, 4)), (lambda a: lax.reduce_precision(a, 8, 10),))
    assert result.success
    assert abs(jax.grad(compute_loss)(result.params, jnp.asarray)).max() < 2**-10
