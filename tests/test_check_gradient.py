"""Correct gradients pass, and the leaves of wrong gradients are reported, at any scale."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import record_compilations

import jqn

RNG = np.random.default_rng(0)
FEATURES, TARGETS, POINT = RNG.normal(size=(200, 3)), RNG.normal(size=200), RNG.normal(size=3)
LOSSES = {
    "rosenbrock": lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
    "squares": lambda x: jnp.mean((FEATURES @ x - TARGETS) ** 2),
    "oscillating": lambda x: jnp.sum(jnp.sin(5 * x)),
    "saturating": lambda x: jnp.sum(jnp.tanh(x)),
    "cancelling": lambda x: (jnp.sum(jnp.exp(x) - 2 * x) + 100) - 100,
    "nondifferentiable": lambda x: jnp.sum(abs(x) + 2 * jnp.maximum(x, 0)),
}
MINIMA = {"rosenbrock": np.ones(3), "squares": np.linalg.lstsq(FEATURES, TARGETS)[0]}
# The scale and the offset of f, and the scale and the origin of x.
TRANSFORMS = [
    (1.0, 0.0, 1.0, 0.0),
    (1e-12, 0.0, 1.0, 0.0),
    (1e12, 0.0, 1.0, 0.0),
    (1.0, 100.0, 1.0, 0.0),
    (1.0, 0.0, 1e-9, 0.0),
    (1.0, 0.0, 1e9, 0.0),
    (1.0, 0.0, 1.0, 100.0),
]


def check_transformed(name, point, transform, factor):
    def loss(x, scale, offset, x_scale, origin, factor):
        value, grad = jax.value_and_grad(
            lambda x: scale * (LOSSES[name](x / x_scale - origin) + offset)
        )(x)
        return value, factor * grad

    start = (point + transform[3]) * transform[2]
    return jqn.check_gradient(loss, start, (*transform, factor), value_and_grad=True)


@pytest.mark.parametrize("name", LOSSES)
def test_correct_gradients_pass(dtype, name):
    for point in (POINT, np.zeros(3), MINIMA.get(name, 1e-12 * POINT)):
        for transform in (*TRANSFORMS, (1.0, 1e6, 1.0, 0.0), (1.0, 1e10, 1.0, 0.0)):
            check = check_transformed(name, point, transform, 1.0)
            assert check.ok and check.error < 2e-3, (point, transform, check)


@pytest.mark.parametrize("name", LOSSES)
def test_wrong_gradients_fail_with_the_expected_error(dtype, name):
    for transform in TRANSFORMS:
        for factor, error in [(1.01, 0.01), (0.0, 1.0), (-1.0, 2.0)]:
            check = check_transformed(name, POINT, transform, factor)
            assert not check.ok and check.error == pytest.approx(error, rel=0.3), (transform, check)


@pytest.mark.parametrize("x", [0.0, 1e-9, 1 - 1e-6, 1.0])
def test_at_the_boundaries_of_a_domain(dtype, x):
    def loss(x, factor):
        return x**2.5 + (1 - x) ** 2.5, factor * 2.5 * (x**1.5 - (1 - x) ** 1.5)

    assert jqn.check_gradient(loss, x, (1.0,), value_and_grad=True)
    assert not jqn.check_gradient(loss, x, (1.01,), value_and_grad=True)


@jax.custom_vjp
def sine_with_wrong_vjp(x):
    return jnp.sin(x)


sine_with_wrong_vjp.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(1.1 * x),))

FAULTS = {
    "custom_vjp": sine_with_wrong_vjp,
    "stop_gradient": lambda b: jax.lax.stop_gradient(jnp.tanh(b)) + b**2,
    "nan": lambda b: jnp.where(b > 9, jnp.sqrt(b - 9), b),
    "ignored": lambda b: b - jax.lax.stop_gradient(b),
    "guarded": lambda b: jnp.where(b == 0.7, jnp.sin(0.7), jnp.sin(b)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_wrong_leaf_is_named_next_to_a_leaf_with_a_large_gradient(dtype, fault):
    shift, weight = 0.7 * (fault == "guarded"), 1e6 if dtype == "float64" else 30.0

    def loss(p):
        return weight * jnp.sum(p["a"] ** 2) + FAULTS[fault](p["b"][1] + shift), "aux"

    params = {"a": POINT, "b": (0.3, 0.7 - shift)}
    check = jqn.check_gradient(loss, params, has_aux=True)
    assert not check.ok and check.worst == "['b'][1]" and check.errors["['a']"] < 2e-3
    assert "params['b'][1]: the gradient" in str(check) and "params['a']" not in str(check)


def test_a_loss_that_is_not_finite_fails():
    check = jqn.check_gradient(lambda x: jnp.log(x), -1.0)
    assert not check.ok and check.error == np.inf and "the loss is nan" in str(check)


def test_many_variables_take_few_evaluations(dtype):
    calls = []

    def evaluate_on_host(x, factors):
        calls.append(1)
        return np.cosh(x).sum(), factors * np.sinh(x)

    def loss(x, factors):
        return jax.pure_callback(evaluate_on_host, (x[0], x), x, factors)

    x, one_zero_factor = np.random.default_rng(1).normal(size=5000), np.ones(5000)
    one_zero_factor[x.argmax()] = 0
    for factors, ok in [
        (np.ones(5000), True),
        (np.full(5000, 1.01), False),
        (one_zero_factor, False),
    ]:
        assert jqn.check_gradient(loss, x, (factors,), value_and_grad=True).ok == ok
    assert len(calls) < 1000


def test_modules_complex_and_half_leaves_and_static_args(dtype):
    def loss(p, activation, conjugate):
        z = jax.lax.stop_gradient(p["z"].imag) if conjugate else p["z"].imag
        output = activation(p["net"](jnp.ones(2))).sum()
        return output + jnp.sum(abs(p["z"] - 1j) ** 2 + z) + jnp.sum(p["half"].astype(float) ** 2)

    params = {
        "net": eqx.nn.MLP(2, 2, 20, 2, jnp.tanh, key=jax.random.key(0)),
        "z": np.array([1 + 2j, -0.5j]),
        "half": jnp.array([0.5, 3], jnp.bfloat16),
        "empty": np.zeros(0),
    }
    assert jqn.check_gradient(loss, params, (jnp.sin, False))
    assert "].imag: the gradient" in str(jqn.check_gradient(loss, params, (jnp.sin, True)))


def test_reports_when_rounding_error_exceeds_the_gradient():
    check = jqn.check_gradient(lambda x: 1e30 + jnp.sin(x), 1.0)
    assert check.ok and "too small" in str(check)


def test_repeats_exactly_and_without_compiling():
    def check(weight):
        return jqn.check_gradient(lambda x: weight * jnp.sum(jnp.sin(x)), np.linspace(0, 1, 300))

    first = check(2.0)
    with record_compilations() as compile_events:
        assert check(3.0).ok and check(2.0).error == first.error
    assert not compile_events


def test_invalid_input():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jqn.check_gradient(jnp.sin, x))(1.0)
    with pytest.raises(TypeError, match="tuple"):
        jqn.check_gradient(jnp.add, 1.0, 2.0)
    with pytest.raises(ValueError, match="rtol"):
        jqn.check_gradient(jnp.sin, 1.0, rtol=0)
    with pytest.raises(ValueError, match="directions"):
        jqn.check_gradient(jnp.sin, 1.0, directions=0)
