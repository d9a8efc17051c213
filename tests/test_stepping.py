"""A state that a Python loop steps is packed, and must behave like any other."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import rosenbrock
from support import RecordingLoss, collect_states, record_compilations

import jqn
from jqn.execution import packed_steps

START = np.array([-1.2, 1.0, 0.5])


@pytest.fixture(params=[1, 16], ids=["single_steps", "steps_ahead"])
def solver(request, monkeypatch):
    monkeypatch.setattr(packed_steps, "_MAX_STEPS_PER_CALL", request.param)
    # Each exponent gives a program of its own, since the constant is read when one is traced.
    return jqn.solver(lambda x: rosenbrock(x) + 0 * x[0] ** request.param, memory=100)


def test_every_state_stays_valid_and_continues_like_its_stored_copy(solver):
    states = collect_states(solver, START)
    assert len(states) > 19
    for state, expected in itertools.pairwise(states[:19]):
        summary = state.value, state.done, state.steps, state.grad_norm, state.params
        copy = jqn.State.from_dict(state.to_dict(), START)
        chex.assert_trees_all_equal(
            summary, (copy.value, copy.done, copy.steps, copy.grad_norm, copy.params)
        )
        chex.assert_trees_all_equal(solver.step(copy), solver.step(state), expected)


def test_a_state_that_is_first_read_under_jit_or_without_x64_keeps_its_arrays(solver):
    first, second = solver.init(START), solver.init(START)
    expected = solver.init(START).to_dict()
    jax.jit(lambda: jax.tree.leaves(first))()
    with jax.enable_x64(False):
        assert second.grad_norm.dtype == np.float64
        jax.tree.leaves(second)
    chex.assert_trees_all_equal(first.to_dict(), second.to_dict(), expected)


def test_donating_a_state_leaves_the_others_intact(solver):
    start = solver.init(START)
    donated, sibling = solver.step(start), solver.step(start)
    actual = jax.jit(solver.step, donate_argnums=0)(donated)
    np.testing.assert_allclose(actual.params, solver.step(sibling).params, rtol=1e-12)
    assert start.value > sibling.value and int(start.version) == int(sibling.version)


@pytest.mark.slow
def test_donating_an_unpacked_state_leaves_the_others_intact(monkeypatch):
    monkeypatch.setattr(packed_steps, "is_supported", lambda _: False)  # as on an accelerator
    test_donating_a_state_leaves_the_others_intact(jqn.solver(rosenbrock))


def test_an_unpacked_step_creates_the_version_array_only_when_it_is_read(monkeypatch):
    monkeypatch.setattr(packed_steps, "is_supported", lambda _: False)  # as on an accelerator
    solver = jqn.solver(rosenbrock)
    first = solver.init(START)
    second = solver.step(first)
    assert second.value < first.value and not second.done
    assert "version" not in first._known_arrays | second._known_arrays
    assert jax.jit(lambda: second.version)() == first.to_dict()["version"] == second.version


def test_a_loss_with_side_effects_is_not_evaluated_ahead():
    loss = RecordingLoss(rosenbrock)
    solver = jqn.solver(loss)
    evals = int(solver.result(solver.step(solver.init(START))).evals)
    assert len(loss.pop_values()) == evals


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU shares init's program")
def test_later_steps_need_no_compile_when_the_data_is_committed():
    center = jax.device_put(jnp.ones(3), jax.devices()[0])
    solver = jqn.solver(lambda x, center: rosenbrock(x + center), (center,))
    state = solver.init(START)
    with record_compilations() as durations:
        for _ in range(20):
            state = solver.step(state)
    assert not durations
