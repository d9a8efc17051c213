import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import convex_loss, log_barrier_loss, piecewise_linear_loss, rosenbrock
from support import CONVEX_MINIMIZER, RecordingLoss, collect_states, compute_max_error, make_switch

import jqn
from jqn import Status


def multimodal_loss(x):
    return jnp.sum(0.1 * x**2 + jnp.sin(3 * x))


@pytest.mark.parametrize("index", range(3), ids=["rosenbrock", "convex", "multimodal"])
@pytest.mark.parametrize(("c1", "c2"), [(1e-4, 0.9), (1e-4, 0.05), (0.2, 0.5)])
def test_every_step_meets_the_strong_wolfe_conditions(index, c1, c2):
    loss = make_switch([rosenbrock, convex_loss, multimodal_loss])
    solver = jqn.solver(loss, (jnp.array(index),), line_search=jqn.StrongWolfe(c1, c2), gtol=1e-5)
    for start in np.random.default_rng(0).normal(size=(5, 3)) * 2:
        results = [solver.result(state) for state in collect_states(solver, start)]
        assert results[-1].success
        for old, new in itertools.pairwise(results):
            step = new.params - old.params
            assert old.grad @ step < 0
            assert new.value <= old.value + c1 * old.grad @ step + 1e-13
            assert abs(new.grad @ step) <= c2 * abs(old.grad @ step) * (1 + 1e-6)


def test_interpolation_is_exact_on_a_quadratic():
    result = jqn.lbfgs(lambda x: (x - 9.99) ** 2, 10.0, max_steps=1)
    assert result.evals == 3
    assert compute_max_error(result, 9.99) < 1e-12


@pytest.mark.parametrize("minimum", [1e-15, 1e-6, 1e6, 1e15])
def test_first_step_finds_any_scale_in_few_trials(minimum):
    def loss(x, minimum):
        return jnp.cosh(x / minimum - 1)

    result = jqn.lbfgs(loss, 0.0, (minimum,))
    assert result.success
    assert compute_max_error(result, minimum) < 1e-7 * minimum
    assert result.evals < 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "start"),
    [
        (rosenbrock, [-1.2, 1]),
        (piecewise_linear_loss, [1]),
        (log_barrier_loss, [3, 0.5]),
        (multimodal_loss, [9, -7]),
    ],
)
def test_max_evals_is_respected_and_the_best_point_is_returned(loss, start):
    recorded = RecordingLoss(loss)
    for max_evals in [*range(1, 30), 1000]:
        search = jqn.StrongWolfe(c2=0.1)
        result = jqn.lbfgs(
            recorded, np.array(start, float), max_evals=max_evals, line_search=search
        )
        values = recorded.pop_values()
        assert len(values) == result.evals <= max_evals
        assert result.status != Status.MAX_EVALS or result.evals == max_evals
        assert float(result.value) == pytest.approx(np.nanmin(values), rel=1e-13, abs=1e-15)
        assert float(result.value) == pytest.approx(
            float(loss(result.params)), rel=1e-13, abs=1e-15
        )


def test_failed_search_is_retried_along_the_gradient():
    """This preconditioner gives an ascent direction; only the retries can descend."""
    result = jqn.lbfgs(convex_loss, np.full(3, 4.0), preconditioner=jnp.negative, scaling="none")
    assert result.value < 1e-6


@pytest.mark.parametrize(
    "search", [jqn.Armijo(0.1, 0.3), jqn.WeakWolfe(0.1, 0.5)], ids=["armijo", "weak"]
)
def test_every_step_meets_the_conditions_of_a_weaker_search(search):
    solver = jqn.solver(multimodal_loss, method="bfgs", line_search=search, gtol=1e-5)
    for start in np.random.default_rng(1).normal(size=(8, 3)) * 2:
        results = [solver.result(state) for state in collect_states(solver, start)]
        assert results[-1].success
        for old, new in itertools.pairwise(results):
            step = new.params - old.params
            assert new.value <= old.value + 0.1 * old.grad @ step + 1e-13
            assert isinstance(search, jqn.Armijo) or new.grad @ step >= 0.5 * old.grad @ step


@pytest.mark.parametrize(
    ("method", "search"),
    [
        ("lbfgs", jqn.Armijo()),
        ("lbfgs", jqn.WeakWolfe()),
        ("newton", jqn.Armijo()),
        ("cg", jqn.WeakWolfe()),
        ("gradient_descent", jqn.Armijo()),
    ],
    ids=str,
)
def test_weaker_search_at_any_scale_and_offset(dtype, method, search):
    def loss(x, x_scale, offset):
        return convex_loss(x / x_scale) + offset

    for x_scale, offset in [(1.0, 0.0), (1.0, 3000.0), (1e-9, 0.0), (1e6, 0.0)]:
        result = jqn.minimize(loss, np.zeros(3), (x_scale, offset), method, line_search=search)
        assert result.success
        assert compute_max_error(result, x_scale * CONVEX_MINIMIZER) < 1e-3 * x_scale


@pytest.mark.parametrize(
    "make", [lambda: jqn.Armijo(shrink=1), lambda: jqn.Armijo("a"), lambda: jqn.WeakWolfe(0.9, 0.1)]
)
def test_invalid_constants(make):
    with pytest.raises(ValueError, match="usual values"):
        make()
