"""Every solver on faulty problems: it terminates, f does not increase, and no success is false.

The faults are data, so that one compiled solve serves them all.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import make_random_quadratic

import jqn
from jqn.methods import METHODS

SEEDS = range(12)
ACCURACY = {"float64": 1e-6, "float32": 2e-3}


class Faults(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0
    x_scale: np.ndarray = np.ones(3)
    is_curved: np.ndarray = np.ones(3)  # the components in the convex term
    linear_coefficients: np.ndarray = np.zeros(3)
    outside_value: float = 0.0  # the value beyond `boundary`
    outside_gradient: float = 0.0  # and the gradient
    boundary: float = np.inf
    value_noise: float = 0.0
    gradient_noise: float = 0.0
    mixing: np.ndarray = np.eye(3)  # this and `bias` corrupt the gradient
    bias: np.ndarray = np.zeros(3)


def true_loss(x, matrix, center, faults):
    d = matrix @ (faults.is_curved * (x / faults.x_scale - center))
    convex_term = jnp.sum(d * d / (1 + jnp.sqrt(1 + d * d)) + 0.1 * d * d)
    return faults.scale * (convex_term + faults.linear_coefficients @ (x / faults.x_scale))


def faulty_loss(x, matrix, center, faults):
    value, grad = jax.value_and_grad(true_loss)(x, matrix, center, faults)
    noise = jax.lax.stop_gradient(jnp.sin(1e17 * jnp.tanh(1e-3 * x).sum() * jnp.arange(1, 5)))
    value += faults.offset + faults.value_noise * noise[0]
    grad = faults.mixing @ grad + faults.bias + faults.gradient_noise * noise[1:]
    is_outside = x[0] - center[0] > faults.boundary
    return jnp.where(is_outside, faults.outside_value, value), jnp.where(
        is_outside, faults.outside_gradient, grad
    )


@functools.partial(jax.jit, static_argnums=0)
def solve(method, start, *args):
    result = jqn.minimize(faulty_loss, start, args, method, value_and_grad=True)
    return result, faulty_loss(start, *args)[0]


def run_solve(method, seed, faults):
    """Check the invariants, and return the result and its maximum error from `center`."""
    matrix, center = make_random_quadratic(seed, 3, 4)
    start = center + np.random.default_rng(seed).uniform(1, 4, 3) * [-1, 1, (-1) ** seed]
    result, initial_value = jax.device_get(
        solve(method, start * faults.x_scale, matrix, center, faults)
    )
    assert np.isfinite(result.params).all() and np.isfinite(result.value), (seed, faults)
    assert result.value <= initial_value + 8 * np.spacing(abs(initial_value)), (seed, faults)
    return result, abs(faults.is_curved * (result.params / faults.x_scale - center)).max()


def check_scales_and_offsets(run_solve, rng, accuracy):
    scale, x_scale = 10 ** rng.uniform(-12, 12), 10 ** rng.uniform(-8, 8) * np.ones(3)
    for faults in (
        Faults(scale=1e-12),
        Faults(scale=1e12),
        Faults(offset=rng.choice([-1, 1]) * 10 ** rng.uniform(3, 12)),
        Faults(x_scale=x_scale),
        Faults(scale=scale, offset=1e4 * scale, x_scale=x_scale),
    ):
        result, error = run_solve(faults)
        assert result.success and error < accuracy, (result, error, faults)
    result, error = run_solve(faults := Faults(x_scale=10 ** rng.uniform(-4, 4, 3)))
    assert not result.success or error < 10 * accuracy, (result, error, faults)


def check_nonfinite_regions(run_solve, rng, accuracy):
    for outside_value, gradient in [(np.nan, np.nan), (np.inf, 0.0), (-np.inf, 0.0), (np.nan, 0.0)]:
        faults = Faults(outside_value=outside_value, outside_gradient=gradient)
        result, error = run_solve(faults := faults._replace(boundary=rng.uniform(0.01, 1)))
        assert result.success == (error < accuracy), (result, error, faults)
        result, _ = run_solve(faults := faults._replace(boundary=-rng.uniform(0.1, 0.9)))
        assert not result.success, (result, faults)


def check_unbounded_loss(run_solve, rng, _):
    for is_curved in (np.zeros(3), np.array([1.0, 1.0, 0.0])):
        linear_coefficients = rng.normal(size=3) * 10 ** rng.uniform(-3, 1)
        result, _ = run_solve(
            faults := Faults(is_curved=is_curved, linear_coefficients=linear_coefficients)
        )
        assert not result.success, (result, faults)


def check_flat_loss(run_solve, rng, accuracy):
    result, _ = run_solve(Faults(scale=0.0, offset=rng.normal()))
    # The start, and the probes that tell a flat loss from a saddle or a wrong gradient.
    assert (result.success, result.steps, result.evals) == (True, 0, 9)
    result, error = run_solve(Faults(is_curved=np.array([1.0, 0.0, 1.0])))
    assert result.success and error < accuracy, (result, error)


def check_wrong_gradients(run_solve, rng, accuracy):
    for faults in (
        Faults(mixing=-np.eye(3)),
        Faults(mixing=np.eye(3)[::-1]),
        Faults(mixing=np.eye(3) * 10 ** rng.uniform(-6, 6)),
        Faults(mixing=np.diag([1.0, -1.0, 1.0])),
        Faults(mixing=rng.normal(size=(3, 3))),
        Faults(mixing=np.zeros((3, 3)), bias=rng.normal(size=3)),
    ):
        result, error = run_solve(faults)
        assert not result.success or error < 10 * accuracy, (result, error, faults)
    # Only the values reveal a constant bias, and float32 may not resolve their differences.
    result, error = run_solve(faults := Faults(bias=rng.normal(size=3)))
    limit = accuracy if result.value.dtype == "float64" else 1
    assert not result.success or (error < limit and result.grad_norm < accuracy), (result, faults)


def check_noise(run_solve, rng, accuracy):
    noise_level = 10 ** rng.uniform(-10, -1)
    for faults in (
        Faults(value_noise=noise_level),
        Faults(value_noise=noise_level, gradient_noise=noise_level),
    ):
        result, error = run_solve(faults)
        assert error < 10 * noise_level**0.5 + accuracy, (result, error, faults)
        assert not result.success or error < 10 * accuracy, (result, error, faults)


@pytest.mark.parametrize(
    "check",
    [
        check_scales_and_offsets,
        check_nonfinite_regions,
        check_unbounded_loss,
        check_flat_loss,
        check_wrong_gradients,
        check_noise,
    ],
    ids=lambda check: check.__name__.removeprefix("check_"),
)
@pytest.mark.parametrize("method", METHODS)
def test_faults(dtype, method, check):
    for seed in SEEDS:
        rng = np.random.default_rng([seed, 1])
        check(functools.partial(run_solve, method, seed), rng, ACCURACY[dtype])


@pytest.mark.parametrize("method", METHODS)
def test_one_variable_among_empty_leaves(method):
    def loss(p, center):
        return jnp.cosh(p["x"] - center) + p["none"].sum()

    for center in np.random.default_rng(0).normal(size=6) * 5:
        start = {"x": 0.0, "none": np.zeros((0, 3)), "unused": (np.zeros(0), None)}
        result = jqn.minimize(loss, start, (center,), method)
        assert result.success
        assert abs(result.params["x"] - center) < 1e-7
        assert result.params["none"].shape == (0, 3)


@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
@pytest.mark.parametrize(("seed", "outside_value"), [(74, -np.inf), (649, np.inf), (949, np.inf)])
def test_a_zero_gradient_where_f_is_not_finite_is_no_curvature(dtype, seed, outside_value):
    boundary = -np.random.default_rng(seed).uniform(0.1, 0.9)
    result, _ = run_solve("bfgs", seed, Faults(outside_value=outside_value, boundary=boundary))
    assert not result.success
