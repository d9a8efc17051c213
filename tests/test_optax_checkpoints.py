"""`jqn.optax.restore_state`, on the checkpoints of every release and device count."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from stored_states import (
    OPTAX_CASES,
    STATES_DIRECTORY,
    STEP_COUNT,
    compute_tree_loss,
    load_case,
    make_training_step,
    make_tree_start,
)

import jqn
from jqn.optax import restore_state
from jqn.serialization import schema

VERSIONS = sorted(int(path.stem[6:]) for path in STATES_DIRECTORY.glob("optax_[0-9]*.npz"))


def round_trip_flax(tree):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


def assert_trees_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*leaves, strict=True)


def use_two_device_layout():
    """The layout depends only on the count, so this needs no second device."""
    return mock.patch.object(jax, "device_count", return_value=2)


@functools.cache
def get_optimizer_and_step(make_optimizer):
    optimizer = make_optimizer()
    return optimizer, make_training_step(optimizer)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("case", OPTAX_CASES)
def test_a_stored_state_keeps_its_curvature_and_trains_to_the_minimum(case, version):
    dtype, _, make_optimizer = OPTAX_CASES[case]
    group = "optax_two_devices" if "two_devices" in case else "optax"
    arrays = load_case(f"{group}_{version}.npz", case)
    stored = serialization.msgpack_restore(arrays["checkpoint"].tobytes())
    with jax.enable_x64(dtype == "float64"):
        optimizer, take_step = get_optimizer_and_step(make_optimizer)
        params = jax.tree.map(jnp.asarray, stored["params"])
        like = optimizer.init(params)
        state = restore_state(stored["state"], like)
        assert optax.tree.get(state, "count") == STEP_COUNT

        def compute_step_error(state):
            error = take_step(params, state)[0]["head"] - arrays["expected_head"]
            return np.linalg.norm(error) / np.linalg.norm(arrays["expected_head"] - params["head"])

        error = compute_step_error(state)
        if version == 1 and optax.tree.get(like, "biggs_factor") is not None:
            # Version 1 had a plain diagonal H₀. Without the pairs the error is far larger.
            assert error < min(0.1, compute_step_error(like) / 10)
        else:
            assert error < (1e-9 if dtype == "float64" else 1e-3)
        for _ in range(100):
            params, state = take_step(params, state)
        np.testing.assert_allclose(params["head"], 1, atol=1e-8 if dtype == "float64" else 1e-4)


@pytest.fixture(scope="module")
def nested_training():
    """An optimizer with jqn's inside every wrapper, its initial state and its state later."""
    with jax.enable_x64(True):
        groups = {
            "head": optax.inject_hyperparams(jqn.optax.lbfgs)(learning_rate=1.0, memory_size=3),
            "tail": optax.chain(optax.adam(0.1), jqn.optax.scale_by_lbfgs(2)),
            "unused": jqn.optax.bfgs(),
        }
        labels = {"head": "head", "tail": "tail"}
        optimizer = optax.chain(optax.clip(1e3), optax.partition(groups, labels))
        params = make_tree_start(3)
        state = like = optimizer.init(params)
        take_step = make_training_step(optimizer)
        for _ in range(STEP_COUNT):
            params, state = take_step(params, state)
        return like, state


def test_a_nested_state_round_trips_through_flax(nested_training):
    like, state = nested_training
    assert_trees_equal(restore_state(round_trip_flax(state), like), state)
    assert_trees_equal(restore_state(round_trip_flax(state), jax.eval_shape(lambda: like)), state)
    assert_trees_equal(
        jax.device_put(serialization.from_bytes(like, serialization.to_bytes(state))), state
    )


def test_a_nested_state_round_trips_through_orbax(nested_training, tmp_path):
    like, state = nested_training
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert_trees_equal(restore_state(checkpointer.restore(tmp_path / "state"), like), state)
        assert_trees_equal(checkpointer.restore(tmp_path / "state", like), state)


def test_like_may_be_a_whole_train_state():
    optimizer = jqn.optax.lbfgs(value_fn=compute_tree_loss)
    like = TrainState.create(apply_fn=None, params=make_tree_start(3), tx=optimizer)
    restored = restore_state(round_trip_flax(like.replace(step=7)), like)
    assert_trees_equal(restored, like.replace(step=7))


@pytest.mark.parametrize(
    ("make_optimizer", "complex_shape"),
    [
        (functools.partial(jqn.optax.bfgs, linesearch=None, learning_rate=0.1), None),
        (jqn.optax.lbfgs, (2, 2)),
    ],
    ids=["bfgs", "lbfgs"],
)
def test_a_change_of_the_device_count_keeps_the_next_step(make_optimizer, complex_shape):
    """The dtypes alternate, so one device and two have different orders of the components."""
    leaves = [
        jnp.ones(3),
        jnp.ones((2, 2), jnp.float32),
        jnp.ones((2, 1)),
        jnp.ones(1, jnp.float32),
    ]
    if complex_shape is not None:
        leaves = [jnp.ones(complex_shape, complex), *leaves, jnp.ones(3, complex)]
    optimizer = make_optimizer()

    def compute_loss(leaves):
        flat = jnp.concatenate([leaf.ravel() for leaf in leaves])
        error = jnp.concatenate([flat.real, flat.imag * 2]) - 3
        return jnp.sum(jnp.arange(1, error.size + 1) * error**2)

    def take_step(params, state):
        grad = optax.tree.conj(jax.grad(compute_loss)(params))
        updates, state = optimizer.update(grad, state, params, value_fn=compute_loss)
        return optax.apply_updates(params, updates), state

    params, state, compiled_step = leaves, optimizer.init(leaves), jax.jit(take_step)
    for _ in range(STEP_COUNT):
        params, state = compiled_step(params, state)
    with use_two_device_layout():
        converted = restore_state(round_trip_flax(state), optimizer.init(params))
        actual, _ = jax.jit(lambda *carry: take_step(*carry))(params, converted)
    assert len(jax.tree.leaves(converted)) > len(jax.tree.leaves(state))
    for pair in zip(actual, compiled_step(params, state)[0], strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5)
    assert_trees_equal(restore_state(round_trip_flax(converted), optimizer.init(params)), state)


def test_the_stored_names_are_those_of_version_2():
    """A change here needs a migration in jqn/optax/checkpoints.py."""
    stored = round_trip_flax(jqn.optax.lbfgs().init(make_tree_start(3)))["0"]
    assert set(stored) == {"count", "memory"}
    assert set(stored["memory"]) == {
        *("secants", "stacked_statistics", "stagnation_count", "stall_count", "end_x", "pending")
    }
    secants = stored["memory"]["secants"]
    assert set(secants) == {"x", "input_updates", "stacked_scalars", "method_state"}
    assert set(secants["method_state"]) == set(schema.SCHEMA[schema.LbfgsState].split())


@pytest.mark.parametrize(
    ("optimizer", "size", "pattern"),
    [
        (jqn.optax.lbfgs(), 4, r"blocks of shapes \[\(3,\)\], not \[\(4,\)\]"),
        (
            jqn.optax.lbfgs(memory_size=5),
            3,
            r"method_state\.s\.0 has shape \(10, 3\), not \(5, 3\)",
        ),
        (jqn.optax.bfgs(), 3, r"lacks 0\.memory\.secants\.method_state\.matrix"),
        (jqn.optax.lbfgs(linesearch=None), 3, r"lacks 0\.memory\.x\.0"),
        (optax.chain(optax.clip(1), jqn.optax.lbfgs()), 3, r"lacks 1\.0\.count"),
        (optax.sgd(0.1), 3, r"has 0\.count, which `like` lacks"),
    ],
)
def test_a_state_of_another_optimizer_or_size_raises(optimizer, size, pattern):
    checkpoint = load_case("optax_1.npz", "lbfgs-float64-3")["checkpoint"].tobytes()
    stored = serialization.msgpack_restore(checkpoint)["state"]
    with pytest.raises(ValueError, match=pattern):
        restore_state(stored, optimizer.init(make_tree_start(size)))


def test_bytes_and_a_truncated_state_raise():
    checkpoint = load_case("optax_1.npz", "lbfgs-float64-3")["checkpoint"].tobytes()
    like = jqn.optax.lbfgs().init(make_tree_start(3))
    with pytest.raises(TypeError, match="msgpack_restore"):
        restore_state(checkpoint, like)
    stored = serialization.msgpack_restore(checkpoint)
    with pytest.raises(ValueError, match="the part of the checkpoint"):
        restore_state(stored, like)
    del stored["state"]["0"]["memory"]["scales"]
    with pytest.raises(ValueError, match=r"lacks .*scales\.reach"):
        restore_state(stored["state"], like)
