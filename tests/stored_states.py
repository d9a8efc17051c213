"""The stored states that `test_storage.py` and `test_optax_checkpoints.py` restore.

`python tests/stored_states.py` writes the files of the current format version. Once a version is
released its files never change: a new layout needs a new version, and so gets new files.
"""

import pathlib
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jqn
from jqn.methods import METHODS

STATES_DIRECTORY = pathlib.Path(__file__).parent / "states"
STEP_COUNT = 4
DTYPES = ("float64", "float32")
# Their layout does not depend on n, and a matrix for 5,000 variables takes 200 MB.
DENSE_METHODS = ("bfgs", "dfp", "broyden", "sr1", "newton")

# Each case is a dtype, a number of variables, and the options.
CASES = {
    f"{method}-{dtype}-{size}": (dtype, size, {"method": method})
    for method in METHODS
    for dtype in DTYPES
    for size in (3, 40, 5000)
    if size < 5000 or method not in DENSE_METHODS
} | {
    "lbfgs-bounds": ("float64", 40, {"bounds": (-2.0, 1.5), "l1": 0.0}),
    "lbfgs-damping": ("float32", 3, {"scaling": "scalar", "damping": True}),
    "lbfgs-diagonal": ("float64", 3, {"scaling": "diagonal", "memory": 2}),
    "lbfgs-restarts": ("float64", 40, {"memory": 3, "restart_every": 9}),
    "bfgs-bounds": ("float32", 3, {"method": "bfgs", "bounds": (-2.0, 1.5), "damping": True}),
}

# The number of variables for the factored, the dense and the matrix-free form of least squares.
LEAST_SQUARES_SIZES = (3, 100, 5000)

# Each case is a dtype, a number of variables, and a function that makes the optimizer.
OPTAX_CASES = {
    f"lbfgs-{dtype}-{size}": (dtype, size, jqn.optax.lbfgs)
    for dtype in DTYPES
    for size in (3, 40, 5000)
} | {
    "bfgs": ("float64", 3, jqn.optax.bfgs),
    "dfp": ("float32", 3, jqn.optax.dfp),
    "broyden": ("float64", 40, jqn.optax.broyden),
    "unscaled": ("float64", 40, lambda: jqn.optax.lbfgs(scale_init_precond=False)),
    "no_search": ("float64", 3, lambda: jqn.optax.lbfgs(0.5, linesearch=None)),
    "zoom": (
        "float64",
        40,
        lambda: jqn.optax.lbfgs(linesearch=optax.scale_by_zoom_linesearch(20)),
    ),
    "masked-3": ("float64", 3, lambda: mask_tail(jqn.optax.lbfgs())),
    "masked-40": ("float32", 40, lambda: mask_tail(jqn.optax.lbfgs(linesearch=jqn.WeakWolfe()))),
    "masked-bfgs": ("float64", 3, lambda: mask_tail(jqn.optax.bfgs())),
    "two_devices-3": ("float64", 3, jqn.optax.lbfgs),
    "two_devices-40": ("float64", 40, jqn.optax.lbfgs),
}


def mask_tail(optimizer):
    labels = {"head": "optimized", "tail": "frozen"}
    return optax.partition({"optimized": optimizer, "frozen": optax.set_to_zero()}, labels)


def compute_loss(x):
    """The minimizer is 1 in every component. A period of 5 keeps the files small."""
    error, weights = x - 1, jnp.resize(jnp.array([1.0, 7, 3, 20, 2]), x.size)
    return jnp.sum(weights * error**2 + error**4 + (error + jnp.roll(error, 1)) ** 2)


def compute_tree_loss(params):
    return compute_loss(jnp.concatenate([params["head"], params["tail"].ravel()]))


def make_start(size):
    return np.resize([-1, 0.5, -0.3, 0.1, 1.4], size)


def make_tree_start(size):
    head = jnp.asarray(make_start(size - 1))
    return {"head": head, "tail": jnp.ones((1, 1), head.dtype)}


def solve_case(case, params=None, **options):
    _, size, case_options = CASES[case]
    params = make_start(size) if params is None else params
    return jqn.minimize(compute_loss, params, **case_options, **options)


def fit_residuals(params, **options):
    def compute_residuals(x):
        return x**3 + x - 2, x - jnp.roll(x, 1)

    return jqn.least_squares(compute_residuals, params, **options)


def write_least_squares_file(version):
    with jax.enable_x64(True):
        states = {n: fit_residuals(make_start(n), max_steps=2).state for n in LEAST_SQUARES_SIZES}
    save_cases(f"least_squares_{version}.npz", {n: state.to_dict() for n, state in states.items()})


def solve_on_sphere(params, **options):
    constraints = [jqn.Equality(lambda x: x @ x - 3), jqn.Inequality(lambda x: x + 5)]
    return jqn.minimize(compute_loss, params, constraints=constraints, **options)


def write_constrained_file(version):
    with jax.enable_x64(True):
        state = solve_on_sphere(make_start(3), max_steps=1).state
    save_cases(f"constrained_{version}.npz", {"sphere": state.to_dict()})


def make_training_step(optimizer):
    @jax.jit
    def take_step(params, state):
        value, grad = jax.value_and_grad(compute_tree_loss)(params)
        arguments = {"value": value, "grad": grad, "value_fn": compute_tree_loss}
        updates, state = optimizer.update(grad, state, params, **arguments)
        return optax.apply_updates(params, updates), state

    return take_step


def load_case(filename, case):
    with np.load(STATES_DIRECTORY / filename) as file:
        return {name.split(":")[1]: file[name] for name in file if name.startswith(f"{case}:")}


def save_cases(filename, cases):
    arrays = {f"{case}:{name}": array for case in cases for name, array in cases[case].items()}
    np.savez_compressed(STATES_DIRECTORY / filename, **arrays)


def record_solver_case(case):
    """The stored state, and the product of its inverse Hessian with the start."""
    dtype, size, _ = CASES[case]
    with jax.enable_x64(dtype == "float64"):
        result = solve_case(case, max_steps=STEP_COUNT if "newton" not in case else 2)
        product = result.inverse_hessian.matvec(make_start(size))
        return result.state.to_dict() | {"expected_product": np.asarray(product)}


def record_optax_case(case):
    """A Flax checkpoint, and the parameters after one more step."""
    import flax.serialization  # here, so that a test can check that resuming needs no Flax

    dtype, size, make_optimizer = OPTAX_CASES[case]
    with jax.enable_x64(dtype == "float64"):
        optimizer, params = make_optimizer(), make_tree_start(size)
        take_step, state = make_training_step(optimizer), optimizer.init(params)
        for _ in range(STEP_COUNT):
            params, state = take_step(params, state)
        checkpoint = flax.serialization.to_bytes({"params": params, "state": state})
        expected = np.asarray(take_step(params, state)[0]["head"])
        return {"checkpoint": np.frombuffer(checkpoint, np.uint8), "expected_head": expected}


def write_files():
    with jax.enable_x64(True):
        state = solve_case("lbfgs-float64-3", max_steps=STEP_COUNT).state
    version = int(state.version)
    if jax.device_count() > 1:
        cases = [case for case in OPTAX_CASES if "two_devices" in case]
        save_cases(f"optax_two_devices_{version}.npz", {c: record_optax_case(c) for c in cases})
        return
    (STATES_DIRECTORY / f"state_{version}.pickle").write_bytes(pickle.dumps(state))
    save_cases(f"solver_{version}.npz", {case: record_solver_case(case) for case in CASES})
    write_least_squares_file(version)
    write_constrained_file(version)
    cases = [case for case in OPTAX_CASES if "two_devices" not in case]
    save_cases(f"optax_{version}.npz", {case: record_optax_case(case) for case in cases})
    subprocess.run([sys.executable, __file__, "2"], check=True)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", int(sys.argv[1]) if sys.argv[1:] else 1)
    write_files()
