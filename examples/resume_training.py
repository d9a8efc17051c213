"""A long fit with a progress bar, early stopping and checkpoints.

A network learns scikit-learn's handwritten digits. The solver's state is saved every 10 steps. Give
a checkpoint file, end the program with Ctrl-C or --rounds, and run it again to resume from it.
"""

import argparse
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jqn

STEPS_PER_ROUND = 10
TARGET_ACCURACY = 0.97  # on the validation rows


def compute_logits(params, x):
    return jnp.tanh(x @ params["hidden"]) @ params["output"]


def loss(params, train, validation):
    (x, y), (validation_x, validation_y) = train, validation
    cross_entropy = -jnp.mean(jax.nn.log_softmax(compute_logits(params, x))[jnp.arange(len(y)), y])
    penalty = 1e-4 * sum(jnp.sum(w**2) for w in params.values())
    accuracy = jnp.mean(compute_logits(params, validation_x).argmax(1) == validation_y)
    return cross_entropy + penalty, accuracy


def save_state(state, file):
    temporary_file = file.with_name(file.name + ".partial")  # for an atomic write
    with temporary_file.open("wb") as stream:
        np.savez(stream, **state.to_dict())
    temporary_file.replace(file)


def train(file, rounds):
    x, y = load_digits(return_X_y=True)
    x, validation_x, y, validation_y = train_test_split(x / 16, y, random_state=0)
    rng = np.random.default_rng(0)
    params = {"hidden": rng.normal(size=(64, 64)) / 8, "output": rng.normal(size=(64, 10)) / 8}
    state = None
    if file.exists():
        with np.load(file) as stored:
            state = jqn.State.from_dict(stored, like=params)
        params = state.params
        print(f"Resuming at a loss of {state.value:.4f}")

    for _ in range(rounds):
        result = jqn.lbfgs(
            loss,
            params,
            ((x, y), (validation_x, validation_y)),
            has_aux=True,
            state=state,
            max_steps=STEPS_PER_ROUND,
            progress=True,
            callback=lambda info: info.aux >= TARGET_ACCURACY,
        )
        params, state = result.params, result.state
        save_state(state, file)
        print(f"Saved at a loss of {result.value:.4f}, with validation accuracy {result.aux:.1%}")
        if result.aux >= TARGET_ACCURACY or result.status != jqn.Status.MAX_STEPS:
            break
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=pathlib.Path, help="a temporary file by default")
    parser.add_argument("--rounds", type=int, default=50, help="maximum round count (default 50)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    with tempfile.TemporaryDirectory() as temporary_directory:
        train(options.checkpoint or pathlib.Path(temporary_directory, "state.npz"), options.rounds)
