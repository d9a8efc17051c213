"""Problems and helper functions that several test files share."""

import contextlib

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

CONVEX_MINIMIZER = np.array([0.7, -1.3, 2.1])


def quadratic(x, matrix, center):
    return 0.5 * (x - center) @ matrix @ (x - center)


def make_random_quadratic(seed, size, condition):
    """The `args` of `quadratic`, with a rotated spectrum from 1 to `condition`."""
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    return rotation * np.geomspace(1, condition, size) @ rotation.T, rng.normal(size=size)


def collect_states(solver, start):
    """Return every state of a solve, including the initial state."""
    states = [solver.init(start)]
    while not states[-1].done:
        states.append(solver.step(states[-1]))
    return states


class RecordingLoss:
    """A loss that records each value that it computes at run time."""

    def __init__(self, loss):
        self.loss, self._values = loss, []
        self._append_value = self._values.append

    def __call__(self, x, *args):
        value = self.loss(x, *args)
        jax.experimental.io_callback(self._append_value, None, jax.lax.stop_gradient(value))
        return value

    def pop_values(self):
        jax.effects_barrier()
        values = np.array(self._values)
        self._values.clear()
        return values


@contextlib.contextmanager
def record_compilations():
    """Collect one duration for each program that XLA compiles."""
    durations = []

    def record_duration(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record_duration)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_duration)


def compute_max_error(result, minimizer):
    return float(jnp.max(jnp.abs(result.params - np.asarray(minimizer))))


def make_switch(functions):
    """Return `function(x, index, *args)`, which calls `functions[index](x, *args)`.

    With `index` as a JAX array, all of `functions` share one compiled solver.
    """
    functions = list(functions)
    return lambda x, index, *args: jax.lax.switch(index, functions, x, *args)
