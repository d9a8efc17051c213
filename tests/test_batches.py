"""Under `vmap`, each batch element has the result of an unbatched solve."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import convex_loss, rosenbrock
from support import (
    CONVEX_MINIMIZER,
    RecordingLoss,
    compute_max_error,
    make_random_quadratic,
    quadratic,
)

import jqn
from jqn import Status

RNG = np.random.default_rng(0)


def get_element(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def weighted_cosh_loss(x, center, table):
    return jnp.sum(jnp.cosh(x - center) * jnp.linspace(1, 9, x.size)) * table.mean()


# Small n, larger n, and larger n with large shared data.
BATCH_LAYOUTS = pytest.mark.parametrize(("size", "table"), [(3, 1), (20, 1), (20, 300_000)])


@pytest.mark.slow
@BATCH_LAYOUTS
@pytest.mark.optimized
def test_batch_elements_have_their_own_counts_statuses_and_states(size, table):
    centers, table = RNG.normal(size=(83, size)), np.ones(table)
    centers[[0, 41]] = np.nan
    limits, tolerances = np.resize([99, 4, 0, 99, 9], 83), np.resize([1e-2, 1e-4, 1e-3], 83)

    def solve(center, limit, gtol):
        def loss(x):
            return weighted_cosh_loss(x, center, table), {"offset": x - center}

        return jqn.lbfgs(loss, np.zeros(size), has_aux=True, max_steps=limit, gtol=gtol, memory=5)

    batch = jax.vmap(solve)(centers, limits, tolerances)
    assert set(np.array(batch.status)) == {Status.CONVERGED, Status.MAX_STEPS, Status.NONFINITE}
    solve_single = jax.jit(solve)
    for index, inputs in enumerate(zip(centers, limits, tolerances, strict=True)):
        expected = jax.tree.leaves(solve_single(*inputs))
        for actual, expected_leaf in zip(
            jax.tree.leaves(get_element(batch, index)), expected, strict=True
        ):
            np.testing.assert_allclose(np.array(actual, float), expected_leaf, rtol=1e-5, atol=1e-8)


@pytest.mark.slow
@BATCH_LAYOUTS
@pytest.mark.optimized
def test_default_rule_in_a_batch(dtype, size, table):
    centers, table = RNG.normal(size=(70, size)), jnp.ones(table)
    batch = jax.vmap(lambda c: jqn.lbfgs(weighted_cosh_loss, np.zeros(size), (c, table)))(centers)
    assert batch.success.all()
    assert compute_max_error(batch, centers) < {"float64": 1e-7, "float32": 1e-4}[dtype]


@pytest.mark.slow
def test_failed_elements_do_not_affect_the_others(dtype):
    def loss(x, kind):
        return jnp.select(
            [kind == 0, kind == 1, kind == 2],
            [x.sum(), abs(x - 0.1).sum(), jnp.inf],
            convex_loss(x),
        )

    kinds = np.arange(150) % 25
    batch = jax.vmap(lambda x, kind: jqn.lbfgs(loss, x, (kind,), max_evals=300))(
        RNG.normal(size=(150, 3)), kinds
    )
    assert batch.success[kinds > 2].all() and not batch.success[np.isin(kinds, [0, 2])].any()
    assert abs(batch.params[kinds > 2] - CONVEX_MINIMIZER).max() < 2e-4
    assert np.isfinite(batch.params).all() and batch.evals.max() <= 300
    assert not np.isnan(batch.value).any()


@pytest.mark.parametrize("count", [0, 1, 7, 8, 67, 1009])
def test_any_batch_size(count):
    centers = RNG.normal(size=(count, 2))
    batch = jax.vmap(lambda c: jqn.lbfgs(lambda x: jnp.cosh(x - c).sum(), np.ones(2)))(centers)
    assert batch.params.shape == (count, 2) and batch.success.all()
    np.testing.assert_allclose(batch.params, centers, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 3, 1), (5, 3, 7)])
def test_nested_vmap_with_inputs_at_different_levels(shape):
    starts, shifts = RNG.normal(size=(shape[0], 3)), RNG.normal(size=(3, shape[1]))
    pairs = RNG.normal(size=(shape[2], shape[0]))

    def solve(start, shift, pair):
        return jqn.lbfgs(lambda x: convex_loss(x - shift - pair), start)

    solve = jax.vmap(jax.vmap(jax.vmap(solve, (None, None, 0)), (None, 1, None)), (0, None, 1))
    expected = CONVEX_MINIMIZER + shifts.T[None, :, None] + pairs.T[:, None, :, None]
    batch = jax.jit(solve)(starts, shifts, pairs)
    assert batch.status.shape == shape
    assert compute_max_error(batch, expected) < 1e-7


@pytest.mark.slow
def test_only_an_option_is_batched():
    limits = np.arange(20)
    batch = jax.vmap(lambda k: jqn.lbfgs(rosenbrock, np.array([-1.2, 1]), max_steps=k))(limits)
    np.testing.assert_array_equal(batch.steps, limits)
    assert (np.diff(batch.value) < 0).all()


@pytest.mark.slow
def test_mixed_tree_preconditioner_and_step_tolerances():
    def solve(center):
        def loss(p):
            return (
                abs(p["z"] - 1j * center) ** 2 + jnp.sum((p["w"] - center) ** 2) + (p["h"] - 1) ** 2
            )

        start = {"z": 1 + 1j, "w": jnp.zeros((2, 2), "float32"), "h": jnp.zeros((), "bfloat16")}
        return jqn.lbfgs(loss, start, preconditioner=lambda v: v, xtol=1e-9, ftol=1e-14).params

    centers = RNG.normal(size=24)
    actual = jax.vmap(solve)(centers)
    chex.assert_trees_all_equal_dtypes(actual, solve(1.0))
    np.testing.assert_allclose(actual["z"], 1j * centers, atol=1e-2)
    np.testing.assert_allclose(actual["w"][:, 1, 0], centers, atol=1e-2)


def test_a_loss_with_side_effects_runs_as_often_as_counted():
    loss = RecordingLoss(convex_loss)
    batch = jax.vmap(functools.partial(jqn.lbfgs, loss))(RNG.normal(size=(20, 3)))
    assert len(loss.pop_values()) == batch.evals.sum()


def test_a_loss_that_vmap_rejects():
    def solve(center):
        def loss(x):  # without a `vmap_method`
            offset = jax.pure_callback(np.subtract, x, x, center)
            return offset @ offset, 2 * offset

        return jqn.lbfgs(loss, np.zeros(2), value_and_grad=True)

    centers = RNG.normal(size=(3, 2))
    assert compute_max_error(jax.vmap(solve)(centers), centers) < 1e-7


@pytest.mark.slow
def test_batch_of_solves_inside_a_loss():
    def outer(x, center):
        inner = jqn.lbfgs(lambda z: (z - center) ** 2, 0.0).params
        return (x - inner) ** 2

    centers = np.arange(9.0)
    assert (
        compute_max_error(jax.vmap(lambda c: jqn.lbfgs(outer, 0.0, (c,)))(centers), centers) < 1e-7
    )


@pytest.mark.slow
@pytest.mark.parametrize("count", [20_000, 20_011])  # the second is prime
def test_every_element_of_a_large_batch_gets_its_own_inputs(count):
    def loss(x, center, is_negated, key):
        offset = jax.random.key_data(key)[1] % 3
        return jnp.sum((x - jnp.where(is_negated, -center, center) - offset) ** 2)

    rng = np.random.default_rng(0)
    centers, is_negated = rng.normal(size=(count, 8)), rng.random((count, 8)) < 0.5
    keys = jax.vmap(jax.random.key)(jnp.arange(count))
    solve = jax.jit(jax.vmap(lambda x, *args: jqn.lbfgs(loss, x, args).params))
    expected = np.where(is_negated, -centers, centers) + np.arange(count)[:, None] % 3
    assert np.allclose(solve(np.ones((count, 8)), centers, is_negated, keys), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="an accelerator runs a batch in lockstep"
)
@pytest.mark.parametrize("size", [4, 40, 400])
def test_working_memory_does_not_grow_with_the_batch_or_copy_shared_data(size):
    matrix, _ = make_random_quadratic(0, size, 10)
    solve = jax.vmap(lambda m, c: jqn.lbfgs(quadratic, np.zeros(size), (m, c)).params, (None, 0))

    def measure_temp_bytes(count):
        centers = jax.ShapeDtypeStruct((count, size), float)
        return jax.jit(solve).lower(matrix, centers).compile().memory_analysis().temp_size_in_bytes

    # One element's history alone is ten times this allowance.
    assert measure_temp_bytes(100_000) - measure_temp_bytes(10_000) <= 90_000 * 8 * size * 2
    assert measure_temp_bytes(10_000) <= 10_000 * 8 * size * 2 + 2**24
