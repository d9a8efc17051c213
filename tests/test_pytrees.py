import itertools
import re
from typing import NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import complex_least_squares_loss
from support import compute_max_error

import jqn
from jqn.numerics.layout import Layout


class Pair(NamedTuple):
    left: object
    right: object


def target_loss(params, targets):
    def term(leaf, target):
        residual = leaf.astype(jnp.promote_types(leaf.dtype, "float32")) - target
        squared_residual = (residual * residual.conj()).real
        return jnp.sum(squared_residual + squared_residual**2)

    return sum(jax.tree.leaves(jax.tree.map(term, params, targets)))


@pytest.mark.slow
@pytest.mark.optimized
def test_structure_shapes_and_dtypes_are_preserved():
    start = {
        "python": 1.0,
        "numpy": [np.ones((2, 3)), np.float32(2), np.ones((0, 4))],
        "mixed": Pair(jnp.ones(4, "float32"), jnp.ones(2, "complex64")),
        "complex": (1j, np.ones((2, 2), complex)),
        "large": jnp.ones((300, 250)),
        "nothing": None,
    }
    arrays = jax.tree.map(jnp.asarray, start)
    targets = jax.tree.map(lambda leaf: leaf * (0.5 - 1j if leaf.dtype.kind == "c" else -3), arrays)
    result = jqn.lbfgs(target_loss, start, (targets,))
    assert result.success
    chex.assert_trees_all_equal_shapes_and_dtypes(result.params, result.grad, arrays)
    chex.assert_trees_all_close(result.params, targets, atol=1e-5)


def test_float64_input_becomes_float32_without_x64():
    with jax.enable_x64(False):
        result = jqn.lbfgs(lambda x: jnp.sum((x - 1) ** 2), np.zeros(2))
    assert result.params.dtype == result.value.dtype == result.grad.dtype == "float32"


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("loss_in_half", [False, True])
def test_half_precision(half, loss_in_half):
    def loss(x, target, weights):
        x = x if loss_in_half else x.astype("float32")
        return jnp.sum(weights.astype(x.dtype) * (x - target.astype(x.dtype)) ** 2)

    rng = np.random.default_rng(0)
    for _ in range(8):
        target, weights = rng.uniform(-2, 2, size=6), rng.uniform(1, 10, size=6)
        result = jqn.lbfgs(loss, jnp.zeros(6, half), (target, weights))
        assert result.success
        assert result.params.dtype == result.grad.dtype == half
        assert compute_max_error(result, target) < 4 * jnp.finfo(half).eps


@pytest.mark.parametrize(
    ("low_precision", "high_precision"), [("bfloat16", "float32"), ("float32", "float64")]
)
def test_low_precision_leaf_does_not_limit_a_high_precision_leaf(low_precision, high_precision):
    rng = np.random.default_rng(0)
    for _ in range(8):
        targets = [rng.uniform(1, 2, size=3).astype(high_precision) for _ in range(2)]
        result = jqn.lbfgs(
            target_loss, [jnp.zeros(3, low_precision), jnp.zeros(3, high_precision)], (targets,)
        )
        assert result.success and "Newton step" in result.message
        np.testing.assert_allclose(
            result.params[0].astype(high_precision), targets[0], jnp.finfo(low_precision).eps
        )
        np.testing.assert_allclose(
            result.params[1], targets[1], jnp.finfo(high_precision).eps ** 0.5
        )


@pytest.mark.parametrize("value_and_grad", [False, True])
def test_complex_gradient_follows_jax(value_and_grad):
    loss = (
        jax.value_and_grad(complex_least_squares_loss)
        if value_and_grad
        else complex_least_squares_loss
    )
    early = jqn.lbfgs(loss, np.zeros(2, complex), value_and_grad=value_and_grad, max_steps=2)
    np.testing.assert_allclose(early.grad, jax.grad(complex_least_squares_loss)(early.params))
    assert float(early.grad_norm) == pytest.approx(float(abs(early.grad).max()))
    result = jqn.lbfgs(loss, np.zeros(2, complex), value_and_grad=value_and_grad)
    assert compute_max_error(result, [1 - 2j, -0.5 + 1j]) < 1e-8


@pytest.mark.slow
def test_many_leaves_take_the_steps_of_one_array():
    def loss(x):
        return jnp.sum(jnp.arange(1, 201) * (x - 1) ** 2) + jnp.sum(x) ** 4

    single_leaf = jqn.lbfgs(loss, np.zeros(200), max_steps=15, memory=10)
    split = jqn.lbfgs(lambda leaves: loss(jnp.stack(leaves)), [0.0] * 200, max_steps=15, memory=10)
    np.testing.assert_allclose(split.params, single_leaf.params, atol=1e-8)


def make_layers(layer_count):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=size)) for size in [(3, 3), 3] * layer_count]


def test_equal_layers_share_their_kernels():
    def count_distinct_kernels(layer_count):
        layout = Layout.from_leaves(layers := make_layers(layer_count))

        def apply_network(vector, x):
            for weights, bias in itertools.batched(layout.unpack(vector), 2, strict=True):
                x = jnp.tanh(x @ weights + bias)
            return x

        program = jax.jit(apply_network).lower(layout.pack(layers), np.ones((5, 3))).compile()
        bodies = re.findall(r"^%fused_\S+ (.*?)^}", program.as_text(), re.MULTILINE | re.DOTALL)
        assert len(bodies) >= layer_count
        return len({re.sub(r"metadata={.*?}|[%(]?\b[a-z_-]+[_.]\d[\d.]*", "", b) for b in bodies})

    assert count_distinct_kernels(20) <= count_distinct_kernels(10)


def test_equal_layers_unpack_in_a_batch_and_transpose_to_one_concatenation():
    layout = Layout.from_leaves(layers := make_layers(6))
    batch = [jnp.stack([layer, -layer]) for layer in layers]
    chex.assert_trees_all_equal(jax.vmap(lambda x: layout.unpack(layout.pack(x)))(batch), batch)
    _, pull_back = jax.vjp(layout.unpack, layout.pack(layers))
    chex.assert_trees_all_equal(pull_back(layers)[0], layout.pack(layers))
    assert "dynamic_update_slice" not in str(jax.make_jaxpr(pull_back)(layers))


@pytest.mark.slow
@pytest.mark.parametrize("leaf_count", [12, 150], ids=["autodiff products", "a long program"])
def test_many_equal_arrays_leave_a_saddle_and_have_a_derivative(leaf_count):
    def loss(leaves, radius):
        return sum(jnp.sum((leaf**2 - radius**2) ** 2) for leaf in leaves)

    def sum_moduli(radius):
        result = jqn.lbfgs(loss, [jnp.array([0.0, 2.0])] * leaf_count, (radius,))
        return abs(jnp.stack(result.params)).sum()

    actual = jax.jit(jax.value_and_grad(sum_moduli))(1.5)
    np.testing.assert_allclose(actual, [3 * leaf_count, 2 * leaf_count], rtol=1e-6)


class Model(eqx.Module):
    linear: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    activation: object
    order: jax.Array

    def __call__(self, x):
        return self.activation(self.dropout(self.linear(x[self.order]), inference=True))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "jit", "stepping", "user gradient"])
def test_equinox_module(mode):
    linear = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    model = Model(linear, eqx.nn.Dropout(0.25), jnp.tanh, jnp.array([1, 0]))
    x = np.random.default_rng(0).normal(size=(30, 2))
    y = np.tanh(x @ [0.5, -0.2] + 0.1)

    def loss(model, y):
        return jnp.sum((jax.vmap(model)(x)[:, 0] - y) ** 2)

    if mode == "stepping":
        solver = jqn.solver(loss, (y,))
        state = jax.lax.while_loop(lambda s: ~s.done, solver.step, solver.init(model))
        result = solver.result(state)
    elif mode == "user gradient":
        result = jqn.lbfgs(eqx.filter_value_and_grad(loss), model, (y,), value_and_grad=True)
    else:
        result = (jax.jit if mode == "jit" else lambda f: f)(
            lambda y: jqn.lbfgs(loss, model, (y,))
        )(y)
    fitted = result.params
    assert result.success
    assert (fitted.dropout.p, fitted.activation, list(fitted.order)) == (0.25, jnp.tanh, [1, 0])
    np.testing.assert_allclose(fitted.linear.weight, [[-0.2, 0.5]], atol=1e-7)
    chex.assert_trees_all_close(result.grad, eqx.filter_grad(loss)(fitted, y), atol=1e-9)


@pytest.mark.parametrize("leaf", [1, True, np.arange(3), jnp.arange(3), "text"])
def test_leaf_that_is_no_float_is_named(leaf):
    with pytest.raises(TypeError, match=r"params\['layer'\]\[1\].*Use floats"):
        jqn.lbfgs(lambda p: p["layer"][0], {"layer": [1.0, leaf]})


@pytest.mark.parametrize("params", [{}, None, np.ones(0)])
def test_empty_params_raise(params):
    with pytest.raises(ValueError, match="no numbers"):
        jqn.lbfgs(lambda p: 0.0, params)
