"""Problems with equality and inequality constraints. Their parameters are one vector."""

import json
import pathlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.problems import index_by_name
from benchmarks.problems.cutest import import_without_parents


class ConstrainedTask(NamedTuple):
    """Minimize `loss(x, *args)` where `equalities` is 0 and `inequalities` is at least 0."""

    loss: Callable[..., jax.Array]
    x0: np.ndarray
    args: tuple = ()
    equalities: Callable[..., jax.Array] | None = None
    inequalities: Callable[..., jax.Array] | None = None
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    # Where the Jacobian of `equalities` is sparse: the column indices of each row's nonzeros.
    equality_columns: np.ndarray | None = None

    def get_device_args(self) -> tuple:
        return jax.tree.map(jnp.asarray, self.args)

    def measure_violation(self, x: np.ndarray) -> float:
        violations = [0.0]
        if self.equalities:
            violations.append(np.abs(self.equalities(x, *self.args)).max())
        if self.inequalities:
            violations.append(-np.min(np.asarray(self.inequalities(x, *self.args))))
        return float(np.max(violations))


def read_index() -> list[dict]:
    """Per problem: `name`, `module`, `n`, `equalities`, `inequalities` and `f_lowest_known`."""
    return json.loads(pathlib.Path(__file__).with_suffix(".json").read_text("utf-8"))


def load_task(record: dict) -> ConstrainedTask:
    """A Hock–Schittkowski or Boggs–Tolle problem from the package sif2jax."""
    with jax.enable_x64(True):
        source = getattr(import_without_parents(record["module"]), record["name"])()
        x0, bounds = np.array(source.y0, float), None
        if source.bounds is not None:
            bounds = tuple(np.array(bound, float) for bound in source.bounds)
            x0 = np.clip(x0, *bounds)

    def make_function(index: int, count: int) -> Callable | None:
        return (lambda x: ravel_pytree(source.constraint(x)[index])[0]) if count else None

    return ConstrainedTask(
        lambda x: source.objective(x, source.args),
        x0,
        equalities=make_function(0, record["equalities"]),
        inequalities=make_function(1, record["inequalities"]),
        bounds=bounds,
    )


def make_portfolio(size: int, target_quantile: float = 0.8) -> ConstrainedTask:
    """The long-only portfolio of least variance with a given return, under a dense covariance."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(size, 10)) * 0.05 + np.r_[0.1, np.zeros(9)]
    covariance = loadings @ loadings.T + np.diag(rng.uniform(0.1, 0.3, size) ** 2)
    returns = rng.uniform(0.02, 0.15, size)
    return ConstrainedTask(
        lambda w, covariance, returns, target: w @ covariance @ w,
        np.full(size, 1 / size),
        (covariance, returns, np.quantile(returns, target_quantile)),
        equalities=lambda w, *_: w.sum(keepdims=True) - 1,
        inequalities=lambda w, covariance, returns, target: (returns @ w - target)[None],
        bounds=(np.zeros(size), np.ones(size)),
    )


def make_portfolio_50() -> ConstrainedTask:
    return make_portfolio(50)


def make_portfolio_2000() -> ConstrainedTask:
    return make_portfolio(2000)


def make_pendulum(step_count: int = 100, duration: float = 5.0) -> ConstrainedTask:
    """Swing a pendulum up with the least squared torque, which is bounded: single shooting."""
    dt = duration / step_count

    def advance(state, torque):
        velocity = state[1] + dt * (torque - jnp.sin(state[0]))
        return (state[0] + dt * velocity, velocity), None

    def compute_terminal_error(torques):
        zero = jnp.zeros((), torques.dtype)
        angle, velocity = jax.lax.scan(advance, (zero, zero), torques)[0]
        return jnp.stack([angle - jnp.pi, velocity])

    return ConstrainedTask(
        lambda torques: dt * (torques**2).sum(),
        np.full(step_count, 0.1),
        equalities=compute_terminal_error,
        bounds=(np.full(step_count, -1.2), np.full(step_count, 1.2)),
    )


def make_collocation(node_count: int = 3334, duration: float = 5.0) -> ConstrainedTask:
    """Regulate a Van der Pol oscillator by trapezoidal collocation: two states and one control."""
    dt = duration / (node_count - 1)

    def compute_defects(x):
        position, velocity, control = x.reshape(-1, 3).T
        states = jnp.stack([position, velocity], 1)
        rates = jnp.stack([velocity, (1 - position**2) * velocity - position + control], 1)
        defects = states[1:] - states[:-1] - 0.5 * dt * (rates[1:] + rates[:-1])
        return jnp.concatenate([states[0] - jnp.array([1.0, 0.0]), defects.ravel()])

    first_columns = 3 * np.repeat(np.r_[0, np.arange(node_count - 1)], 2)
    return ConstrainedTask(
        lambda x: dt * (x**2).sum(),
        np.zeros(3 * node_count),
        equalities=compute_defects,
        equality_columns=first_columns[:, None] + np.arange(6),
    )


TIMED_TASKS = index_by_name(make_portfolio_50, make_portfolio_2000, make_pendulum, make_collocation)
