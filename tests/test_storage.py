"""Storing a state, and opening what earlier releases stored."""

import io
import pickle
import re
import subprocess
import sys

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
from stored_states import (
    CASES,
    STATES_DIRECTORY,
    STEP_COUNT,
    compute_loss,
    load_case,
    make_start,
    solve_case,
)

import jqn
from jqn.methods import METHODS
from jqn.minimizer.state import FORMAT_VERSION

VERSIONS = range(1, FORMAT_VERSION + 1)
CASE = "lbfgs-float64-3"

# The cases of version_1.npz, which has its own loss: a number of variables, and the options.
EARLY_CASES = {method: (3, {"method": method}) for method in METHODS} | {
    "lbfgs_blocked": (20, {"method": "lbfgs", "memory": 3}),
    "lbfgs_guarded": (3, {"method": "lbfgs", "scaling": "scalar", "damping": True, "l1": 0.0}),
    "lbfgs_diagonal": (3, {"method": "lbfgs", "scaling": "diagonal"}),
}


def compute_early_loss(x):
    error = x - 1
    return jnp.sum(jnp.cumsum(error) ** 2) + jnp.sum(error**4) + jnp.sum(error**2)


def get_array_types(state):
    return {name: (array.shape, array.dtype) for name, array in state._arrays.items()}


@pytest.mark.parametrize("case", CASES)
def test_layout_has_not_changed_without_a_new_version(case):
    with jax.enable_x64(CASES[case][0] == "float64"):
        current = jax.eval_shape(lambda: solve_case(case).state)
        stored = jqn.State.from_dict(load_case(f"solver_{FORMAT_VERSION}.npz", case), like=0.0)
    assert get_array_types(current) == get_array_types(stored), "See jqn/serialization/schema.py."


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_state_of_each_version_keeps_its_curvature_and_resumes(case):
    dtype, size, options = CASES[case]
    is_float64 = dtype == "float64"
    for version in VERSIONS:
        with jax.enable_x64(is_float64):
            stored = load_case(f"solver_{version}.npz", case)
            state = jqn.State.from_dict(stored, like=0.0)
            assert (state.method, state.version) == (options.get("method", "lbfgs"), FORMAT_VERSION)
            assert state.steps == stored["steps"]

            unmoved = solve_case(case, state.params, state=state, max_steps=0)
            error = unmoved.inverse_hessian.matvec(make_start(size)) - stored["expected_product"]
            # A history of 5,000 variables is in float32.
            rtol = 1e-9 if is_float64 and size < 5000 else 1e-4
            assert np.linalg.norm(error) <= rtol * np.linalg.norm(stored["expected_product"])

            resumed = solve_case(case, state.params, state=state)
            assert resumed.success, version
            np.testing.assert_allclose(resumed.params, 1, atol=1e-7 if is_float64 else 1e-3)


@pytest.mark.parametrize("case", EARLY_CASES)
def test_early_state_of_version_1_resumes(case):
    state = jqn.State.from_dict(load_case("version_1.npz", case), like=0.0)
    options = EARLY_CASES[case][1]
    assert (state.method, state.version) == (options["method"], FORMAT_VERSION)

    def resume(**limits):
        return jqn.minimize(compute_early_loss, state.params, state=state, **options, **limits)

    resumed = resume()
    assert resumed.success
    np.testing.assert_allclose(resumed.params, 1, atol=1e-7)
    if case in ("lbfgs", "lbfgs_blocked", "bfgs"):
        # Without its curvature the step would be along the gradient.
        grad, step = resume(max_steps=0).grad, resume(max_steps=1).params - state.params
        assert 0 < -step @ grad < 0.999 * np.linalg.norm(step) * np.linalg.norm(grad)


@pytest.mark.parametrize("version", VERSIONS)
def test_pickle_of_each_version_resumes_and_can_be_stepped(version):
    state = pickle.loads((STATES_DIRECTORY / f"state_{version}.pickle").read_bytes())
    assert (state.steps, state.version) == (STEP_COUNT, FORMAT_VERSION)
    resumed = solve_case(CASE, state.params, state=state)
    assert resumed.success
    np.testing.assert_allclose(resumed.params, 1, atol=1e-7)

    solver = jqn.solver(compute_loss, state=state)
    assert solver.step(solver.init(state.params)).value < state.value


def round_trip_flax(state, _):
    data = flax.serialization.to_bytes({"solver": state})
    return flax.serialization.from_bytes({"solver": state}, data)["solver"]


def round_trip_numpy(state, _):
    file = io.BytesIO()
    np.savez(file, **state.to_dict())
    return jqn.State.from_dict(np.load(io.BytesIO(file.getvalue())), like=state.params)


def round_trip_orbax(state, directory):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "state", state.to_dict())
        return jqn.State.from_dict(checkpointer.restore(directory / "state"), like=state.params)


def round_trip_orbax_template(state, directory):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "state", state)
        return checkpointer.restore(directory / "state", jax.tree.map(jnp.zeros_like, state))


def round_trip_leaves(state, _):
    return jax.tree.unflatten(jax.tree.structure(state), map(np.array, jax.tree.leaves(state)))


def round_trip_pickle(state, _):
    return pickle.loads(pickle.dumps(state))


ROUND_TRIPS = [
    round_trip_flax,
    round_trip_numpy,
    round_trip_orbax,
    round_trip_orbax_template,
    round_trip_leaves,
    round_trip_pickle,
]


@pytest.mark.parametrize("store", ROUND_TRIPS)
def test_restored_state_takes_the_same_steps(store, tmp_path):
    state = store(solve_case(CASE, max_steps=STEP_COUNT).state, tmp_path)
    resumed, whole = solve_case(CASE, state.params, state=state), solve_case(CASE)
    np.testing.assert_array_equal(resumed.params, whole.params)
    assert resumed.steps + STEP_COUNT == whole.steps


class Model(eqx.Module):
    half: jax.Array
    wave: jax.Array
    count: jax.Array
    key: jax.Array
    name: str


@pytest.mark.slow
def test_unusual_leaves_survive_and_a_restored_state_can_be_stepped():
    def loss(model):
        value = jnp.sum((model.half - 2.0) ** 2) + jnp.sum(abs(model.wave - 1j) ** 4)
        return value, model.half > 1

    model = Model(
        jnp.ones(2, jnp.bfloat16), jnp.ones(2, complex), jnp.array(3), jax.random.key(1), "a"
    )
    solver = jqn.solver(loss, has_aux=True)
    state = solver.step(solver.init(model))
    for store in (round_trip_flax, round_trip_numpy, round_trip_pickle):
        restored = store(state, None)
        assert jax.tree.structure(restored) == jax.tree.structure(state)
        assert get_array_types(restored) == get_array_types(state)
        assert eqx.tree_equal(restored.params, state.params)
        # Unlike `tree_equal`, this matches the NaN of a figure that is not yet measured.
        np.testing.assert_equal(restored.to_dict(), state.to_dict())
    np.testing.assert_array_equal(
        solver.step(round_trip_pickle(state, None)).value, solver.step(state).value
    )


@pytest.mark.slow
def test_another_process_resumes(tmp_path):
    path = tmp_path / "state.pickle"
    path.write_bytes(pickle.dumps(solve_case(CASE, max_steps=STEP_COUNT).state))
    assert set(re.findall(rb"jqn[.a-z_]*", path.read_bytes())) == {b"jqn.state"}  # no internals
    program = (
        "import pickle, sys, jax; jax.config.update('jax_enable_x64', True); "
        "from stored_states import solve_case; state = pickle.load(open(sys.argv[1], 'rb')); "
        f"print(solve_case({CASE!r}, state.params, state=state).params.tolist()); "
        "assert not {'flax', 'orbax'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, path]
    run = subprocess.run(command, cwd=STATES_DIRECTORY.parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.strip() == str(solve_case(CASE).params.tolist())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s | {"version": FORMAT_VERSION + 1}, "Upgrade jqn"),
        (lambda s: s | {"version": "1.0"}, "no state of jqn"),
        (lambda s: {"weights": s["point.x.0"]}, "no stored state"),
        (lambda s: b"bytes", "no stored state"),
        (lambda s: {"version": 1}, "damaged or foreign"),
        (lambda s: {k: v for k, v in s.items() if k != "steps"}, "no entry 'steps'"),
        (lambda s: s | {"header": s["header"][:-9]}, "header cannot be read"),
        (lambda s: s | {"point.x.0": s["point.x.0"] + 1e-15}, "checksum"),
        (lambda s: s | {"point.x.0": s["point.x.0"][None]}, "checksum"),
    ],
)
def test_invalid_data_is_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        jqn.State.from_dict(change(load_case("solver_1.npz", CASE)), like=0.0)


def test_wrong_structure_precision_or_version_is_rejected():
    stored = load_case("solver_1.npz", CASE)
    with pytest.raises(ValueError, match="structure of the stored parameters"):
        jqn.State.from_dict(stored, like={"w": 0.0})
    with jax.enable_x64(False), pytest.raises(ValueError, match="x64 is off"):
        jqn.State.from_dict(stored, like=0.0)
    state = jqn.State.from_dict(stored, like=0.0)
    newer = eqx.tree_at(lambda state: state.version, state, np.int32(FORMAT_VERSION + 1))
    with pytest.raises(ValueError, match="Upgrade jqn"):
        solve_case(CASE, state=newer)
